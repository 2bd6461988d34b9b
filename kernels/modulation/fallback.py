"""SPADE's convolution, ReLU, convolution, evaluated on a coarse condition without upsampling it.

Take one axis, a filter (w0, w1, w2) with sum S, and a cell of the upsampled condition that holds c. Every output is S
times the cell's middle value, plus the taps that read another value times their *difference* from that value:

    first convolution     start   S·c + w0·(previous c − c)
                          middle  S·c
                          end     S·c + w2·(next c − c)

    second, on the        0       S·m + w0·(previous z − m) + w1·(a − m)
    hidden start a,       1       S·m + w0·(a − m)
    middle m and end z    2       S·m
                          3       S·m + w2·(z − m)
                          4       S·m + w1·(z − m) + w2·(next a − m)

That is 3 and 7 products per axis and cell, where the plain convolutions make 3 × factor each. In two dimensions they
are one batched matrix product for the first convolution and four for the second.

In this file, maps are `(..., N, h, w, channels)`, with the position within the cell in the leading dimensions.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .reference import Convolution, apply_output_convs

ROW_DIM, COLUMN_DIM = -3, -2


def _shift_cells(x: Tensor, middle: Tensor, axis: int, step: int, reflect: bool) -> Tensor:
    """Return `x` at the previous (`step=-1`) or next cell. Outside the map, reflection reads the cell's `middle`."""
    size = x.shape[axis]
    border = middle.narrow(axis, 0 if step < 0 else size - 1, 1)
    parts = [border if reflect else torch.zeros_like(border), x.narrow(axis, 0 if step < 0 else 1, size - 1)]
    return torch.cat(parts if step < 0 else parts[::-1], axis)


def _get_inner_taps(weight: Tensor, axis: int) -> Tensor:
    """Return w0, S and w2, stacked in a new first dimension."""
    w0, w1, w2 = weight.unbind(axis)
    return torch.stack([w0, w0 + w1 + w2, w2])


def _get_outer_taps(weight: Tensor, axis: int) -> Tensor:
    """Return (w0, w1) and (w1, w2), stacked in a new first dimension, each concatenated along the input channels."""
    w0, w1, w2 = weight.unbind(axis)
    return torch.stack([torch.cat([w0, w1], -1), torch.cat([w1, w2], -1)])


def _multiply_taps(x: Tensor, taps: Tensor) -> list[list[Tensor]]:
    """Multiply `(j, i, N, h, w, K)` by `(j, i, O, K)`, and return the maps as `[i][j]`."""
    y = torch.bmm(x.flatten(2, 4).flatten(0, 1), taps.flatten(0, 1).to(x.dtype).mT)
    maps = y.view(y.shape[0], *x.shape[2:5], y.shape[2]).unbind()
    return [list(maps[i :: x.shape[1]]) for i in range(x.shape[1])]


def _add_middle(terms: list[list[Tensor]], bias: Tensor) -> list[list[Tensor]]:
    """Add the middle term to the others, along both axes."""
    m = len(terms) // 2
    terms[m][m] = terms[m][m] + bias.to(terms[m][m].dtype)
    rows = [[term if j == m else term + row[m] for j, term in enumerate(row)] for row in terms]
    return [row if i == m else [a + b for a, b in zip(row, rows[m], strict=True)] for i, row in enumerate(rows)]


def _interleave(maps: list[list[Tensor]], indices: Sequence[int]) -> Tensor:
    """Return a channels-last `(N, C, H, W)` map whose cells hold the positions `indices`."""
    first = maps[0][0]
    n, h, w, c = first.shape
    rows = [torch.stack([maps[i][j] for j in indices], 3) for i in indices]
    return torch.stack(rows, 2).view(n, h * len(indices), w * len(indices), c).permute(0, 3, 1, 2)


def _compute_hidden_conv(condition: Tensor, weight: Tensor, bias: Tensor, reflect: bool) -> list[list[Tensor]]:
    """Return the hidden map at the start, middle and end of each cell, along both axes, before the ReLU."""
    # Tensor cores need 16-byte aligned rows, and a condition often has 67 or 151 channels.
    padding = (0, -condition.shape[1] % 8)
    x, taps = F.pad(condition.permute(0, 2, 3, 1), padding), F.pad(weight.permute(2, 3, 0, 1), padding)
    for axis in (ROW_DIM, COLUMN_DIM):
        x = torch.stack([_shift_cells(x, x, axis, -1, reflect) - x, x, _shift_cells(x, x, axis, 1, reflect) - x])
    return _add_middle(_multiply_taps(x, _get_inner_taps(_get_inner_taps(taps, 0), 1)), bias)


def _compute_differences(x: Tensor, position: int, axis: int, reflect: bool) -> tuple[Tensor, Tensor]:
    """Return the operands of the inner and of the outer taps. Dimension `position` holds start, middle and end."""
    a, m, z = x.unbind(position)
    before, after = _shift_cells(z, m, axis, -1, reflect) - m, _shift_cells(a, m, axis, 1, reflect) - m
    a, z = a - m, z - m
    return torch.stack([a, m, z]), torch.stack([torch.cat([before, a], -1), torch.cat([z, after], -1)])


def _compute_output_conv(hidden: Tensor, weight: Tensor, bias: Tensor, reflect: bool) -> list[list[Tensor]]:
    """Convolve a `(3, 3, N, h, w, K)` hidden map at the five positions of a cell, along both axes."""
    taps = weight.permute(2, 3, 0, 1)
    groups = []
    for x, row_taps in zip(
        _compute_differences(hidden, 0, ROW_DIM, reflect), (_get_inner_taps, _get_outer_taps), strict=True
    ):
        inner_x, outer_x = _compute_differences(x, 1, COLUMN_DIM, reflect)
        rows = row_taps(taps, 0)
        inner, outer = (
            _multiply_taps(inner_x, _get_inner_taps(rows, 1)),
            _multiply_taps(outer_x, _get_outer_taps(rows, 1)),
        )
        groups.append([[ends[0], *middle, ends[1]] for middle, ends in zip(inner, outer, strict=True)])
    inner, outer = groups
    return _add_middle([outer[0], *inner, outer[1]], bias)


def compute_branches(
    condition: Tensor, hidden_conv: Convolution, output_convs: Sequence[Convolution], factor: int, reflect: bool
) -> list[Tensor]:
    maps = _compute_hidden_conv(condition, *hidden_conv, reflect)
    if factor < 4:  # all hidden values in a cell differ, so only the first convolution has redundant products
        return apply_output_convs(_interleave(maps, (0, 2) if factor == 2 else (0, 1, 2)), output_convs, reflect)
    parts = torch.stack([term for row in maps for term in row]).split([w.shape[1] for w, _ in output_convs], -1)
    indices = (0, 1, 3, 4) if factor == 4 else range(5)
    return [
        _interleave(_compute_output_conv(part.relu().unflatten(0, (3, 3)), *conv, reflect), indices)
        for part, conv in zip(parts, output_convs, strict=True)
    ]
