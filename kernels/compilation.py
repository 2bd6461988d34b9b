"""Compiles the marked regions of a pass with `torch.compile`, while the code around them stays eager.

Two CPU cores take ten minutes to compile a whole network, and nearly all that compilation saves there lies in the
elementwise arithmetic on the largest feature maps. Regions that repeat share their compiled code.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, cast

import torch
from torch import Tensor

MIN_CPU_NUMEL = 2**21  # of a region's largest tensor argument

_compiler: ContextVar[Callable[[Any], Any] | None] = ContextVar("compiler", default=None)


@contextmanager
def compile_regions(compiler: Callable[[Any], Any] | None) -> Iterator[None]:
    """Replace each outermost region that is called inside this context with `compiler(region)`.

    `compiler` should cache its results. On a CPU, only calls with a large tensor argument are compiled.
    """
    token = _compiler.set(compiler)
    try:
        yield
    finally:
        _compiler.reset(token)


def mark_region[Function: Callable[..., Any]](
    function: Function, devices: tuple[str, ...] = ("cpu", "cuda")
) -> Function:
    """Return `function` as a region that `compile_regions` compiles on these types of `devices`."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        compiler = None if torch.compiler.is_compiling() else _compiler.get()
        if compiler is None or not should_compile(args, devices):
            return function(*args, **kwargs)
        return compiler(function)(*args, **kwargs)

    return cast(Function, call)


def should_compile(argument: Any, devices: tuple[str, ...]) -> bool:
    if isinstance(argument, tuple | list):
        return any(should_compile(each, devices) for each in argument)
    if not isinstance(argument, Tensor) or argument.device.type not in devices:
        return False
    return not argument.is_cpu or argument.numel() >= MIN_CPU_NUMEL
