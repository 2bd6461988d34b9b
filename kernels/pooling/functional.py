"""`max_pool2x2`: argument validation and backend selection. Its reference is `F.max_pool2d`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dispatch import BackendChoice, register_selector, select_backend
from ..launch import get_memory_format
from ..self_check import SelfCheckCase, register_cases
from ..validation import check_feature_map
from .ops import MaxPool


def _select_backend(x: Tensor, backend: str) -> BackendChoice:
    check_feature_map("max_pool2x2", "x", x)
    if min(x.shape[2], x.shape[3]) < 2:
        raise ValueError(f"max_pool2x2: x must be at least 2×2, not of shape {tuple(x.shape)}")
    reason = "" if get_memory_format(x) == torch.channels_last else "the kernels require a channels-last x"
    return select_backend("max_pool2x2", backend, x.device, x.dtype, unsupported_reason=reason)


@register_selector(_select_backend)
def max_pool2x2(x: Tensor, *, backend: str = "auto") -> tuple[Tensor, Tensor]:
    """Return `max_pool2d(x, 2)` and a skip tensor that equals `x`, whose gradient is added without a separate pass.

    `x` is `(N, C, H, W)`, and the results keep its dtype and memory format. The Triton backend requires a channels-last
    `x`, stores no indices and has no second derivatives.
    """
    if _select_backend(x, backend).backend == "torch" or x.numel() == 0:
        return F.max_pool2d(x, 2), x
    return MaxPool.apply(x.contiguous(memory_format=torch.channels_last))


register_cases(SelfCheckCase(max_pool2x2, {"x": (2, 16, 7, 10)}, channels_last=True))
