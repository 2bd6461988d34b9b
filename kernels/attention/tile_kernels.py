"""Triton functions that address the tokens of a window and the tiles of its bias.

`geometry` is (rows of windows, columns of windows, window height, window width, heads, dim, row shift, column shift).
The shifts are compile-time constants. A window's `origin` is (image, top, left, head), before the shift.

A bias is contiguous (heads, tokens, padded tokens). Its rows are padded so that they can be loaded as vectors.
"""

import math

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from . import reference

LOG2_E = tl.constexpr(math.log2(math.e))
SHIFT_MASK_VALUE = tl.constexpr(reference.SHIFT_MASK_VALUE)
BIAS_ALIGNMENT = tl.constexpr(8)  # 16 bytes of 16-bit values


def pad_bias(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else F.pad(bias, (0, -bias.shape[-1] % BIAS_ALIGNMENT.value)).contiguous()


@triton.jit
def get_window_origin(window: T, head: T, geometry: tl.tuple) -> tuple:
    image = tl.cast(window // geometry[1] // geometry[0], tl.int64)
    top = tl.cast(window // geometry[1] % geometry[0], tl.int64) * geometry[2]
    left = tl.cast(window % geometry[1], tl.int64) * geometry[3]
    return image, top, left, head.to(tl.int64)


@triton.jit
def get_stats_offset(window: T, head: T, geometry: tl.tuple) -> T:
    """Return the offset of a window's queries in `LSE` and `Delta`."""
    return (tl.cast(window, tl.int64) * geometry[4] + head) * (geometry[2] * geometry[3])


@triton.jit
def get_program_tokens(geometry: tl.tuple, BLOCK_M: tl.constexpr) -> tuple:
    """Return the origin of this program's window, its token indices, and its offset in `LSE`."""
    # Only the first grid axis can exceed 65,535. Heads vary fastest, so that concurrent programs share cache lines.
    program, heads = tl.program_id(0), geometry[4]
    tile_count = (geometry[2] * geometry[3] + BLOCK_M - 1) // BLOCK_M
    tokens = program // heads % tile_count * BLOCK_M + tl.arange(0, BLOCK_M)
    window, head = program // heads // tile_count, program % heads
    return get_window_origin(window, head, geometry), tokens, get_stats_offset(window, head, geometry)


@triton.jit
def _get_token_positions(origin: tl.tuple, tokens: T, geometry: tl.tuple) -> tuple[T, T]:
    """Return the tokens' rows and columns relative to `origin`. They are below the shift where it wraps around."""
    row, column = tokens // geometry[3], tokens % geometry[3]
    if geometry[6] + geometry[7] > 0:
        height, width = geometry[0] * geometry[2], geometry[1] * geometry[3]
        row, column = row + geometry[6], column + geometry[7]
        row = tl.where(origin[1].to(tl.int32) + row < height, row, row - height)
        column = tl.where(origin[2].to(tl.int32) + column < width, column, column - width)
    return row, column


@triton.jit
def _get_tile_pointers(
    x: T, strides: tl.tuple, origin: tl.tuple, tokens: T, geometry: tl.tuple, BLOCK_D: tl.constexpr,
    USE_INT64: tl.constexpr,
) -> tuple[T, T]:  # fmt: skip
    """Return the pointers of a (tokens, BLOCK_D) tile, and its bounds mask."""
    image, top, left, head = origin
    channels = tl.arange(0, BLOCK_D)
    mask = (tokens < geometry[2] * geometry[3])[:, None] & (channels < geometry[5])[None, :]
    row, column = _get_token_positions(origin, tokens, geometry)
    if USE_INT64:
        row, column, channels = row.to(tl.int64), column.to(tl.int64), channels.to(tl.int64)
    x += image * strides[0] + top * strides[1] + left * strides[2] + head * strides[3]
    return x + ((row * strides[1] + column * strides[2])[:, None] + channels[None, :] * strides[4]), mask


@triton.jit
def load_tile(
    x: T, strides: tl.tuple, origin: tl.tuple, tokens: T, geometry: tl.tuple, BLOCK_D: tl.constexpr,
    USE_INT64: tl.constexpr,
) -> T:  # fmt: skip
    pointers, mask = _get_tile_pointers(x, strides, origin, tokens, geometry, BLOCK_D, USE_INT64)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def store_tile(
    x: T, strides: tl.tuple, origin: tl.tuple, tokens: T, geometry: tl.tuple, tile: T, BLOCK_D: tl.constexpr,
    USE_INT64: tl.constexpr,
) -> None:  # fmt: skip
    pointers, mask = _get_tile_pointers(x, strides, origin, tokens, geometry, BLOCK_D, USE_INT64)
    tl.store(pointers, tile.to(x.dtype.element_ty), mask)


@triton.jit
def _get_bias_pointers(Bias: T, matrix: T, queries: T, keys: T, geometry: tl.tuple) -> tuple[T, T]:
    """Return the pointers and the bounds mask of a tile, for `queries` and `keys` that broadcast to its shape."""
    token_count = geometry[2] * geometry[3]
    row_size = (token_count + BIAS_ALIGNMENT - 1) // BIAS_ALIGNMENT * BIAS_ALIGNMENT
    pointers = Bias + matrix.to(tl.int64) * token_count * row_size + (queries * row_size + keys)
    return pointers, (queries < token_count) & (keys < row_size)


@triton.jit
def store_bias_tile(Bias: T, matrix: T, queries: T, keys: T, geometry: tl.tuple, tile: T) -> None:
    pointers, mask = _get_bias_pointers(Bias, matrix, queries[:, None], keys[None, :], geometry)
    tl.store(pointers, tile, mask)


@triton.jit
def _get_regions(origin: tl.tuple, tokens: T, geometry: tl.tuple) -> T:
    """Return a number that is equal for tokens that wrapped around in the same directions."""
    row, column = _get_token_positions(origin, tokens, geometry)
    return tl.where(row < geometry[6], 2, 0) + tl.where(column < geometry[7], 1, 0)


@triton.jit
def add_bias(logits: T, Bias: T, origin: tl.tuple, queries: T, keys: T, geometry: tl.tuple) -> T:
    """Add the bias and the mask of shifted windows to base-2 `logits`, to whose shape the token indices broadcast."""
    if Bias is not None:
        pointers, mask = _get_bias_pointers(Bias, origin[3], queries, keys, geometry)
        logits += tl.load(pointers, mask, other=0.0).to(tl.float32) * LOG2_E
    if geometry[6] + geometry[7] > 0:
        is_adjacent = _get_regions(origin, queries, geometry) == _get_regions(origin, keys, geometry)
        logits = tl.where(is_adjacent, logits, logits + SHIFT_MASK_VALUE * LOG2_E)
    return logits
