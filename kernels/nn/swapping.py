"""Converts the modules of an existing model to this package's, where each is known to compute the same function."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from ..validation import check_choice
from .attention import WindowAttention
from .blocks import FusedSequential, get_activation_options
from .equivalence import change_class, check_equivalence, check_interface
from .matching import (
    Match,
    NotSwappableError,
    get_unsupported_reason,
    match_layer,
    match_resnet_block,
    match_sequential,
)
from .subclassing import Replacement, SwappedModule


@dataclass
class SwapReport:
    """What `swap` did, by module name.

    `swapped` has each swapped layer's replacement, `fused` has the activation that a norm now also applies, and `left`
    has the reason why each other norm or attention layer was not swapped, or a block's activation was not fused.
    """

    swapped: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    fused: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        sections = {"swapped": self.swapped, "left": self.left, "fused": self.fused}
        lines = [
            f"{title} {name or '(the model)'}: {text}"
            for title, section in sections.items()
            for name, text in section.items()
        ]
        return "\n".join([*lines, ", ".join(f"{len(section)} {title}" for title, section in sections.items())])


def swap(model: nn.Module, *, backend: str = "auto") -> SwapReport:
    """Make the supported norms, Swin attention and contextual losses in `model` use the fused operators.

    Each module changes in place to a subclass of its class, so its parameters, buffers, hooks, methods and signature
    are unchanged. A module whose `forward` is not known code is left. An activation that follows a norm in a
    `Sequential` or in diffusers' `ResnetBlock2D` is fused with it. The original code runs under torch.fx, in exports,
    and while a layer that the operator would bypass has a hook or has been changed. If `swap` raises an exception,
    `model` is unchanged.
    """
    check_choice("swap", "backend", backend, ("auto", "triton", "torch"))
    report, names = SwapReport(), {module: name for name, module in model.named_modules()}
    bypassed: set[nn.Module] = set()
    with (
        _restore_on_error(names),
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.device("cpu"),
    ):
        torch.default_generator.manual_seed(0)
        for module, name in names.items():
            is_native = isinstance(module, Replacement | WindowAttention) and not isinstance(module, SwappedModule)
            if module in bypassed or is_native:
                continue
            with _report_failure(report, name):
                match = match_layer(module)
                if match is None and (reason := get_unsupported_reason(module)):
                    raise NotSwappableError(reason)
                if match is not None and not isinstance(module, SwappedModule):
                    _swap_module(module, match, backend)
                    report.swapped[name] = match.target_class.__name__
                bypassed.update(match.bypassed if match else ())
        for module, name in names.items():
            with _report_failure(report, name, "its activations are not fused, because "):
                pairs = _fuse_activations(module, backend)
                report.fused |= {names[norm]: type(layer).__name__ for norm, layer in pairs}
    return report


@contextmanager
def _restore_on_error(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Restore the classes and attributes of `modules` if the block raises, for example `KeyboardInterrupt`."""
    states = [(module, type(module), dict(vars(module))) for module in modules]
    try:
        yield
    except BaseException:
        for module, cls, attributes in states:
            if type(module) is not cls:
                module.__class__ = cls
                for name in vars(module).keys() - attributes.keys():
                    del vars(module)[name]
        raise


@contextmanager
def _report_failure(report: SwapReport, name: str, prefix: str = "") -> Iterator[None]:
    try:
        yield
    except NotSwappableError as error:
        report.left[name] = f"{prefix}{error}"
    except Exception as error:  # third-party modules may reject an inspection or an input with any exception
        summary = str(error).partition("\n")[0]
        report.left[name] = f"{prefix}it could not be compared ({type(error).__name__}: {summary})"


def _swap_module(module: nn.Module, match: Match, backend: str) -> None:
    check_interface(module, match)
    check_equivalence(module, match, backend)
    change_class(module, match.target_class, match.settings | {"backend": backend})


def _fuse_activations(module: Any, backend: str) -> list[tuple[nn.Module, nn.Module]]:
    """Swap `module` if it is a container with norms that can apply their activations, and return those pairs."""
    if isinstance(module, Replacement):
        return []
    if type(module).forward is nn.Sequential.forward:
        if pairs := _filter_fusable_pairs(pairwise(module._modules.values())):
            check_interface(module, match_sequential(module))
            change_class(module, FusedSequential, {})
        return pairs
    if (match := match_resnet_block(module)) is None:
        return []
    if pairs := _filter_fusable_pairs((norm, module.nonlinearity) for norm in (module.norm1, module.norm2)):
        _swap_module(module, match, backend)
    return pairs


def _filter_fusable_pairs(pairs: Iterable[tuple[nn.Module, nn.Module]]) -> list[tuple[nn.Module, nn.Module]]:
    return [pair for pair in pairs if get_activation_options(*pair) is not None]
