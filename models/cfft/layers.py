"""The convolution layer, and the tensor layouts that it reads fastest."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from allaprima.kernels import fused_conv2d, get_autocast_dtype
from allaprima.models.layers import upcast_to_fp32
from allaprima.models.spectral_norm import SpectralConv2d


class Conv(SpectralConv2d):
    """A convolution that keeps the size or divides it by its stride. `options` are those of `fused_conv2d`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        stride: int = 1,
        *,
        bias: bool = True,
        reflect: bool = False,
        spectral: bool = False,
    ) -> None:
        mode, padding = "reflect" if reflect else "zeros", (kernel_size - 1) // 2
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, bias=bias, padding_mode=mode, spectral=spectral
        )

    def forward(self, x: Tensor, **options: Any) -> Any:  # type: ignore[override]
        weight = pad_input_channels(self.get_normalized_weight(), x)
        return fused_conv2d(x, weight, self.bias, stride=self.stride[0], padding_mode=self.padding_mode, **options)


@torch.no_grad()
def apply_init_gain(network: nn.Module, gain: float) -> None:
    """Give the convolutions of a new `network` the Xavier `gain`, except the spectrally normalized ones.

    Their scale does not reach the output, so a small one would only multiply their effective learning rate.
    """
    for conv in network.modules():
        if isinstance(conv, Conv) and conv.u is None:
            conv.weight.mul_(gain)


def concat_and_pad_channels(maps: Sequence[Tensor]) -> Tensor:
    """Concatenate `maps` into one channels-last tensor in the autocast dtype.

    More than four channels are padded with zeros to a multiple of eight, which tensor cores require.
    """
    maps = [x.to(get_autocast_dtype(x)) for x in maps]
    channels = sum(x.shape[1] for x in maps)
    if channels > 4 and channels % 8:
        maps.append(maps[0].new_zeros(()).expand(maps[0].shape[0], -channels % 8, *maps[0].shape[2:]))
    if len(maps) == 1:
        return maps[0].contiguous(memory_format=torch.channels_last)
    return torch.cat([x.movedim(1, -1) for x in maps], -1).movedim(-1, 1)


def pad_input_channels(weight: Tensor, x: Tensor) -> Tensor:
    """Return `weight` with zeros for the channels that `concat_and_pad_channels` added to `x`."""
    padding = x.shape[1] - weight.shape[1]
    return F.pad(weight, (0, 0, 0, 0, 0, padding)) if padding else weight


def l2_normalize(x: Tensor) -> Tensor:
    """Normalize over channels, in at least float32."""
    x = upcast_to_fp32(x)
    return x * torch.rsqrt(x.square().sum(1, keepdim=True) + 1e-12)


def subsample(x: Tensor, step: int) -> Tensor:
    """Downsample by nearest neighbors."""
    return x[:, :, ::step, ::step].contiguous(memory_format=torch.channels_last)
