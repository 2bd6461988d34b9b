"""The convolution of wide layers: an implicit matrix product whose rows are consecutive output pixels of one sample.

It has no prologue, so that its operands go from memory to the tensor cores without passing through registers.
"""

import triton
import triton.language as tl
from triton.language import tensor as T

from .tile_kernels import finish_tile, locate_filter, locate_taps, pad_index


# fmt: off
@triton.jit(do_not_specialize=["H", "W", "out_H", "out_W"])
def gemm_conv_kernel(
    X: T, Filter: T, Out: T, Act: T, OutAct: T, Epilogue: T, H: T, W: T, C: T, out_H: T, out_W: T, out_C: T,
    KERNEL: tl.constexpr, STRIDE: tl.constexpr, PAD: tl.constexpr, REFLECT: tl.constexpr, TRANSPOSED: tl.constexpr,
    RESIDUAL_SHIFT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:
    PHASES: tl.constexpr = STRIDE if TRANSPOSED else 1
    TAP_STEP: tl.constexpr = -STRIDE if TRANSPOSED else 1
    grid_W, channel_blocks = tl.cdiv(out_W, PHASES), tl.cdiv(out_C, BLOCK_N)
    tile, pixel_blocks = tl.program_id(0) // channel_blocks, tl.cdiv(tl.cdiv(out_H, PHASES) * grid_W, BLOCK_M)
    phase_y, phase_x, block = tile // PHASES % PHASES, tile % PHASES, tile // (PHASES * PHASES)
    n, pixel = (block // pixel_blocks).to(tl.int64), block % pixel_blocks * BLOCK_M + tl.arange(0, BLOCK_M)
    y, x = pixel // grid_W, pixel % grid_W
    out_c = tl.program_id(0) % channel_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    taps_y, offset_y, first_y = locate_taps(phase_y, KERNEL, STRIDE, PAD, TRANSPOSED)
    taps_x, offset_x, first_x = locate_taps(phase_x, KERNEL, STRIDE, PAD, TRANSPOSED)

    accumulator = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    tap_count = taps_y * taps_x
    for step in range(tap_count * tl.cdiv(C, BLOCK_K)):
        tap_y, tap_x = step % tap_count // taps_x, step % tap_count % taps_x
        c = step // tap_count * BLOCK_K + tl.arange(0, BLOCK_K)
        source_y, mask_y = pad_index(y * (STRIDE // PHASES) + (offset_y + tap_y), H, REFLECT)
        source_x, mask_x = pad_index(x * (STRIDE // PHASES) + (offset_x + tap_x), W, REFLECT)
        index = ((source_y * W + source_x) * C)[:, None] + c[None, :]
        inputs = tl.load(X + n * H * W * C + index, (mask_y & mask_x)[:, None] & (c < C)[None, :], 0.0)
        tap = (first_y + tap_y * TAP_STEP) * KERNEL + first_x + tap_x * TAP_STEP
        index = locate_filter(tap, c, out_c, C, out_C, KERNEL, TRANSPOSED)
        weights = tl.load(Filter + index, (c < C)[:, None] & (out_c < out_C)[None, :], 0.0)
        accumulator = tl.dot(inputs, weights, accumulator, input_precision="ieee")
    finish_tile(accumulator, Out, Epilogue, OutAct, n, tile.to(tl.int64), y * PHASES + phase_y, x * PHASES + phase_x,
                out_c, out_H, out_W, out_C, RESIDUAL_SHIFT)
# fmt: on
