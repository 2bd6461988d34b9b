"""The PyTorch path of the norms: one set of statistics and gradient formulas, scheduled for eager or compiled mode.

In eager mode every operation is a pass over memory, so full-size tensors stay in the input's dtype, buffers are reused,
and ATen's fused norms run where they accept the memory format. Under `torch.compile` only loads and stores count, so
each direction is one reduction and one elementwise pass in float32, and only the inputs and statistics are saved.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from ..launch import allocate_map, get_memory_format
from ..library import differentiate_reference
from . import reference
from .reference import MIDDLE_INDEX, VALUES_PER_CELL, expand_reduced_grid, upcast_to_fp32, upsample_nearest

STRIP_NUMEL = 2**21  # elements that a CPU upsamples at a time, so that the copies stay in cache
PIVOT_ROW_STEP = 16
MIN_BROADCAST_CHANNELS = 32  # ATen vectorizes over the innermost broadcast, and no further


class _Options(NamedTuple):
    norm: str | None
    eps: float
    slope: float
    factor: int = 1
    upsample: int = 1
    compiled: bool = False
    row_dim: int = 2  # 1 for compiled channels-last maps, which are viewed as (N, H, W, 1, C)

    @property
    def channel_dim(self) -> int:
        return 4 if self.row_dim == 1 else 1


def _sum_to_reduced_grid(x: Tensor, options: _Options) -> Tensor:
    """Apply the transpose of `expand_reduced_grid`, which sums the middle of each cell."""

    def sum_middle(x: Tensor, dim: int) -> Tensor:
        sizes = [MIDDLE_INDEX, options.factor - 2 * MIDDLE_INDEX, MIDDLE_INDEX]
        start, middle, end = x.unflatten(dim, (-1, options.factor)).split(sizes, dim + 1)
        return torch.cat([start, middle.sum(dim + 1, keepdim=True, dtype=x.dtype), end], dim + 1).flatten(dim, dim + 1)

    return reference.apply_separable(x, sum_middle, options.row_dim) if options.factor > VALUES_PER_CELL else x


def sum_pool(x: Tensor, factor: int, row_dim: int = 2) -> Tensor:
    """Apply the transpose of `upsample_nearest`, which sums each `factor` × `factor` square."""

    def sum_groups(x: Tensor, dim: int) -> Tensor:
        return x.unflatten(dim, (x.shape[dim] // factor, factor)).sum(dim + 1, dtype=x.dtype)

    return reference.apply_separable(x, sum_groups, row_dim) if factor > 1 else x


def _materialize(*values: Tensor) -> tuple[Tensor, ...]:
    """Return the same small tensors. Stacking makes Inductor compute them once instead of once per pixel."""
    return torch.stack(values).unbind()


def _prepare_broadcast(values: Tensor, x: Tensor, options: _Options) -> Tensor:
    """Cast `values` for an elementwise operation with `x`. For a narrow channels-last `x`, repeat them along a row."""
    values, is_narrow = values.to(x.dtype), x.shape[1] < MIN_BROADCAST_CHANNELS
    if options.compiled or not (is_narrow and x.is_cpu and x.stride(1) == 1):
        return values
    return values.expand(-1, -1, -1, x.shape[3]).movedim(1, 3).contiguous().movedim(3, 1)


def _compute_mean(x: Tensor, options: _Options) -> Tensor:
    if options.norm == "positional":
        return upcast_to_fp32(x.mean(options.channel_dim, keepdim=True))
    # Rows are reduced first, or Inductor would read a channels-last map once per vector of channels. In eager mode,
    # pooling accumulates in float32 without the float32 copy that `mean` would make.
    dim = options.row_dim
    row_means = x.mean(dim + 1, keepdim=True) if options.compiled else upcast_to_fp32(F.avg_pool2d(x, (1, x.shape[3])))
    return row_means.mean((0, dim) if options.norm == "batch" else dim, keepdim=True)


def _compute_statistics(shifted: Tensor, squares: Tensor, options: _Options) -> tuple[Tensor, Tensor]:
    """Return the mean and 1/std from raw moments, which are stable because the mean of `shifted` is near zero."""
    mean = _compute_mean(shifted, options)
    variance = _compute_mean(squares, options).addcmul_(mean, mean, value=-1).clamp_(min=0)
    if options.norm == "positional":
        variance.mul_(reference.get_bessel_correction(shifted.shape[options.channel_dim], options.norm))
    return mean, variance.add_(options.eps).rsqrt_()


def _compute_gradients(
    grad: Tensor, x: Tensor, mean: Tensor | float, rstd: Tensor | float, gain: Tensor, options: _Options
) -> tuple[Tensor, Tensor, Tensor]:
    """For `y = xhat * scale + shift` with `gain = rstd * scale`, return `grad_x`, `mean_dy_xhat` and `mean_dy`."""
    product = x * grad
    mean_dy = _compute_mean(grad, options)
    mean_dy_xhat = _compute_mean(product, options).sub_(mean_dy * mean).mul_(rstd)
    correction = reference.get_bessel_correction(x.shape[options.channel_dim], options.norm)
    x_coefficient = (mean_dy_xhat * gain).mul_(rstd).mul_(-correction)
    constant = (x_coefficient * mean).addcmul_(gain, mean_dy).neg_()
    if options.compiled and options.norm != "positional":
        x_coefficient, constant = _materialize(x_coefficient, constant)
    constant, x_coefficient, gain = (_prepare_broadcast(each, x, options) for each in (constant, x_coefficient, gain))
    grad_x = torch.addcmul(constant, x, x_coefficient, out=None if options.compiled else product)
    return grad_x.addcmul_(grad, gain), mean_dy_xhat, mean_dy


def _apply_activation(y: Tensor, slope: float) -> Tensor:
    # In place, backward takes the mask from the output's sign, which a negative slope loses.
    return y if slope == 1 else F.leaky_relu(y, slope, inplace=slope >= 0)


class _EagerNorm(torch.autograd.Function):
    """`norm(x) * scale + shift` for an `x` whose mean is only a rounding error."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor | None, shift: Tensor | None, options: _Options) -> Tensor:
        squares = x * x
        mean, rstd = _compute_statistics(x, squares, options)
        gain = rstd if scale is None else rstd * scale
        bias = (mean * gain).neg_() if shift is None else torch.addcmul(shift, mean, gain, value=-1)
        ctx.save_for_backward(x, scale, shift, mean, rstd, gain)
        ctx.options = options
        return torch.addcmul(_prepare_broadcast(bias, x, options), x, _prepare_broadcast(gain, x, options), out=squares)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, scale, shift, *statistics), options = ctx.saved_tensors, ctx.options

        def formula(x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
            y = reference.normalize(upcast_to_fp32(x), options.norm, options.eps)
            return (y * (1 if scale is None else scale) + (0 if shift is None else shift)).to(x.dtype)

        if torch.is_grad_enabled():
            return *differentiate_reference(formula, (x, scale, shift), grad), None
        mean, rstd, gain = statistics
        grad_x, mean_dy_xhat, mean_dy = _compute_gradients(grad, x, mean, rstd, gain, options)
        count = x.shape[2] * x.shape[3]
        return grad_x, None if scale is None else mean_dy_xhat * count, None if shift is None else mean_dy * count, None


class _EagerModulation(torch.autograd.Function):
    """`x * (1 + gamma) + beta`, saving its inputs at their own, smaller sizes. Its backward is differentiable."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor | None, options: _Options) -> Tensor:
        ctx.save_for_backward(x, gamma)
        ctx.options, factor, upsample = options, options.factor, options.upsample
        n, c, height, width = *x.shape[:2], x.shape[2] * upsample, x.shape[3] * upsample
        y = allocate_map(x, (n, c, height, width))
        strip_height, period = height, math.lcm(factor, upsample)
        if x.is_cpu and (factor > VALUES_PER_CELL or upsample > 1):
            strip_height = period * max(1, STRIP_NUMEL // (n * c * period * width))
        for top in range(0, height, strip_height):
            bottom = top + strip_height
            rows = slice(reference.get_reduced_size(top, factor), reference.get_reduced_size(bottom, factor))
            strip = upsample_nearest(x[:, :, top // upsample : bottom // upsample], upsample)
            strip = torch.addcmul(strip, strip, expand_reduced_grid(gamma[:, :, rows], factor), out=y[:, :, top:bottom])
            if beta is not None:
                strip.add_(expand_reduced_grid(beta[:, :, rows], factor))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, gamma), options = ctx.saved_tensors, ctx.options
        grad_x = grad_gamma = None
        if ctx.needs_input_grad[0]:
            grad_x = sum_pool(torch.addcmul(grad, grad, expand_reduced_grid(gamma, options.factor)), options.upsample)
        if ctx.needs_input_grad[1]:
            grad_gamma = _sum_to_reduced_grid(upsample_nearest(x, options.upsample) * grad, options)
        return grad_x, grad_gamma, _sum_to_reduced_grid(grad, options) if ctx.needs_input_grad[2] else None, None


def _apply_batch_norm(x: Tensor, scale: Tensor | None, shift: Tensor | None, eps: float) -> Tensor:
    if scale is None:  # without float32 parameters, ATen rounds the statistics to 16 bits
        scale = upcast_to_fp32(x.new_ones(x.shape[1]))
    return torch.native_batch_norm(x, scale, shift, None, None, True, 0.0, eps)[0]


def _center(x: Tensor, options: _Options) -> Tensor:
    """Subtract the rounded mean. No norm depends on a constant shift, so the shift needs no gradient."""
    return x - _prepare_broadcast(_compute_mean(x.detach(), options), x, options)


def _normalize_eagerly(x: Tensor, scale: Tensor | None, shift: Tensor | None, options: _Options) -> Tensor:
    """Return `leaky_relu(norm(x) * scale + shift)`. `scale` and `shift` are `(N, C)`, for the instance norm only."""
    (n, c, h, w), eps = x.shape, options.eps
    channels_last = get_memory_format(x) == torch.channels_last
    if options.norm == "batch" and n == 1:  # for one 4-D image, ATen would misread a gradient in the other format
        options = options._replace(norm="instance")
    if options.norm == "batch":  # ATen's channels-last sum is sequential, and inaccurate for a large mean
        return _apply_batch_norm(_center(x, options) if channels_last else x.contiguous(), None, None, eps)
    if options.norm == "instance" and not channels_last and h * w > 1:
        scale, shift = (None if p is None else p.reshape(-1) for p in (scale, shift))
        y = _apply_batch_norm(x.contiguous().view(1, n * c, h * w), scale, shift, eps)
        return _apply_activation(y, options.slope).view(n, c, h, w)
    if options.norm == "positional" and channels_last and x.is_cpu:  # layer norm, rescaled to the unbiased variance
        correction = reference.get_bessel_correction(c, options.norm)
        weight = x.new_full((c,), 1 / math.sqrt(correction), dtype=torch.promote_types(x.dtype, torch.float32))
        return F.layer_norm(x.permute(0, 2, 3, 1), (c,), weight, None, eps / correction).permute(0, 3, 1, 2)
    scale, shift = (None if p is None else p[..., None, None] for p in (scale, shift))
    centered = _center(x.float() if x.dtype == torch.float16 else x, options)  # the squares overflow float16
    return _apply_activation(_EagerNorm.apply(centered, scale, shift, options).to(x.dtype), options.slope)


def _compute_pivoted_statistics(x: Tensor, options: _Options) -> tuple[Tensor, Tensor]:
    """Return the mean and 1/std from sums about a pivot, which Inductor computes much faster than Welford's update.

    A plane's pivot is the mean of every 16th row. It lies within four standard deviations of the true mean for any
    data, so cancellation costs at most four bits. A pixel's pivot is its own mean.
    """
    if options.norm == "positional":
        pivot = _compute_mean(x, options)
    else:
        rows = x[:, ::PIVOT_ROW_STEP] if options.row_dim == 1 else x[:, :, ::PIVOT_ROW_STEP]
        (pivot,) = _materialize(_compute_mean(rows, options))
    shifted = x - pivot
    mean, rstd = _compute_statistics(shifted, shifted * shifted, options)
    return pivot + mean, rstd


class _CompiledInstanceNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, shift: Tensor, options: _Options) -> Tensor:
        mean, rstd = _compute_pivoted_statistics(upcast_to_fp32(x), options)
        mean, rstd, gain, shift = _materialize(mean, rstd, rstd * scale, shift)
        ctx.save_for_backward(x, mean, rstd, gain, shift)
        ctx.options = options
        # The copy is fused away. PyTorch 2.11 gives zero gradients if the output is the result of a no-op cast.
        return _apply_activation((upcast_to_fp32(x) - mean) * gain + shift, options.slope).to(x.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, mean, rstd, gain, shift), options = ctx.saved_tensors, ctx.options
        grad = upcast_to_fp32(grad)
        if options.slope != 1:
            # Tests `(x - mean) * gain + shift > 0` with four tensors. With five, Inductor stores `grad` in float32.
            sign = torch.where(gain < 0, -1, 1).to(gain.dtype)
            sign, threshold = _materialize(sign, sign * mean - shift / gain.abs())
            grad = torch.where(upcast_to_fp32(x) * sign > threshold, grad, grad * options.slope)
        grad_x, mean_dy_xhat, mean_dy = _compute_gradients(grad, upcast_to_fp32(x) - mean, 0.0, rstd, gain, options)
        count = x.shape[options.row_dim] * x.shape[options.row_dim + 1]
        return grad_x.to(x.dtype).contiguous(), mean_dy_xhat * count, mean_dy * count, None


def _modulate(x: Tensor, gamma: Tensor, beta: Tensor | None, options: _Options) -> tuple[Tensor, Tensor]:
    """Return the modulated `x` and where it is positive. Inductor would store in float32 a sum that served both."""
    y = x * (1 + upcast_to_fp32(expand_reduced_grid(gamma, options.factor, options.row_dim)))
    if beta is None:
        return y, y > 0
    beta = upcast_to_fp32(expand_reduced_grid(beta, options.factor, options.row_dim))
    return y + beta, y > -beta


def _add_dependency(x: Tensor, grad: Tensor) -> Tensor:
    """Return `x` plus a zero that depends on `grad`, so that nothing computed from it can move to the forward graph.

    The partitioner would otherwise save gamma and beta at full size, and the activation mask, which is slow on a CPU.
    """
    return x + (grad[(0,) * grad.ndim] > torch.inf)


class _CompiledSpade(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor | None, options: _Options) -> Tensor:
        xhat, mean, rstd = upcast_to_fp32(x), None, None
        if options.norm is not None:
            mean, rstd = _compute_pivoted_statistics(xhat, options)
            if options.norm != "positional" or options.upsample > 1:  # otherwise the forward is one loop over pixels
                mean, rstd = _materialize(mean, rstd)
            xhat = (xhat - mean) * rstd
        ctx.save_for_backward(x, gamma, beta, mean, rstd)
        ctx.options = options
        y, positive = _modulate(upsample_nearest(xhat, options.upsample, options.row_dim), gamma, beta, options)
        y = y if options.slope == 1 else y * torch.where(positive, 1, y.new_full((), options.slope))
        return y.to(x.dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, gamma, beta, mean, rstd), options = ctx.saved_tensors, ctx.options
        x, gamma = _add_dependency(x, grad), _add_dependency(gamma, grad)
        beta = None if beta is None else _add_dependency(beta, grad)
        xhat = upcast_to_fp32(x) if options.norm is None else (upcast_to_fp32(x) - mean) * rstd
        upsampled = upsample_nearest(xhat, options.upsample, options.row_dim)
        if options.slope != 1:  # in the dtype of `grad`, because Inductor stores the result, often as `grad_beta`
            grad = torch.where(_modulate(upsampled, gamma, beta, options)[1], grad, grad * options.slope)
        grad_gamma = _sum_to_reduced_grid((upsampled * grad).to(gamma.dtype), options)
        grad_beta = None if beta is None else _sum_to_reduced_grid(grad.to(beta.dtype), options)
        grad_x = sum_pool(_modulate(upcast_to_fp32(grad), gamma, None, options)[0], options.upsample, options.row_dim)
        if options.norm is not None:
            grad_x = _compute_gradients(grad_x, xhat, 0.0, 1.0, rstd, options)[0]
        return grad_x.to(x.dtype).contiguous(), grad_gamma, grad_beta, None


def _apply_compiled(function: Any, x: Tensor, parameters: tuple[Tensor | None, ...], options: _Options) -> Tensor:
    options = options._replace(compiled=True)
    if get_memory_format(x) != torch.channels_last:  # Dynamo rejects a tensor that is passed twice, but not two aliases
        return function.apply(*(None if p is None else p.permute(0, 1, 2, 3) for p in (x, *parameters)), options)
    # With four dimensions, in either order, Inductor infers some layouts wrongly and transposes whole maps.
    tensors = (None if p is None else p.unsqueeze(4).movedim(1, 4) for p in (x, *parameters))
    y = function.apply(*tensors, options._replace(row_dim=1))
    # The copy is fused away. Without it, a batch of one gets a stride that convolutions treat as channels-first.
    return y.movedim(4, 1).squeeze(4).clone(memory_format=torch.channels_last)


def instance_norm_affine(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, offset: float, eps: float, slope: float
) -> Tensor:
    options, dtype = _Options("instance", eps, slope), torch.promote_types(x.dtype, torch.float32)
    scale, shift = (None if p is None else p.to(dtype).expand(x.shape[:2]) for p in (gamma, beta))
    scale = scale + offset if scale is not None and offset else scale
    if not is_compiling():
        return _normalize_eagerly(x, scale, shift, options)
    scale = x.new_ones(x.shape[:2], dtype=dtype) if scale is None else scale
    shift = x.new_zeros(x.shape[:2], dtype=dtype) if shift is None else shift
    return _apply_compiled(_CompiledInstanceNorm, x, (scale[..., None, None], shift[..., None, None]), options)


def spade_norm(
    x: Tensor, gamma: Tensor, beta: Tensor | None,
    norm: str | None, eps: float, slope: float, factor: int, upsample: int,
) -> Tensor:  # fmt: skip
    def match_input(p: Tensor) -> Tensor:
        p, memory_format = p.to(x.dtype), get_memory_format(x)
        return p if get_memory_format(p) == memory_format else p.contiguous(memory_format=memory_format)

    gamma, beta = reference.unpack_modulation(x, gamma, beta)
    options = _Options(norm, eps, slope, factor, upsample)
    if is_compiling():
        return _apply_compiled(_CompiledSpade, x, (gamma, beta), options)
    xhat = x if norm is None else _normalize_eagerly(x, None, None, _Options(norm, eps, slope=1.0))
    y = _EagerModulation.apply(xhat, match_input(gamma), None if beta is None else match_input(beta), options)
    return _apply_activation(y, slope)
