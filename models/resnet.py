"""The frozen ResNet-18 on whose features the projected discriminator operates."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from allaprima.kernels import fused_conv2d

CHANNELS = (64, 128, 256, 512)
STRIDES = (4, 8, 16, 32)
BATCH_NORM_EPS = 1e-5
IMAGENET_MEAN, IMAGENET_STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


class FoldedConv(nn.Module):
    """The convolution `conv` of a torchvision state dict, with the batch norm `norm` folded into it."""

    weight: Tensor
    bias: Tensor

    def __init__(self, weights: Mapping[str, Tensor], conv: str, norm: str, stride: int = 1) -> None:
        super().__init__()
        self.stride = stride
        scale = weights[f"{norm}.weight"] * (weights[f"{norm}.running_var"] + BATCH_NORM_EPS).rsqrt()
        self.register_buffer("weight", weights[f"{conv}.weight"] * scale[:, None, None, None])
        self.register_buffer("bias", weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale)

    def forward(self, x: Tensor, **options: Any) -> Any:
        return fused_conv2d(x, self.weight, self.bias, stride=self.stride, **options)


class BasicBlock(nn.Module):
    def __init__(self, weights: Mapping[str, Tensor], prefix: str) -> None:
        super().__init__()
        downsamples = f"{prefix}.downsample.0.weight" in weights
        self.conv1 = FoldedConv(weights, f"{prefix}.conv1", f"{prefix}.bn1", 1 + downsamples)
        self.conv2 = FoldedConv(weights, f"{prefix}.conv2", f"{prefix}.bn2")
        self.shortcut = (
            FoldedConv(weights, f"{prefix}.downsample.0", f"{prefix}.downsample.1", 2) if downsamples else None
        )

    def forward(self, x: Tensor) -> Tensor:
        hidden, _, skip = self.conv1(x, output_slope=0, return_skip=True)
        return self.conv2(hidden, residual=self.shortcut(skip) if self.shortcut else skip, output_slope=0)


class ResNet(nn.Module):
    """Maps images in [−1, 1] to the outputs of the first `stage_count` stages. `weights` has torchvision's keys."""

    mean: Tensor
    std: Tensor

    def __init__(self, weights: Mapping[str, Tensor], stage_count: int) -> None:
        super().__init__()
        self.stem = FoldedConv(weights, "conv1", "bn1", 2)
        self.stages = nn.ModuleList(
            nn.Sequential(*(BasicBlock(weights, f"layer{stage + 1}.{block}") for block in range(2)))
            for stage in range(stage_count)
        )
        self.register_buffer("mean", 2 * torch.tensor(IMAGENET_MEAN).view(3, 1, 1) - 1)
        self.register_buffer("std", 2 * torch.tensor(IMAGENET_STD).view(3, 1, 1))

    def forward(self, images: Tensor) -> list[Tensor]:
        x = F.max_pool2d(self.stem((images - self.mean) / self.std), 3, 2, 1).relu()  # the two commute
        return [x := stage(x) for stage in self.stages]
