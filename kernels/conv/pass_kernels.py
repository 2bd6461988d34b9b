"""The kernels without matrix products. `ALIGN` divides the channel count, which lets the compiler vectorize."""

import triton
import triton.language as tl
from triton.language import tensor as T

from .tile_kernels import add_residual, finish_tile, load_affine, load_input, pad_index, store_pooled_input


# fmt: off
@triton.jit
def locate_pixels(H: T, W: T, C: T, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tuple[T, T, T, T, T]:
    """Return this program's sample, tile index, pixel rows, pixel columns and channels."""
    channel_blocks, pixel_blocks = tl.cdiv(C, BLOCK_N), tl.cdiv(H * W, BLOCK_M)
    tile = tl.program_id(0) // channel_blocks
    pixel = tile % pixel_blocks * BLOCK_M + tl.arange(0, BLOCK_M)
    c = tl.program_id(0) % channel_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    return (tile // pixel_blocks).to(tl.int64), tile.to(tl.int64), pixel // W, pixel % W, c


@triton.jit
def find_mirror(i: T, size: T, PAD: tl.constexpr, SIDE: tl.constexpr) -> tuple[T, T]:
    """Return an index in a reflection-padded axis that copies `i`: its own (0), before the start (1), past the end (2).

    `SIDE` 3 combines 1 and 2, for an axis so long that no index has both.
    """
    at_start, at_end = (i >= 1) & (i <= PAD) & (SIDE != 2), (i >= size - 1 - PAD) & (i <= size - 2) & (SIDE != 1)
    index, exists = tl.where(at_start, PAD - i, 2 * size - 2 + PAD - i), at_start | at_end
    if SIDE == 0:
        index, exists = i + PAD, i < size
    return index, exists


@triton.jit(do_not_specialize=["H", "W", "C", "out_H", "out_W"])
def window_kernel(
    X: T, Out: T, Act: T, OutAct: T, Epilogue: T, H: T, W: T, C: T, out_H: T, out_W: T,
    KERNEL: tl.constexpr, STRIDE: tl.constexpr, PAD: tl.constexpr, REFLECT: tl.constexpr, TRANSPOSED: tl.constexpr,
    CLOSE_MIRRORS: tl.constexpr, RESIDUAL_SHIFT: tl.constexpr, ALIGN: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:
    """Average over `KERNEL`×`KERNEL` windows or, if `TRANSPOSED`, compute the adjoint of reflection padding.

    With `CLOSE_MIRRORS`, the map is so small that a pixel can have a mirror on both sides.
    """
    C = C // ALIGN * ALIGN
    n, tile, y, x, c = locate_pixels(out_H, out_W, C, BLOCK_M, BLOCK_N)
    affine, total = load_affine(Act, n, c, C), tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    TAPS: tl.constexpr = (3 if CLOSE_MIRRORS else 2) if TRANSPOSED else KERNEL
    for tap in tl.static_range(TAPS * TAPS):
        if TRANSPOSED:
            source_y, mask_y = find_mirror(y, out_H, PAD, tap // TAPS * (1 if CLOSE_MIRRORS else 3))
            source_x, mask_x = find_mirror(x, out_W, PAD, tap % TAPS * (1 if CLOSE_MIRRORS else 3))
        else:
            source_y, mask_y = pad_index(y * STRIDE + (tap // TAPS - PAD), H, REFLECT)
            source_x, mask_x = pad_index(x * STRIDE + (tap % TAPS - PAD), W, REFLECT)
        index = ((source_y * W + source_x) * C)[:, None] + c[None, :]
        mask = (mask_y & mask_x)[:, None] & (c < C)[None, :]
        total += load_input(X, n * H * W * C, index, mask, Act, affine).to(tl.float32)
    total *= 1.0 / (KERNEL * KERNEL)
    finish_tile(total, Out, Epilogue, OutAct, n, tile, y, x, c, out_H, out_W, C, RESIDUAL_SHIFT)
    if Out.pooled is not None:
        store_pooled_input(X, Out.pooled, n, y, x, y < out_H, c, H, W, C)


@triton.jit(do_not_specialize=["H", "W"])
def norm_gradient_kernel(
    Grad: T, X: T, DX: T, Sums: T, Act: T, Epilogue: T, H: T, W: T, C: T, sums_stride: T,
    RESIDUAL_SHIFT: tl.constexpr, ALIGN: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:
    """Finish an instance norm's backward pass from the `Sums` that `store_output` reduced, and add a residual."""
    C = C // ALIGN * ALIGN
    n, _, y, x, c = locate_pixels(H, W, C, BLOCK_M, BLOCK_N)
    mask = (y < H)[:, None] & (c < C)[None, :]
    index = n * H * W * C + ((y * W + x) * C)[:, None] + c[None, :]
    gain, _offset, mean, rstd = load_affine(Act, n, c, C)
    mean_dy_xhat = tl.load(Sums + n * sums_stride + c, c < C, 0.0) / (H * W)
    mean_dy = tl.load(Sums + n * sums_stride + C + c, c < C, 0.0) / (H * W)
    centered = tl.load(X + index, mask, 0.0).to(tl.float32) - mean[None, :]
    grad = tl.load(Grad + index, mask, 0.0).to(tl.float32)
    dx = (grad - mean_dy[None, :] - centered * (mean_dy_xhat * rstd)[None, :]) * gain[None, :]
    tl.store(DX + index, add_residual(dx, Epilogue, n, y, x, c, mask, H, W, C, RESIDUAL_SHIFT), mask)


@triton.jit(do_not_specialize=["rows", "parts", "C", "sample_stride"])
def bias_kernel(
    Sums: T, Weights: T, Bias: T, rows: T, parts: T, C: T, sample_stride: T, scale: T,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:
    """Reduce `Sums`, which is `(N, parts, C)`, to the bias's gradient, with optional `Weights` for the samples."""
    c = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for first in range(0, rows, BLOCK_M):
        row = first + tl.arange(0, BLOCK_M)
        index = (row // parts * sample_stride + row % parts * C)[:, None] + c[None, :]
        values = tl.load(Sums + index, (row < rows)[:, None] & (c < C)[None, :], 0.0)
        if Weights is not None:
            values *= tl.load(Weights + row // parts, row < rows, 0.0)[:, None]
        total += values
    tl.store(Bias + c, tl.sum(total, 0) * scale, c < C)


@triton.jit(do_not_specialize=[*range(2, 5), *range(6, 9), *range(10, 15)])  # all integers but the column strides
def filter_kernel(
    Source: T, Target: T, rows: T, columns: T, source_row: T, source_column: T, source_y: T, source_x: T,
    target_row: T, target_column: T, target_y: T, target_x: T, source_size: T, target_size: T, flips: T, scale: T,
    BLOCK: tl.constexpr,
) -> None:
    """Copy a filter to another dtype and layout. Between sizes 3 and 4, apply the 2×2 box average or its adjoint."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (column < columns)
    tap_y, tap_x = tl.program_id(2) // target_size, tl.program_id(2) % target_size
    padding, window = tl.maximum(target_size - source_size, 0), 1 + tl.abs(target_size - source_size)
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for tap in range(window * window):
        y, x = tap_y + tap // window - padding, tap_x + tap % window - padding
        if tl.minimum(y, x) >= 0 and tl.maximum(y, x) < source_size:
            pointers = Source + y * source_y + x * source_x + (row * source_row + column * source_column)
            total += tl.load(pointers, mask, 0.0).to(tl.float32)
    if flips != 0:
        tap_y, tap_x = target_size - 1 - tap_y, target_size - 1 - tap_x
    pointers = Target + tap_y * target_y + tap_x * target_x + (row * target_row + column * target_column)
    tl.store(pointers, total * (scale / (window * window)), mask)


@triton.jit(do_not_specialize=["tangent_count"])
def tangent_kernel(
    X: T, Tangent: T, Activated: T, Combined: T, Weights: T, TangentWeight: T, numel: T, tangent_count: T, slope: T,
    BLOCK: tl.constexpr,
) -> None:
    """See `leaky_relu_tangent`. A sample has `numel` elements."""
    blocks = tl.cdiv(numel, BLOCK)
    n = tl.program_id(0) // blocks
    position = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    index, mask = n.to(tl.int64) * numel + position, position < numel
    x = tl.load(X + index, mask).to(tl.float32)
    derivative = tl.where(x > 0, 1.0, slope)
    tangent_mask = position < tl.where(n < tangent_count, numel, 0)
    tangent = derivative * tl.load(Tangent + index, tangent_mask, 0.0).to(tl.float32)
    if Activated is not None:
        tl.store(Activated + index, tangent, tangent_mask)
    tl.store(Combined + index, derivative * x * tl.load(Weights + n) + tangent * tl.load(TangentWeight), mask)
# fmt: on
