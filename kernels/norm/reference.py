"""The formulas of the norms, which also supply the second derivatives of the faster paths.

A condition upsampled by `factor` is constant over square cells. Two 3×3 convolutions of it have at most five distinct
values along each side of a cell: two at each end and one for the whole middle. The *reduced grid* stores each once.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..launch import get_memory_format

REDUCTION_DIMS = {"positional": (1,), "instance": (2, 3), "batch": (0, 2, 3)}
VALUES_PER_CELL = 5
MIDDLE_INDEX = 2


def upcast_to_fp32(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def get_bessel_correction(channels: int, norm: str | None) -> float:
    """Return the factor applied to the variance, which is unbiased only in the positional norm."""
    return channels / (channels - 1) if norm == "positional" else 1.0


def get_reduced_size(size: int, factor: int) -> int:
    return size // factor * min(factor, VALUES_PER_CELL)


def apply_separable(x: Tensor, transform: Callable[[Tensor, int], Tensor], row_dim: int, order: int = 1) -> Tensor:
    """Apply `transform(x, dim)` to `row_dim` and then to the next dimension, or the reverse if `order` is -1."""
    if row_dim == 2 and get_memory_format(x) == torch.channels_last:  # in memory order, to preserve the format
        return apply_separable(x.permute(0, 2, 3, 1), transform, 1, order).permute(0, 3, 1, 2)
    first, second = (row_dim, row_dim + 1)[::order]
    return transform(transform(x, first), second)


def expand_reduced_grid(x: Tensor, factor: int, row_dim: int = 2) -> Tensor:
    """Expand the reduced grid to full size. At factor 8, each cell is read at indices 0 1 2 2 2 2 3 4."""

    def expand(x: Tensor, dim: int) -> Tensor:
        position = torch.arange(x.shape[dim] // VALUES_PER_CELL * factor, device=x.device)
        phase = position % factor
        index = phase.clamp(max=MIDDLE_INDEX) + (phase - (factor - 1 - MIDDLE_INDEX)).clamp(min=0)
        return x.index_select(dim, position // factor * VALUES_PER_CELL + index)

    return apply_separable(x, expand, row_dim, -1) if factor > VALUES_PER_CELL else x


def upsample_nearest(x: Tensor, factor: int, row_dim: int = 2) -> Tensor:
    """Upsample by `factor`. Unlike `F.interpolate`, this preserves the dtype under autocast."""

    def repeat(x: Tensor, dim: int) -> Tensor:
        return x.index_select(dim, torch.arange(x.shape[dim] * factor, device=x.device) // factor)

    return apply_separable(x, repeat, row_dim, -1) if factor > 1 else x


def normalize(x: Tensor, norm: str | None, eps: float) -> Tensor:
    if norm is None:
        return x
    centered = x - x.mean(REDUCTION_DIMS[norm], keepdim=True)
    variance = centered.square().mean(REDUCTION_DIMS[norm], keepdim=True) * get_bessel_correction(x.shape[1], norm)
    return centered * (variance + eps).rsqrt()


def instance_norm_affine(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, offset: float, eps: float, slope: float
) -> Tensor:
    """Return `leaky_relu(instance_norm(x) * (offset + gamma) + beta, slope)`, with `(N, C)` or `(C,)` parameters."""
    y = normalize(upcast_to_fp32(x), "instance", eps)
    if gamma is not None:
        y = y * (offset + upcast_to_fp32(gamma))[..., None, None]
    if beta is not None:
        y = y + beta[..., None, None]
    return F.leaky_relu(y, slope).to(x.dtype)


def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, group_size: int, eps: float, slope: float, silu: bool
) -> Tensor:
    """Return `activation(group_norm(x) * weight + bias)`, with `(N, C)` or `(C,)` parameters."""
    n, c, h, w = x.shape
    y = normalize(upcast_to_fp32(x).reshape(n, c // group_size, group_size, h * w), "instance", eps).reshape(x.shape)
    if weight is not None:
        y = y * weight[..., None, None]
    if bias is not None:
        y = y + bias[..., None, None]
    return (F.silu(y) if silu else F.leaky_relu(y, slope)).to(x.dtype)


def unpack_modulation(x: Tensor, gamma: Tensor, beta: Tensor | None) -> tuple[Tensor, Any]:
    """Return gamma and beta separately. A `gamma` with twice the channels of `x` holds both."""
    if gamma.shape[1] != x.shape[1]:
        gamma, beta = gamma.chunk(2, 1)
    return gamma, beta


def spade_norm(
    x: Tensor, gamma: Tensor, beta: Tensor | None,
    norm: str | None, eps: float, slope: float, factor: int, upsample: int,
) -> Tensor:  # fmt: skip
    """Return `leaky_relu(norm(x) * (1 + gamma) + beta, slope)`, with per-pixel parameters."""
    gamma, beta = unpack_modulation(x, gamma, beta)
    y = normalize(upsample_nearest(upcast_to_fp32(x), upsample), norm, eps)
    y = y * (1 + expand_reduced_grid(upcast_to_fp32(gamma), factor))
    if beta is not None:
        y = y + expand_reduced_grid(upcast_to_fp32(beta), factor)
    return F.leaky_relu(y, slope).to(x.dtype)
