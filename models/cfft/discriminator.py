"""The two-scale patch discriminator."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from allaprima.kernels import instance_norm
from allaprima.models.cfft.layers import Conv, concat_and_pad_channels
from allaprima.models.cfft.layout import Layout
from allaprima.models.layers import NEGATIVE_SLOPE


class PatchDiscriminator(nn.Module):
    def __init__(self, in_channels: int, layout: Layout) -> None:
        super().__init__()
        channels = [layout.scale_channels(count) for count in (64, 128, 256, 512)]
        self.stem = Conv(in_channels, channels[0], 4, 2)
        self.convs = nn.ModuleList(
            Conv(channels[index], channels[index + 1], 4, stride, bias=False, spectral=True)
            for index, stride in enumerate((2, 2, 1))
        )
        self.logits = Conv(channels[-1], 1, 4)

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = [self.stem(x, output_slope=NEGATIVE_SLOPE)]
        for conv in self.convs:
            maps.append(instance_norm(conv(maps[-1]), negative_slope=NEGATIVE_SLOPE))
        return [*maps, self.logits(maps[-1])]


class Discriminator(nn.Module):
    """Returns four hidden feature maps and then the logits for each scale. If `conditional`, it reads the contents."""

    def __init__(self, layout: Layout, conditional: bool = False) -> None:
        super().__init__()
        self.conditional = conditional
        in_channels = 3 + conditional * sum(layout.content_channels)
        self.scales = nn.ModuleList(PatchDiscriminator(in_channels, layout) for _ in range(2))

    def forward(self, image: Tensor, contents: Sequence[Tensor] = ()) -> list[list[Tensor]]:
        x = concat_and_pad_channels([image, *contents] if self.conditional else [image])
        return [self.scales[0](x), self.scales[1](F.avg_pool2d(x, 3, 2, 1, count_include_pad=False))]
