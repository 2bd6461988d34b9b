"""PyTorch optimizations that leave the mathematics of a baseline unchanged."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class BaselineConfig:
    """The defaults are the plain baseline."""

    autocast: torch.dtype | None = None
    channels_last: bool = False
    fused_adam: bool = False
    rewrites: bool = False  # SDPA, merged γ and β convolutions, and instance norms that preserve the memory format
    freeze_networks: bool = False  # compute no weight gradients for the networks that an update does not train
    transposed_r1: bool = False  # differentiate R1's convolutions with `TransposedInputGradients`
    compile: str | None = None  # a mode of torch.compile that has no CUDA graphs of its own
    cuda_graph: bool = False  # replay all updates of a step, with their optimizers, as one CUDA graph

    @property
    def memory_format(self) -> torch.memory_format:
        return torch.channels_last if self.channels_last else torch.contiguous_format


def instance_norm(x: Tensor, decomposed: bool) -> Tensor:
    """`F.instance_norm` converts channels-last inputs to channels-first; the decomposed formula does not."""
    if not decomposed:
        return F.instance_norm(x)
    upcast = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(upcast, dim=(2, 3), keepdim=True, correction=0)
    return ((upcast - mean) * torch.rsqrt(variance + 1e-5)).to(x.dtype)
