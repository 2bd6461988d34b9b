"""Translation from Python: `load(run).translate(source, reference)`."""

from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name

from allaprima.engine.inference.translator import Translator
from allaprima.engine.registry import get_model_spec
from allaprima.engine.runtime.device import Runtime, select_device, select_precision
from allaprima.engine.storage.model import StoredModel, load_model

__all__ = ["Translator", "create_translator", "load"]


def load(
    run: str | Path,
    *,
    device: str = "auto",
    precision: str = "auto",
    batch: int | None = None,
    compile: bool = False,
    drawn: bool = False,
    cuda_graphs: bool = True,
) -> Translator:
    """Return a translator for a run directory, a model file, a checkpoint, or a Hugging Face hub id as a string.

    `batch` is the number of images per forward pass. `drawn` says that the sources are drawings instead of photos.
    On a GPU, full batches replay as CUDA graphs if `cuda_graphs` is true.
    """
    target, stored = select_device(str(device)), load_model(run)
    stored = replace(stored, settings=stored.settings.model_copy(update={"cuda_graphs": cuda_graphs}))
    model = create_translator(stored, Runtime(target, select_precision(target, precision), compile), batch)
    if drawn:
        model.disable_extraction()
    return model


def create_translator(model: StoredModel, runtime: Runtime, batch: int | None = None) -> Translator:
    """Return a translator for a copy of an in-memory model."""
    return resolve_name(get_model_spec(model.settings.model).translator)(model, runtime, batch)
