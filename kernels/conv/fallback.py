"""The PyTorch backend: library convolutions between separate elementwise passes, with the tuning that a CPU needs."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..compilation import mark_region
from ..launch import get_memory_format
from ..library_conv import conv2d, conv2d_weight, conv_transpose2d, reflect_conv2d, reflection_pad
from ..norm.functional import run_backend
from . import reference
from .specs import MIN_CHANNELS_FOR_BOX_PASS, ConvInputs, ConvOptions

mark_cpu_region = partial(mark_region, devices=("cpu",))


def fused_conv2d(inputs: ConvInputs, options: ConvOptions) -> Tensor:
    x, weight, bias, scale, shift, slope, addend, residual, _ = inputs
    activate = _activate if options.norm is None else _activate_in_region
    x = activate(x, scale, shift, slope, addend, options.norm, options.eps, options.negative_slope)
    if weight is None:
        return x

    if options.output_scale != 1 and weight[0].numel() < x.shape[2] * x.shape[3]:  # cheaper than scaling the output
        weight, bias = weight * options.output_scale, None if bias is None else bias * options.output_scale
        options = options._replace(output_scale=1.0)
    y = _convolve(x, weight, None if bias is None else bias.to(x.dtype), options)
    if residual is not None and residual.shape != y.shape:
        y = _add_upsampled(y, residual, options.output_scale, options.residual_scale)
    elif residual is not None and options.residual_scale == options.output_scale:
        y = _scale_in_place(y.add_(residual), options.output_scale)
    else:
        y = _scale_in_place(y, options.output_scale)
        y = y if residual is None else y.add_(residual, alpha=options.residual_scale)
    if options.output_slope is None:
        return y
    return y.relu_() if options.output_slope == 0 else F.leaky_relu(y, options.output_slope, inplace=True)


def compute_input_gradient(
    grad: Tensor, x: Tensor, weight: Tensor, options: ConvOptions, skip_grad: Tensor | None
) -> Tensor:
    if options.output_scale != 1:
        scale = options.output_scale
        weight, grad = (weight * scale, grad) if weight.numel() < grad.numel() else (weight, grad * scale)
    if options.resample == "down":
        grad = _transpose_downsampling(grad, weight)
    else:
        grad = conv_transpose2d(grad, weight.to(grad.dtype), padding=weight.shape[-1] // 2)
    if skip_grad is not None and options.resample == "down":
        return _add_pooled_skip_gradient(grad, x, skip_grad, options.negative_slope)
    grad = _backpropagate_leaky_relu(grad, x, options.negative_slope)
    return grad if skip_grad is None else grad.add_(skip_grad)


def compute_weight_gradient(grad: Tensor, x: Tensor, weight: Tensor, options: ConvOptions) -> Tensor:
    if options.resample is None:
        result = conv2d_weight(x, weight.shape, grad, padding=weight.shape[-1] // 2)
    elif x.shape[1] >= MIN_CHANNELS_FOR_BOX_PASS:
        result = conv2d_weight(_apply_box(x), weight.shape, grad, stride=2)
    else:
        result = _apply_box_adjoint(conv2d_weight(x, (*weight.shape[:2], 4, 4), grad, stride=2, padding=1))
    return _scale_in_place(result.to(weight.dtype), options.output_scale)


@mark_cpu_region
def compute_bias_gradient(grad: Tensor, sample_weights: Tensor) -> Tensor:
    # Rows are reduced first, which a compiler does in one sweep over a channels-last map.
    return sample_weights @ grad.sum(3, dtype=sample_weights.dtype).sum(2)


@mark_cpu_region
def leaky_relu_tangent(
    x: Tensor, tangent: Tensor, sample_weights: Tensor, tangent_weight: Tensor, slope: float
) -> tuple[Tensor, Tensor]:
    combined = sample_weights[:, None, None, None] * (x if slope == 1 else F.leaky_relu(x, slope))
    tangent = _backpropagate_leaky_relu(tangent, x[: len(tangent)], None if slope == 1 else slope)
    combined[: len(tangent)] += tangent.to(combined.dtype) * tangent_weight
    return tangent, combined.to(x.dtype)


def _activate(
    x: Tensor, scale: Any, shift: Any, slope: Any, addend: Any, norm: str | None, eps: float, fixed_slope: float | None
) -> Tensor:
    if norm is not None:
        norm_slope, fixed_slope = (1, fixed_slope) if fixed_slope is None or addend is not None else (fixed_slope, None)
        x = run_backend("instance_norm_affine", "torch", x, scale, shift, float(norm == "adain"), eps, norm_slope)
    elif scale is not None or shift is not None:
        x = reference.apply_activation(ConvInputs(x, scale=scale, shift=shift), ConvOptions())
    x = x if addend is None else x + addend
    x = x if slope is None else F.prelu(x, slope.to(x.dtype))
    return x if fixed_slope is None else F.leaky_relu(x, fixed_slope)


_activate_in_region = mark_cpu_region(_activate)


def _scale_in_place(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x.mul_(factor)


@mark_cpu_region
def _add_upsampled(large: Tensor, small: Tensor, large_scale: float, small_scale: float) -> Tensor:
    """A compiler differentiates broadcasting over 2×2 cells ten times faster than upsampling, and ATen the reverse."""
    if not torch.compiler.is_compiling():
        return _scale_in_place(large, large_scale).add_(F.interpolate(small, scale_factor=2), alpha=small_scale)
    batch_size, channels, height, width = small.shape
    cells = large.movedim(1, 3).reshape(batch_size, height, 2, width, 2, channels)
    cells = torch.add(cells, small.movedim(1, 3)[:, :, None, :, None], alpha=small_scale / large_scale)
    return _scale_in_place(cells, large_scale).reshape(batch_size, 2 * height, 2 * width, channels).movedim(3, 1)


def _backpropagate_leaky_relu(grad: Tensor, x: Tensor, slope: float | None) -> Tensor:
    return grad if slope is None else torch.ops.aten.leaky_relu_backward(grad, x, slope, False)


@mark_cpu_region
def _add_pooled_skip_gradient(grad: Tensor, x: Tensor, skip_grad: Tensor, slope: float | None) -> Tensor:
    return _add_upsampled(_backpropagate_leaky_relu(grad, x, slope), skip_grad, 1.0, 0.25)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, options: ConvOptions) -> Tensor:
    if options.resample is not None:
        return (upsample_conv2d if options.resample == "up" else conv2d_avgpool)(x, weight, bias)
    weight, padding = weight.to(x.dtype), (weight.shape[-1] - 1) // 2
    if options.padding_mode == "reflect" and padding:
        if weight.shape[-1] == 3 and options.stride == 1:
            return reflect_conv2d(x, weight, bias)
        return conv2d(reflection_pad(x, padding), weight, bias, options.stride)
    if options.stride == 1 and weight.shape[-1] == 1 and weight.shape[0] < 8:
        # An RGB projection runs fastest as a matrix product with eight columns.
        y = F.linear(x.movedim(1, 3), F.pad(weight.flatten(1), (0, 0, 0, 8 - len(weight))))[..., : len(weight)]
        return (y.clone() if bias is None else y + bias).movedim(3, 1)
    return conv2d(x, weight, bias, options.stride, padding)


def upsample_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = _transpose_downsampling(x, 4 * weight.flip(2, 3).transpose(0, 1))
    # A transposed convolution would reduce the gradient of its own bias far more slowly.
    return y if bias is None else y.add_(bias[:, None, None].to(y.dtype))


def conv2d_avgpool(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    bias = None if bias is None else bias.to(x.dtype)
    if x.shape[1] >= MIN_CHANNELS_FOR_BOX_PASS:
        return conv2d(_apply_box(x), weight.to(x.dtype), bias, stride=2)
    return conv2d(x, _apply_box(weight).to(x.dtype), bias, stride=2, padding=1)


def _transpose_downsampling(x: Tensor, weight: Tensor) -> Tensor:
    if weight.shape[1] >= MIN_CHANNELS_FOR_BOX_PASS:
        return _apply_box_adjoint(conv_transpose2d(x, weight.to(x.dtype, memory_format=get_memory_format(x)), 2))
    return conv_transpose2d(x, _apply_box(weight).to(x.dtype, memory_format=get_memory_format(x)), 2, 1)


def _apply_box(x: Tensor) -> Tensor:
    """Average every 2×2 window that overlaps `x`. The size grows by one."""
    return F.avg_pool2d(x, 2, stride=1, padding=1)


def _apply_box_adjoint(x: Tensor) -> Tensor:
    """Average every 2×2 window inside `x`. The size shrinks by one."""
    return F.avg_pool2d(x, 2, stride=1)
