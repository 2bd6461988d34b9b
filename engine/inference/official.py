"""Imports the checkpoints of a model's official implementation as runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from pkgutil import resolve_name

from torch import Tensor

from allaprima.engine.data.files import normalize_name
from allaprima.engine.errors import UsageError
from allaprima.engine.pretrained.state_dicts import load_state_dict_file
from allaprima.engine.registry import get_model_spec
from allaprima.engine.settings.stored import MODEL_FILE
from allaprima.engine.storage.files import find_non_finite, save_tensors
from allaprima.engine.storage.model import StoredModel, save_model


def convert(
    checkpoint: str | Path, domains: Sequence[str], out: str | Path, model: str = "stargan2", size: int | None = None
) -> StoredModel:
    """Import `checkpoint` as the new run directory `out`. `domains` names the domains in the checkpoint's order.

    `size` is the image size of training, for a model whose weights do not determine it.
    """
    out, importer = Path(out), get_model_spec(model).importer
    if importer is None:
        raise UsageError(f"the model {model} has no checkpoint importer")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UsageError(f"{out} exists and is not an empty directory; choose another --out")
    names = [normalize_name(name) for name in domains]
    if len(set(names)) < len(names) or not all(names):
        raise UsageError(f"the domains need distinct names, got {', '.join(map(repr, names))}")
    options = {} if size is None else {"size": size}
    stored_model, discriminator_weights = resolve_name(importer)(Path(checkpoint), names, **options)
    out.mkdir(parents=True, exist_ok=True)
    if discriminator_weights:
        save_tensors(out / "discriminator.safetensors", discriminator_weights, {"kind": "discriminator"})
    save_model(out / MODEL_FILE, stored_model)
    return stored_model


def read_state_dicts(path: Path) -> dict[str, dict[str, Tensor]]:
    """Return every state dict in the checkpoint at `path`, in float32. Entries such as an optimizer's are omitted."""
    if not path.is_file():
        raise UsageError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
    try:
        checkpoint = load_state_dict_file(path)
    except Exception:  # the exception type depends on the kind of corruption
        raise UsageError(f"{path} is damaged, or contains more than tensors; no code in it was run") from None
    networks = {}
    for name, state in checkpoint.items() if isinstance(checkpoint, dict) else ():
        if not (isinstance(state, dict) and any(isinstance(value, Tensor) for value in state.values())):
            continue
        if keys := [key for key, value in state.items() if not isinstance(value, Tensor)]:
            raise UsageError(f"{path} is not a checkpoint of state dicts: {name}.{keys[0]} is not a tensor")
        # Forks that train with DataParallel leave its prefix on the keys.
        networks[str(name)] = {str(key).removeprefix("module."): value.float() for key, value in state.items()}
        if key := find_non_finite(networks[str(name)]):
            raise UsageError(f"{path} is damaged: the weights of {name}.{key} are not finite")
    return networks


@contextmanager
def wrap_layout_errors(path: Path, layout: str) -> Iterator[None]:
    """Raise `UsageError` for a missing or unexpected key or a wrong shape, while the weights in `path` are loaded."""
    try:
        yield
    except (KeyError, IndexError, RuntimeError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:300]
        raise UsageError(f"{path} does not have {layout}: {cause}") from None
