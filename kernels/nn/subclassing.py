"""Creates the class of a swapped module, which derives from both its replacement and its original class."""

import inspect
from collections.abc import Callable, Collection, Iterable
from functools import cache, wraps
from types import FunctionType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as module_state

from ..dispatch import get_autocast_dtype, is_transformed, select_backend
from .fingerprints import has_same_operations


class Replacement(nn.Module):
    """Base class of the modules whose method `replaced_method` can take the place of another class's."""

    replaced_method: ClassVar[str] = "forward"
    bypassed_methods: ClassVar[tuple[str, ...]] = ()  # methods that the original calls, and the replacement does not
    # The code that this class reproduces: that of these classes of installed libraries, or one of `known_forwards.py`.
    library_classes: ClassVar[tuple[str, ...]] = ()
    known_forwards: ClassVar[tuple[Callable[..., Tensor], ...]] = ()
    bypassed_function: Any = None  # a function that `swap` recognized, and that the replacement does not call

    def supports_layers(self) -> bool:
        """Return whether the layers and options that a swapped module does not evaluate still have their meaning."""
        return True

    def supports_call(self, *args: Any, **kwargs: Any) -> bool:
        """Return whether a swapped module can run this call fused. Otherwise it runs its original code."""
        return True


class SwappedModule:
    """Base class of every class that `create_swapped_class` returns."""

    replacement_class: ClassVar[type[Replacement]]
    original_class: ClassVar[type[nn.Module]]
    original_methods: ClassVar[dict[str, Any]]
    swapped_method: ClassVar[Callable[..., Any]]

    def has_original_methods(self) -> bool:
        """Return whether the methods that `swap` recognized have not been patched since."""
        is_patched = any(name in self.__dict__ for name in self.replacement_class.bypassed_methods)
        methods = self.original_methods.items()
        return not is_patched and all(getattr(self.original_class, name) is method for name, method in methods)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle the two base classes, because the class itself cannot be imported by name."""
        return allocate_swapped_module, (self.replacement_class, self.original_class), self.__getstate__()


def allocate_swapped_module(replacement: type[Replacement], original: type[nn.Module]) -> nn.Module:
    """Return an empty module to unpickle. It is not swapped if `original` has been edited since it was pickled."""
    if find_unknown_method(replacement, original):
        return object.__new__(original)
    return object.__new__(create_swapped_class(replacement, original))  # type: ignore[arg-type]


def _get_replaced_methods(replacement: type[Replacement], original: type[nn.Module]) -> dict[str, Any]:
    names = replacement.replaced_method, *replacement.bypassed_methods
    return {name: getattr(original, name) for name in names if hasattr(original, name)}


def is_library_method(method: Any, class_names: Collection[str]) -> bool:
    """Return whether one of `class_names` defines `method`. `functools.wraps` copies neither attribute used here."""
    if not isinstance(method, FunctionType):
        return False
    return f"{method.__globals__.get('__name__')}.{method.__code__.co_qualname}".rpartition(".")[0] in class_names


def find_unknown_method(replacement: type[Replacement], original: type[nn.Module]) -> str:
    """Return the name of a method of `original` whose code `replacement` is not known to reproduce, if any."""
    for name, method in _get_replaced_methods(replacement, original).items():
        if not is_library_method(method, replacement.library_classes) and not any(
            has_same_operations(method, known, original) and method.__defaults__ == known.__defaults__
            for known in replacement.known_forwards
        ):
            return name
    return ""


def has_hooks(*modules: nn.Module) -> bool:
    """Return whether calling one of `modules` runs a hook of its own, or one that is registered for all modules."""
    has_global_hooks = (
        module_state._global_forward_hooks
        or module_state._global_forward_pre_hooks
        or module_state._global_backward_hooks
        or module_state._global_backward_pre_hooks
    )
    return any(
        has_global_hooks or m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks
        for m in modules
    )


def is_intercepted(module: Any) -> bool:
    """Return whether calling `module` runs other code than the `forward` of its class."""
    return "forward" in module.__dict__ or type(module).__call__ is not nn.Module.__call__ or has_hooks(module)


def is_plain_layer(module: Any, *classes: type[nn.Module]) -> bool:
    """Return whether calling `module` runs only the unpatched `forward` of one of `classes`."""
    cls = type(module)
    return cls in classes and cls.forward.__globals__["__name__"] == cls.__module__ and not is_intercepted(module)


def selects_triton(operator: str, backend: str, x: Tensor, uses_dot: bool = False) -> bool:
    """Return whether `operator` would run its kernels on tensors with the device and dtype of `x`."""
    dtype = get_autocast_dtype(x) if uses_dot else x.dtype
    return select_backend(operator, backend, x.device, dtype, uses_dot=uses_dot).backend == "triton"


def get_parameter_names(method: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


def _is_transformed(arguments: Iterable[object]) -> bool:
    """Return whether torch.fx, TorchScript's tracer, torch.export, torch.func or forward-mode AD runs this call."""
    # PyTorch 2.11 also reports an export while TorchDynamo is only compiling.
    is_exporting = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
    return is_exporting or is_transformed() or any(isinstance(argument, torch.fx.Proxy) for argument in arguments)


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
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        renamed = {keywords.get(keyword, keyword): value for keyword, value in kwargs.items()}
        if (
            not _is_transformed((*args, *kwargs.values()))
            and self.has_original_methods()
            and self.supports_layers()
            and self.supports_call(*args, **renamed)
        ):
            return fused_method(self, *args, **renamed)
        return getattr(original, name)(self, *args, **kwargs)

    attributes = {name: call, "swapped_method": call, "original_methods": _get_replaced_methods(replacement, original)}
    attributes |= {"replacement_class": replacement, "original_class": original}
    attributes |= {"__module__": original.__module__, "__doc__": original.__doc__}
    return type(original.__name__, (SwappedModule, replacement, original), attributes)
