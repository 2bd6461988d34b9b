"""Verifies that a module whose code is known has the interface and the state that its replacement assumes.

The comparison on random inputs cannot prove that unknown code is equivalent. It detects a library release that changed
a known method, and edited buffers such as an attention mask.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from .matching import Match, NotSwappableError
from .subclassing import Replacement, create_swapped_class, get_parameter_names, has_hooks

RELATIVE_TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4}


def change_class(module: nn.Module, replacement: type[Replacement], settings: dict[str, Any]) -> None:
    module.__class__ = create_swapped_class(replacement, type(module))  # type: ignore[arg-type]
    vars(module).update(settings)


def check_interface(module: nn.Module, match: Match) -> None:
    """Raise `NotSwappableError` if the replacement would change how `module` is called, or what else it runs."""
    method = match.target_class.replaced_method
    is_patched = any(name in vars(module) for name in (method, *match.target_class.bypassed_methods))
    if is_patched or getattr(module, "_compiled_call_impl", None):
        raise NotSwappableError("its forward has been replaced or compiled; swap before that")
    if is_parametrized(module):
        raise NotSwappableError("it has a parametrization, whose removal depends on its class")
    arguments, accepted = (get_parameter_names(getattr(cls, method)) for cls in (type(module), match.target_class))
    compared_count = len(match.input_shapes[0])
    if len(arguments) > len(accepted) or arguments[compared_count:] != accepted[compared_count : len(arguments)]:
        raise NotSwappableError(
            f"its forward takes {', '.join(arguments)}, and the replacement's takes {', '.join(accepted)}"
        )
    if has_hooks(*match.bypassed):
        raise NotSwappableError("one of its layers has a hook, such as a spectral norm, that would no longer run")


def check_equivalence(module: nn.Module, match: Match, backend: str) -> None:
    """Raise `NotSwappableError` unless the replacement supports the layers of `module` and reproduces its results."""
    # The original code still runs in exports, so it must find its own attributes unchanged.
    for name, value in (match.settings | {"backend": backend}).items():
        if getattr(module, name, value) != value:
            raise NotSwappableError(f"its attribute {name!r} differs from the replacement's")
    settings = match.settings | {"backend": "torch"}
    alias: Any = copy.copy(module)  # shares the layers of `module`, with their hooks
    change_class(alias, match.target_class, settings)
    if not alias.supports_layers():
        raise NotSwappableError(f"its layers or options are not those that {match.target_class.__name__} reproduces")
    for dtype in match.dtypes:
        original = _copy_for_comparison(module, match, dtype)
        candidate = copy.deepcopy(original)
        change_class(candidate, match.target_class, settings)
        try:
            if all(_are_equivalent(original, candidate, match, shapes, dtype) for shapes in match.input_shapes):
                return
        except RuntimeError:
            if dtype == match.dtypes[-1]:
                raise
        else:
            break
    raise NotSwappableError("its outputs, gradients or buffers differ from the replacement's")


def _copy_for_comparison(module: nn.Module, match: Match, dtype: torch.dtype) -> nn.Module:
    """Return a CPU copy in `dtype` without hooks. Its weights are random, because zeros could hide a difference."""
    copies: dict[int, Any] = {id(child): copy.deepcopy(other) for child, other in match.substitutes.items()}
    unused = {descendant for child in match.substitutes for descendant in child.modules()}
    child: Any
    for child in (child for child in module.modules() if child not in unused):
        copies |= {id(hooks): type(hooks)() for name, hooks in vars(child).items() if name.endswith("_hooks")}
        copies |= {id(p): nn.Parameter(torch.randn(p.shape, dtype=dtype)) for p in child.parameters(False)}
        copies |= {id(x): x.detach().cpu() for x in vars(child).values() if isinstance(x, Tensor) and not x.is_leaf}
        # A synchronized batch norm, from any library, would wait for the other ranks.
        if child is not module and hasattr(child, "running_mean") and not isinstance(child, nn.InstanceNorm2d):
            copies[id(child)] = nn.BatchNorm2d(child.num_features, child.eps, affine=False)
    result = copy.deepcopy(module, copies).to("cpu", dtype)
    for child in result.modules():
        if isinstance(child, Replacement):
            vars(child)["backend"] = "torch"
    return result


def _are_equivalent(
    original: nn.Module, candidate: nn.Module, match: Match, shapes: Sequence[tuple[int, ...]], dtype: torch.dtype
) -> bool:
    def run_module(module: nn.Module, inputs: list[Tensor]) -> list[Tensor]:
        with torch.random.fork_rng(devices=[]):  # so that both modules draw the same dropout masks
            output = match.call(module, *inputs)
        grad_output = torch.arange(output.numel()).view(output.shape).sin().to(output)
        gradients = torch.autograd.grad(output, [*inputs, *module.parameters()], grad_output, materialize_grads=True)
        return [output, *gradients, *module.buffers()]

    tolerance = RELATIVE_TOLERANCES[dtype]
    for training, std in ((True, 1.0), (False, 1e-3)):  # a small std exposes a different eps
        inputs = [torch.randn(shape, dtype=dtype) for shape in shapes]
        inputs = [x.requires_grad_() for x in (inputs[0] * std, *inputs[1:])]
        for a, b in zip(*(run_module(module.train(training), inputs) for module in (original, candidate)), strict=True):
            if a.shape != b.shape or not (a - b).double().norm() <= tolerance * (a.double().norm() + 0.01):
                return False
    return True
