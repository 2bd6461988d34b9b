"""The encoders of Eq. 1, which map every domain into one feature space."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from allaprima.kernels import instance_norm, residual_instance_norm
from allaprima.models.cfft.layers import Conv, concat_and_pad_channels, l2_normalize, subsample
from allaprima.models.cfft.layout import Layout
from allaprima.models.cfft.spade import SpadeBlock
from allaprima.models.layers import NEGATIVE_SLOPE


class ResidualBlock(nn.Module):
    """Convolution, instance norm, PReLU, convolution, instance norm, the input added, and the same PReLU."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv_0 = Conv(channels, channels, bias=False, reflect=True)
        self.conv_1 = Conv(channels, channels, bias=False, reflect=True)
        self.slope = nn.Parameter(torch.full((1,), 0.25))

    def forward(self, x: Tensor, normalize_input: bool = False, append_leaky_relu: bool = False) -> Tensor:
        """An appended leaky ReLU only changes the slope of the last PReLU."""
        x = instance_norm(x) if normalize_input else x
        y, statistics, skip = self.conv_0(x, return_statistics=True, return_skip=True)
        y, statistics, _ = self.conv_1(
            y, norm="instance", statistics=statistics, negative_slope=self.slope, return_statistics=True
        )
        slope = F.leaky_relu(-self.slope, NEGATIVE_SLOPE).neg() if append_leaky_relu else self.slope
        return residual_instance_norm(y, skip, negative_slope=slope, statistics=statistics)


class Encoder(nn.Module):
    """Maps (N, C, H, W) to unit vectors of shape (N, 64 × width, H / stride, W / stride)."""

    def __init__(self, in_channels: int, layout: Layout, spectral: bool) -> None:
        super().__init__()
        self.stride = layout.stride
        channels = [layout.scale_channels(count) for count in [32, 64] + [128] * (self.stride.bit_length() - 1)]
        self.stem = Conv(in_channels, channels[0], bias=False, spectral=spectral)
        self.convs = nn.ModuleList(
            Conv(a, b, stride=2 if index else 1, bias=False, spectral=spectral)
            for index, (a, b) in enumerate(pairwise(channels))
        )
        self.residuals = nn.ModuleList(ResidualBlock(count) for count in channels[1:])
        self.block = SpadeBlock(channels[-1], channels[-1], in_channels, layout.scale_channels(128), spectral)
        self.project = Conv(channels[-1], layout.scale_channels(64), 1)

    def forward(self, image: Tensor) -> Tensor:
        image = concat_and_pad_channels([image])
        x, statistics, _ = self.stem(image, return_statistics=True)
        prologue = {"norm": "instance", "statistics": statistics, "negative_slope": NEGATIVE_SLOPE}
        for conv, residual in zip(self.convs, self.residuals, strict=True):
            is_last = residual is self.residuals[-1]
            x = residual(conv(x, **prologue), normalize_input=True, append_leaky_relu=not is_last)
            prologue = {}
        return l2_normalize(self.project(self.block(x, subsample(image, self.stride))))
