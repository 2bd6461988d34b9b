"""Nearest-neighbor upsampling by two and a reflection-padded 5×5 convolution, with 9 products per output instead of 25.

The five taps w₀…w₄ of an axis cover three input pixels. Even outputs weight them by (w₀ + w₁, w₂ + w₃, w₄), and odd
outputs by (w₀, w₁ + w₂, w₃ + w₄). So the layer is a 3×3 convolution of the input, with a filter for each of the four
positions in a 2×2 output cell, followed by a pixel shuffle.

Padding does not commute with upsampling. The layer pads an upsampled axis with (x₁, x₀), whereas padding the input
amounts to (x₁, x₁). The two outermost outputs therefore lack w₁(x₀ − x₁) and w₀(x₀ − x₁), which one-dimensional
convolutions along the borders add.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from allaprima.kernels import fused_conv2d
from allaprima.models.layers import upcast_to_fp32


def upsample_conv5x5(x: Tensor, weight: Tensor, bias: Tensor, **prologue: Any) -> Tensor:
    """Map `x` (N, C, H, W) to (N, K, 2H, 2W). `prologue` is empty, or the result of `LayerNorm.forward`."""
    if torch.compiler.is_exporting():  # the in-place corrections would be exported as scatters over the whole map
        return fused_conv2d(F.interpolate(x, scale_factor=2), weight, bias, padding_mode="reflect", **prologue)
    x, rows, columns = _ExtractBorders.apply(x)
    cells = fused_conv2d(x, _fold_weight(weight), bias.repeat(4), padding_mode="reflect", **prologue)
    # The rows' correction restores the layer's padding along the columns too, which covers the corners.
    rows = _compute_correction(_activate(rows, **prologue), weight, pads_input=False)
    columns = _compute_correction(_activate(columns, **prologue), weight.mT, pads_input=True)
    return _ShufflePixels.apply(cells, rows.to(cells.dtype), columns.to(cells.dtype))


def _fold_weight(weight: Tensor) -> Tensor:
    """(K, C, 5, 5) → channels-last (4K, C, 3, 3), whose rows are ordered by output row, output column and channel."""
    pair_sums = F.avg_pool2d(weight, 2, stride=1, padding=1, divisor_override=1)
    taps = pair_sums.reshape(*weight.shape[:2], 3, 2, 3, 2).flip(3, 5)
    return taps.permute(3, 5, 0, 2, 4, 1).flatten(0, 2).contiguous().movedim(3, 1)


def _activate(
    x: Tensor, scale: Tensor | None = None, shift: Tensor | None = None, negative_slope: float = 1.0
) -> Tensor:
    if scale is None or shift is None:
        return upcast_to_fp32(x)
    return F.leaky_relu(torch.addcmul(shift[:, :, None, None], x, scale[:, :, None, None]), negative_slope)


def _compute_correction(borders: Tensor, weight: Tensor, pads_input: bool) -> Tensor:
    """Map the input's four outermost rows (N, C, 4, L) to the addends of the output's, (N, K, 4, 2L).

    Along the rows, reflection precedes the upsampling if `pads_input`, and otherwise follows it.
    """
    length = borders.shape[3]
    positions = torch.arange(-2, 2 * length + 2, device=borders.device)
    indices = _reflect(positions // 2, length) if pads_input else _reflect(positions, 2 * length) // 2
    first, second, second_last, last = borders.unbind(2)
    differences = torch.cat([first - second, last - second_last], 1).index_select(2, indices)
    w0, w1, _, w3, w4 = weight.unbind(2)
    addends = F.conv2d(differences[:, :, None], torch.cat([w1, w0, w4, w3])[:, :, None], groups=2)
    return addends[:, :, 0].unflatten(1, (4, -1)).transpose(1, 2)


def _reflect(positions: Tensor, length: int) -> Tensor:
    return length - 1 - (length - 1 - positions.abs()).abs()


def _copy_borders(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the two first and two last rows as (N, C, 4, W), and those columns as (N, C, 4, H)."""
    rows, columns = (torch.cat([each[:, :, :2], each[:, :, -2:]], 2) for each in (x, x.mT))
    return rows, columns


def _add_borders(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Apply the adjoint of `_copy_borders` to `x`, in place."""
    for target, borders in ((x, rows), (x.mT, columns)):
        target[:, :, :2].add_(borders[:, :, :2])
        target[:, :, -2:].add_(borders[:, :, 2:])
    return x


class _ExtractBorders(torch.autograd.Function):
    """Returns `x` and its borders. Slicing would pad each border's gradient to the size of `x`.

    The backward pass modifies the gradient of the returned `x`, whose only consumer must be a convolution.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return x.view_as(x), *_copy_borders(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, rows_grad: Tensor, columns_grad: Tensor) -> Tensor:
        return _add_borders(grad, rows_grad, columns_grad)


class _ShufflePixels(torch.autograd.Function):
    """Rearranges (N, 4K, H, W) to channels-last (N, K, 2H, 2W), and adds to the borders without a further copy."""

    @staticmethod
    def forward(ctx: Any, cells: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        batch_size, _, height, width = cells.shape
        pixels = cells.movedim(1, 3).unflatten(3, (2, -1)).transpose(2, 3)
        return _add_borders(pixels.reshape(batch_size, 2 * height, 2 * width, -1).movedim(3, 1), rows, columns)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        batch_size, channels, height, width = grad.shape
        cells = grad.movedim(1, 3).reshape(batch_size, height // 2, 2, width // 2, 2 * channels).transpose(2, 3)
        return cells.flatten(3).movedim(3, 1), *_copy_borders(grad)
