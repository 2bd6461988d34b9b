"""Selects the device, the precision and compilation."""

import os
import platform
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
from torch import nn

from allaprima.engine.errors import UsageError
from allaprima.kernels import compile_regions

PRECISIONS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
CUDA_12_INSTALL = (
    "pip install --force-reinstall 'torch<2.15' torchvision --index-url https://download.pytorch.org/whl/cu126"
)
MIN_DRIVER_VERSIONS = {"12": "525", "13": "580"}  # by major version of CUDA


@dataclass(frozen=True)
class Runtime:
    """The device, compute dtype and compilation mode. Weights are float32, or float64 if `dtype` is."""

    device: torch.device
    dtype: torch.dtype = torch.float32
    compiles: bool = False

    @property
    def weight_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def describe_device(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        name = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        return f"{name}, {torch.get_num_threads()} threads"

    def move_to_device[Module: nn.Module](self, module: Module) -> Module:
        """Move `module` to the device in channels-last format, which cuDNN and oneDNN use without reordering."""
        return module.to(self.device, self.weight_dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def autocast(self) -> torch.autocast:
        # The meta device, on which steps are counted, has no autocast. The cache stays off because a weight
        # first cast without a graph would keep that copy, and lose its gradient.
        device_type = "cuda" if self.device.type == "cuda" else "cpu"
        is_16_bit = self.dtype.itemsize == 2
        return torch.autocast(device_type, self.dtype if is_16_bit else None, enabled=is_16_bit, cache_enabled=False)

    def compile[Function: Callable[..., Any]](self, function: Function) -> Function:
        return _compile_static(function) if self.compiles else function

    def compile_regions(self) -> AbstractContextManager[None]:
        """Return a context in which the functions marked by `kernels.mark_region` are compiled, if `compiles`."""
        return compile_regions(self._region_compiler if self.compiles else None)

    @cached_property
    def _region_compiler(self) -> Callable[[Any], Any]:
        return cache(_compile_static)


def _compile_static[Function: Callable[..., Any]](function: Function) -> Function:
    compiled = torch.compile(function, fullgraph=True, dynamic=False)
    # There is a graph for each shape and set of required gradients, which exceeds the default of eight.
    return torch.compiler.config.patch(recompile_limit=256)(compiled)  # type: ignore[attr-defined]


def select_device(name: str = "auto") -> torch.device:
    """Return the named device, or raise `UsageError` if it is unusable. Under torchrun, `cuda` is the rank's GPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.device_count() else "cpu"
    device_type, colon, suffix = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    if device_type != "cuda" or (colon and not suffix.isdecimal()):
        raise UsageError(f"unknown device {name!r}; choose auto, cpu, cuda or cuda:N")
    index, count = int(suffix or os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
    if index >= count:
        raise UsageError(f"the device cuda:{index} is absent: PyTorch {torch.__version__} sees {count} CUDA devices")
    if not torch.cuda.is_available():  # `device_count` asks NVML, which works with any driver
        driver = MIN_DRIVER_VERSIONS.get(str(torch.version.cuda).partition(".")[0], "for that version")
        raise UsageError(
            f"a GPU is present, but CUDA failed to initialize. This PyTorch is built for CUDA {torch.version.cuda}, "
            f"which needs NVIDIA driver {driver} or newer. Upgrade the driver, pass --device cpu, or install the "
            f"CUDA 12 build:\n  {CUDA_12_INSTALL}"
        )
    if torch.cuda.get_device_capability(index) == (7, 0) and "sm_70" not in torch.cuda.get_arch_list():
        raise UsageError(f"this build of PyTorch has no code for the V100 (sm_70). Run:\n  {CUDA_12_INSTALL}")
    return torch.device("cuda", index)


def select_precision(device: torch.device, name: str = "auto") -> torch.dtype:
    """Return the named dtype. `auto` is bf16 if supported, else fp16 on a GPU and fp32 on a CPU."""
    if device.type == "cuda":
        has_bf16 = torch.cuda.get_device_capability(device) >= (8, 0)
        if name == "bf16" and not has_bf16:
            raise UsageError(f"{torch.cuda.get_device_name(device)} has no bf16; use --precision fp16")
        default = torch.bfloat16 if has_bf16 else torch.float16
    else:
        features = torch.cpu.get_capabilities()
        default = torch.bfloat16 if features.get("avx512_bf16") or features.get("amx_bf16") else torch.float32
    return default if name == "auto" else PRECISIONS[name]


def can_compile(device: torch.device) -> bool:
    """Return whether the compiler that Inductor calls for this device is installed."""
    compiler = os.environ.get("CC", "gcc") if device.type == "cuda" else os.environ.get("CXX", "g++")
    return shutil.which(compiler) is not None


def should_compile(mode: str, device: torch.device, image_count: int, size: int, width: float) -> bool:
    """Resolve `mode`. `auto` compiles if training on `image_count` images saves more time than compiling takes.

    The saving is memory traffic, which grows with `size` and `width`. The rule measures no time, so that a resumed run
    has the same rounding as the original.
    """
    is_long = image_count * size / 512 * width >= (20_000 if device.type == "cuda" else 200)
    return mode == "on" or (mode == "auto" and is_long and can_compile(device))
