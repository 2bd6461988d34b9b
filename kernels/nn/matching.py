"""Recognizes the modules that `swap` can replace, and the norm and attention layers that it cannot."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .blocks import FusedResnetBlock, FusedSequential
from .contextual import ContextualLoss
from .fingerprints import has_same_operations
from .known_forwards import apply_positional_norm
from .norms import AdaIN, AdaptiveInstanceNorm2d, GroupNorm, InstanceNorm2d
from .spade import SPADE
from .subclassing import Replacement, SwappedModule, find_unknown_method, is_library_method
from .swin import TIMM_ATTENTION_CLASSES, TimmSwinAttention, TorchvisionSwinAttention

LAYER_NAME_PATTERNS = {
    "attention": re.compile(r"(?i:attention|attn)|MH?SA"),
    "norm": re.compile(r"(?<!Weight)(?<!Spectral)Norm(?!al(?!iz))|(?i:adain|adaln|spade)|LRN|GRN"),
}
QUERY_PROJECTIONS = ("qkv", "to_qkv", "to_q", "q_proj")


@dataclass(frozen=True)
class Match:
    """A candidate replacement for a module, and how to compare the two."""

    target_class: type[Replacement]
    settings: dict[str, Any]  # values of the attributes that `target_class` reads
    input_shapes: Sequence[Sequence[tuple[int, ...]]]  # shapes of the arguments on which to compare
    bypassed: Sequence[nn.Module] = ()  # children whose forward would no longer run
    call: Callable[..., Tensor] = lambda module, *inputs: module(*inputs)
    substitutes: Mapping[nn.Module, nn.Module] = field(default_factory=dict)  # cheaper children for the comparison
    dtypes: Sequence[torch.dtype] = (torch.float64,)  # the first one that the original accepts is compared


class NotSwappableError(Exception):
    """A candidate module cannot be swapped. The message is the reason."""


def _has_attributes(module: object, *names: str) -> bool:
    return all(hasattr(module, name) for name in names)


def _check_known_code(module: nn.Module, replacement: type[Replacement]) -> None:
    original = module.original_class if isinstance(module, SwappedModule) else type(module)
    if name := find_unknown_method(replacement, original):
        raise NotSwappableError(f"{original.__name__}.{name} is not code that {replacement.__name__} reproduces")


def match_layer(module: Any) -> Match | None:
    """Return the replacement for a module of a supported layout. Raises `NotSwappableError` if its code is unknown."""
    name = type(module).__name__.lower()
    if isinstance(module, nn.InstanceNorm2d):
        _check_known_code(module, InstanceNorm2d)
        if module.track_running_stats:
            raise NotSwappableError("it tracks running statistics, which the kernels do not speed up")
        return Match(InstanceNorm2d, {"negative_slope": 1.0}, [[(2, module.num_features, 5, 4)]])
    if isinstance(module, nn.GroupNorm):  # diffusion models' subclasses often cast their input to float32
        _check_known_code(module, GroupNorm)
        settings, shape = {"negative_slope": 1.0, "silu": False}, (2, module.num_channels, 5, 4)
        return Match(GroupNorm, settings, [[shape]], dtypes=(torch.float64, torch.float32))
    if _has_attributes(module, "mlp_shared", "mlp_gamma", "mlp_beta"):
        return _match_spade(module)
    if "adain" in name and isinstance(getattr(module, "fc", None), nn.Linear):
        _check_known_code(module, AdaIN)
        call = [(2, module.fc.out_features // 2, 5, 4), (2, module.fc.in_features)]
        return Match(AdaIN, {"eps": module.norm.eps, "negative_slope": 1.0}, [call], [module.norm])
    if name == "adaptiveinstancenorm2d" and _has_attributes(module, "num_features", "eps", "weight", "bias"):
        _check_known_code(module, AdaptiveInstanceNorm2d)
        shapes = [(2, module.num_features, 5, 4), *[(2 * module.num_features,)] * 2]
        return Match(AdaptiveInstanceNorm2d, {"negative_slope": 1.0}, [shapes], call=_call_with_assigned_parameters)
    if name.startswith("contextualloss"):
        _check_known_code(module, ContextualLoss)
        options = {"variant": "cocosnet", "bandwidth": 0.1, "reduction": "none"}
        return Match(ContextualLoss, options, [[(2, 8, 5, 4)] * 2])
    if name in ("adain", "spade"):
        raise NotSwappableError("its layers are not those of StarGAN v2's AdaIN or of NVlabs' or CoCosNet's SPADE")
    return _match_swin(module) if _has_attributes(module, "window_size", "shift_size") else None


def _call_with_assigned_parameters(module: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    module.weight, module.bias = weight, bias
    return module(x)


def _match_spade(module: Any) -> Match:
    _check_known_code(module, SPADE)
    shared = list(module.mlp_shared) if isinstance(module.mlp_shared, nn.Sequential) else []
    convs: list[Any] = [*shared[-2:-1], module.mlp_gamma, module.mlp_beta]
    if len(convs) != 3 or any(type(conv) is not nn.Conv2d or conv.bias is None for conv in convs):
        raise NotSwappableError("its three convolutions are not plain, biased Conv2d layers")
    norm, bypassed = module.param_free_norm, [*module.mlp_shared.modules(), *convs]
    padding_mode = "reflect" if len(shared) == 3 or convs[0].padding_mode == "reflect" else "zeros"
    # Any other norm is still called.
    settings: dict[str, Any] = {"fused_norm": None, "eps": 1e-5, "padding_mode": padding_mode, "negative_slope": 1.0}
    if type(norm) is nn.InstanceNorm2d and not (norm.affine or norm.track_running_stats):
        settings |= {"fused_norm": "instance", "eps": norm.eps}
        bypassed.append(norm)
    elif has_same_operations(norm, apply_positional_norm):
        settings |= {"fused_norm": "positional", "eps": norm.__defaults__[0], "bypassed_function": norm}
    x, labels = (2, convs[1].out_channels, 8, 8), convs[0].in_channels
    return Match(SPADE, settings, [[x, (2, labels, 2, 2)], [x, (2, labels, 13, 19)]], bypassed)


def _match_swin(module: Any) -> Match | None:
    if _has_attributes(module, "get_relative_position_bias", "qkv", "proj", "attention_dropout", "dropout"):
        _check_known_code(module, TorchvisionSwinAttention)
        (h, w), channels = module.window_size, module.qkv.in_features
        return Match(TorchvisionSwinAttention, {}, [[(1, h + 1, 2 * w, channels)], [(1, h, w + 1, channels)]])
    if _has_attributes(module, "_attn", "attn", "dim", "input_resolution") and hasattr(module.attn, "qkv"):
        _check_known_code(module, TimmSwinAttention)
        if not is_library_method(forward := type(module.attn).forward, TIMM_ATTENTION_CLASSES):
            raise NotSwappableError("the forward of its attn is not that of timm's WindowAttention")
        unused = {child: nn.Identity() for child in module.children() if child is not module.attn}
        settings, shapes = {"bypassed_function": forward}, [[(1, *module.input_resolution, module.dim)]]
        return Match(TimmSwinAttention, settings, shapes, [module.attn], lambda block, x: block._attn(x), unused)
    return None


def match_sequential(module: nn.Sequential) -> Match:
    _check_known_code(module, FusedSequential)
    return Match(FusedSequential, {}, [[()]])


def match_resnet_block(module: Any) -> Match | None:
    """Match diffusers' `ResnetBlock2D`, if `swap` has replaced its norms."""
    layers = "norm1", "norm2", "conv1", "conv2", "conv_shortcut", "nonlinearity", "time_emb_proj"
    if not _has_attributes(module, *layers, "upsample", "downsample", "time_embedding_norm"):
        return None
    if not (isinstance(module.norm1, GroupNorm) and isinstance(module.norm2, GroupNorm)):
        return None
    _check_known_code(module, FusedResnetBlock)
    if module.upsample is not None or module.downsample is not None:
        raise NotSwappableError("the block resamples its input")
    channels, hidden = module.norm1.num_channels, module.norm2.num_channels
    sizes = {module.conv1: (channels, hidden), module.conv2: (hidden, channels), module.conv_shortcut: (channels,) * 2}
    substitutes: dict[nn.Module, nn.Module] = {
        conv: nn.Conv2d(*size, 1) for conv, size in sizes.items() if conv is not None
    }
    shapes: list[tuple[int, ...]] = [(2, channels, 3, 2)]
    if module.time_emb_proj is not None:
        shapes.append((2, module.time_emb_proj.in_features))
    return Match(FusedResnetBlock, {}, [shapes], (), lambda block, x, temb=None: block(x, temb), substitutes)


def _get_layer_kinds(module: nn.Module) -> set[str]:
    if isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        return set()
    names = " ".join(cls.__name__ for cls in type(module).__mro__)
    kinds = {kind for kind, pattern in LAYER_NAME_PATTERNS.items() if pattern.search(names)}
    return kinds | {"attention"} if any(name in module._modules for name in QUERY_PROJECTIONS) else kinds


def get_unsupported_reason(module: nn.Module) -> str:
    """Return why a norm or attention layer has no replacement, or an empty string for any other module.

    Layers are recognized by their classes' names. A module that contains a layer of its own kind is only a container.
    """
    kinds = _get_layer_kinds(module)
    if kinds:
        kinds -= {kind for child in module.modules() if child is not module for kind in _get_layer_kinds(child)}
    name = type(module).__name__
    if "attention" in kinds:
        return f"{name} is not timm's or torchvision's Swin attention"
    return f"there is no fused kernel for {name}" if kinds else ""
