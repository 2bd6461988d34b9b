"""The spatially-adaptive generator of Eq. 3."""

from itertools import pairwise

from torch import Tensor, nn

from allaprima.models.cfft.layers import Conv, subsample
from allaprima.models.cfft.layout import Layout
from allaprima.models.cfft.spade import SpadeBlock
from allaprima.models.layers import NEGATIVE_SLOPE

CHANNELS = (512, 512, 512, 512, 512, 256, 128, 64)
STRIDES = (32, 32, 16, 16, 8, 4, 2, 1)  # of the stem and of each block, in image pixels
MAX_SKIP_COLOR = 0.95  # keeps the inverse of tanh finite


class Generator(nn.Module):
    """Maps a condition on the token grid to an image in [−1, 1], as a residual to `color` if that is given."""

    def __init__(self, layout: Layout, spectral: bool) -> None:
        super().__init__()
        self.stride = layout.stride
        condition, hidden = layout.scale_channels(64) + sum(layout.content_channels), layout.scale_channels(128)
        channels = [layout.scale_channels(c) for c in CHANNELS]
        self.stem = Conv(condition, channels[0])
        self.blocks = nn.ModuleList(
            SpadeBlock(in_channels, out_channels, condition, hidden, spectral, upsample=before // after)
            for (in_channels, out_channels), (before, after) in zip(pairwise(channels), pairwise(STRIDES), strict=True)
        )
        self.to_rgb = Conv(channels[-1], 3)

    def forward(self, condition: Tensor, color: Tensor | None = None) -> Tensor:
        x = self.stem(subsample(condition, STRIDES[0] // self.stride))
        for block, stride in zip(self.blocks, STRIDES[1:], strict=True):
            x = block(x, subsample(condition, max(1, stride // self.stride)), max(1, self.stride // stride))
        x = self.to_rgb(x, negative_slope=NEGATIVE_SLOPE)
        if color is not None:
            x = x + color.clamp(-MAX_SKIP_COLOR, MAX_SKIP_COLOR).atanh().to(x.dtype)
        return x.tanh()
