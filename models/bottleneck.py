"""The content bottleneck of Gabbay and Hoshen's Eq. 6 and 7: noise on the content code, and a penalty on its norm."""

import torch
from torch import Tensor

from allaprima.models.layers import upcast_to_fp32


def add_code_noise(code: Tensor, noise: Tensor, std: float) -> Tensor:
    """Add `std` times the (N, H, W, C) `noise` to the (N, C, H, W) `code`, in the code's dtype."""
    return torch.add(code, noise.permute(0, 3, 1, 2), alpha=std).to(code.dtype)


def compute_code_penalty(code: Tensor) -> Tensor:
    """Return the squared norm of `code`, per image."""
    return upcast_to_fp32(code).square().sum() / len(code)
