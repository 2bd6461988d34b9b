"""Converts the modules of an existing model to this package's, after verifying that each computes the same function."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from ..validation import check_choice
from .attention import WindowAttention
from .blocks import FusedResnetBlock, FusedSequential, get_activation_options
from .equivalence import change_class, check_interface, find_equivalent_settings
from .matching import Match, NotSwappableError, get_unsupported_reason, match_layer, match_resnet_block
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
    are unchanged. First, copies of the original and the replacement must have equal outputs, gradients and buffers, on
    random weights and inputs, in training and in evaluation mode. An activation that follows a norm in a `Sequential`
    or in diffusers' `ResnetBlock2D` is fused with it. Under torch.fx and in exports, the original code runs.
    """
    check_choice("swap", "backend", backend, ("auto", "triton", "torch"))
    report, names = SwapReport(), {module: name for name, module in model.named_modules()}
    bypassed: set[nn.Module] = set()
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad(), torch.device("cpu"):
        torch.default_generator.manual_seed(0)
        for module, name in names.items():
            is_native = isinstance(module, Replacement | WindowAttention) and not isinstance(module, SwappedModule)
            if module in bypassed or is_native:
                continue
            try:
                match = match_layer(module)
                if match is None and (reason := get_unsupported_reason(module)):
                    raise NotSwappableError(reason)
                if match is not None and not isinstance(module, SwappedModule):
                    change_class(module, match.target_class, find_equivalent_settings(module, match, backend))
                    report.swapped[name] = match.target_class.__name__
                bypassed.update(match.bypassed if match else ())
            except NotSwappableError as error:
                report.left[name] = str(error)
        for module, name in names.items():
            try:
                report.fused |= {
                    names[norm]: type(layer).__name__ for norm, layer in _fuse_activations(module, backend)
                }
            except NotSwappableError as error:
                report.left[name] = f"its activations are not fused, because {error}"
    return report


def _fuse_activations(module: Any, backend: str) -> list[tuple[nn.Module, nn.Module]]:
    """Swap `module` if it is a container with norms that can apply their activations, and return those pairs."""
    if isinstance(module, Replacement):
        return []
    if type(module).forward is nn.Sequential.forward:
        match, pairs = Match(FusedSequential, [], [[()]]), list(pairwise(module._modules.values()))
    elif (block_match := match_resnet_block(module)) is not None:
        match, pairs = block_match, [(norm, module.nonlinearity) for norm in (module.norm1, module.norm2)]
    else:
        return []
    pairs = [pair for pair in pairs if get_activation_options(*pair) is not None]
    if pairs:
        check_interface(module, match)
        settings = find_equivalent_settings(module, match, backend) if match.target_class is FusedResnetBlock else {}
        change_class(module, match.target_class, settings)
    return pairs
