"""Sliced Wasserstein distance between patches of a Laplacian pyramid (Karras et al., 2018)."""

import torch
import torch.nn.functional as F
from torch import Tensor

PATCH_SIZE = 7
PATCHES_PER_IMAGE = 128
DIRECTION_COUNT = 512
MAX_IMAGES = 16384


def _gaussian_blur(x: Tensor) -> Tensor:
    taps, channels = x.new_tensor([1, 4, 6, 4, 1]) / 16, x.shape[1]
    return F.conv2d(F.pad(x, (2, 2, 2, 2), mode="reflect"), taps.outer(taps).repeat(channels, 1, 1, 1), groups=channels)


def build_laplacian_pyramid(x: Tensor, min_size: int = 16) -> list[Tensor]:
    """Return the band-pass levels, finest first, and then the low-pass residual, whose shorter side is `min_size`."""
    levels = []
    while min(x.shape[2:]) >= 2 * min_size:
        downsampled, zero_stuffed = _gaussian_blur(x)[:, :, ::2, ::2], torch.zeros_like(x)
        zero_stuffed[:, :, ::2, ::2] = downsampled
        levels.append(x - 4 * _gaussian_blur(zero_stuffed))
        x = downsampled
    return [*levels, x]


def sample_patches(images: Tensor, generator: torch.Generator) -> Tensor:
    """Return random patches of shape (N · 128, levels, 3, 7, 7), in float16 because a set holds millions."""
    patches, image_indices = [], torch.arange(len(images)).repeat_interleave(PATCHES_PER_IMAGE)
    for level in build_laplacian_pyramid(images.float()):
        windows = level.unfold(2, PATCH_SIZE, 1).unfold(3, PATCH_SIZE, 1)
        top, left = (torch.randint(count, image_indices.shape, generator=generator) for count in windows.shape[2:4])
        patches.append(windows[image_indices, :, top, left])
    return torch.stack(patches, 1).half().cpu()


def compute_sliced_wasserstein(x: Tensor, y: Tensor) -> float:
    """Return the Wasserstein-1 distance of two (N, D) sets, averaged over seeded unit directions."""
    directions = F.normalize(torch.randn(DIRECTION_COUNT, x.shape[1], generator=torch.Generator().manual_seed(0)))
    chunks = directions.to(x).split(32)
    distances = [F.l1_loss((chunk @ x.T).sort().values, (chunk @ y.T).sort().values) for chunk in chunks]
    return float(torch.stack(distances).mean())


def _standardize_patches(patches: Tensor) -> Tensor:
    std, mean = torch.std_mean(patches, (0, 2, 3), correction=0, keepdim=True)
    return ((patches - mean) / std.clamp(min=1e-8)).flatten(1)


def compute_swd(real: Tensor, generated: Tensor, device: torch.device | str = "cpu") -> float:
    """Return SWD × 1000 of two results of `sample_patches`, averaged over the pyramid levels."""
    distances = [
        compute_sliced_wasserstein(*(_standardize_patches(patches.to(device, torch.float32)) for patches in level))
        for level in zip(real.unbind(1), generated.unbind(1), strict=True)
    ]
    return 1000 * sum(distances) / len(distances)
