"""The public convolutions. Each validates its arguments and selects a backend."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import library_conv
from ..dispatch import BackendChoice, get_autocast_dtype, is_transformed, register_selector, select_backend
from ..self_check import SelfCheckCase, register_cases
from ..validation import check_choice, check_feature_map, check_floating_point, check_tensor
from . import autograd, fallback, ops, reference
from .autograd import to_channels_last
from .routes import MAX_ROW_CHANNELS
from .specs import Activation, ConvInputs, ConvOptions, get_geometry, get_output_size

MAX_SAMPLE_NUMEL = 2**30  # indices within one sample are 32-bit, and padding must fit too


class ConvResult(NamedTuple):
    """The result of `fused_conv2d` with `return_statistics` or `return_skip`."""

    output: Tensor
    statistics: Tensor | None
    skip: Tensor | None


def _check_conv(operator: str, x: Tensor, weight: Tensor, bias: Tensor | None, options: ConvOptions) -> None:
    check_feature_map(operator, "x", x)
    shape = check_floating_point(operator, "weight", weight).shape
    check_choice(operator, "padding_mode", options.padding_mode, ("zeros", "reflect"))
    check_choice(operator, "resample", options.resample, (None, "down", "up"))
    check_choice(operator, "stride", options.stride, (1, 2))
    size = shape[-1] if operator == "fused_conv2d" and options.resample is None and shape else 3
    check_tensor(operator, "weight", weight, (*shape[:1], x.shape[1], size, size), x)
    if bias is not None:
        check_tensor(operator, "bias", bias, shape[:1], x)
    if options.resample is not None and (options.stride != 1 or options.padding_mode != "zeros"):
        raise ValueError(f"{operator}: resample requires stride=1 and padding_mode='zeros'")
    min_size = max(2 - size % 2, 1 + (options.resample == "down"))
    min_size = max(min_size, (size + 1) // 2 if options.padding_mode == "reflect" else 1)
    if min(x.shape[2], x.shape[3]) < min_size:
        raise ValueError(f"{operator}: x must be at least {min_size}×{min_size}, not of shape {tuple(x.shape)}")


def _check_activation(operator: str, x: Tensor, slope: Any, statistics: Tensor | None, eps: float) -> None:
    if isinstance(slope, Tensor):
        check_tensor(operator, "negative_slope", slope, (1,), x)
    if statistics is not None:
        check_tensor(operator, "statistics", statistics, (x.shape[0], 2, x.shape[1]), x)
    if not eps >= 0:
        raise ValueError(f"{operator}: eps must be zero or more, not {eps}")


def _check_affine(operator: str, x: Tensor, scale: Tensor | None, shift: Tensor | None) -> None:
    for name, parameter in (("scale", scale), ("shift", shift)):
        if parameter is not None:
            is_shared = check_floating_point(operator, name, parameter).ndim == 1
            check_tensor(operator, name, parameter, x.shape[1:2] if is_shared else x.shape[:2], x)


def _select_conv_backend(x: Tensor, sample_numel: int, backend: str) -> BackendChoice:
    """All functions of this package share their kernels, and so the self-check result of `fused_conv2d`."""
    reason = f"the kernels support at most {MAX_SAMPLE_NUMEL} elements per sample" * (sample_numel > MAX_SAMPLE_NUMEL)
    dtype = get_autocast_dtype(x)
    # A GPU on which `tl.dot` is slow runs cuDNN between the Triton passes, so only the interpreter needs it.
    return select_backend("fused_conv2d", backend, x.device, dtype, uses_dot=not x.is_cuda, unsupported_reason=reason)


def _select_fused_conv2d_backend(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    negative_slope: float | Tensor | None,
    residual: Tensor | None,
    residual_weight: Tensor | None,
    padding_mode: str,
    norm: str | None,
    eps: float,
    statistics: Tensor | None,
    stride: int,
    resample: str | None,
    output_slope: float | None,
    backend: str,
) -> BackendChoice:
    operator, options = "fused_conv2d", ConvOptions(padding_mode=padding_mode, stride=stride, resample=resample)
    _check_conv(operator, x, weight, bias, options)
    _check_activation(operator, x, negative_slope, statistics, eps)
    check_choice(operator, "norm", norm, (None, "instance", "adain"))
    _check_affine(operator, x, scale, shift)
    height, width = get_output_size(x, weight, options)
    if residual is not None:
        shape = check_floating_point(operator, "residual", residual).shape
        factor = 2 if [2 * length for length in shape[2:]] == [height, width] else 1
        channels = len(weight) if residual_weight is None or len(shape) < 2 else shape[1]
        check_tensor(operator, "residual", residual, (x.shape[0], channels, height // factor, width // factor), x)
    if residual_weight is not None:
        shape = check_floating_point(operator, "residual", residual).shape
        check_tensor(operator, "residual_weight", residual_weight, (len(weight), shape[1], 1, 1), x)
    if output_slope is not None and not output_slope >= 0:
        raise ValueError(f"{operator}: output_slope must be zero or more, not {output_slope}")
    return _select_conv_backend(x, max(x.shape[1] * x.shape[2] * x.shape[3], len(weight) * height * width), backend)


@register_selector(_select_fused_conv2d_backend)
def fused_conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    negative_slope: float | Tensor | None = None,
    residual: Tensor | None = None,
    output_scale: float = 1.0,
    padding_mode: str = "zeros",
    norm: str | None = None,
    eps: float = 1e-5,
    statistics: Tensor | None = None,
    stride: int = 1,
    resample: str | None = None,
    residual_scale: float | None = None,
    residual_weight: Tensor | None = None,
    output_slope: float | None = None,
    return_statistics: bool = False,
    return_skip: bool = False,
    backend: str = "auto",
) -> Any:
    """`(conv2d(pad(leaky_relu(x * scale + shift)), weight, bias) + residual) * output_scale`.

    `x` is `(N, C, H, W)` and `weight` is `(K, C, k, k)`. `scale` and `shift` are `(N, C)` or `(C,)`. `negative_slope`
    may be a learned tensor of shape `(1,)`. The padding is `(k - 1) // 2`, by `"zeros"` or `"reflect"`. A `residual`
    of half the output's size is upsampled by nearest neighbors.

    - `norm="instance"` normalizes `x` before `scale` and `shift`, and `norm="adain"` also uses `1 + scale`. Pass the
      `statistics` that the call which produced `x` returned, with the same `eps`, to save a pass over `x`.
    - `resample="down"` averages the convolution's output over 2×2 cells, and `"up"` upsamples its input by two.
    - `residual_scale` replaces `output_scale` for the residual, and `output_slope` appends a leaky ReLU.
    - `residual_weight`, of shape `(K, R, 1, 1)`, is a 1×1 convolution of a `residual` with `R` channels.
    - With `return_statistics` or `return_skip`, the result is a `ConvResult`. Its `statistics` are None on the PyTorch
      backend. Its `skip` is `x`, averaged over 2×2 cells if `resample="down"`, for a shortcut whose gradient is then
      added without a separate pass.

    The result has the dtype of `x` or of autocast, and is channels-last if `x` or `weight` is. Differentiable to any
    order.
    """
    tensors = x, weight, bias, scale, shift, negative_slope, residual, residual_weight
    choice = _select_fused_conv2d_backend(
        *tensors, padding_mode, norm, eps, statistics, stride, resample, output_slope, backend
    )
    slope_tensor, slope = _split_slope(negative_slope)
    residual_scale = float(output_scale if residual_scale is None else residual_scale)
    output_slope = None if output_slope is None else float(output_slope)
    options = ConvOptions(
        slope, float(output_scale), padding_mode, norm, eps, stride, resample, residual_scale, output_slope
    )
    x = x.to(get_autocast_dtype(x))
    if residual is not None and residual_weight is not None:
        residual = residual.to(x.dtype)
        is_foldable = choice.backend == "triton" and residual.shape == x.shape and weight.shape[-1] % 2 and stride == 1
        if not is_foldable or resample or residual_scale != output_scale or x.shape[1] > MAX_ROW_CHANNELS:
            residual = fused_conv2d(residual, residual_weight, output_scale=residual_scale, backend=backend)
            options, residual_weight = options._replace(residual_scale=1.0), None  # passes its gradient on unchanged
    inputs = ConvInputs(x, weight, bias, scale, shift, slope_tensor, None, residual, residual_weight)
    result = _run(inputs, statistics, options, return_statistics, return_skip, choice.backend)
    return result if return_statistics or return_skip else result.output


def _select_residual_norm_backend(
    x: Tensor,
    residual: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    negative_slope: float | Tensor,
    eps: float,
    statistics: Tensor | None,
    backend: str,
) -> BackendChoice:
    check_feature_map("residual_instance_norm", "x", x)
    check_tensor("residual_instance_norm", "residual", residual, x.shape, x)
    _check_affine("residual_instance_norm", x, scale, shift)
    _check_activation("residual_instance_norm", x, negative_slope, statistics, eps)
    return _select_conv_backend(x, x.shape[1] * x.shape[2] * x.shape[3], backend)


@register_selector(_select_residual_norm_backend)
def residual_instance_norm(
    x: Tensor,
    residual: Tensor,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    negative_slope: float | Tensor = 1.0,
    eps: float = 1e-5,
    statistics: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """`leaky_relu(instance_norm(x) * scale + shift + residual, negative_slope)`, a residual block's end, in one pass.

    `scale`, `shift`, `negative_slope` and `statistics` are as in `fused_conv2d`. The result has the dtype of `x`, and
    is channels-last if `x` is. Differentiable to any order.
    """
    choice = _select_residual_norm_backend(x, residual, scale, shift, negative_slope, eps, statistics, backend)
    slope_tensor, slope = _split_slope(negative_slope)
    inputs = ConvInputs(x, scale=scale, shift=shift, slope=slope_tensor, addend=residual.to(x.dtype))
    return _run(inputs, statistics, ConvOptions(slope, norm="instance", eps=eps), False, False, choice.backend).output


def _split_slope(slope: float | Tensor | None) -> tuple[Tensor | None, float | None]:
    return (slope, None) if isinstance(slope, Tensor) else (None, None if slope in (None, 1) else float(slope))


def _infer_memory_format(*tensors: Tensor | None) -> torch.memory_format:
    """Follow `conv2d`, whose output is channels-last if `x` or `weight` is, even with one channel or one pixel."""
    is_channels_last = any(x is not None and x.stride(1) == 1 and x.stride(2) > 1 for x in tensors)
    return torch.channels_last if is_channels_last else torch.contiguous_format


def _run(
    inputs: ConvInputs,
    statistics: Tensor | None,
    options: ConvOptions,
    return_statistics: bool,
    return_skip: bool,
    backend: str,
) -> ConvResult:
    x, weight, bias, scale, shift, slope, addend, residual, residual_weight = inputs
    is_empty, memory_format = x.numel() == 0, _infer_memory_format(x, weight)
    # An export keeps only standard operators, which are differentiable. PyTorch 2.11 also reports one under Dynamo.
    if backend == "torch" or is_empty or (torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()):
        needs_formula = is_empty or options.output_scale == 0 or residual_weight is not None
        output = (reference if needs_formula else fallback).fused_conv2d(inputs, options)
        if not torch.compiler.is_exporting() and not is_transformed():  # `vmap` has no channels-last format
            output = output.contiguous(memory_format=memory_format)
        return ConvResult(output, None, reference.compute_skip(x, options) if return_skip else None)
    dense = to_channels_last(x)
    addend, residual = (None if each is None else to_channels_last(each) for each in (addend, residual))
    if options.norm is None:
        statistics = None
    elif statistics is None:
        statistics = autograd.compute_statistics(dense, options.eps)
    bias = None if bias is None else bias.contiguous()
    tensors = dense, weight, bias, scale, shift, slope, addend, residual, residual_weight
    statistics = None if statistics is None else statistics.float().contiguous()
    fuses_skip = return_skip and dense is x  # the skip tensor of a copy would have another layout than `x`
    output, statistics, skip = autograd.FusedConv.apply(*tensors, statistics, options, return_statistics, fuses_skip)
    if return_skip and not fuses_skip:
        skip = reference.compute_skip(x, options)
    return ConvResult(output.contiguous(memory_format=memory_format), statistics, skip)


def _check_gradient(operator: str, grad: Tensor, x: Tensor, weight: Tensor, options: ConvOptions) -> None:
    _check_conv("fused_conv2d", x, weight, None, options)
    check_choice(operator, "resample", options.resample, (None, "down"))
    if weight.shape[-1] % 2 == 0 or (options.resample and (x.shape[2] % 2 or x.shape[3] % 2)):
        raise ValueError(f"{operator}: the kernel size must be odd and a downsampled x even, not {tuple(x.shape)}")
    check_tensor(operator, "grad", grad, (len(x), len(weight), *get_output_size(x, weight, options)), x)


@torch.no_grad()
def fused_conv2d_input(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    *,
    negative_slope: float | None = None,
    output_scale: float = 1.0,
    resample: str | None = None,
    skip_grad: Tensor | None = None,
) -> Tensor:
    """The gradient of a zero-padded `fused_conv2d` for `x`, like `torch.nn.grad.conv2d_input`. Not differentiable.

    `grad` and `skip_grad` are the gradients of the output and of `ConvResult.skip`. `resample` is None or `"down"`.
    """
    options = ConvOptions(negative_slope, float(output_scale), resample=resample)
    _check_gradient("fused_conv2d_input", grad, x, weight, options)
    if skip_grad is not None:
        check_tensor("fused_conv2d_input", "skip_grad", skip_grad, (*x.shape[:2], *grad.shape[2:]), x)
    if _select_conv_backend(x, max(x[0].numel(), grad[0].numel()), "auto").backend == "torch":
        result = fallback.compute_input_gradient(grad, x, weight, options, skip_grad)
    else:
        tensors = to_channels_last(grad), to_channels_last(x), autograd.prepare_filter(weight, options, grad.dtype)
        skip_grad = None if skip_grad is None else to_channels_last(skip_grad)
        geometry, activation = get_geometry(weight, options), Activation(slope=negative_slope)
        result = autograd.compute_input_gradient(*tensors, geometry, options, activation, skip_grad)[0]
    return result.contiguous(memory_format=_infer_memory_format(x, weight))


@torch.no_grad()
def fused_conv2d_weight(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    *,
    output_scale: float = 1.0,
    resample: str | None = None,
    bias_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The gradients of a zero-padded `fused_conv2d` without an activation for `weight` and the bias.

    The bias's gradient is the sum over the samples with the `(N,)` `bias_weights`, or None without them. Neither result
    is differentiable.
    """
    options, needs_bias = ConvOptions(None, float(output_scale), resample=resample), bias_weights is not None
    _check_gradient("fused_conv2d_weight", grad, x, weight, options)
    if needs_bias:
        check_tensor("fused_conv2d_weight", "bias_weights", bias_weights, x.shape[:1], x)
    if _select_conv_backend(x, max(x[0].numel(), grad[0].numel()), "auto").backend == "torch":
        bias_grad = None if bias_weights is None else fallback.compute_bias_gradient(grad, bias_weights * output_scale)
        return fallback.compute_weight_gradient(grad, x, weight, options), bias_grad
    maps = to_channels_last(grad), to_channels_last(x.to(grad.dtype))
    bias_weights = None if bias_weights is None else bias_weights.contiguous()
    gradients = autograd.compute_weight_gradient(*maps, weight, options, Activation(), needs_bias, bias_weights)
    return gradients[0], gradients[1] if needs_bias else None


def _select_tangent_backend(
    x: Tensor, tangent: Tensor, sample_weights: Tensor, tangent_weight: Tensor, backend: str
) -> BackendChoice:
    operator = "leaky_relu_tangent"
    check_feature_map(operator, "x", x)
    check_tensor(operator, "tangent", tangent, (min(len(tangent), len(x)), *x.shape[1:]), x)
    check_tensor(operator, "sample_weights", sample_weights, x.shape[:1], x)
    check_tensor(operator, "tangent_weight", tangent_weight, (), x)
    return _select_conv_backend(x, x.shape[1:].numel(), backend)


@register_selector(_select_tangent_backend)
@torch.no_grad()
def leaky_relu_tangent(
    x: Tensor,
    tangent: Tensor,
    sample_weights: Tensor,
    tangent_weight: Tensor,
    negative_slope: float,
    *,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Propagate `tangent` through a leaky ReLU at `x`, and combine the result with the activation. Not differentiable.

    `tangent` belongs to the first `len(tangent)` samples of `x`, and is zero for the rest. With `t` the propagated
    tangent, returns `t` and `sample_weights * leaky_relu(x) + tangent_weight * t`, which is rounded only once.
    `sample_weights` is `(N,)` and `tangent_weight` a scalar. A gradient penalty needs both results at every layer.
    """
    if _select_tangent_backend(x, tangent, sample_weights, tangent_weight, backend).backend == "torch":
        activated, combined = fallback.leaky_relu_tangent(x, tangent, sample_weights, tangent_weight, negative_slope)
    else:
        maps = to_channels_last(x), to_channels_last(tangent)
        activated, combined = ops.leaky_relu_tangent(*maps, sample_weights, tangent_weight, float(negative_slope))
    memory_format = _infer_memory_format(x)
    activated = tangent if negative_slope == 1 else activated.contiguous(memory_format=memory_format)
    return activated, combined.contiguous(memory_format=memory_format)


def upsample_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Nearest-neighbor upsampling by two, then a zero-padded 3×3 convolution, as one transposed convolution.

    `x` is `(N, C, H, W)`, `weight` `(K, C, 3, 3)` and `bias` `(K,)`. The result is `(N, K, 2H, 2W)`, in the dtype of
    `x` or of autocast, and channels-last if `x` is. Differentiable to any order.
    """
    _check_conv("upsample_conv2d", x, weight, bias, ConvOptions(resample="up"))
    return fallback.upsample_conv2d(x, weight, bias)


def conv2d_avgpool(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A zero-padded 3×3 convolution, then a 2×2 average, as one strided convolution.

    `x` is `(N, C, H, W)`, `weight` `(K, C, 3, 3)` and `bias` `(K,)`. The result is `(N, K, H // 2, W // 2)`, in the
    dtype of `x` or of autocast, and channels-last if `x` is. Differentiable to any order.
    """
    _check_conv("conv2d_avgpool", x, weight, bias, ConvOptions(resample="down"))
    return fallback.conv2d_avgpool(x, weight, bias)


def reflect_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`conv2d(pad(x, 1, mode="reflect"), weight, bias)` for a 3×3 `weight`, without a padded copy of a large `x`.

    The result follows autocast like `conv2d`, and is channels-last if `x` is. Differentiable to any order.
    """
    _check_conv("reflect_conv2d", x, weight, bias, ConvOptions(padding_mode="reflect"))
    x, weight = x.to(get_autocast_dtype(x)), weight.to(get_autocast_dtype(weight))
    return library_conv.reflect_conv2d(x, weight, None if bias is None else bias.to(get_autocast_dtype(bias)))


_SHAPES = {"x": (2, 16, 12, 10), "weight": (32, 16, 3, 3), "bias": (32,), "scale": (2, 16), "shift": (2, 16)}
_TANGENT_SHAPES = {"x": (3, 16, 12, 14), "tangent": (2, 16, 12, 14), "sample_weights": (3,), "tangent_weight": ()}
for _shapes, _options in (
    (_SHAPES, {"norm": "adain", "negative_slope": 0.2, "resample": "down"}),
    (_SHAPES | {"residual": (2, 32, 6, 5)}, {"padding_mode": "reflect"}),
    (_SHAPES | {"residual": (2, 16, 12, 10), "residual_weight": (32, 16, 1, 1)}, {"padding_mode": "reflect"}),
    ({"x": (1, 80, 12, 10), "weight": (80, 80, 3, 3), "bias": (80,)}, {"negative_slope": 0.2}),
):
    # Candidate 0 is cuDNN between Triton passes, and candidate 1 the Triton kernel for the layer's width.
    register_cases(SelfCheckCase(fused_conv2d, _shapes, _options, True, candidate_indices=(0, 1)))
register_cases(
    SelfCheckCase(
        leaky_relu_tangent,
        _TANGENT_SHAPES,
        {"negative_slope": 0.2},
        True,
        operator="fused_conv2d",
        is_differentiable=False,
    )
)
