"""A discriminator on frozen features (Sauer et al. 2021, Projected GANs), and the image losses that accompany it.

Each loss is a plain mean over samples or returns one value per sample, so micro-batches and ranks add up exactly.
"""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from allaprima.kernels import fused_conv2d
from allaprima.models.layers import NEGATIVE_SLOPE, upcast_to_fp32
from allaprima.models.resnet import STRIDES
from allaprima.models.spectral_norm import SpectralConv2d

Maps = Sequence[Tensor]

HEAD_CHANNELS = 64
LOGIT_GRID_SIZES = (8, 4, 4, 4)  # by stage, at any image size
MIN_RELATIVE_STD = 0.1  # added to each channel's standard deviation, as a fraction of its stage's
STRUCTURE_GRID_SIZE = 16


def count_stages(size: int) -> int:
    """Return the number of the backbone's stages whose maps are at least as large as their grids of logits."""
    return sum(size // stride >= grid_size for stride, grid_size in zip(STRIDES, LOGIT_GRID_SIZES, strict=True))


class Head(nn.Module):
    """Maps one stage's features to a grid of logits for each domain."""

    mean: Tensor
    std: Tensor

    def __init__(self, sample: Tensor, downsampling_count: int, domain_count: int) -> None:
        super().__init__()
        self.register_buffer("mean", sample.mean((0, 2, 3), keepdim=True))
        self.register_buffer("std", sample.std((0, 2, 3), keepdim=True) + MIN_RELATIVE_STD * sample.std())
        self.stem = SpectralConv2d(sample.shape[1], HEAD_CHANNELS, 1, spectral=True)
        strides = [2] * downsampling_count or [1]
        self.convs = nn.ModuleList(SpectralConv2d(HEAD_CHANNELS, HEAD_CHANNELS, 3, x, spectral=True) for x in strides)
        self.logits = SpectralConv2d(HEAD_CHANNELS, domain_count, 3, spectral=True)

    def normalize(self, features: Tensor) -> Tensor:
        return (features - self.mean.to(features.dtype)) / self.std.to(features.dtype)

    def forward(self, features: Tensor) -> Tensor:
        x = fused_conv2d(features, self.stem.get_normalized_weight(), self.stem.bias)
        for conv in (*self.convs, self.logits):
            weight, stride = conv.get_normalized_weight(), conv.stride[0]
            x = fused_conv2d(x, weight, conv.bias, negative_slope=NEGATIVE_SLOPE, stride=stride)
        return upcast_to_fp32(x).flatten(2)


class ProjectedDiscriminator(nn.ModuleList):
    """One head for each stage. `samples` are the stages' features of any photos, which set the normalization."""

    def __init__(self, samples: Maps, size: int, domain_count: int) -> None:
        factors = (size // (stride * grid_size) for stride, grid_size in zip(STRIDES, LOGIT_GRID_SIZES, strict=True))
        super().__init__(Head(x, n.bit_length() - 1, domain_count) for x, n in zip(samples, factors, strict=False))

    def normalize(self, maps: Maps) -> list[Tensor]:
        return [cast(Head, head).normalize(x) for head, x in zip(self, maps, strict=True)]

    def forward(self, normalized_maps: Maps) -> list[Tensor]:
        """Return each stage's (N, domains, positions) logits."""
        return [head(x) for head, x in zip(self, normalized_maps, strict=True)]


def compute_discriminator_terms(logits: Maps, real_domains: Tensor, fake_domains: Tensor) -> dict[str, Tensor]:
    """Return the hinge losses of N real images and then N fakes, each summed over the stages.

    A real image also counts as a fake of every other domain, so the heads tell domains apart from the first steps.
    """
    real, fake = zip(*(x.chunk(2) for x in logits), strict=True)
    domain_count = real[0].shape[1]
    terms = {
        "real": _average_domains([F.relu(1 - x) for x in real], _mask_domains(real_domains, domain_count)),
        "fake": _average_domains([F.relu(1 + x) for x in fake], _mask_domains(fake_domains, domain_count)),
    }
    if domain_count > 1:
        total = _average_domains([F.relu(1 + x) for x in real], ~_mask_domains(real_domains, domain_count))
        terms["other_domain"] = total / (domain_count - 1)
    return terms


def compute_adversarial_loss(logits: Maps, domains: Tensor) -> Tensor:
    """Return the generator's loss, averaged over the stages."""
    return -_average_domains(logits, _mask_domains(domains, logits[0].shape[1])) / len(logits)


def _mask_domains(domains: Tensor, domain_count: int) -> Tensor:
    return domains[:, None] == torch.arange(domain_count, device=domains.device)


def _average_domains(values: Maps, weights: Tensor) -> Tensor:
    """Average over positions, sum over stages and over domains by the (N, domains) `weights`, and average over N."""
    return (torch.stack([x.mean(2) for x in values]).sum(0) * weights).sum(1).mean()


def compute_moment_loss(images: Tensor, references: Tensor) -> Tensor:
    """Return the L1 distance between the means and between the standard deviations of the color channels."""
    planes = torch.cat([upcast_to_fp32(images), references]).flatten(2).contiguous()  # channels-last reduces slowly
    variances, means = torch.var_mean(planes.unflatten(0, (2, -1)), 3)
    moments = torch.cat([means, (variances + 1e-6).sqrt()], 2)
    return (moments[0] - moments[1]).abs().mean()


def compute_structure_distances(images: Tensor, sources: Tensor) -> Tensor:
    """Return, per sample, one minus the correlation of coarse edge maps, which ignore color, sign and contrast."""
    x = F.avg_pool2d(torch.cat([upcast_to_fp32(images), sources]), images.shape[2] // (2 * STRUCTURE_GRID_SIZE))
    squared_diagonals = (x[..., 1:, 1:] - x[..., :-1, :-1]).square() + (x[..., 1:, :-1] - x[..., :-1, 1:]).square()
    edges = F.avg_pool2d((squared_diagonals.sum(1, keepdim=True) + 1e-4).sqrt(), 2, ceil_mode=True).flatten(1)
    actual, expected = F.normalize(edges - edges.mean(1, keepdim=True), eps=1e-3).chunk(2)
    return 1 - (actual * expected).sum(1)
