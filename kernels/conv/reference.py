"""The formulas. They define the mathematics, and supply the second derivatives of the Triton backend."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..norm.reference import normalize, upcast_to_fp32
from .specs import ConvInputs, ConvOptions


def upsample_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.conv2d(F.interpolate(x, scale_factor=2, mode="nearest"), weight, bias, padding=1)


def conv2d_avgpool(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.avg_pool2d(F.conv2d(x, weight, bias, padding=1), 2)


def reflect_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: int = 1) -> Tensor:
    return F.conv2d(F.pad(x, [(weight.shape[-1] - 1) // 2] * 4, mode="reflect"), weight, bias, stride)


def apply_activation(inputs: ConvInputs, options: ConvOptions) -> Tensor:
    x, _, _, scale, shift, slope, addend, *_ = inputs
    z = normalize(upcast_to_fp32(x), options.norm and "instance", options.eps)
    if scale is not None:
        z = z * (upcast_to_fp32(scale) + (options.norm == "adain"))[..., None, None]
    if shift is not None:
        z = z + shift[..., None, None]
    if addend is not None:
        z = z + addend
    if slope is not None:
        z = torch.where(z > 0, z, z * slope)
    return (z if options.negative_slope is None else F.leaky_relu(z, options.negative_slope)).to(x.dtype)


def fused_conv2d(inputs: ConvInputs, options: ConvOptions) -> Tensor:
    x, weight, bias, *_, residual, residual_weight = inputs
    y = apply_activation(inputs, options)
    if weight is None:
        return y
    weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    if options.resample is not None:
        y = (upsample_conv2d if options.resample == "up" else conv2d_avgpool)(y, weight, bias)
    elif options.padding_mode == "reflect":
        y = reflect_conv2d(y, weight, bias, options.stride)
    else:
        y = F.conv2d(y, weight, bias, options.stride, (weight.shape[-1] - 1) // 2)
    y = y * options.output_scale
    if residual is not None:
        residual = residual if residual_weight is None else F.conv2d(residual, residual_weight.to(x.dtype))
        is_smaller = residual.shape[2:] != y.shape[2:]
        y = y + (F.interpolate(residual, scale_factor=2) if is_smaller else residual) * options.residual_scale
    return (y if options.output_slope is None else F.leaky_relu(y, options.output_slope)).to(x.dtype)


def compute_skip(x: Tensor, options: ConvOptions) -> Tensor:
    return F.avg_pool2d(x, 2) if options.resample == "down" else x


def backpropagate_skip(skip_grad: Tensor, x: Tensor, options: ConvOptions) -> Tensor:
    if options.resample != "down":
        return skip_grad
    return F.pad(F.interpolate(skip_grad / 4, scale_factor=2), (0, x.shape[3] % 2, 0, x.shape[2] % 2))
