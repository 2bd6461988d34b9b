"""The networks of one domain, and the pair of generators. Images are (N, 3, H, W) in [−1, 1]."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from allaprima.kernels import instance_norm
from allaprima.models.layers import NEGATIVE_SLOPE, Linear, get_accumulation_dtype, scale_channels
from allaprima.models.munit.layers import RELU, Conv, LayerNorm, ResidualBlock, UpsamplingConv

BASE_CHANNELS = 64
STYLE_DIM = 8
CODE_STRIDE = 4  # image pixels per position of the content code
BLOCK_COUNT = 4
SCALE_COUNT = 3
DISCRIMINATOR_INIT_STD = 0.02


class ContentEncoder(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.stem = Conv(3, channels, 7, bias=False)
        self.convs = nn.ModuleList(Conv(count, 2 * count, 4, 2, bias=False) for count in (channels, 2 * channels))
        self.blocks = nn.Sequential(*(ResidualBlock(4 * channels) for _ in range(BLOCK_COUNT)))

    def forward(self, image: Tensor) -> Tensor:
        x, statistics, _ = self.stem(image, return_statistics=True)
        x, statistics, _ = self.convs[0](x, norm="instance", statistics=statistics, **RELU, return_statistics=True)
        x = self.convs[1](x, norm="instance", statistics=statistics, **RELU)
        return self.blocks(instance_norm(x, **RELU))


class StyleEncoder(nn.Module):
    def __init__(self, channels: int, style_dim: int) -> None:
        super().__init__()
        self.stem = Conv(3, channels, 7)
        self.convs = nn.ModuleList(Conv(a * channels, b * channels, 4, 2) for a, b in pairwise((1, 2, 4, 4, 4)))
        self.head = Linear(4 * channels, style_dim)

    def forward(self, image: Tensor) -> Tensor:
        x = self.stem(image)
        for conv in self.convs:
            x = conv(x, **RELU)
        return self.head(x.relu().mean((2, 3), dtype=get_accumulation_dtype(x)))


class Decoder(nn.Module):
    def __init__(self, channels: int, style_dim: int, mlp_dim: int) -> None:
        super().__init__()
        self.code_channels = 4 * channels
        features = style_dim, mlp_dim, mlp_dim, 4 * BLOCK_COUNT * self.code_channels  # two shifts and scales per block
        self.mlp = nn.ModuleList(Linear(a, b) for a, b in pairwise(features))
        self.blocks = nn.ModuleList(ResidualBlock(self.code_channels) for _ in range(BLOCK_COUNT))
        self.convs = nn.ModuleList(UpsamplingConv(2 * count, count) for count in (2 * channels, channels))
        self.norms = nn.ModuleList(LayerNorm(count) for count in (2 * channels, channels))
        self.to_rgb = Conv(channels, 3, 7)

    def forward(self, code: Tensor, style: Tensor) -> Tensor:
        hidden = self.mlp[1](self.mlp[0](style).relu()).relu()
        modulations = self.mlp[2](hidden).split(self.code_channels, 1)
        x = code
        for index, block in enumerate(self.blocks):
            x = block(x, modulations[4 * index : 4 * index + 4])
        x, options = self.norms[0](self.convs[0](x))
        x, options = self.norms[1](self.convs[1](x, **options))
        return self.to_rgb(x, **options).tanh()


class Generator(nn.Module):
    """The autoencoder of one domain. `mlp_dim` defaults to the channel count of the content code."""

    def __init__(self, width: float = 1.0, style_dim: int = STYLE_DIM, mlp_dim: int | None = None) -> None:
        super().__init__()
        channels = scale_channels(BASE_CHANNELS, width)
        self.encoder = ContentEncoder(channels)
        self.style_encoder = StyleEncoder(channels, style_dim)
        self.decoder = Decoder(channels, style_dim, mlp_dim or 4 * channels)


class Munit(nn.Module):
    """The generators of the two domains, which share the space of content codes."""

    def __init__(self, width: float = 1.0, style_dim: int = STYLE_DIM, mlp_dim: int | None = None) -> None:
        super().__init__()
        self.style_dim = style_dim
        self.a, self.b = (Generator(width, style_dim, mlp_dim) for _ in range(2))

    def get_generator(self, domain: int) -> Generator:
        return (self.a, self.b)[domain]


class PatchDiscriminator(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.stem = Conv(3, channels, 4, 2)
        self.convs = nn.ModuleList(Conv(channels << level, 2 * channels << level, 4, 2) for level in range(3))
        self.head = Conv(8 * channels, 1, 1)

    def forward(self, image: Tensor) -> Tensor:
        x = self.stem(image)
        for conv in (*self.convs, self.head):
            x = conv(x, negative_slope=NEGATIVE_SLOPE)
        return x


class Discriminator(nn.Module):
    """The discriminator of one domain. It returns a map of scores for each scale."""

    def __init__(self, width: float = 1.0) -> None:
        super().__init__()
        channels = scale_channels(BASE_CHANNELS, width)
        self.scales = nn.ModuleList(PatchDiscriminator(channels) for _ in range(SCALE_COUNT))
        for module in self.modules():
            if isinstance(module, Conv):
                nn.init.normal_(module.weight, std=DISCRIMINATOR_INIT_STD)

    def forward(self, image: Tensor) -> list[Tensor]:
        images = [image]
        while len(images) < SCALE_COUNT:
            images.append(F.avg_pool2d(images[-1], 3, 2, 1, count_include_pad=False))
        return [scale(x) for scale, x in zip(self.scales, images, strict=True)]
