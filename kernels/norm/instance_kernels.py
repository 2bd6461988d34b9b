"""Triton kernels for per-plane statistics, and for norms with one scale and one shift per plane.

A map is indexed as `(N, P, C)` with arbitrary strides, where P counts pixels. A program processes one *split* of
`split_size` pixels for `BLOCK_C` channels of one sample, one tile at a time. If a split is the whole plane, one launch
reduces and then writes; otherwise a separate launch reduces first. The grid is one-dimensional because its other axes
are limited to 65,535. Offsets are 64-bit. `ALIGN` divides P, which lets the compiler vectorize over pixels.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from ..launch import cdiv, get_memory_format, launch_kernel, next_power_of_2

TILE_NUMEL = 1024  # with four warps, each thread loads one 16-byte vector of 16-bit values
TARGET_PROGRAM_COUNT = 2048  # about the number of four-warp blocks resident on an H100
MIN_TILES_PER_SPLIT = 8  # smaller splits do not justify the additional launches
SECTOR_NUMEL = 16  # 16-bit elements per 32-byte memory transaction
MAX_EXPONENT = tl.constexpr(80.0)  # keeps exp and its reciprocal within float32's normal range


class Tile(NamedTuple):
    numel: int = TILE_NUMEL
    num_warps: int = 4


TILES = (Tile(), Tile(2 * TILE_NUMEL))  # one or two loads in flight per thread


@triton.jit
def get_program_range(P: T, C: T, split_size: T, BLOCK_C: tl.constexpr) -> tuple[T, T, T, T, T]:
    """Return this program's sample, its split index over all samples, its channels and its pixel range."""
    channel_blocks = tl.cdiv(C, BLOCK_C)
    split_count = tl.cdiv(P, split_size)
    split = tl.program_id(0) // channel_blocks
    c = tl.program_id(0) % channel_blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    start = split % split_count * split_size
    return (split // split_count).to(tl.int64), split.to(tl.int64), c, start, tl.minimum(start + split_size, P)


@triton.jit
def get_tile_pointers(base: T, p: T, c: T, stride_p: T, stride_c: T) -> T:
    return base + p.to(tl.int64)[:, None] * stride_p + c.to(tl.int64)[None, :] * stride_c


@triton.jit
def _merge_moments(count: T, mean: T, m2: T, first: T) -> tuple[T, T]:
    """Combine groups' means and sums of squared deviations along axis 0, with Chan's formula.

    The means are averaged relative to the first group's, so that a large common offset costs no precision.
    """
    origin = tl.sum(tl.where(first, mean, 0.0), 0)
    offset = mean - origin[None, :]
    shift = tl.sum(count * offset, 0) / tl.sum(count, 0)
    offset -= shift[None, :]
    return origin + shift, tl.sum(m2 + count * offset * offset, 0)


@triton.jit
def _compute_moments(X: T, x_p: T, x_c: T, c: T, C: T, start: T, end: T, BLOCK_P: tl.constexpr) -> tuple[T, T]:
    """Run Welford's update per tile element, and reduce across threads once after the loop."""
    rows = tl.arange(0, BLOCK_P)
    count = tl.zeros([BLOCK_P, 1], tl.float32)
    mean = tl.zeros([BLOCK_P, c.shape[0]], tl.float32)
    m2 = tl.zeros([BLOCK_P, c.shape[0]], tl.float32)
    tile_count = 0.0
    for first in range(start, end, BLOCK_P):
        p = first + rows
        valid = (p < end)[:, None]
        x = tl.load(get_tile_pointers(X, p, c, x_p, x_c), valid & (c < C)[None, :], 0.0).to(tl.float32)
        tile_count += 1.0
        count = tl.where(valid, tile_count, count)
        delta = tl.where(valid, x - mean, 0.0)
        mean += delta * (1.0 / tile_count)
        m2 += delta * (x - mean)
    return _merge_moments(count, mean, m2, (rows == 0)[:, None])


@triton.jit
def _load_affine(
    Gamma: T, gamma_n: T, gamma_c: T, Beta: T, beta_n: T, beta_c: T, offset: T, n: T, c: T, C: T
) -> tuple[T, T]:
    scale = tl.full(c.shape, 1.0, tl.float32)
    shift = tl.zeros(c.shape, tl.float32)
    if Gamma is not None:
        scale = offset + tl.load(Gamma + n * gamma_n + c.to(tl.int64) * gamma_c, c < C, 0.0).to(tl.float32)
    if Beta is not None:
        shift = tl.load(Beta + n * beta_n + c.to(tl.int64) * beta_c, c < C, 0.0).to(tl.float32)
    return scale, shift


@triton.jit
def _compute_sigmoid(x: T) -> T:
    return 1 / (1 + tl.exp(tl.minimum(-x, MAX_EXPONENT)))


@triton.jit
def store_pair(Pairs: T, row: T, c: T, C: T, first: T, second: T) -> None:
    """Statistics and sums are float32 `(rows, 2, C)`."""
    tl.store(Pairs + row * 2 * C + c, first, c < C)
    tl.store(Pairs + (row * 2 + 1) * C + c, second, c < C)


@triton.jit
def load_pair(Pairs: T, row: T, c: T, C: T) -> tuple[T, T]:
    return tl.load(Pairs + row * 2 * C + c, c < C, 0.0), tl.load(Pairs + (row * 2 + 1) * C + c, c < C, 0.0)


# fmt: off
@triton.jit(do_not_specialize=["P"])
def moments_kernel(
    X: T, x_n: T, x_c: T, x_p: T, Out: T, P: T, C: T, split_size: T, eps: T,
    FINAL: tl.constexpr, ALIGN: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:
    """Store each split's mean and its sum of squared deviations or, if `FINAL`, its reciprocal standard deviation."""
    n, split, c, start, end = get_program_range(P // ALIGN * ALIGN, C, split_size, BLOCK_C)
    mean, dispersion = _compute_moments(X + n * x_n, x_p, x_c, c, C, start, end, BLOCK_P)
    if FINAL:
        dispersion = tl.rsqrt(dispersion / P + eps)
    store_pair(Out, split, c, C, mean, dispersion)


@triton.jit(do_not_specialize=["partial_count", "P", "C", "split_size"])
def merge_kernel(
    Partials: T, Stats: T, partial_count: T, P: T, C: T, split_size: T, eps: T,
    BLOCK_PARTIALS: tl.constexpr, BLOCK_C: tl.constexpr, Counts: T = None,
) -> None:
    """Merge each group of `partial_count` splits (one sample's, or all for batch norm) into a mean and 1/std.

    Each split has `split_size` of a plane's `P` pixels, or else its entry of `Counts`.
    """
    channel_blocks = tl.cdiv(C, BLOCK_C)
    group = (tl.program_id(0) // channel_blocks).to(tl.int64)
    c = tl.program_id(0) % channel_blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    rows = tl.arange(0, BLOCK_PARTIALS)
    count = tl.zeros([BLOCK_PARTIALS, 1], tl.float32)
    mean = tl.zeros([BLOCK_PARTIALS, BLOCK_C], tl.float32)
    m2 = tl.zeros([BLOCK_PARTIALS, BLOCK_C], tl.float32)
    for first in range(0, partial_count, BLOCK_PARTIALS):
        split = first + rows
        valid = (split < partial_count)[:, None]
        if Counts is None:
            remaining = P - split % tl.cdiv(P, split_size) * split_size
            size = tl.where(valid, tl.minimum(split_size, remaining)[:, None], 0).to(tl.float32)
        else:
            size = tl.load(Counts + group * partial_count + split[:, None], valid, 0.0)
        means = get_tile_pointers(Partials, group * partial_count + split, c, 2 * C, 1)
        delta = tl.load(means, valid & (c < C)[None, :], 0.0) - mean
        weight = tl.where(count == 0, tl.minimum(size, 1.0), size / tl.maximum(count + size, 1.0))
        m2 += tl.load(means + C, valid & (c < C)[None, :], 0.0) + count * weight * delta * delta
        mean += weight * delta
        count += size
    total_mean, total_m2 = _merge_moments(count, mean, m2, (rows == 0)[:, None])
    store_pair(Stats, group, c, C, total_mean, tl.rsqrt(total_m2 / tl.sum(count, 0) + eps))


@triton.jit(do_not_specialize=["P"])
def instance_forward_kernel(
    X: T, x_n: T, x_c: T, x_p: T, Y: T, y_n: T, y_c: T, y_p: T,
    Gamma: T, gamma_n: T, gamma_c: T, Beta: T, beta_n: T, beta_c: T, Stats: T,
    P: T, C: T, split_size: T, offset: T, eps: T, slope: T,
    REDUCE: tl.constexpr, ALIGN: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr, SILU: tl.constexpr = False,
) -> None:
    """With `REDUCE`, a split is a whole plane, and `Stats` is written instead of read. `SILU` overrides `slope`."""
    n, _, c, start, end = get_program_range(P // ALIGN * ALIGN, C, split_size, BLOCK_C)
    if REDUCE:
        mean, m2 = _compute_moments(X + n * x_n, x_p, x_c, c, C, start, end, BLOCK_P)
        rstd = tl.rsqrt(m2 / P + eps)
        store_pair(Stats, n, c, C, mean, rstd)
    else:
        mean, rstd = load_pair(Stats, n, c, C)
    scale, shift = _load_affine(Gamma, gamma_n, gamma_c, Beta, beta_n, beta_c, offset, n, c, C)
    gain = rstd * scale
    for first in range(start, end, BLOCK_P):
        p = first + tl.arange(0, BLOCK_P)
        mask = (p < end)[:, None] & (c < C)[None, :]
        x = tl.load(get_tile_pointers(X + n * x_n, p, c, x_p, x_c), mask, 0.0).to(tl.float32)
        y = (x - mean[None, :]) * gain[None, :] + shift[None, :]
        y = y * _compute_sigmoid(y) if SILU else tl.where(y > 0, y, y * slope)
        tl.store(get_tile_pointers(Y + n * y_n, p, c, y_p, y_c), y, mask)


@triton.jit
def _load_backward_inputs(
    X: T, G: T, mask: T, mean: T, gain: T, shift: T, slope: T, SILU: tl.constexpr
) -> tuple[T, T]:
    """Return the centered input and the gradient of the pre-activation, which is recomputed."""
    centered = tl.load(X, mask, 0.0).to(tl.float32) - mean[None, :]
    grad = tl.load(G, mask, 0.0).to(tl.float32)
    y = centered * gain[None, :] + shift[None, :]
    if SILU:
        sigmoid = _compute_sigmoid(y)
        grad *= sigmoid * (1 + y * (1 - sigmoid))
    else:
        grad = tl.where(y > 0, grad, grad * slope)
    return centered, grad


@triton.jit(do_not_specialize=["P"])
def instance_backward_kernel(
    X: T, x_n: T, x_c: T, x_p: T, G: T, g_n: T, g_c: T, g_p: T, DX: T, dx_n: T, dx_c: T, dx_p: T,
    Gamma: T, gamma_n: T, gamma_c: T, Beta: T, beta_n: T, beta_c: T, Stats: T, Sums: T,
    P: T, C: T, split_size: T, per_sample: T, inverse_count: T, offset: T, slope: T,
    REDUCE: tl.constexpr, WRITE: tl.constexpr, ALIGN: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
    SILU: tl.constexpr = False, GROUPED: tl.constexpr = False,
) -> None:
    """`REDUCE` stores each split's sums of grad × xhat and of grad, which give the gradients of gamma and beta.

    `WRITE` stores the gradient of x, using those sums or else the totals in `Sums`. `per_sample` is 0 for batch norm,
    and `inverse_count` is the reciprocal of the number of values that the statistics cover. With `GROUPED`, the totals
    cover a group of channels, and each channel's share is already multiplied by its scale.
    """
    n, split, c, start, end = get_program_range(P // ALIGN * ALIGN, C, split_size, BLOCK_C)
    mean, rstd = load_pair(Stats, n * per_sample, c, C)
    scale, shift = _load_affine(Gamma, gamma_n, gamma_c, Beta, beta_n, beta_c, offset, n, c, C)
    gain = rstd * scale
    if REDUCE:
        sums_dy_xhat = tl.zeros([BLOCK_P, BLOCK_C], tl.float32)
        sums_dy = tl.zeros([BLOCK_P, BLOCK_C], tl.float32)
        for first in range(start, end, BLOCK_P):
            p = first + tl.arange(0, BLOCK_P)
            mask = (p < end)[:, None] & (c < C)[None, :]
            x_tile = get_tile_pointers(X + n * x_n, p, c, x_p, x_c)
            g_tile = get_tile_pointers(G + n * g_n, p, c, g_p, g_c)
            centered, grad = _load_backward_inputs(x_tile, g_tile, mask, mean, gain, shift, slope, SILU)
            sums_dy_xhat += grad * centered
            sums_dy += grad
        sum_dy_xhat, sum_dy = tl.sum(sums_dy_xhat, 0) * rstd, tl.sum(sums_dy, 0)
        store_pair(Sums, split, c, C, sum_dy_xhat, sum_dy)
    else:
        sum_dy_xhat, sum_dy = load_pair(Sums, n * per_sample, c, C)
    if WRITE:
        x_coefficient, mean_dy = sum_dy_xhat * inverse_count * rstd, sum_dy * inverse_count
        for first in range(start, end, BLOCK_P):
            p = first + tl.arange(0, BLOCK_P)
            mask = (p < end)[:, None] & (c < C)[None, :]
            x_tile = get_tile_pointers(X + n * x_n, p, c, x_p, x_c)
            g_tile = get_tile_pointers(G + n * g_n, p, c, g_p, g_c)
            centered, grad = _load_backward_inputs(x_tile, g_tile, mask, mean, gain, shift, slope, SILU)
            if GROUPED:
                dx = (grad * scale[None, :] - mean_dy[None, :] - centered * x_coefficient[None, :]) * rstd[None, :]
            else:
                dx = (grad - mean_dy[None, :] - centered * x_coefficient[None, :]) * gain[None, :]
            tl.store(get_tile_pointers(DX + n * dx_n, p, c, dx_p, dx_c), dx, mask)
# fmt: on


def get_tensor_strides(x: Tensor | None) -> tuple[Any, ...]:
    """Return `x` and its sample, channel and pixel strides. `x` is copied only if its pixels are unevenly spaced."""
    if x is None:
        return None, 0, 0, 0
    (_, _, height, width), (sample, channel, row, pixel) = x.shape, x.stride()
    if height > 1 and width > 1 and row != width * pixel:
        return get_tensor_strides(x.contiguous(memory_format=get_memory_format(x)))
    return x, sample, channel, pixel if width > 1 else row


def get_param_strides(p: Tensor | None) -> tuple[Any, ...]:
    """Return an `(N, C)` or `(C,)` parameter and its sample and channel strides."""
    return (None, 0, 0) if p is None else (p, p.stride(0) if p.ndim == 2 else 0, p.stride(-1))


def allocate_stats(x: Tensor, row_count: int) -> Tensor:
    return x.new_empty((row_count, 2, x.shape[1]), dtype=torch.float32)


def get_tile_config(x: Tensor, pixel_count: int, tile: Tile, max_block_c: int = 64) -> dict[str, int]:
    """Return a tile shape that is longest along the contiguous dimension of `x`."""
    pixel_count, channels = next_power_of_2(pixel_count), next_power_of_2(x.shape[1])
    if get_memory_format(x) == torch.channels_last:
        block_c = min(channels, max(max_block_c, tile.numel // pixel_count))
        return {"BLOCK_P": min(pixel_count, tile.numel // block_c), "BLOCK_C": block_c, "num_warps": tile.num_warps}
    block_p = min(pixel_count, tile.numel)
    return {"BLOCK_P": block_p, "BLOCK_C": min(channels, tile.numel // block_p), "num_warps": tile.num_warps}


class SplitPlan(NamedTuple):
    """The division of a map's planes among programs."""

    sizes: tuple[int, int, int]  # pixels, channels, and pixels per split
    split_count: int
    grid: tuple[int]
    config: dict[str, int]


def plan_splits(x: Tensor, tile: Tile) -> SplitPlan:
    n, channels, pixel_count = x.shape[0], x.shape[1], x.shape[2] * x.shape[3]
    # Narrow tiles give a small channels-last map enough programs in one launch.
    is_small = pixel_count * SECTOR_NUMEL <= 2 * MIN_TILES_PER_SPLIT * tile.numel
    config = get_tile_config(x, pixel_count, tile, SECTOR_NUMEL if is_small else 64)
    config["ALIGN"] = 1 if pixel_count % 16 or get_memory_format(x) == torch.channels_last else 16
    tile_count, block_count = cdiv(pixel_count, config["BLOCK_P"]), n * cdiv(channels, config["BLOCK_C"])
    split_tiles = tile_count
    if tile_count > 2 * MIN_TILES_PER_SPLIT:
        split_tiles = max(MIN_TILES_PER_SPLIT, cdiv(tile_count, cdiv(TARGET_PROGRAM_COUNT, block_count)))
    split_count, sizes = cdiv(tile_count, split_tiles), (pixel_count, channels, split_tiles * config["BLOCK_P"])
    return SplitPlan(sizes, split_count, (block_count * split_count,), config)


def launch_statistics(x: Tensor, plan: SplitPlan, stats: Tensor, eps: float) -> None:
    """Fill `stats`, which has one row per sample or one row for the batch."""
    row_count = x.shape[0] * plan.split_count
    final = row_count == len(stats)
    partials = stats if final else allocate_stats(x, row_count)
    launch_kernel(
        moments_kernel, plan.grid, *get_tensor_strides(x), partials, *plan.sizes, eps, FINAL=final, **plan.config
    )
    if not final:
        grid, args = (len(stats) * cdiv(x.shape[1], 8),), (partials, stats, row_count // len(stats), *plan.sizes, eps)
        launch_kernel(merge_kernel, grid, *args, BLOCK_PARTIALS=TILE_NUMEL // 8, BLOCK_C=8)


def launch_forward(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, y: Tensor, stats: Tensor,
    offset: float, eps: float, slope: float, tile: Tile,
) -> None:  # fmt: skip
    plan = plan_splits(x, tile)
    if plan.split_count > 1:
        launch_statistics(x, plan, stats, eps)
    args = *get_tensor_strides(x), *get_tensor_strides(y), *get_param_strides(gamma), *get_param_strides(beta), stats
    scalars = *plan.sizes, offset, eps, slope
    launch_kernel(instance_forward_kernel, plan.grid, *args, *scalars, REDUCE=plan.split_count == 1, **plan.config)


def launch_backward(
    grad: Tensor, x: Tensor, gamma: Tensor | None, beta: Tensor | None, stats: Tensor, dx: Tensor,
    offset: float, slope: float, tile: Tile,
) -> Tensor:  # fmt: skip
    """Fill `dx`, and return the gradients of scale and shift in the shape of `stats`."""
    plan = plan_splits(x, tile)
    row_count, group_count = x.shape[0] * plan.split_count, len(stats)
    maps = *get_tensor_strides(x), *get_tensor_strides(grad), *get_tensor_strides(dx)
    parameters = *get_param_strides(gamma), *get_param_strides(beta), stats
    scalars = *plan.sizes, int(group_count > 1), group_count * x.shape[1] / x.numel(), offset, slope
    launch = partial(launch_kernel, instance_backward_kernel, plan.grid, *maps, *parameters, **plan.config)
    sums = allocate_stats(x, row_count)
    launch(sums, *scalars, REDUCE=True, WRITE=row_count == group_count)
    if row_count != group_count:
        sums = sums.unflatten(0, (group_count, -1)).sum(1)
        launch(sums, *scalars, REDUCE=False, WRITE=True)
    return sums
