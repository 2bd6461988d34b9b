"""Shared by all launches: output allocation, grid arithmetic (Triton's costs microseconds) and the launch itself."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from . import autotune

MIN_TUNED_NUMEL = 2**22  # a pass over fewer elements takes a few microseconds, like any launch
PRODUCTS_PER_ELEMENT = 256  # about as many multiply-adds as a GPU computes in the time of an element's memory traffic

type LaunchHandler = Callable[[Any, tuple[int, ...], tuple[Any, ...], dict[str, Any]], None]

_launch_handler: ContextVar[LaunchHandler | None] = ContextVar("launch_handler", default=None)


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def next_power_of_2(n: int) -> int:
    return 1 << (n - 1).bit_length()


def intercept_launches(handler: LaunchHandler) -> AbstractContextManager[None]:
    """Call `handler(kernel, grid, args, config)` instead of launching any kernel."""
    return autotune.set_context_variable(_launch_handler, handler)


def launch_kernel(kernel: Any, grid: tuple[int, ...], /, *args: Any, **config: Any) -> None:
    """Launch `kernel[grid](*args, **config)` on the device of the tensor `args[0]`, which need not be the current one.

    The kernels' speed and error bounds assume fused multiply-adds, which Triton 3.10 disables by default.
    """
    config["enable_fp_fusion"] = True
    if (handler := _launch_handler.get()) is not None:
        return handler(kernel, grid, args, config)
    with torch.cuda.device_of(args[0]):
        compiled_kernel = kernel[grid](*args, **config)
    if (launched := autotune.launched_kernels.get()) is not None:
        launched.append(compiled_kernel)


def select_launch_config[Config](
    name: str, args: Sequence[Any], candidates: Sequence[Config], run: Callable[[Config], Any], product_count: int = 0
) -> Config:
    """Return the fastest of `candidates` for an operator's `args`, or the first if its first argument is small.

    `run` must allocate new outputs on every call, because the candidates' outputs are compared. Each element of the
    first argument takes part in `product_count` multiply-adds.
    """
    key = tuple((tuple(x.shape), x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in args)
    is_small = args[0].numel() * max(1, product_count / PRODUCTS_PER_ELEMENT) < MIN_TUNED_NUMEL
    return autotune.select_config(name, key, candidates, run, args[0].device, is_small=is_small)


def run_tuned[Config, Outputs](
    name: str,
    args: Sequence[Any],
    candidates: Sequence[Config],
    run: Callable[[Config], Outputs],
    product_count: int = 0,
) -> Outputs:
    return run(select_launch_config(name, args, candidates, run, product_count))


def get_memory_format(x: Tensor) -> torch.memory_format:
    """Return the dense memory format closest to that of `x`. A slice of a channels-last tensor is channels-last."""
    if x.stride(1) == 1 and x.shape[1] > 1 and not x.is_contiguous():
        return torch.channels_last
    return torch.contiguous_format


def allocate_map(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Allocate a dense feature map with the device, memory format and, by default, dtype of `like`."""
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device, memory_format=get_memory_format(like))
