"""Differentiable augmentation of the discriminator's inputs, for small data sets (Zhao et al. 2020, DiffAugment)."""

from collections.abc import Mapping

import torch
from torch import Tensor

from allaprima.models.layers import upcast_to_fp32

RANDOM_VALUE_COUNT = 7


def diff_augment(images: Tensor, uniform: Tensor, cutout: bool = True) -> Tensor:
    """Jitter the colors of (N, C, H, W) images, shift them by up to an eighth, and optionally zero a half-size box.

    `uniform` holds seven values in [0, 1) per image: brightness, saturation, contrast, the shift (y, x) and the box's
    center (y, x). The result is affine in the images, so it has derivatives of every order, and is channels-last.
    """
    batch_size, channels, height, width = images.shape
    brightness, saturation, contrast = uniform[:, :3, None, None, None].to(images.dtype).unbind(1)
    pixels = images.permute(0, 2, 3, 1)
    gray = pixels.mean(3, keepdim=True)
    mean = gray.mean((1, 2), keepdim=True)
    pixels = ((pixels - gray) * (2 * saturation) + (gray - mean)) * (contrast + 0.5) + (mean + brightness - 0.5)

    rows, rows_inside, rows_cut = _index_axis(height, uniform[:, 3], uniform[:, 5])
    columns, columns_inside, columns_cut = _index_axis(width, uniform[:, 4], uniform[:, 6])
    # The shift wraps around and the wrapped part is zeroed. Each pixel is then read exactly once, so the gradient's
    # scatter has no collisions and is deterministic on a GPU.
    sources = (rows[:, :, None] * width + columns[:, None]).view(batch_size, height * width, 1).expand(-1, -1, channels)
    shifted = pixels.flatten(1, 2).gather(1, sources).unflatten(1, (height, width))
    keep = rows_inside[:, :, None] & columns_inside[:, None]
    if cutout:
        keep = keep & ~(rows_cut[:, :, None] & columns_cut[:, None])
    return (shifted * keep[..., None]).permute(0, 3, 1, 2)


def apply_augmentation(images: Tensor, batch: Mapping[str, Tensor], name: str, cutout: bool = True) -> Tensor:
    """Apply `diff_augment` with the random values `augment/<name>`, if `batch` has them."""
    uniform = batch.get(f"augment/{name}")
    return images if uniform is None else diff_augment(upcast_to_fp32(images), uniform, cutout).to(images.dtype)


def _index_axis(length: int, shift: Tensor, center: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return, per image and index on an axis: the source index, whether it is in bounds, and whether it is cut out."""
    indices = torch.arange(length, device=shift.device)
    max_shift, box = (length + 4) // 8, (length + 1) // 2
    sources = indices + (shift[:, None] * (2 * max_shift + 1)).long() - max_shift
    start = (center[:, None] * (length + 1 - box % 2)).long() - box // 2
    return sources % length, (sources >= 0) & (sources < length), (indices >= start) & (indices < start + box)
