"""Divides a channels-last map into windows, in chunks whose copies stay in the cache."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

CHUNK_NUMEL = 2**20


class Chunk(NamedTuple):
    samples: slice
    first_row: int
    counts: tuple[int, int]  # of rows and of columns of windows


def list_chunks(batch_size: int, counts: Sequence[int], window_count: int) -> list[Chunk]:
    """Divide a grid of `counts` windows into about `window_count` each: several whole samples, or some rows of one."""
    row_count = max(1, window_count // counts[1])
    sample_count = max(1, row_count // counts[0])
    return [
        Chunk(slice(sample, sample + sample_count), row, (min(row_count, counts[0] - row), counts[1]))
        for sample, row in itertools.product(range(0, batch_size, sample_count), range(0, counts[0], row_count))
    ]


def extract_windows(x: Tensor, chunk: Chunk, size: int, stride: int, padding: int = 0) -> Tensor:
    """Return `(samples, rows, columns, size, size, C)` windows of `x`. They are a view unless they need padding."""
    top, (height, width) = chunk.first_row * stride - padding, ((n - 1) * stride + size for n in chunk.counts)
    pixels = x.movedim(1, 3)[chunk.samples, max(top, 0) : top + height]
    paddings = 0, 0, padding, width - padding - x.shape[3], max(-top, 0), height - max(-top, 0) - pixels.shape[1]
    pixels = F.pad(pixels, paddings) if any(paddings) else pixels
    return pixels.unfold(1, size, stride).unfold(2, size, stride).movedim(3, 5)


def compute_weight_gradient(x: Tensor, grad: Tensor, size: int, stride: int, padding: int) -> Tensor:
    """Multiply `grad` by the windows of `x`, as matrices."""
    total = x.new_zeros((grad.shape[1], size * size * x.shape[1]))
    for chunk in list_chunks(len(x), grad.shape[2:], CHUNK_NUMEL // total.shape[1]):
        rows = extract_windows(x, chunk, size, stride, padding).reshape(-1, total.shape[1])
        total.addmm_(extract_windows(grad, chunk, 1, 1).reshape(len(rows), -1).T, rows)
    return total.unflatten(1, (size, size, -1)).movedim(3, 1)
