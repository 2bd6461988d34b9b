"""Verifies that a module and its candidate replacement compute the same function."""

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
    if method in vars(module) or getattr(module, "_compiled_call_impl", None):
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


def find_equivalent_settings(module: nn.Module, match: Match, backend: str) -> dict[str, Any]:
    """Return the first of `match.settings` that reproduces `module`, with `backend`, or raise `NotSwappableError`."""
    check_interface(module, match)
    for settings in (settings | {"backend": backend} for settings in match.settings):
        # The original code still runs in exports, so it must find its own attributes unchanged.
        if conflicts := [name for name, value in settings.items() if getattr(module, name, value) != value]:
            reason = f"its attribute {conflicts[0]!r} differs from the replacement's"
            continue
        for dtype in match.dtypes:
            try:
                original = _copy_for_comparison(module, match, dtype)
                candidate = copy.deepcopy(original)
                change_class(candidate, match.target_class, settings | {"backend": "torch"})
                if all(_are_equivalent(original, candidate, match, shapes, dtype) for shapes in match.input_shapes):
                    return settings
            except Exception as error:  # third-party code may reject these inputs with any exception
                reason = f"it could not be compared ({type(error).__name__}: {str(error).partition(chr(10))[0]})"
            else:
                reason = "its outputs, gradients or buffers differ from the replacement's"
                break
    raise NotSwappableError(reason)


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
