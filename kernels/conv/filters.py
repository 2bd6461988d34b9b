"""Converts weights to the filters that the kernels read, and filters' gradients back to weights' gradients.

A filter is `(K, C, size, size)`, channels-last and in the dtype of the feature maps. For resampling it may have the
2×2 box folded in, and for upsampling it is that of the equivalent transposed convolution.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..launch import cdiv, launch_kernel
from .specs import Geometry

BLOCK_SIZE = 32


@dataclass
class CachedFilter:
    """The 16-bit filter of a weight, which `FusedAdam` rewrites when it updates that weight."""

    filter: Tensor
    flipped: bool
    version: int = -1  # the weight's version counter when the filter was last written


_cache = WeakIdKeyDictionary()


def enable_filter_cache(weight: Tensor) -> None:
    """Cache the first filter that is made from `weight`, if it is channels-last."""
    if weight.ndim == 4 and weight.is_contiguous(memory_format=torch.channels_last):
        _cache.setdefault(weight, None)


def get_cached_filter(weight: Tensor) -> CachedFilter | None:
    return _cache.get(weight)


def mark_filter_current(weight: Tensor) -> None:
    if cached := _cache.get(weight):
        cached.version = weight._version  # the only way to detect in-place changes, such as loading a state dict


def prepare_filter(weight: Tensor, geometry: Geometry, dtype: torch.dtype) -> Tensor:
    size, source = geometry.kernel_size, weight.transpose(0, 1) if geometry.flipped else weight
    is_unchanged = weight.dtype == dtype and size == weight.shape[-1] and not geometry.flipped
    if is_unchanged and weight.is_contiguous(memory_format=torch.channels_last):
        return weight
    cached = get_cached_filter(weight)
    if cached and (cached.filter.dtype, cached.filter.shape[-1], cached.flipped) == (dtype, size, geometry.flipped):
        if cached.version != weight._version:
            _copy_filter(source, cached.filter, geometry, 1.0)
            mark_filter_current(weight)
        return cached.filter
    with torch.inference_mode(False):
        target = weight.new_empty((len(source), size, size, source.shape[1]), dtype=dtype).movedim(3, 1)
    _copy_filter(source, target, geometry, 1.0)
    # Memory that is allocated during a capture belongs to the CUDA graph.
    is_capturing = weight.is_cuda and torch.cuda.is_current_stream_capturing()
    if cached is None and weight in _cache and dtype.itemsize == 2 and not is_capturing:
        _cache[weight] = CachedFilter(target, geometry.flipped, weight._version)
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
