"""The residual blocks. A 1×1 shortcut commutes with resampling, so it runs at the lower resolution.

Norms and activations are prologues of the convolutions that follow them, and each convolution returns the statistics
for the next norm. An instance norm removes a constant from each channel, so biases that reach the loss only through
one are omitted: that of a content block's first convolution, and all of a styled block's.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from allaprima.kernels import ConvResult
from allaprima.models.stargan.layers import Conv, LayerEvaluator

RESIDUAL_SCALE = 1 / math.sqrt(2)


class InstanceNormParameters(nn.Module):
    """The parameters of an affine instance norm, which the following convolution applies."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def get_conv_options(self, statistics: Tensor | None) -> dict[str, Any]:
        return {"norm": "instance", "scale": self.weight, "shift": self.bias, "statistics": statistics}


class ResidualBlock(nn.Module):
    """Two convolutions and a shortcut. Without norms, it is the block of the style encoder and the discriminator."""

    def __init__(self, channels: tuple[int, int, int], resample: str | None, biases: tuple[bool, bool]) -> None:
        super().__init__()
        in_channels, hidden_channels, out_channels = channels
        self.conv1 = Conv(in_channels, hidden_channels, bias=biases[0], resample=resample)
        self.conv2 = Conv(hidden_channels, out_channels, bias=biases[1], output_scale=RESIDUAL_SCALE)
        self.conv1x1 = None
        if in_channels != out_channels:
            self.conv1x1 = Conv(in_channels, out_channels, 1, bias=False, activates=False, output_scale=RESIDUAL_SCALE)

    def forward(self, x: Tensor, evaluate: LayerEvaluator) -> Any:
        hidden, _, skip = evaluate(self.conv1, x, return_skip=True)
        return evaluate(self.conv2, hidden, residual=skip, shortcut=self.conv1x1)


class ContentBlock(ResidualBlock):
    def __init__(self, in_channels: int, out_channels: int, resample: str | None) -> None:
        super().__init__((in_channels, in_channels, out_channels), resample, (False, True))
        self.norm1, self.norm2 = InstanceNormParameters(in_channels), InstanceNormParameters(in_channels)

    def forward(self, x: Tensor, statistics: Tensor | None) -> ConvResult:  # type: ignore[override]
        options = self.norm1.get_conv_options(statistics)
        hidden, statistics, skip = self.conv1(x, **options, return_statistics=True, return_skip=True)
        options = self.norm2.get_conv_options(statistics)
        return self.conv2(hidden, **options, residual=skip, shortcut=self.conv1x1, return_statistics=True)


class StyledBlock(ResidualBlock):
    def __init__(self, in_channels: int, out_channels: int, resample: str | None) -> None:
        super().__init__((in_channels, out_channels, out_channels), resample, (False, False))
        self.modulation_sizes = in_channels, in_channels, out_channels, out_channels  # γ and β of the two norms

    def forward(self, x: Tensor, statistics: Tensor | None, modulations: tuple[Tensor, ...]) -> ConvResult:  # type: ignore[override]
        gamma1, beta1, gamma2, beta2 = modulations
        options = {"norm": "adain", "return_statistics": True}
        hidden, statistics, skip = self.conv1(
            x, scale=gamma1, shift=beta1, statistics=statistics, return_skip=True, **options
        )
        shortcut = {"residual": skip, "shortcut": self.conv1x1}
        return self.conv2(hidden, scale=gamma2, shift=beta2, statistics=statistics, **shortcut, **options)
