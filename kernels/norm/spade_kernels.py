"""Triton kernels for SPADE, whose scale and shift are per pixel.

Maps are indexed as in `instance_kernels`. `NORM` selects the statistics: `POSITIONAL` computes them from the tile,
which then holds every channel; `PRECOMPUTED` loads instance or batch statistics; `NONE` uses none. If `FACTOR` exceeds
5, gamma and beta are on the reduced grid. x is `UPSAMPLE` times smaller than the output, whose width is `W`.
"""

# Triton has no lists, so the kernels grow tuples, whose length mypy treats as fixed.
# mypy: disable-error-code="assignment"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from .. import dispatch
from ..launch import allocate_map, cdiv, get_memory_format, launch_kernel, next_power_of_2
from . import instance_kernels, reference
from .fallback import sum_pool
from .instance_kernels import TILE_NUMEL, Tile, get_program_range, get_tensor_strides, get_tile_pointers, load_pair
from .reference import unpack_modulation

POSITIONAL, PRECOMPUTED, NONE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
CELL_SIZE, MIDDLE = tl.constexpr(reference.VALUES_PER_CELL), tl.constexpr(reference.MIDDLE_INDEX)  # on the reduced grid

BACKWARD_TILES = (Tile(), Tile(TILE_NUMEL, 2))  # registers limit the tile


@triton.jit
def _get_reduced_index(position: T, FACTOR: tl.constexpr) -> T:
    phase = position % FACTOR
    return position // FACTOR * CELL_SIZE + tl.minimum(phase, MIDDLE) + tl.maximum(phase - (FACTOR - 1 - MIDDLE), 0)


@triton.jit
def _get_phase_range(index: T, FACTOR: tl.constexpr, POOL: tl.constexpr) -> tuple[T, T]:
    """Return the first phase and the number of `POOL`-pixel steps of region `index` along one side of a cell."""
    middle = MIDDLE // POOL
    first_phase = tl.where(index > middle, FACTOR - (2 * middle + 1 - index) * POOL, index * POOL)
    return first_phase, tl.where(index == middle, (FACTOR - 2 * MIDDLE) // POOL, 1)


@triton.jit
def _get_gamma_pixel(row: T, column: T, W: T, FACTOR: tl.constexpr) -> T:
    """Return the pixel of gamma that the output pixel (`row`, `column`) reads."""
    if FACTOR > CELL_SIZE:
        pixel = _get_reduced_index(row, FACTOR) * (W // FACTOR * CELL_SIZE) + _get_reduced_index(column, FACTOR)
    else:
        pixel = row * W + column
    return pixel


@triton.jit
def _store_merged(Out: T, out_c: T, out_p: T, sums: tl.tuple, pixels: tl.tuple, c: T, mask: T, merge: tl.tuple) -> None:
    """Store one sum, or 2×2 sums, which are first added along each axis on which they belong to the same pixel."""
    if len(sums) == 4:
        top, bottom = sums[0] + tl.where(merge[1], sums[1], 0.0), sums[2] + tl.where(merge[1], sums[3], 0.0)
        sums = top + tl.where(merge[0], bottom, 0.0), sums[1] + tl.where(merge[0], sums[3], 0.0), bottom, sums[3]
    for i in tl.static_range(len(sums)):
        is_first = ((i // 2 == 0) | ~merge[0]) & ((i % 2 == 0) | ~merge[1])
        tl.store(get_tile_pointers(Out, pixels[i], c, out_p, out_c), sums[i], mask & is_first)


# fmt: off
@triton.jit
def _load_normalized(
    X: T, x_c: T, x_p: T, Stats: T, row: T, p: T, c: T, mask: T, W: T, C: T, eps: T,
    NORM: tl.constexpr, UPSAMPLE: tl.constexpr,
) -> tuple[T, T]:
    """Return the normalized x at the output pixels `p`, and the reciprocal standard deviation."""
    if UPSAMPLE > 1:
        p = p // W // UPSAMPLE * (W // UPSAMPLE) + p % W // UPSAMPLE
    x = tl.load(get_tile_pointers(X, p, c, x_p, x_c), mask, 0.0).to(tl.float32)
    if NORM == POSITIONAL:
        x = tl.where(mask, x - tl.sum(x, 1)[:, None] / C, 0.0)
        x = tl.where(mask, x - tl.sum(x, 1)[:, None] / C, 0.0)  # removes the rounding error of a large mean
        rstd = tl.rsqrt(tl.sum(x * x, 1) / (C - 1) + eps)[:, None]
    elif NORM == PRECOMPUTED:
        mean, channel_rstd = load_pair(Stats, row, c, C)
        x -= mean[None, :]
        rstd = channel_rstd[None, :]
    else:
        rstd = 1.0
    return x * rstd, rstd


@triton.jit
def spade_forward_kernel(
    X: T, x_n: T, x_c: T, x_p: T, Y: T, y_n: T, y_c: T, y_p: T,
    Gamma: T, gamma_n: T, gamma_c: T, gamma_p: T, Beta: T, beta_n: T, beta_c: T, beta_p: T, Stats: T,
    P: T, W: T, C: T, per_sample: T, eps: T, slope: T,
    NORM: tl.constexpr, FACTOR: tl.constexpr, UPSAMPLE: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:
    n, _, c, start, _ = get_program_range(P, C, BLOCK_P, BLOCK_C)
    p = start + tl.arange(0, BLOCK_P)
    mask = (p < P)[:, None] & (c < C)[None, :]
    y, _ = _load_normalized(X + n * x_n, x_c, x_p, Stats, n * per_sample, p, c, mask, W, C, eps, NORM, UPSAMPLE)
    q = p
    if FACTOR > CELL_SIZE:
        q = _get_gamma_pixel(p // W, p % W, W, FACTOR)
    y *= 1 + tl.load(get_tile_pointers(Gamma + n * gamma_n, q, c, gamma_p, gamma_c), mask, 0.0).to(tl.float32)
    if Beta is not None:
        y += tl.load(get_tile_pointers(Beta + n * beta_n, q, c, beta_p, beta_c), mask, 0.0).to(tl.float32)
    tl.store(get_tile_pointers(Y + n * y_n, p, c, y_p, y_c), tl.where(y > 0, y, y * slope), mask)


@triton.jit
def spade_backward_kernel(
    X: T, x_n: T, x_c: T, x_p: T, G: T, g_n: T, g_c: T, g_p: T, DX: T, dx_n: T, dx_c: T, dx_p: T,
    Gamma: T, gamma_n: T, gamma_c: T, gamma_p: T, Beta: T, beta_n: T, beta_c: T, beta_p: T,
    DGamma: T, d_n: T, d_c: T, d_p: T, DBeta: T, Stats: T,
    cell_count: T, W: T, C: T, per_sample: T, eps: T, slope: T,
    NORM: tl.constexpr, FACTOR: tl.constexpr, UPSAMPLE: tl.constexpr, POOL: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:
    """A program owns one region of many cells and visits all of its pixels, so the sums need no atomics.

    It steps through squares of `POOL` × `POOL` output pixels (1 or 2), and `DX` is `POOL` times smaller than the
    output. On the reduced grid, a region is an end or the middle of a cell along each axis. Otherwise, a cell and its
    only region are one square. With `PRECOMPUTED`, `DX` is the gradient of the normalized x.
    """
    n, _, c, start, _ = get_program_range(cell_count, C, BLOCK_P, BLOCK_C)
    cell = start + tl.arange(0, BLOCK_P)
    mask = (cell < cell_count)[:, None] & (c < C)[None, :]
    X, G, DX, Gamma = X + n * x_n, G + n * g_n, DX + n * dx_n, Gamma + n * gamma_n
    if FACTOR > CELL_SIZE:
        REGIONS: tl.constexpr = 2 * (MIDDLE // POOL) + 1
        region_y, region_x = tl.program_id(1) // REGIONS, tl.program_id(1) % REGIONS
        top, height = _get_phase_range(region_y, FACTOR, POOL)
        left, width = _get_phase_range(region_x, FACTOR, POOL)
        top, left = top + cell // (W // FACTOR) * FACTOR, left + cell % (W // FACTOR) * FACTOR
        merge = region_y == REGIONS // 2, region_x == REGIONS // 2
    else:
        top, left, height, width = cell // (W // POOL) * POOL, cell % (W // POOL) * POOL, 1, 1
        merge = tl.full((), False, tl.int1), tl.full((), False, tl.int1)
    pixels, dgammas, dbetas = (), (), ()
    for i in tl.static_range(POOL * POOL):
        pixels += (_get_gamma_pixel(top + i // POOL, left + i % POOL, W, FACTOR),)
        dgammas += (tl.zeros([BLOCK_P, BLOCK_C], tl.float32),)
        dbetas += (tl.zeros([BLOCK_P, BLOCK_C], tl.float32),)
    for step in range(height * width):
        row, column = top + step // width * POOL, left + step % width * POOL
        p = row * W + column
        xhat, rstd = _load_normalized(X, x_c, x_p, Stats, n * per_sample, p, c, mask, W, C, eps, NORM, UPSAMPLE)
        dx, new_dgammas, new_dbetas = tl.zeros([BLOCK_P, BLOCK_C], tl.float32), (), ()
        for i in tl.static_range(POOL * POOL):
            scale = 1 + tl.load(get_tile_pointers(Gamma, pixels[i], c, gamma_p, gamma_c), mask, 0.0).to(tl.float32)
            y = xhat * scale
            if Beta is not None:
                beta = tl.load(get_tile_pointers(Beta + n * beta_n, pixels[i], c, beta_p, beta_c), mask, 0.0)
                y += beta.to(tl.float32)
            grad = tl.load(get_tile_pointers(G, p + (i // POOL * W + i % POOL), c, g_p, g_c), mask, 0.0).to(tl.float32)
            grad = tl.where(y > 0, grad, grad * slope)
            new_dgammas += (dgammas[i] + grad * xhat,)
            new_dbetas += (dbetas[i] + grad,)
            dx += grad * scale
        dgammas, dbetas = new_dgammas, new_dbetas
        if NORM == POSITIONAL:
            mean_dy, mean_dy_xhat = tl.sum(dx, 1) / C, tl.sum(dx * xhat, 1) / (C - 1)
            dx = (dx - mean_dy[:, None] - xhat * mean_dy_xhat[:, None]) * rstd
        tl.store(get_tile_pointers(DX, row // POOL * (W // POOL) + column // POOL, c, dx_p, dx_c), dx, mask)
    _store_merged(DGamma + n * d_n, d_c, d_p, dgammas, pixels, c, mask, merge)
    if DBeta is not None:
        _store_merged(DBeta + n * d_n, d_c, d_p, dbetas, pixels, c, mask, merge)
# fmt: on


def _plan_launch(
    x: Tensor, pixel_count: int, norm: str | None, factor: int, upsample: int, tile: Tile
) -> tuple[int, dict[str, Any]]:
    """Return the number of programs and the launch configuration."""
    if norm == "positional":
        block_c = next_power_of_2(x.shape[1])
        numel = max(tile.numel, block_c)
        if get_memory_format(x) != torch.channels_last:  # a tile spans a sector, if 16 warps have enough registers
            numel = min(max(tile.numel, block_c * instance_kernels.SECTOR_NUMEL), 4 * TILE_NUMEL)
        config = {"BLOCK_P": min(next_power_of_2(pixel_count), numel // block_c), "BLOCK_C": block_c}
        config |= {"NORM": POSITIONAL.value, "num_warps": tile.num_warps * numel // tile.numel}
    else:
        config = instance_kernels.get_tile_config(x, pixel_count, tile)
        config["NORM"] = (PRECOMPUTED if norm else NONE).value
    config |= {"FACTOR": factor if factor > CELL_SIZE.value else 1, "UPSAMPLE": upsample}
    return x.shape[0] * cdiv(pixel_count, config["BLOCK_P"]) * cdiv(x.shape[1], config["BLOCK_C"]), config


def launch_forward(
    x: Tensor, gamma: Tensor, beta: Tensor | None, y: Tensor, stats: Tensor,
    norm: str | None, eps: float, slope: float, factor: int, upsample: int, tile: Tile,
) -> None:  # fmt: skip
    if len(stats):
        instance_kernels.launch_statistics(x, instance_kernels.plan_splits(x, Tile()), stats, eps)
    _, channels, height, width = y.shape
    program_count, config = _plan_launch(x, height * width, norm, factor, upsample, tile)
    maps = [item for tensor in (x, y, *unpack_modulation(x, gamma, beta)) for item in get_tensor_strides(tensor)]
    scalars = height * width, width, channels, int(len(stats) > 1), eps, slope
    launch_kernel(spade_forward_kernel, (program_count,), *maps, stats if len(stats) else None, *scalars, **config)


def launch_backward(
    grad: Tensor, x: Tensor, gamma: Tensor, beta: Tensor | None, stats: Tensor, gradients: list[Tensor],
    norm: str | None, eps: float, slope: float, factor: int, upsample: int, tile: Tile,
) -> None:  # fmt: skip
    """Fill the `gradients` of `x`, `gamma` and, if present, `beta`. The last two have the same strides."""
    dx, (n, channels, height, width) = gradients[0], grad.shape
    gamma, beta = unpack_modulation(x, gamma, beta)
    dgamma, dbeta = unpack_modulation(x, gradients[1], gradients[2] if len(gradients) > 2 else None)
    is_reduced = factor > CELL_SIZE.value
    # Pooling holds four sums per gradient in registers, and its squares must not cross a region of the reduced grid.
    can_pool = (channels <= TILE_NUMEL or norm != "positional") and not (is_reduced and factor % 2)
    pool = 2 if upsample % 2 == 0 and can_pool else 1
    cell_count = height * width // (factor if is_reduced else pool) ** 2
    program_count, config = _plan_launch(x, cell_count, norm, factor, upsample, tile)
    if pool > 1:
        config["num_warps"] = min(2 * config["num_warps"], 16)
    if is_reduced and (tile != Tile() or dispatch.get_compute_capability(x.device) < 90):
        # Without an explicit register limit, ptxas spills a few values here to reach a higher occupancy.
        config["maxnreg"] = min(255, 2048 // config["num_warps"])
    grid = program_count, (2 * (MIDDLE.value // pool) + 1) ** 2 if is_reduced else 1
    pooled = allocate_map(x, (n, channels, height // pool, width // pool)) if len(stats) or upsample > pool else dx
    maps = [item for tensor in (x, grad, pooled, gamma, beta, dgamma) for item in get_tensor_strides(tensor)]
    args = *maps, dbeta, stats if len(stats) else None, cell_count, width, channels, int(len(stats) > 1), eps, slope
    launch_kernel(spade_backward_kernel, grid, *args, POOL=pool, **config)
    if len(stats):
        instance_kernels.launch_backward(sum_pool(pooled, upsample // pool), x, None, None, stats, dx, 0.0, 1.0, Tile())
    elif upsample > pool:
        dx.copy_(sum_pool(pooled, upsample // pool))
