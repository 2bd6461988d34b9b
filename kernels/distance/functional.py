"""`mean_distance`: argument validation and backend selection."""

import torch
from torch import Tensor

from ..dispatch import BackendChoice, register_selector, select_backend
from ..launch import get_memory_format
from ..self_check import SelfCheckCase, register_cases
from ..validation import check_feature_map, check_tensor
from . import ops, reference

MAX_SAMPLE_NUMEL = 2**30  # indices within one sample are 32-bit


def _select_backend(a: Tensor, b: Tensor, backend: str) -> BackendChoice:
    check_feature_map("mean_distance", "a", a)
    check_tensor("mean_distance", "b", b, a.shape, a)
    reason = f"the kernels support at most {MAX_SAMPLE_NUMEL} elements per sample"
    reason = reason if a.shape[1] * a.shape[2] * a.shape[3] > MAX_SAMPLE_NUMEL else ""
    dtype = torch.promote_types(a.dtype, b.dtype)
    return select_backend("mean_distance", backend, a.device, dtype, unsupported_reason=reason)


@register_selector(_select_backend)
def mean_distance(a: Tensor, b: Tensor, *, squared: bool = False, backend: str = "auto") -> Tensor:
    """Return the mean of `abs(a - b)` or, if `squared`, of `(a - b) ** 2`, for each sample.

    `a` and `b` are `(N, C, H, W)`, and their dtypes may differ. The result is `(N,)`, in at least float32. The Triton
    backend has no second derivatives.
    """
    if _select_backend(a, b, backend).backend == "torch" or a.numel() == 0:
        return reference.mean_distance(a, b, squared)
    a, b = (x.contiguous(memory_format=get_memory_format(a)) for x in (a, b))
    return ops.mean_distance(a, b, squared)


_SHAPES = {"a": (2, 16, 12, 10), "b": (2, 16, 12, 10)}
register_cases(*(SelfCheckCase(mean_distance, _SHAPES, {"squared": squared}, True) for squared in (False, True)))
