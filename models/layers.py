"""Helpers that the models share."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NEGATIVE_SLOPE = 0.2


def scale_channels(channels: int, width: float) -> int:
    """Return a paper's channel count at the fraction `width` of its width."""
    return max(1, round(channels * width))


@contextmanager
def freeze_parameters(*networks: nn.Module) -> Iterator[None]:
    """Record no gradients for the parameters of `networks`. Custom and compiled backward passes would compute them."""
    parameters = [parameter for network in networks for parameter in network.parameters() if parameter.requires_grad]
    for parameter in parameters:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)


def get_accumulation_dtype(x: Tensor) -> torch.dtype:
    """Return float32, or float64 for a float64 `x`."""
    return torch.promote_types(x.dtype, torch.float32)


def upcast_to_fp32(x: Tensor) -> Tensor:
    return x.to(get_accumulation_dtype(x))


def create_he_normal_parameter(*shape: int, fan_in: int) -> nn.Parameter:
    weight = torch.empty(shape)
    return nn.Parameter(weight if weight.is_meta else weight.normal_(std=math.sqrt(2 / fan_in)))


class Linear(nn.Module):
    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = create_he_normal_parameter(out_features, in_features, fan_in=in_features)
        self.bias = nn.Parameter(torch.zeros(out_features))

    def forward(self, x: Tensor) -> Tensor:
        with disable_autocast(x):
            return F.linear(x.to(self.weight.dtype), self.weight, self.bias)


def disable_autocast(x: Tensor) -> AbstractContextManager[Any]:
    """A product with one row per sample takes less time than casting its weight to 16 bits."""
    device_type = "cuda" if x.is_cuda else "cpu"
    return torch.autocast(device_type, enabled=False) if torch.is_autocast_enabled(device_type) else nullcontext()
