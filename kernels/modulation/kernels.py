"""One Triton kernel that applies a table of `transforms.py` along both axes, in either direction.

A program owns a tile of cells and channels. It loads all values of those cells, combines them in float32 registers
and stores all results, so each tensor crosses the memory bus once. The tables are unrolled at compile time.
"""

# Triton has no lists, so the kernels grow tuples, whose length mypy treats as fixed.
# mypy: disable-error-code="assignment"

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from ..launch import cdiv, launch_kernel, next_power_of_2
from .transforms import Transform


@triton.jit
def _combine(values: tl.tuple, MATRIX: tl.constexpr, ROW: tl.constexpr) -> T:
    total = tl.full(values[0].shape, -0.0, tl.float32)  # the compiler removes an addition of -0, but not of +0
    for i in tl.static_range(len(values)):
        if MATRIX[ROW][i] == 1:
            total += values[i]
        elif MATRIX[ROW][i] == -1:
            total -= values[i]
    return total


@triton.jit
def _get_map_pointers(Map: T, strides: tl.tuple, tile: tl.tuple, row: T, column: T) -> T:
    """Return pointers to the pixel at (`row`, `column`) relative to the top left corner of each cell."""
    n, top, left, c = tile
    offset = row * tl.cast(strides[1], tl.int64) + column * tl.cast(strides[2], tl.int64)
    return Map + offset + (n * strides[0] + top * strides[1] + left * strides[2] + c)


@triton.jit
def _get_packed_pointers(
    Packed: tl.tuple, cell: T, c: T, shift: T, cell_count: T, C: T,
    PACKING: tl.constexpr, ENTRY: tl.constexpr,
) -> T:  # fmt: skip
    """Return pointers to this `ENTRY` of each `cell + shift`."""
    GROUP: tl.constexpr = PACKING[ENTRY][0]
    TERM_COUNT: tl.constexpr = PACKING[ENTRY][3]
    first_row = tl.cast(cell_count, tl.int64) * PACKING[ENTRY][1] + shift
    return Packed[GROUP] + (first_row * TERM_COUNT + PACKING[ENTRY][2]) * C + (cell * (TERM_COUNT * C) + c)


@triton.jit
def _is_inside(position: T, size: T, OFFSET: tl.constexpr) -> T:
    """Return whether the cell at `position + OFFSET` exists, for an `OFFSET` of -1, 0 or 1."""
    inside = tl.full(position.shape, True, tl.int1)
    if OFFSET < 0:
        inside = position > 0
    elif OFFSET > 0:
        inside = position < size - 1
    return inside


@triton.jit
def _is_nonzero(position: T, size: T, ENTRY: tl.constexpr, LAST: tl.constexpr) -> T:
    """With reflection, the pixel outside the map equals the cell's middle, so the outermost difference is zero."""
    return _is_inside(position, size, (ENTRY == LAST) - (ENTRY == 0))


# fmt: off
@triton.jit
def cell_transform_kernel(
    Map: T, Packed: tl.tuple, Gate: T, Bias: T, map_strides: tl.tuple, gate_strides: tl.tuple,
    cell_count: T, height: T, width: T, map_channels: T, packed_channels: T,
    CELL_SIZE: tl.constexpr, ENTRY_COUNT: tl.constexpr, PACKING: tl.constexpr, SOURCES: tl.constexpr,
    MATRIX: tl.constexpr, TO_PACKED: tl.constexpr, REFLECT: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:
    """The map counts as zero where `Gate` is not positive. `Bias` is added to the middle entry of `Packed` on load."""
    LAST: tl.constexpr = ENTRY_COUNT - 1
    channel_blocks = tl.cdiv(packed_channels, BLOCK_C)
    cell = tl.program_id(0) // channel_blocks * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    c = tl.program_id(0) % channel_blocks * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    y, x = cell // width % height, cell % width
    tile = (cell // width // height).to(tl.int64), y.to(tl.int64) * CELL_SIZE, x.to(tl.int64) * CELL_SIZE, c
    valid = (cell < cell_count) & (c < map_channels)
    cell = cell.to(tl.int64)

    columns = ()  # for each source column, its values after the transform along the rows
    for j in tl.static_range(len(SOURCES)):
        values = ()
        for i in tl.static_range(len(SOURCES)):
            mask = valid & _is_inside(y, height, SOURCES[i][0]) & _is_inside(x, width, SOURCES[j][0])
            if TO_PACKED:
                row, column = SOURCES[i][0] * CELL_SIZE + SOURCES[i][1], SOURCES[j][0] * CELL_SIZE + SOURCES[j][1]
                value = tl.load(_get_map_pointers(Map, map_strides, tile, row, column), mask, 0.0).to(tl.float32)
                if Gate is not None:
                    gate = tl.load(_get_map_pointers(Gate, gate_strides, tile, row, column), mask, 0.0)
                    value = tl.where(gate.to(tl.float32) <= 0, 0.0, value)
            else:
                if REFLECT:
                    mask &= _is_nonzero(y + SOURCES[i][0], height, SOURCES[i][1], LAST)
                    mask &= _is_nonzero(x + SOURCES[j][0], width, SOURCES[j][1], LAST)
                shift = SOURCES[i][0] * width + SOURCES[j][0]
                pointers = _get_packed_pointers(
                    Packed, cell, c, shift, cell_count, packed_channels, PACKING,
                    SOURCES[i][1] * ENTRY_COUNT + SOURCES[j][1],
                )
                value = tl.load(pointers, mask, 0.0).to(tl.float32)
                if Bias is not None and 2 * i == LAST and 2 * j == LAST:
                    value += tl.load(Bias + c, c < map_channels, 0.0).to(tl.float32)
            values += (value,)
        combined = ()
        for i in tl.static_range(len(MATRIX)):
            combined += (_combine(values, MATRIX, i),)
        columns += (combined,)

    for i in tl.static_range(len(MATRIX)):
        values = ()
        for j in tl.static_range(len(SOURCES)):
            values += (columns[j][i],)
        for j in tl.static_range(len(MATRIX)):
            value = _combine(values, MATRIX, j)
            if TO_PACKED:
                if REFLECT:
                    value = tl.where(_is_nonzero(y, height, i, LAST) & _is_nonzero(x, width, j, LAST), value, 0.0)
                pointers = _get_packed_pointers(
                    Packed, cell, c, 0, cell_count, packed_channels, PACKING, i * ENTRY_COUNT + j
                )
                tl.store(pointers, value, (cell < cell_count) & (c < packed_channels))
            else:
                if Gate is not None:
                    gate = tl.load(_get_map_pointers(Gate, gate_strides, tile, i, j), valid, 0.0)
                    value = tl.where(gate.to(tl.float32) <= 0, 0.0, value)
                tl.store(_get_map_pointers(Map, map_strides, tile, i, j), value, valid)
# fmt: on


def _get_map_strides(x: Tensor | None) -> tuple[Tensor | None, tuple[int, ...]]:
    """Return `x`, copied if its channels are not contiguous, and its sample, row and column strides."""
    if x is None:
        return None, (0, 0, 0)
    x = x if x.stride(1) == 1 else x.contiguous(memory_format=torch.channels_last)
    return x, (x.stride(0), x.stride(2), x.stride(3))


def launch_transform(
    x: Tensor, packed: list[Tensor], gate: Tensor | None, bias: Tensor | None, transform: Transform, to_packed: bool,
    reflect: bool,
) -> None:  # fmt: skip
    """Fill `packed` from the map `x` or, if not `to_packed`, the channels-last `x` from `packed`."""
    (_, cell_count, packed_channels), size = packed[0].shape, transform.cell_size
    sizes = cell_count, x.shape[2] // size, x.shape[3] // size, x.shape[1], packed_channels
    maps, strides = zip(_get_map_strides(x), _get_map_strides(gate), strict=True)
    # A thread holds dozens of tiles at once, so it gets one 8-byte vector of each, or one value if that is unaligned.
    numel = 128 * (8 // max(x.itemsize, packed[0].itemsize) if x.shape[1] % 16 == 0 else 1)
    block_c = min(next_power_of_2(packed_channels), 128)
    grid = (cdiv(cell_count, numel // block_c) * cdiv(packed_channels, block_c),)
    tables = size, transform.entry_count, transform.packing, transform.sources, transform.matrix
    args = maps[0], tuple(packed), maps[1], bias, *strides, *sizes, *tables, to_packed, reflect
    # Without an explicit register limit, ptxas spills a few values to reach a higher occupancy.
    launch_kernel(cell_transform_kernel, grid, *args, BLOCK_M=numel // block_c, BLOCK_C=block_c, maxnreg=255)
