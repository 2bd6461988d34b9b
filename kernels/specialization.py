"""A picklable description of a launch, which is equal for launches that share a compilation."""

from dataclasses import dataclass
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

ALIGNMENT = 16  # Triton specializes on whether an address or an integer is a multiple of this


@dataclass(frozen=True)
class TensorPlaceholder:
    dtype: torch.dtype
    is_aligned: bool

    def data_ptr(self) -> int:
        return 0 if self.is_aligned else self.dtype.itemsize


class Specialization(NamedTuple):
    kernel_name: str  # as `module:function`
    options: tuple[tuple[str, Any], ...]  # the kernel's arguments and the launch options

    def compile(self) -> Any:
        """Return the compiled kernel for the active driver's target, from Triton's caches if possible."""
        return resolve_name(self.kernel_name).run(grid=None, warmup=True, **dict(self.options))


def specialize_launch(kernel: Any, args: tuple[Any, ...], config: dict[str, Any]) -> Specialization:
    """Replace each argument by a representative of the values that Triton compiles alike."""
    options = dict(zip(kernel.arg_names, args, strict=False)) | config
    arguments = {}  # Triton's cache key ignores the order of the arguments, but not that of the launch options
    for parameter in kernel.params:
        value = options.pop(parameter.name, parameter.default)
        specializes = not parameter.do_not_specialize
        arguments[parameter.name] = value if parameter.is_constexpr else _generalize(value, specializes)
    return Specialization(f"{kernel.fn.__module__}:{kernel.fn.__name__}", tuple((arguments | options).items()))


def _generalize(value: Any, specializes: bool) -> Any:
    if isinstance(value, Tensor):  # every allocation is aligned
        return TensorPlaceholder(value.dtype, int(value.storage_offset()) * value.itemsize % ALIGNMENT == 0)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_generalize(item, specializes) for item in value)
    if isinstance(value, float):
        return 0.5  # unequal to any integer
    if type(value) is not int or (specializes and value == 1):
        return value
    offset = ALIGNMENT if specializes and value % ALIGNMENT == 0 else ALIGNMENT + 1
    return offset if -(2**31) <= value < 2**31 else 2**32 + offset


def activate_offline_driver(target: Any) -> None:
    """Make Triton compile for the `GPUTarget` `target` in this process, which then needs no GPU."""
    from triton.runtime import driver

    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: target.arch,  # Triton keeps a cache for each device
            get_current_stream=lambda device: 0,
            get_current_target=lambda: target,
        )
    )
