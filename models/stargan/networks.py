"""The five networks. Images are (N, 3, H, W) in [−1, 1], and domains are (N,) integers."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from allaprima.models.layers import NEGATIVE_SLOPE, Linear, scale_channels
from allaprima.models.stargan.blocks import ContentBlock, InstanceNormParameters, ResidualBlock, StyledBlock
from allaprima.models.stargan.layers import Conv, DomainLinear, FullSizeConv, LayerEvaluator, select_domain

LATENT_DIM = 16
STYLE_DIM = 64
CODE_SIZE = 16


def get_level_channels(size: int, width: float, last_size: int) -> list[int]:
    """Return the channel count at each resolution from `size` down to `last_size`."""
    level_count = (size // last_size).bit_length()
    return [scale_channels(min(512, 16384 // size << level), width) for level in range(level_count)]


class ContentEncoder(nn.Module):
    def __init__(self, size: int, width: float) -> None:
        super().__init__()
        channels = get_level_channels(size, width, CODE_SIZE)
        self.code_shape = (channels[-1], CODE_SIZE, CODE_SIZE)
        self.stem = Conv(3, channels[0], activates=False)
        self.blocks = nn.ModuleList(ContentBlock(a, b, "down") for a, b in pairwise(channels))
        self.blocks.extend(ContentBlock(channels[-1], channels[-1], None) for _ in range(2))

    def forward(self, image: Tensor) -> Tensor:
        x, statistics, _ = self.stem(image, return_statistics=True)
        for block in self.blocks:
            x, statistics, _ = block(x, statistics)
        return x


class Decoder(nn.Module):
    def __init__(self, size: int, width: float) -> None:
        super().__init__()
        channels = get_level_channels(size, width, CODE_SIZE)[::-1]
        blocks = [StyledBlock(channels[0], channels[0], None) for _ in range(2)]
        blocks += [StyledBlock(a, b, "up") for a, b in pairwise(channels)]
        self.blocks = nn.ModuleList(blocks)
        self.modulation_sizes = [size for block in blocks for size in block.modulation_sizes]
        self.modulation = Linear(STYLE_DIM, sum(self.modulation_sizes))  # every AdaIN's γ and β in one product
        self.norm = InstanceNormParameters(channels[-1])
        self.to_rgb = Conv(channels[-1], 3, 1)

    def forward(self, code: Tensor, style: Tensor) -> Tensor:
        modulations = self.modulation(style).split(self.modulation_sizes, dim=1)
        x, statistics = code, None
        for index, block in enumerate(self.blocks):
            x, statistics, _ = block(x, statistics, modulations[4 * index : 4 * index + 4])
        return self.to_rgb(x, **self.norm.get_conv_options(statistics))


class MappingNetwork(nn.Module):
    def __init__(self, domain_count: int, width: float) -> None:
        super().__init__()
        hidden = scale_channels(512, width)
        self.shared = nn.ModuleList(Linear(features, hidden) for features in (LATENT_DIM, hidden, hidden, hidden))
        self.unshared = nn.ModuleList(DomainLinear(domain_count, hidden, hidden) for _ in range(3))
        self.head = DomainLinear(domain_count, hidden, STYLE_DIM)

    def forward(self, latent: Tensor, domain: Tensor) -> Tensor:
        x = latent
        for layer in (*self.shared, *self.unshared):
            x = F.relu(layer(x))
        return select_domain(self.head(x), domain)


class Trunk(nn.Module):
    """Maps an image to a (N, C, 1, 1) feature, before its activation."""

    def __init__(self, size: int, width: float) -> None:
        super().__init__()
        channels = get_level_channels(size, width, 4)
        self.out_channels = channels[-1]
        self.stem = Conv(3, channels[0], activates=False)
        self.blocks = nn.ModuleList(ResidualBlock((a, a, b), "down", (True, True)) for a, b in pairwise(channels))
        self.top = FullSizeConv(self.out_channels, self.out_channels, 4)

    def forward(self, image: Tensor, evaluate: LayerEvaluator) -> Tensor:
        x = evaluate(self.stem, image)
        for block in self.blocks:
            x = block(x, evaluate)
        return evaluate(self.top, x)


def call_layer(layer: Conv, x: Tensor, **options: object) -> Tensor:
    return layer(x, **options)


class StyleEncoder(nn.Module):
    def __init__(self, size: int, domain_count: int, width: float) -> None:
        super().__init__()
        self.trunk = Trunk(size, width)
        self.head = DomainLinear(domain_count, self.trunk.out_channels, STYLE_DIM)

    def forward(self, image: Tensor, domain: Tensor) -> Tensor:
        feature = F.leaky_relu(self.trunk(image, call_layer), NEGATIVE_SLOPE)
        return select_domain(self.head(feature.flatten(1)), domain)


class Discriminator(nn.Module):
    def __init__(self, size: int, domain_count: int, width: float = 1.0) -> None:
        super().__init__()
        self.trunk = Trunk(size, width)
        self.head = FullSizeConv(self.trunk.out_channels, domain_count, 1)

    def forward(self, image: Tensor, domain: Tensor, evaluate: LayerEvaluator = call_layer) -> Tensor:
        """Return each image's logit for its domain. `r1` passes an `evaluate` that records or linearizes the layers."""
        logits = evaluate(self.head, self.trunk(image, evaluate))
        return logits.flatten(1).gather(1, domain[:, None])[:, 0]


class StarGAN(nn.Module):
    """The four networks that inference needs."""

    def __init__(self, size: int, domain_count: int, width: float = 1.0) -> None:
        super().__init__()
        self.encoder = ContentEncoder(size, width)
        self.decoder = Decoder(size, width)
        self.mapping = MappingNetwork(domain_count, width)
        self.style_encoder = StyleEncoder(size, domain_count, width)

    def forward(self, image: Tensor, style: Tensor) -> Tensor:
        return self.decoder(self.encoder(image), style)
