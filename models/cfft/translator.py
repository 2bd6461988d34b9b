"""The complete model of Figures 2 and 3."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from allaprima.models.cfft.encoder import Encoder
from allaprima.models.cfft.fusion import FUSIONS, resize_like
from allaprima.models.cfft.generator import STRIDES, Generator
from allaprima.models.cfft.layers import concat_and_pad_channels
from allaprima.models.cfft.layout import Layout

COLOR_GAIN = 2  # makes mean colors vary about as much as a channel of the unit-length features


class Translator(nn.Module):
    """Maps content inputs and an exemplar to an image in [−1, 1].

    The contents are (N, C, H, W), one for each entry of `layout.content_channels`, with H and W multiples of
    `multiple`. The exemplar is (N, 3, ·, ·) or (1, 3, ·, ·), with sizes that are multiples of `layout.stride`.
    Training needs `spectral`; without it the network takes the weights of `fold_spectral_norm`.
    """

    def __init__(self, layout: Layout, spectral: bool = True) -> None:
        super().__init__()
        self.layout = layout
        windows = max((windows for windows, _ in layout.hiformer if layout.fusion == "cfft"), default=1)
        self.multiple = math.lcm(STRIDES[0], layout.stride * math.isqrt(windows))
        self.content_encoders = nn.ModuleList(Encoder(count, layout, spectral) for count in layout.content_channels)
        self.photo_encoder = Encoder(3, layout, spectral)
        self.fusions = nn.ModuleList(FUSIONS[layout.fusion](layout) for _ in layout.content_channels)
        self.generator = Generator(layout, spectral)

    def forward(self, contents: Sequence[Tensor], exemplar: Tensor) -> Tensor:
        return self.decode(contents, self.encode(contents), self.style(exemplar))

    def style(self, exemplar: Tensor, feature: Tensor | None = None) -> Tensor:
        """Return the exemplar's input to `decode`. `feature` is its output of `photo_encoder`, if already computed.

        The encoder's instance norms remove color. So `layout.color_input` adds the exemplar's mean color to the first
        three channels, and `layout.color_skip` appends it as three more, which `decode` passes to the generator.
        """
        feature = self.photo_encoder(exemplar) if feature is None else feature
        color = exemplar.mean((2, 3), keepdim=True)
        if self.layout.color_input:
            feature = feature + F.pad(COLOR_GAIN * color, (0, 0, 0, 0, 0, feature.shape[1] - 3))
        return torch.cat([feature, color.expand(-1, -1, *feature.shape[2:])], 1) if self.layout.color_skip else feature

    def encode(self, contents: Sequence[Tensor]) -> list[Tensor]:
        """Return the feature of each content input."""
        channels = self.layout.content_channels
        shapes = [tuple(x.shape) for x in contents]
        if not shapes or len(shapes[0]) != 4 or shapes != [(shapes[0][0], count, *shapes[0][2:]) for count in channels]:
            raise ValueError(f"expected a list of (N, C, H, W) contents with C = {channels}, got shapes {shapes}")
        if any(size % self.multiple or size < 2 * STRIDES[0] for size in shapes[0][2:]):
            raise ValueError(f"H and W must be multiples of {self.multiple} and at least 64, got {shapes[0][2:]}")
        return [encoder(x) for encoder, x in zip(self.content_encoders, contents, strict=True)]

    def decode(self, contents: Sequence[Tensor], features: Sequence[Tensor], style: Tensor) -> Tensor:
        """Return the image for the contents, their features, and the exemplar's `style`."""
        style, color = (style[:, :-3], style[:, -3:, :1, :1]) if self.layout.color_skip else (style, None)
        fused = resize_like(style, features[0]).expand_as(features[0])
        for fusion, feature in zip(self.fusions, features, strict=True):
            fused = fusion(feature, fused)
        pooled_contents = [F.avg_pool2d(x, self.layout.stride) for x in contents]
        return self.generator(concat_and_pad_channels([fused, *pooled_contents]), color)
