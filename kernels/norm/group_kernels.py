"""Group norm on the instance norm's kernels.

Those kernels reduce each channel's splits and apply per-channel statistics. The two kernels here run between these
passes: one program merges the partial results of one group of one sample, and stores the result for each channel.
"""

from functools import partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from ..launch import launch_kernel, next_power_of_2
from .instance_kernels import (
    TILE_NUMEL,
    Tile,
    allocate_stats,
    get_param_strides,
    get_tensor_strides,
    get_tile_pointers,
    instance_backward_kernel,
    instance_forward_kernel,
    moments_kernel,
    plan_splits,
    store_pair,
)

MAX_BLOCK_C = 64


@triton.jit
def _get_group_range(C: T, group_size: T) -> tuple[T, T, T]:
    """Return this program's sample and its channel range."""
    group_count = C // group_size
    start = tl.program_id(0) % group_count * group_size
    return (tl.program_id(0) // group_count).to(tl.int64), start, start + group_size


@triton.jit
def _load_partials(Partials: T, n: T, split: T, split_count: T, c: T, end: T, C: T) -> tuple[T, T, T]:
    """Return both values of each (split, channel) pair, which are zero out of bounds, and the bounds mask."""
    mask = (split < split_count)[:, None] & (c < end)[None, :]
    pointers = get_tile_pointers(Partials, n * split_count + split, c, 2 * C, 1)
    return tl.load(pointers, mask, 0.0), tl.load(pointers + C, mask, 0.0), mask


@triton.jit
def _store_group_pair(Pairs: T, n: T, start: T, end: T, C: T, first: T, second: T, BLOCK_C: tl.constexpr) -> None:
    for first_channel in range(start, end, BLOCK_C):
        c = first_channel + tl.arange(0, BLOCK_C)
        store_pair(Pairs, n, tl.where(c < end, c, C), C, first, second)


# fmt: off
@triton.jit
def group_moments_kernel(
    Partials: T, Stats: T, P: T, C: T, split_size: T, group_size: T, inverse_count: T, eps: T,
    BLOCK_SPLITS: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:
    """Merge means and sums of squared deviations into a mean and 1/std, with Chan's formula per tile element."""
    n, start, end = _get_group_range(C, group_size)
    split_count = tl.cdiv(P, split_size)
    origin = tl.load(Partials + n * split_count * 2 * C + start)  # a large common offset then costs no precision
    count = tl.zeros([BLOCK_SPLITS, BLOCK_C], tl.float32)
    mean = tl.zeros([BLOCK_SPLITS, BLOCK_C], tl.float32)
    m2 = tl.zeros([BLOCK_SPLITS, BLOCK_C], tl.float32)
    for first_channel in range(start, end, BLOCK_C):
        c = first_channel + tl.arange(0, BLOCK_C)
        for first_split in range(0, split_count, BLOCK_SPLITS):
            split = first_split + tl.arange(0, BLOCK_SPLITS)
            split_mean, split_m2, mask = _load_partials(Partials, n, split, split_count, c, end, C)
            size = tl.where(mask, tl.minimum(split_size, P - split * split_size)[:, None], 0).to(tl.float32)
            weight = tl.where(count == 0, tl.minimum(size, 1.0), size / tl.maximum(count + size, 1.0))
            delta = split_mean - origin - mean
            m2 += split_m2 + count * weight * delta * delta
            mean += weight * delta
            count += size
    group_mean = tl.sum(count * mean) * inverse_count
    variance = tl.sum(m2 + count * (mean - group_mean) * (mean - group_mean)) * inverse_count
    _store_group_pair(Stats, n, start, end, C, origin + group_mean, tl.rsqrt(variance + eps), BLOCK_C)


@triton.jit
def group_sums_kernel(
    Partials: T, ChannelSums: T, GroupSums: T, Weight: T, weight_n: T, weight_c: T, split_count: T, C: T, group_size: T,
    BLOCK_SPLITS: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:
    """Add up the sums of grad × xhat and of grad for each channel and, multiplied by `Weight`, for the group."""
    n, start, end = _get_group_range(C, group_size)
    group_dy_xhat = tl.zeros([BLOCK_C], tl.float32)
    group_dy = tl.zeros([BLOCK_C], tl.float32)
    for first_channel in range(start, end, BLOCK_C):
        c = first_channel + tl.arange(0, BLOCK_C)
        sums_dy_xhat = tl.zeros([BLOCK_SPLITS, BLOCK_C], tl.float32)
        sums_dy = tl.zeros([BLOCK_SPLITS, BLOCK_C], tl.float32)
        for first_split in range(0, split_count, BLOCK_SPLITS):
            split = first_split + tl.arange(0, BLOCK_SPLITS)
            split_dy_xhat, split_dy, _ = _load_partials(Partials, n, split, split_count, c, end, C)
            sums_dy_xhat += split_dy_xhat
            sums_dy += split_dy
        sum_dy_xhat, sum_dy = tl.sum(sums_dy_xhat, 0), tl.sum(sums_dy, 0)
        store_pair(ChannelSums, n, tl.where(c < end, c, C), C, sum_dy_xhat, sum_dy)
        if Weight is not None:
            weight = tl.load(Weight + n * weight_n + c.to(tl.int64) * weight_c, c < end, 0.0).to(tl.float32)
            sum_dy_xhat *= weight
            sum_dy *= weight
        group_dy_xhat += sum_dy_xhat
        group_dy += sum_dy
    _store_group_pair(GroupSums, n, start, end, C, tl.sum(group_dy_xhat), tl.sum(group_dy), BLOCK_C)


def _launch_per_group(kernel: Any, x: Tensor, group_size: int, *args: Any) -> None:
    block_c, grid = min(next_power_of_2(group_size), MAX_BLOCK_C), (x.shape[0] * x.shape[1] // group_size,)
    launch_kernel(kernel, grid, *args, BLOCK_SPLITS=TILE_NUMEL // block_c, BLOCK_C=block_c)


def launch_forward(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, y: Tensor, stats: Tensor,
    group_size: int, eps: float, slope: float, silu: bool, tile: Tile,
) -> None:
    plan, source = plan_splits(x, tile), get_tensor_strides(x)
    partials, inverse_count = allocate_stats(x, x.shape[0] * plan.split_count), 1 / (plan.sizes[0] * group_size)
    launch_kernel(moments_kernel, plan.grid, *source, partials, *plan.sizes, eps, FINAL=False, **plan.config)
    _launch_per_group(group_moments_kernel, x, group_size, partials, stats, *plan.sizes, group_size, inverse_count, eps)
    args = *source, *get_tensor_strides(y), *get_param_strides(weight), *get_param_strides(bias), stats, *plan.sizes
    launch_kernel(instance_forward_kernel, plan.grid, *args, 0.0, eps, slope, REDUCE=False, SILU=silu, **plan.config)


def launch_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, stats: Tensor, dx: Tensor, sums: Tensor,
    group_size: int, slope: float, silu: bool, tile: Tile,
) -> None:
    """Fill `dx`, and fill `sums`, which has the shape of `stats`, with each sample's gradients of weight and bias."""
    plan = plan_splits(x, tile)
    maps = *get_tensor_strides(x), *get_tensor_strides(grad), *get_tensor_strides(dx)
    parameters = *get_param_strides(weight), *get_param_strides(bias), stats
    scalars = *plan.sizes, 1, 1 / (plan.sizes[0] * group_size), 0.0, slope
    launch = partial(launch_kernel, instance_backward_kernel, plan.grid, *maps, *parameters, SILU=silu, **plan.config)
    partials, group_sums = allocate_stats(x, x.shape[0] * plan.split_count), allocate_stats(x, x.shape[0])
    launch(partials, *scalars, REDUCE=True, WRITE=False)
    args = partials, sums, group_sums, *get_param_strides(weight), plan.split_count, x.shape[1], group_size
    _launch_per_group(group_sums_kernel, x, group_size, *args)
    launch(group_sums, *scalars, REDUCE=False, WRITE=True, GROUPED=True)
# fmt: on
