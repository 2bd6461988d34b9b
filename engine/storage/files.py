"""Atomic writes, and tensor files that carry a format version."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import safetensors.torch
from torch import Tensor

from allaprima.engine.errors import UsageError
from allaprima.engine.settings.stored import FORMAT, FileHeader, read_header


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, whose file replaces `path` if the block succeeds.

    After SIGKILL, a power failure or a full disk, the old or the new file remains.
    """
    encoded_name = os.fsencode(path.name)  # with the suffix below, it must stay within the limit of 255 bytes
    name = path.name if len(encoded_name) <= 200 else hashlib.sha256(encoded_name).hexdigest()
    partial = path.with_name(f".{name}.{os.getpid()}.partial")
    try:
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def write_atomic(path: Path, data: bytes) -> None:
    with replace_atomically(path) as partial:
        partial.write_bytes(data)


def remove_partial_files(directory: Path) -> None:
    """Remove the temporary files of interrupted writes in `directory`."""
    for path in directory.glob(".*.partial"):
        if re.fullmatch(r"\..+\.(json|jsonl|toml|html|png|safetensors)\.\d+\.partial", path.name):
            path.unlink()


def save_tensors(path: Path, tensors: Mapping[str, Tensor], header: FileHeader) -> None:
    packed = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_atomic(path, safetensors.torch.save(packed, {"allaprima": json.dumps({"format": FORMAT, **header})}))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], FileHeader]:
    try:
        header, tensors = read_header(path), safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:  # such as a path that is not UTF-8
        raise UsageError(f"failed to read {path}: {error}") from None
    if name := find_non_finite(tensors):
        raise UsageError(f"{path} is damaged: {name} contains NaN or infinity")
    return tensors, header


def find_non_finite(tensors: Mapping[str, Tensor]) -> str | None:
    """Return the name of the first tensor that contains NaN or infinity."""
    return next((name for name, tensor in tensors.items() if not tensor.isfinite().all()), None)


def select_by_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the tensors named `prefix.…`, without the prefix."""
    return {name.removeprefix(f"{prefix}."): value for name, value in tensors.items() if name.startswith(f"{prefix}.")}
