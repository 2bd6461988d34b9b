"""The 3×3 convolution of stride 1 as F(4×4, 3×3) (Lavin and Gray 2016), which needs a quarter of the products.

A 6×6 window of the input and the filter are transformed, multiplied elementwise, and transformed to 4×4 outputs. The
sum over channels makes that 36 matrix products. In float32 the relative error is about 3e-6.
"""

import torch
from torch import Tensor

from ..launch import cdiv
from .windows import Chunk, extract_windows, list_chunks

CHUNK_WINDOW_COUNT = 256  # amortizes reading the transformed filter

# For the interpolation points 0, ±1, ±2 and ∞.
INPUT_TRANSFORM = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
FILTER_TRANSFORM = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
OUTPUT_TRANSFORM = ((1, 1, 1, 1, 1, 0), (0, 1, -1, 2, -2, 0), (0, 1, 1, 4, 4, 0), (0, 1, -1, 8, -8, 1))


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    inputs, filters, outputs = map(x.new_tensor, (INPUT_TRANSFORM, FILTER_TRANSFORM, OUTPUT_TRANSFORM))
    height, width = (length + 2 * padding - 2 for length in x.shape[2:])
    counts, filters = (cdiv(height, 4), cdiv(width, 4)), _apply_transform(filters, weight.permute(2, 3, 0, 1)).mT
    shape, bias = (
        (len(x), len(weight), 4 * counts[0], 4 * counts[1]),
        x.new_zeros(len(weight)) if bias is None else bias,
    )
    y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    for chunk in list_chunks(len(x), counts, CHUNK_WINDOW_COUNT):
        products = _apply_transform(inputs, _extract_taps(x, chunk, 6, padding)) @ filters
        target = _extract_taps(y, chunk, 4)
        torch.add(_apply_transform(outputs, products).view(target.shape), bias, out=target)
    return y if shape[2:] == (height, width) else y[:, :, :height, :width].clone(memory_format=torch.channels_last)


def compute_weight_gradient(x: Tensor, grad: Tensor, padding: int) -> Tensor:
    """Apply the adjoint of `convolve` as a function of the weight."""
    inputs, filters, outputs = map(x.new_tensor, (INPUT_TRANSFORM, FILTER_TRANSFORM, OUTPUT_TRANSFORM))
    total = x.new_zeros((36, grad.shape[1], x.shape[1]))
    for chunk in list_chunks(len(x), [cdiv(length, 4) for length in grad.shape[2:]], CHUNK_WINDOW_COUNT):
        products_grad = _apply_transform(outputs.T, _extract_taps(grad, chunk, 4))
        total.baddbmm_(products_grad.mT, _apply_transform(inputs, _extract_taps(x, chunk, 6, padding)))
    taps = _apply_transform(filters.T, total).unflatten(0, (3, 3))
    return taps.permute(2, 3, 0, 1).contiguous(memory_format=torch.channels_last)


def _extract_taps(x: Tensor, chunk: Chunk, size: int, padding: int = 0) -> Tensor:
    return extract_windows(x, chunk, size, 4, padding).permute(3, 4, 0, 1, 2, 5)


def _apply_transform(matrix: Tensor, x: Tensor) -> Tensor:
    """Multiply both leading axes of `x`, which may be flattened, by `matrix`. Return `(taps, rows, channels)`."""
    row_count, column_count = matrix.shape
    rows = (matrix @ x.reshape(column_count, -1)).view(row_count, column_count, -1)
    return torch.bmm(matrix.expand(row_count, -1, -1), rows).view(row_count**2, -1, x.shape[-1])
