"""The PyTorch path of group norm: ATen's fused kernel, followed by the modulation and the activation."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..launch import get_memory_format

MAX_MEAN_IN_STDS = 8.0  # up to this ratio, a variance computed as E[x²] − E[x]² loses at most six bits


def _normalize(x: Tensor, weight: Tensor, bias: Tensor | None, group_count: int, eps: float) -> Tensor:
    has_values = x.is_cpu and type(x) is Tensor and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
    if not has_values or get_memory_format(x) != torch.channels_last:
        return torch.group_norm(x, group_count, weight, bias, eps)
    # ATen's channels-last CPU kernel uses raw moments. Centering every input would double the time, so the statistics
    # that the kernel returns decide whether it is needed. No norm depends on a constant shift.
    (n, c, h, w), x = x.shape, x.contiguous(memory_format=torch.channels_last)
    y, mean, rstd = torch.native_group_norm(x, weight, bias, n, c, h * w, group_count, eps)
    if (mean.detach() * rstd.detach()).abs_().max().item() <= MAX_MEAN_IN_STDS:
        return y
    centered = x - mean.detach().to(x.dtype).repeat_interleave(c // group_count, 1)[..., None, None]
    return torch.group_norm(centered, group_count, weight, bias, eps)


def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, group_size: int, eps: float, slope: float, silu: bool
) -> Tensor:
    dtype, memory_format, channels = x.dtype, get_memory_format(x), x.shape[1]
    if not x.is_cpu and any(p is not None and p.dtype != dtype for p in (weight, bias)):
        x = x.to(torch.promote_types(dtype, torch.float32))  # only the CPU kernel accepts mixed dtypes
    # Without float32 parameters, the CPU kernel rounds the statistics to 16 bits.
    parameter_dtype = torch.promote_types(dtype, torch.float32) if x.is_cpu else x.dtype
    weight = x.new_ones(channels, dtype=parameter_dtype) if weight is None else weight.to(parameter_dtype)
    bias = x.new_zeros(channels, dtype=parameter_dtype) if bias is None else bias.to(parameter_dtype)
    if weight.ndim == bias.ndim == 1:
        y = _normalize(x, weight.contiguous(), bias.contiguous(), channels // group_size, eps)
    else:
        y = _normalize(x, weight.new_ones(channels), None, channels // group_size, eps)
        # `addcmul` would save this pass, but its backward makes a scaled copy of `y`.
        y = (y * weight.to(y.dtype)[..., None, None]).add_(bias.to(y.dtype)[..., None, None])
    if silu:
        y = F.silu(y, inplace=not y.requires_grad)
    elif slope != 1:
        y = F.leaky_relu(y, slope, inplace=not y.requires_grad)
    return y.to(dtype).contiguous(memory_format=memory_format)
