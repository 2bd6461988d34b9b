"""Saves and loads checkpoints, and initializes a run from another run's weights."""

from pathlib import Path

from allaprima.engine.errors import UsageError
from allaprima.engine.registry import get_model_spec
from allaprima.engine.settings.stored import read_header
from allaprima.engine.storage.directory import RunDirectory
from allaprima.engine.storage.files import find_non_finite, load_tensors, save_tensors, select_by_prefix
from allaprima.engine.storage.log import append_records
from allaprima.engine.storage.model import load_model, save_model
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
    finalize_checkpoint(run, trainer, step)


def finalize_checkpoint(run: RunDirectory, trainer: Trainer, step: int) -> None:
    """Write the model file and delete old checkpoints. The checkpoint of `step` must be on disk."""
    save_model(run.model, trainer.export_model(step))
    run.prune_checkpoints(trainer.settings.keep)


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
    if (source_size := model.settings.size) != settings.size:
        if (resized := trainer.recipe.resize_pretrained_weights(weights, source_size)) is None:
            raise UsageError(f"{source} has size = {source_size}, and this run {settings.size}")
        weights = resized
    shapes = {name: value.shape for name, value in trainer.networks.state_dict().items()}
    adapted = trainer.recipe.adapt_pretrained_weights(weights, model.dataset_info)
    matching = {name: value for name, value in adapted.items() if value.shape == shapes.get(name)}
    trainer.networks.load_state_dict(matching, strict=False)
    trainer.ema_model.load_state_dict(trainer.recipe.model.state_dict())
    return f"Starting from {len(matching)} of {len(shapes)} tensors of {source}."
