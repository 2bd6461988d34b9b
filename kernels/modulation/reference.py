"""The formula of SPADE's branches: plain convolutions of the upsampled condition."""

from collections.abc import Sequence

from torch import Tensor

from .. import library_conv
from ..norm.reference import VALUES_PER_CELL, upsample_nearest

Convolution = tuple[Tensor, Tensor]  # weight and bias


def conv2d(x: Tensor, weight: Tensor, bias: Tensor, reflect: bool) -> Tensor:
    padding = weight.shape[-1] // 2
    if reflect:
        return library_conv.conv2d(library_conv.reflection_pad(x, padding), weight, bias)
    return library_conv.conv2d(x, weight, bias, padding=padding)


def apply_output_convs(hidden: Tensor, output_convs: Sequence[Convolution], reflect: bool) -> list[Tensor]:
    """Apply a ReLU and each of `output_convs` to its own slice of the channels of `hidden`."""
    parts = hidden.split([weight.shape[1] for weight, _ in output_convs], 1)
    return [conv2d(part.relu(), *conv, reflect) for part, conv in zip(parts, output_convs, strict=True)]


def compute_branches(
    condition: Tensor, hidden_conv: Convolution, output_convs: Sequence[Convolution], factor: int, reflect: bool
) -> list[Tensor]:
    """Return each branch's output on the reduced grid, which equals the output for a factor of at most 5."""
    hidden = conv2d(upsample_nearest(condition, min(factor, VALUES_PER_CELL)), *hidden_conv, reflect)
    return apply_output_convs(hidden, output_convs, reflect)
