"""Saves and loads checkpoints, and initializes a run from another run's weights."""

from dataclasses import replace
from pathlib import Path

from torch import Tensor

from allaprima.engine.errors import UsageError
from allaprima.engine.registry import get_model_spec
from allaprima.engine.settings import validate_settings
from allaprima.engine.settings.stored import read_header, read_model_header
from allaprima.engine.storage.directory import RunDirectory
from allaprima.engine.storage.files import find_non_finite, load_tensors, save_tensors, select_by_prefix
from allaprima.engine.storage.log import append_records
from allaprima.engine.storage.model import StoredModel, load_model, save_model
from allaprima.engine.training.trainer import Trainer


class DivergenceError(UsageError):
    """A loss or a weight is not finite, so the current state must not replace a checkpoint."""


def save_checkpoint(run: RunDirectory, trainer: Trainer, step: int) -> None:
    tensors, header = trainer.state_dict()
    if name := find_non_finite(tensors):
        raise DivergenceError(f"{name} is not finite at step {step}, so that step was not saved")
    append_records(run.log, [], sync=True)  # a checkpoint must never be ahead of the log
    header |= {"settings": trainer.settings.dump_fixed(), "inputs": trainer.dataset_info.to_json()}
    save_tensors(run.get_checkpoint_path(step), tensors, {"kind": "checkpoint", "step": step, **header})
    save_model(run.model, trainer.export_model(step))
    run.prune_checkpoints(trainer.settings.keep)


def restore_model_file(run: RunDirectory, trainer: Trainer, step: int) -> None:
    """Write the model file of the loaded checkpoint, because the last process may have been killed between the two.

    The settings are the checkpoint's, since the trainer's learning rates may differ from those that produced it.
    """
    settings = validate_settings(read_model_header(run.get_checkpoint_path(step))[1]["settings"])
    save_model(run.model, replace(trainer.export_model(step), settings=settings))


def load_checkpoint(trainer: Trainer, path: Path) -> None:
    try:
        trainer.load_state_dict(*load_tensors(path))
    except UsageError as error:
        raise UsageError(f"{error}. Without that file, the run resumes from the previous checkpoint") from None


def load_initial_weights(trainer: Trainer, source: Path) -> str:
    """Load the file `source`, or the run's last checkpoint, or else its EMA weights. Return a one-line summary."""
    model, settings, run = load_model(source), trainer.settings, RunDirectory(source)
    if get_model_spec(model.settings.model).recipe != get_model_spec(settings.model).recipe:
        raise UsageError(f"{source} is a {model.settings.model} model, which cannot initialize a {settings.model} run")
    if model.settings.width != settings.width:
        raise UsageError(f"{source} has width = {model.settings.width}, and this run {settings.width}")
    file = run.get_checkpoint_path(step) if (step := run.get_last_saved_step()) else source
    if file.is_file() and read_header(file)["kind"] == "checkpoint":
        weights = select_by_prefix(load_tensors(file)[0], "weights")
    else:
        weights = model.network.state_dict(prefix="model.")
        if (imported := source / "discriminator.safetensors").exists():
            weights |= load_tensors(imported)[0]
    initial = {name: value.clone() for name, value in trainer.networks.state_dict().items()}
    # A recipe fills new domains, classes and layers with initial weights. Shifting those reveals where it did.
    trainer.networks.load_state_dict({name: value + 1 for name, value in initial.items()})
    copies = {name: value.clone() for name, value in weights.items()}  # a recipe may modify its argument
    shifted = {name: value.clone() for name, value in _adapt_weights(trainer, copies, model, source).items()}
    trainer.networks.load_state_dict(initial)
    adapted = _adapt_weights(trainer, weights, model, source)
    masks = [value == shifted[name] for name, value in adapted.items()]
    loaded_count, partial_count = sum(bool(x.all()) for x in masks), sum(bool(x.any() and not x.all()) for x in masks)
    trainer.networks.load_state_dict(adapted, strict=False)
    trainer.ema_model.load_state_dict(trainer.recipe.model.state_dict())
    summary = f"Loaded {loaded_count} of {len(initial)} tensors from {source}"
    return f"{summary}, and parts of {partial_count} more." if partial_count else f"{summary}."


def _adapt_weights(trainer: Trainer, weights: dict[str, Tensor], model: StoredModel, source: Path) -> dict[str, Tensor]:
    """Return the `weights` of the run of `model` that fit the trainer's networks, after the recipe's adaptations."""
    if (source_size := model.settings.size) != (size := trainer.settings.size):
        if (resized := trainer.recipe.resize_pretrained_weights(weights, source_size)) is None:
            raise UsageError(f"{source} has size = {source_size}, and this run {size}")
        weights = resized
    shapes = {name: value.shape for name, value in trainer.networks.state_dict().items()}
    adapted = trainer.recipe.adapt_pretrained_weights(weights, model.dataset_info)
    return {name: value for name, value in adapted.items() if value.shape == shapes.get(name)}
