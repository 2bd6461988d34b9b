"""Reference VGG feature extractor, and seeded weights for it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Vgg(nn.Module):
    """torchvision's VGG up to relu5_2, from its `features.N.*` weights, with each output multiplied by its gain."""

    def __init__(self, weights: dict[str, Tensor], gains: Sequence[float]) -> None:
        super().__init__()
        self.gains, self.output_layers = list(gains), []
        layers: list[nn.Module] = []
        for convs in (2, 2, 4, 4, 2) if "features.16.weight" in weights else (2, 2, 3, 3, 2):
            self.output_layers.append(len(layers) + 3)
            for _ in range(convs):
                out_channels, in_channels = weights[f"features.{len(layers)}.weight"].shape[:2]
                layers += [nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.ReLU(inplace=True)]
            layers.append(nn.MaxPool2d(2))
        self.features = nn.Sequential(*layers[:-1])
        self.load_state_dict({key: weights[key] for key in self.state_dict()})
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("std", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))
        self.requires_grad_(False)

    def forward(self, image: Tensor) -> list[Tensor]:
        x, features = ((image + 1) / 2 - self.mean) / self.std, []
        for index, layer in enumerate(self.features):
            x = layer(x)
            if index in self.output_layers:
                features.append(x * self.gains[len(features)])
        return features


def create_vgg_weights(depths: Sequence[int] = (2, 2, 4, 4, 2)) -> dict[str, Tensor]:
    """Return seeded random weights with VGG-19's shapes, which have the same cost and need no download."""
    generator, weights, index, in_channels = torch.Generator().manual_seed(0), {}, 0, 3
    for depth, out_channels in zip(depths, (64, 128, 256, 512, 512), strict=True):
        for _ in range(depth):
            values = torch.randn(out_channels, in_channels, 3, 3, generator=generator)
            weights[f"features.{index}.weight"] = values * math.sqrt(2 / (9 * in_channels))
            weights[f"features.{index}.bias"] = 0.1 * torch.randn(out_channels, generator=generator)
            index, in_channels = index + 2, out_channels
        index += 1
    return weights
