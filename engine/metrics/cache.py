"""Caches the features of real images in the user's cache directory."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path
from torch import Tensor

from allaprima.engine.data.index import get_file_signature
from allaprima.engine.errors import UsageError
from allaprima.engine.storage.files import load_tensors, save_tensors

CACHE_VERSION = 2  # increment when decoding or resizing changes the pixels of a file


def get_cached_features(files: Sequence[Path], protocol: str, compute_features: Callable[[], Tensor]) -> Tensor:
    """Return the cached features, or call `compute_features` if `protocol` or one of `files` is new or modified."""
    signatures = [(str(file.absolute()), get_file_signature(file)) for file in files]
    key = hashlib.sha256(json.dumps([CACHE_VERSION, protocol, signatures]).encode()).hexdigest()
    path = user_cache_path("allaprima") / "features" / f"{key}.safetensors"
    with suppress(UsageError, OSError):  # missing or corrupt entry
        return load_tensors(path)[0]["features"]
    features = compute_features()
    with suppress(OSError):  # the cache directory may be read-only
        path.parent.mkdir(parents=True, exist_ok=True)
        save_tensors(path, {"features": features}, {"kind": "feature cache", "protocol": protocol})
    return features
