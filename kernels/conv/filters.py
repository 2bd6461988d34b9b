"""Converts weights to the filters that the kernels read, and filters' gradients back to weights' gradients.

A filter is `(K, C, size, size)`, channels-last and in the dtype of the feature maps. For resampling it may have the
2×2 box folded in, and for upsampling it is that of the equivalent transposed convolution.
"""

import torch
from torch import Tensor

from ..launch import cdiv, launch_kernel
from .specs import Geometry

BLOCK_SIZE = 32


def prepare_filter(weight: Tensor, geometry: Geometry, dtype: torch.dtype) -> Tensor:
    size, source = geometry.kernel_size, weight.transpose(0, 1) if geometry.flipped else weight
    is_unchanged = weight.dtype == dtype and size == weight.shape[-1] and not geometry.flipped
    if is_unchanged and weight.is_contiguous(memory_format=torch.channels_last):
        return weight
    target = weight.new_empty((len(source), size, size, source.shape[1]), dtype=dtype).movedim(3, 1)
    _copy_filter(source, target, geometry, 1.0)
    return target


def unfold_filter_gradient(grad: Tensor, weight: Tensor, geometry: Geometry, scale: float) -> Tensor:
    """Apply the adjoint of `prepare_filter` to `grad`, times `scale`."""
    target = torch.empty_like(weight)
    _copy_filter(grad, target.transpose(0, 1) if geometry.flipped else target, geometry, scale)
    return target


def _copy_filter(source: Tensor, target: Tensor, geometry: Geometry, scale: float) -> None:
    from .kernels import filter_kernel

    row_count, column_count, _, size = target.shape
    launch_kernel(
        filter_kernel,
        (cdiv(row_count, BLOCK_SIZE), cdiv(column_count, BLOCK_SIZE), size**2),
        *(source, target, row_count, column_count, *source.stride(), *target.stride()),
        4 * scale if geometry.flipped else scale,  # nearest-neighbor upsampling is four times the average's adjoint
        SOURCE_SIZE=source.shape[-1],
        TARGET_SIZE=size,
        FLIP=geometry.flipped,
        BLOCK=BLOCK_SIZE,
    )
