"""The Triton kernel of `max_pool2x2`, for both passes. A program owns a tile of 2×2 cells and channels."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from ..launch import cdiv, launch_kernel, next_power_of_2

TILE_SIZE = 1024


# fmt: off
@triton.jit(do_not_specialize=["row_count", "H", "W"])
def max_pool_kernel(
    X: T, Y: T, GradX: T, SkipGrad: T, row_count: T, H: T, W: T, C: T, BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr
) -> None:
    """Write the maxima to `Y` or, with `GradX`, route the gradient in `Y` to them and add `SkipGrad`.

    `row_count` counts the rows of cells in the batch. The incomplete cells of an odd size receive only `SkipGrad`.
    """
    channel_blocks, cell_rows, cell_columns = tl.cdiv(C, BLOCK_C), tl.cdiv(H, 2), tl.cdiv(W, 2)
    cell = tl.program_id(0) // channel_blocks * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    c = tl.program_id(0) % channel_blocks * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    row, x = cell // cell_columns, cell % cell_columns
    n, y = (row // cell_rows).to(tl.int64), row % cell_rows
    exists = (row < row_count) & (c < C)
    is_complete = exists & (y < H // 2) & (x < W // 2)
    corner = (n * H + 2 * y) * W + 2 * x

    maximum = tl.load(X + corner * C + c, is_complete, 0.0).to(tl.float32)
    argmax = tl.zeros(maximum.shape, tl.int32)
    for tap in tl.static_range(1, 4):
        value = tl.load(X + (corner + tap // 2 * W + tap % 2) * C + c, is_complete, 0.0).to(tl.float32)
        is_greater = (value > maximum) | (value != value)  # as in PyTorch, NaN propagates and the first tie wins
        maximum, argmax = tl.where(is_greater, value, maximum), tl.where(is_greater, tap, argmax)

    pooled = Y + ((n * (H // 2) + y) * (W // 2) + x) * C + c
    if GradX is None:
        tl.store(pooled, maximum, is_complete)
    else:
        grad = tl.load(pooled, is_complete, 0.0).to(tl.float32)
        for tap in tl.static_range(4):
            index = (corner + tap // 2 * W + tap % 2) * C + c
            mask = exists & (2 * y + tap // 2 < H) & (2 * x + tap % 2 < W)
            value = tl.where(argmax == tap, grad, 0.0)
            if SkipGrad is not None:
                value += tl.load(SkipGrad + index, mask, 0.0).to(tl.float32)
            tl.store(GradX + index, value, mask)
# fmt: on


def launch_pooling(x: Tensor, y: Tensor, grad_x: Tensor | None, skip_grad: Tensor | None) -> None:
    n, channels, height, width = x.shape
    row_count, block_c = n * cdiv(height, 2), min(next_power_of_2(channels), 64)
    block_m = TILE_SIZE // block_c
    grid = (cdiv(row_count * cdiv(width, 2), block_m) * cdiv(channels, block_c),)
    launch_kernel(max_pool_kernel, grid, x, y, grad_x, skip_grad, row_count, height, width, channels, block_m, block_c)
