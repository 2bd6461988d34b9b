"""Reads the tensors in a file of `torch.save`, without running any code in it.

`torch.load` does that only for its zip format. StarGAN v2's checkpoints, torchvision's VGG and LPIPS's weights are in
the format before it: five pickles, and then each storage as its length and its bytes.
"""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

MAGIC = 0x1950A86A20F9469CFC6C
DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


def load_state_dict_file(path: Path) -> Any:
    """Load a state dict, or a dict of them, onto the CPU. A corrupt file may raise any exception."""
    with path.open("rb") as file:
        if file.read(2) == b"PK":
            return torch.load(path, map_location="cpu", weights_only=True)
        file.seek(0)
        dtypes: dict[str, torch.dtype] = {}
        if _Unpickler(file, dtypes).load() != MAGIC:
            raise pickle.UnpicklingError("not a file of torch.save")
        _version, _platform, stored, keys = (_Unpickler(file, dtypes).load() for _ in range(4))
        storages = {key: _read_storage(file, dtypes[key], path.stat().st_size) for key in keys}
    return _materialize_tensors(stored, storages, depth=2)


class _TensorStub:
    """Replaces a tensor during unpickling, so that the file can call no method of a real one."""

    def __init__(self, storage: tuple[str, int], offset: int, shape: Any, strides: Any, *_: Any) -> None:
        self.key, self.geometry = storage[0], (shape, strides, storage[1] + offset)

    def __setstate__(self, _: Any) -> None:
        """Discard a parameter's gradient and hooks."""


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, dtypes: dict[str, torch.dtype]) -> None:
        super().__init__(file, encoding="utf-8")
        self.dtypes = dtypes

    def find_class(self, module: str, name: str) -> Any:
        # New functions each time, because a pickle can set the attributes of whatever it is given.
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _TensorStub(*arguments)
            case ("torch._utils", "_rebuild_parameter") | ("torch.nn.parameter", "Parameter"):
                return lambda view, *_: view
            case "torch" | "torch.cuda", _ if name in DTYPES:
                return name
        raise pickle.UnpicklingError(f"{module}.{name} is not part of a state dict")

    def persistent_load(self, reference: Any) -> tuple[str, int]:
        """Return the storage's key and the view's offset in it."""
        _, kind, key, _device, _length, view = reference
        self.dtypes[key] = DTYPES[kind]
        return key, view[1] if view else 0


def _read_storage(file: BinaryIO, dtype: torch.dtype, file_size: int) -> Tensor:
    start = file.tell() + 8
    size = int.from_bytes(file.read(8), "little") * dtype.itemsize
    if start + size > file_size:
        raise EOFError("the file is truncated")
    return torch.frombuffer(bytearray(file.read(size)), dtype=dtype) if size else torch.empty(0, dtype=dtype)


def _materialize_tensors(stored: Any, storages: dict[str, Tensor], depth: int) -> Any:
    if isinstance(stored, dict) and depth:
        return {key: _materialize_tensors(value, storages, depth - 1) for key, value in stored.items()}
    return storages[stored.key].as_strided(*stored.geometry) if isinstance(stored, _TensorStub) else stored
