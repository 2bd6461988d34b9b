"""The frozen VGG whose features the losses and the metrics compare."""

from collections.abc import Iterator, Mapping
from typing import cast

import torch
from torch import Tensor, nn

from allaprima.kernels import fused_conv2d, max_pool2x2
from allaprima.models.cfft.layers import concat_and_pad_channels
from allaprima.models.resnet import IMAGENET_MEAN, IMAGENET_STD

CHANNELS = (64, 128, 256, 512, 512)
DEPTHS = {"vgg16": (2, 2, 3, 3, 2), "vgg19": (2, 2, 4, 4, 2)}  # convolutions in each block, up to relu5_2


def list_convolutions(name: str) -> Iterator[tuple[int, str, tuple[int, int, int, int]]]:
    """Yield the block, torchvision's key and the weight's shape of each convolution up to relu5_2."""
    index, in_channels = 0, 3
    for block, (depth, out_channels) in enumerate(zip(DEPTHS[name], CHANNELS, strict=True)):
        for _ in range(depth):
            yield block, f"features.{index}", (out_channels, in_channels, 3, 3)
            index, in_channels = index + 2, out_channels
        index += 1


def detect_architecture(weights: Mapping[str, Tensor]) -> str:
    return "vgg19" if "features.16.weight" in weights else "vgg16"


class VGG(nn.Module):
    """VGG-16 or VGG-19 on `weights` in torchvision's naming. Maps images in [−1, 1] to relu1_2, …, relu5_2.

    The losses multiply each map by its entry of `gains`. Applied to the maps themselves, those would overflow fp16.
    """

    gains: Tensor
    mean: Tensor
    std: Tensor

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(nn.ModuleList() for _ in CHANNELS)
        for block, key, (out_channels, in_channels, _, _) in list_convolutions(detect_architecture(weights)):
            conv = nn.Conv2d(in_channels, out_channels, 3, padding=1, device="meta")
            conv.load_state_dict({part: weights[f"{key}.{part}"] for part in ("weight", "bias")}, assign=True)
            self.blocks[block].append(conv)  # type: ignore[operator]
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN).view(3, 1, 1))
        self.register_buffer("std", torch.tensor(IMAGENET_STD).view(3, 1, 1))
        self.register_buffer("gains", torch.ones(len(CHANNELS)))
        self.requires_grad_(False)

    def forward(self, image: Tensor) -> list[Tensor]:
        x = concat_and_pad_channels([(image - (2 * self.mean - 1)) / (2 * self.std)])
        maps: list[Tensor] = []
        for block in cast(list[list[nn.Conv2d]], self.blocks):
            # A map is returned as the skip tensor of the layer that reads it, which then adds its gradients.
            for index, conv in enumerate(block):
                x, _, skip = fused_conv2d(x, conv.weight, conv.bias, output_slope=0, return_skip=True)
                if index == 2:
                    maps.append(skip)
            x, skip = (x, x) if block is self.blocks[-1] else max_pool2x2(x)
            if len(block) == 2:
                maps.append(skip)
        return maps
