"""The public norms: argument validation and backend selection."""

import math
from typing import Any

import torch
from torch import Tensor

from ..dispatch import BackendChoice, register_selector, select_backend
from ..launch import get_memory_format
from ..self_check import SelfCheckCase, register_cases
from ..validation import check_choice, check_feature_map, check_floating_point, check_positive_integer, check_tensor
from . import fallback, group_fallback, ops, reference

MAX_POSITIONAL_CHANNELS = 4096  # a program keeps all channels of a pixel in registers
MAX_PIXELS = 2**30  # pixel indices within a plane are 32-bit


def _select_norm_backend(
    operator: str, x: Tensor, eps: float, backend: str, norm: str | None = "instance", upsample: int = 1
) -> BackendChoice:
    if not eps >= 0:
        raise ValueError(f"{operator}: eps must be zero or more, not {eps}")
    reason = ""
    if norm == "positional" and x.shape[1] > MAX_POSITIONAL_CHANNELS:
        reason = f"the positional norm's kernels support at most {MAX_POSITIONAL_CHANNELS} channels"
    elif math.prod(x.shape[2:]) * upsample**2 > MAX_PIXELS:
        reason = f"the kernels support at most {MAX_PIXELS} pixels per plane"
    return select_backend(operator, backend, x.device, x.dtype, unsupported_reason=reason)


def _select_adain_backend(x: Tensor, gamma: Tensor, beta: Tensor, eps: float, backend: str) -> BackendChoice:
    check_feature_map("adain", "x", x)
    check_tensor("adain", "gamma", gamma, x.shape[:2], x)
    check_tensor("adain", "beta", beta, x.shape[:2], x)
    return _select_norm_backend("adain", x, eps, backend)


def _check_affine_parameters(operator: str, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> None:
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            is_per_sample = isinstance(parameter, Tensor) and parameter.ndim == 2
            check_tensor(operator, name, parameter, x.shape[:2] if is_per_sample else x.shape[1:2], x)


def _select_instance_norm_backend(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, backend: str
) -> BackendChoice:
    check_feature_map("instance_norm", "x", x)
    _check_affine_parameters("instance_norm", x, weight, bias)
    return _select_norm_backend("instance_norm", x, eps, backend)


def _select_group_norm_backend(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    eps: float,
    negative_slope: float,
    silu: bool,
    backend: str,
) -> BackendChoice:
    check_floating_point("group_norm", "x", x)
    if x.ndim < 2 or x.shape[1] == 0:
        raise ValueError(f"group_norm: x must have shape (N, C, ...) with at least one channel, not {tuple(x.shape)}")
    check_positive_integer("group_norm", "num_groups", num_groups)
    if x.shape[1] % num_groups:
        raise ValueError(f"group_norm: num_groups must divide the {x.shape[1]} channels, and {num_groups} does not")
    if silu and negative_slope != 1:
        raise ValueError(f"group_norm: negative_slope must be 1 if silu is true, not {negative_slope}")
    _check_affine_parameters("group_norm", x, weight, bias)
    for name, parameter in (("gamma", gamma), ("beta", beta)):
        if parameter is not None:
            check_tensor("group_norm", name, parameter, x.shape[:2], x)
    return _select_norm_backend("group_norm", x, eps, backend)


def _select_spade_backend(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    norm: str | None,
    eps: float,
    factor: int,
    upsample: int,
    packed: bool,
    backend: str,
) -> BackendChoice:
    check_feature_map("spade", "x", x)
    check_positive_integer("spade", "factor", factor)
    check_positive_integer("spade", "upsample", upsample)
    check_choice("spade", "norm", norm, (*reference.REDUCTION_DIMS, None))
    n, c, h, w = x.shape[0], x.shape[1], x.shape[2] * upsample, x.shape[3] * upsample
    if norm == "positional" and c == 1:
        raise ValueError("spade: x needs two channels or more, since the positional norm's variance is unbiased")
    if h % factor or w % factor:
        raise ValueError(f"spade: factor must divide the output size, {h}×{w}, and {factor} does not")
    if packed and beta is not None:
        raise ValueError("spade: beta must be None if packed is true, because gamma then holds both")
    shape = (n, 2 * c if packed else c, reference.get_reduced_size(h, factor), reference.get_reduced_size(w, factor))
    check_tensor("spade", "gamma", gamma, shape, x)
    if beta is not None:
        check_tensor("spade", "beta", beta, shape, x)
    return _select_norm_backend("spade", x, eps, backend, norm, upsample)


def run_backend(name: str, backend: str, x: Tensor, *args: Any) -> Tensor:
    """Call the function `name` of `reference`, `ops` or `fallback`, which share their signatures."""
    # The reference gives the smallest exported program, and a differentiable one.
    if x.numel() == 0 or (backend == "torch" and torch.compiler.is_exporting()):
        return getattr(reference, name)(x, *args)
    if backend == "triton":
        return getattr(ops, name)(x, *args)[0]
    return getattr(fallback, name)(x, *args).contiguous(memory_format=get_memory_format(x))


@register_selector(_select_adain_backend)
def adain(
    x: Tensor, gamma: Tensor, beta: Tensor, *, eps: float = 1e-5, negative_slope: float = 1.0, backend: str = "auto"
) -> Tensor:
    """`leaky_relu(instance_norm(x) * (1 + gamma) + beta, negative_slope)`.

    `x` is `(N, C, H, W)`; `gamma` and `beta` are `(N, C)`, of any floating-point dtype. The result has `x`'s dtype,
    under autocast too, and is channels-last if `x` is. Differentiable to any order.
    """
    backend = _select_adain_backend(x, gamma, beta, eps, backend).backend
    return run_backend("instance_norm_affine", backend, x, gamma, beta, 1.0, eps, negative_slope)


@register_selector(_select_instance_norm_backend)
def instance_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    negative_slope: float = 1.0,
    backend: str = "auto",
) -> Tensor:
    """`leaky_relu((x - mean) / sqrt(variance + eps) * weight + bias, negative_slope)`, with each plane's statistics.

    `x` is `(N, C, H, W)`; `weight` and `bias` are `(C,)` or `(N, C)`, of any floating-point dtype. The variance is
    biased. The result has `x`'s dtype, under autocast too, and is channels-last if `x` is. Differentiable to any order.
    """
    backend = _select_instance_norm_backend(x, weight, bias, eps, backend).backend
    return run_backend("instance_norm_affine", backend, x, weight, bias, 0.0, eps, negative_slope)


@register_selector(_select_group_norm_backend)
def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    eps: float = 1e-5,
    negative_slope: float = 1.0,
    silu: bool = False,
    backend: str = "auto",
) -> Tensor:
    """`activation(F.group_norm(x, num_groups, weight, bias, eps) * (1 + gamma) + beta)`.

    The activation is SiLU if `silu` is true, and otherwise a leaky ReLU with `negative_slope`. `x` is `(N, C, ...)`.
    `weight` and `bias` are `(C,)` or `(N, C)`, and `gamma` and `beta` are `(N, C)`, of any floating-point dtype.

    The result has `x`'s dtype, under autocast too. It is channels-last if `x` is a channels-last image or volume, and
    otherwise contiguous. Differentiable to any order.
    """
    choice = _select_group_norm_backend(x, num_groups, weight, bias, gamma, beta, eps, negative_slope, silu, backend)
    if gamma is not None:  # folded into per-sample parameters, which autograd differentiates
        scale = 1 + reference.upcast_to_fp32(gamma)
        weight, bias = scale if weight is None else weight * scale, None if bias is None else bias * scale
    if beta is not None:
        bias = beta if bias is None else reference.upcast_to_fp32(bias) + beta
    image = x
    if x.ndim != 4:
        image = x.flatten(2, 3) if x.ndim == 5 else x.contiguous().view(*x.shape[:2], 1, math.prod(x.shape[2:]))
    args = image, weight, bias, x.shape[1] // num_groups, eps, negative_slope, silu
    if x.numel() == 0:
        y = reference.group_norm(*args)
    else:
        y = ops.group_norm(*args)[0] if choice.backend == "triton" else group_fallback.group_norm(*args)
    return y if x.ndim == 4 else y.view(x.shape)


@register_selector(_select_spade_backend)
def spade(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor | None,
    *,
    norm: str | None = "positional",
    eps: float = 1e-5,
    negative_slope: float = 1.0,
    factor: int = 1,
    upsample: int = 1,
    packed: bool = False,
    backend: str = "auto",
) -> Tensor:
    """`leaky_relu(norm(x) * (1 + gamma) + beta, negative_slope)`, with `gamma` and `beta` per pixel.

    `x`, `gamma` and `beta` are `(N, C, H, W)`; `beta` may be `None`. `norm` is `"positional"` (over channels, unbiased
    variance), `"instance"`, `"batch"` (this batch's statistics) or `None`, for an `x` that is already normalized.

    With `factor`, `gamma` and `beta` are on the reduced grid that `spade_modulation` returns for that factor. With
    `upsample`, `x` is that many times smaller than the result and is read with nearest-neighbor upsampling. With
    `packed`, `gamma` is `cat([gamma, beta], 1)` and `beta` is `None`, so that backward writes one gradient tensor.

    The result has `x`'s dtype, under autocast too, and is channels-last if `x` is. Differentiable to any order.
    """
    backend = _select_spade_backend(x, gamma, beta, norm, eps, factor, upsample, packed, backend).backend
    return run_backend("spade_norm", backend, x, gamma, beta, norm, eps, negative_slope, factor, upsample)


register_cases(
    SelfCheckCase(adain, {"x": (2, 24, 8, 8), "gamma": (2, 24), "beta": (2, 24)}, {"negative_slope": 0.2}),
    SelfCheckCase(adain, {"x": (1, 64, 36, 32), "gamma": (1, 64), "beta": (1, 64)}, channels_last=True),
    SelfCheckCase(instance_norm, {"x": (2, 32, 8, 8), "weight": (32,), "bias": (32,)}, {"negative_slope": 0.2}, True),
    SelfCheckCase(instance_norm, {"x": (1, 2, 144, 128)}),
    SelfCheckCase(
        group_norm,
        {"x": (2, 40, 8, 8), "weight": (40,), "bias": (40,), "gamma": (2, 40), "beta": (2, 40)},
        {"num_groups": 4, "silu": True},
        True,
    ),
    SelfCheckCase(group_norm, {"x": (1, 2, 144, 128)}, {"num_groups": 1}),
    SelfCheckCase(
        spade,
        {"x": (1, 16, 8, 8), "gamma": (1, 32, 10, 10)},
        {"beta": None, "packed": True, "factor": 8, "upsample": 2},
        True,
    ),
    SelfCheckCase(spade, dict.fromkeys(("x", "gamma", "beta"), (2, 8, 8, 8)), {"norm": "batch", "negative_slope": 0.2}),
)
