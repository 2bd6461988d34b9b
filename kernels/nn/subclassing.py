"""Creates the class of a swapped module, which derives from both its replacement and its original class."""

import inspect
from collections.abc import Callable, Iterable
from functools import cache, wraps
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..dispatch import get_autocast_dtype, select_backend


class Replacement(nn.Module):
    """Base class of the modules whose method `replaced_method` can take the place of another class's."""

    replaced_method: ClassVar[str] = "forward"

    def supports_call(self, *args: Any, **kwargs: Any) -> bool:
        """Return whether a swapped module can run this call fused. Otherwise it runs its original code."""
        return True


class SwappedModule:
    """Base class of every class that `create_swapped_class` returns."""

    replacement_class: ClassVar[type[Replacement]]
    original_class: ClassVar[type[nn.Module]]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle the two base classes, because the class itself cannot be imported by name."""
        return allocate_swapped_module, (self.replacement_class, self.original_class), self.__getstate__()


def allocate_swapped_module(replacement: type[Replacement], original: type[nn.Module]) -> nn.Module:
    return object.__new__(create_swapped_class(replacement, original))  # type: ignore[arg-type]


def has_hooks(*modules: nn.Module) -> bool:
    return any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks for m in modules)


def selects_triton(operator: str, backend: str, x: Tensor, uses_dot: bool = False) -> bool:
    """Return whether `operator` would run its kernels on tensors with the device and dtype of `x`."""
    dtype = get_autocast_dtype(x) if uses_dot else x.dtype
    return select_backend(operator, backend, x.device, dtype, uses_dot=uses_dot).backend == "triton"


def get_parameter_names(method: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


def _is_being_traced(arguments: Iterable[object]) -> bool:
    """Return whether torch.fx, TorchScript's tracer, torch.export or a torch.func transform is running this call."""
    # PyTorch 2.11 also reports an export while TorchDynamo is only compiling.
    is_exporting = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
    if is_exporting or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return True
    return any(isinstance(argument, torch.fx.Proxy) for argument in arguments)


@cache
def create_swapped_class(replacement: type[Replacement], original: type[nn.Module]) -> type[nn.Module]:
    """Return a subclass of `original` whose replaced method has the original's signature and the replacement's code.

    The class keeps the original's name, by which MUNIT finds its norms, and its `__module__`, by which torch.fx
    decides whether a module is a leaf.
    """
    name = replacement.replaced_method
    original_method, fused_method = getattr(original, name), getattr(replacement, name)
    keywords = dict(zip(get_parameter_names(original_method), get_parameter_names(fused_method), strict=False))

    @wraps(original_method)
    def call(self: Replacement, *args: Any, **kwargs: Any) -> Any:
        renamed = {keywords.get(keyword, keyword): value for keyword, value in kwargs.items()}
        if _is_being_traced((*args, *kwargs.values())) or not self.supports_call(*args, **renamed):
            return original_method(self, *args, **kwargs)
        return fused_method(self, *args, **renamed)

    attributes = {name: call, "replacement_class": replacement, "original_class": original}
    attributes |= {"__module__": original.__module__, "__doc__": original.__doc__}
    return type(original.__name__, (SwappedModule, replacement, original), attributes)
