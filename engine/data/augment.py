"""Crops, flips and warps, which the sampler expresses as affine matrices and the device applies in one resampling.

A 2×3 matrix maps output coordinates (x, y, 1) to the decoded square. Both coordinate systems span [−1, 1].
"""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

IDENTITY_MATRIX = np.eye(2, 3, dtype=np.float32)
_CROP_SCALE = 512 / 550  # CoCosNet v2 resizes to 550 and crops 512


def sample_resized_crops(uniform: np.ndarray) -> np.ndarray:
    """Map (N, 6) uniform samples to StarGAN v2's crops (p = 0.5, area 0.8–1, aspect 0.9–1.1) and flips (p = 0.5)."""
    crop, area, aspect, x, y, flip = uniform.T
    area = 0.8 + 0.2 * area
    min_aspect, max_aspect = np.maximum(0.9, area), np.minimum(1.1, 1 / area)  # so that the crop fits in the image
    aspect = min_aspect * (max_aspect / min_aspect) ** aspect
    width, height = np.where(crop < 0.5, np.sqrt([area * aspect, area / aspect]), 1)
    return _build_matrices(width, height, x, y, flip)


def sample_shifted_crops(uniform: np.ndarray) -> np.ndarray:
    """Map (N, 3) uniform samples to CoCosNet's crops (fixed size, random offset) and flips (p = 0.5)."""
    return _build_matrices(_CROP_SCALE, _CROP_SCALE, *uniform.T)


def sample_warps(matrices: np.ndarray, uniform: np.ndarray) -> np.ndarray:
    """Add up to 10° of rotation, 0.1 of shear and 15% of zoom per axis to `matrices`, from (N, 4) uniform samples."""
    angle, shear = (2 * uniform[:, 0] - 1) * math.radians(10), (2 * uniform[:, 1] - 1) * 0.1
    cos, sin = np.cos(angle), np.sin(angle)
    warp = np.stack([cos, shear * cos - sin, sin, shear * sin + cos], 1).reshape(-1, 2, 2)
    warp *= 1 - 0.15 * uniform[:, None, 2:]
    return np.concatenate([matrices[..., :2] @ warp, matrices[..., 2:]], 2).astype(np.float32)


def _build_matrices(
    width: np.ndarray | float, height: np.ndarray | float, x: np.ndarray, y: np.ndarray, flip: np.ndarray
) -> np.ndarray:
    matrices = np.zeros((len(x), 2, 3), np.float32)
    matrices[:, 0, 0], matrices[:, 0, 2] = np.where(flip < 0.5, -width, width), (2 * x - 1) * (1 - width)
    matrices[:, 1, 1], matrices[:, 1, 2] = height, (2 * y - 1) * (1 - height)
    return matrices


def transform_images(images: Tensor, matrices: Tensor, size: int, mode: str) -> Tensor:
    """Resample (N, H, W, 3) uint8 `images` to channels-last float32 (N, 3, size, size) in [−1, 1]."""
    return normalize_pixels(resample_affine(images.permute(0, 3, 1, 2), matrices, size, mode))


def normalize_pixels(pixels: Tensor) -> Tensor:
    """Convert (N, 3, H, W) values in [0, 255] to channels-last float32 in [−1, 1]."""
    images = torch.empty(pixels.shape, dtype=torch.float32, device=pixels.device, memory_format=torch.channels_last)
    return images.copy_(pixels).div_(127.5).sub_(1).clamp_(-1, 1)


def resample_affine(images: Tensor, matrices: Tensor, size: int, mode: str) -> Tensor:
    """Resample (N, C, H, W) `images` to float32 (N, C, size, size), with reflection padding."""
    # `affine_grid` uses a matrix product, which TF32 or autocast would round by a large fraction of a pixel.
    centers = torch.arange(1 - size, size, 2, dtype=torch.float32, device=matrices.device)[:, None] / size
    x_axis, y_axis, origin = matrices[:, None].unbind(-1)
    columns, rows = centers * x_axis + origin, centers * y_axis
    # With complex numbers, the broadcast sum vectorizes along a row instead of along the two coordinates.
    grid = torch.view_as_real(torch.view_as_complex(columns)[:, None] + torch.view_as_complex(rows)[:, :, None])
    return F.grid_sample(images.float(), grid, mode, "reflection", align_corners=False)
