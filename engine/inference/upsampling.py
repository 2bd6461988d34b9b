"""Guided upsampling: enlarges a translation to its source's size, with the source's fine detail.

Around each pixel at the model's resolution, the translation is regressed on the source's colors, as in a guided filter.
The affine maps are interpolated and applied to the full-size source. Their offsets absorb the regression's residual,
so the result equals the translation at the model's resolution, and detail appears only where the two correlate.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from allaprima.engine.data.augment import normalize_pixels
from allaprima.engine.storage.grids import to_uint8

RADIUS = 2  # of the regression's window, in pixels at the model's resolution
REGULARIZATION = 1e-2  # below about this variance of the guide, a window takes the slope of the whole image
STRIP_PIXELS = 2**17  # pixels that are converted to floating point at a time


def upsample_guided(image: Tensor, guide: Tensor, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Resize `image`, (3, h, w) in [−1, 1], to the size of `guide`, (3, H, W) in [−1, 1] or uint8.

    The result is on `image`'s device, in [0, 255] for `dtype` uint8 and in [−1, 1] otherwise.
    """
    image, (height, width) = image.float(), guide.shape[1:]
    result = torch.empty(height, width, 3, dtype=dtype, device=image.device).permute(2, 0, 1)

    def convert(x: Tensor) -> Tensor:
        return to_uint8(x) if dtype == torch.uint8 else x.clamp(-1, 1)

    if height <= image.shape[1] and width <= image.shape[2]:
        return result.copy_(convert(resize_bicubic(image, height, width)))
    strips = guide.split(max(1, STRIP_PIXELS // width), 1)
    narrow_guide = torch.cat(
        [resize_bicubic(_to_float(x, image.device), x.shape[1], image.shape[2]) for x in strips], 1
    )
    coefficients = _fit_affine_maps(image, resize_bicubic(narrow_guide, *image.shape[1:]))
    top = 0
    for strip in strips:
        bottom = top + strip.shape[1]
        *slopes, output = _interpolate_rows(coefficients, top, bottom, height, width).split(3)
        for slope, channel in zip(slopes, _to_float(strip, image.device), strict=True):
            output.addcmul_(slope, channel)
        result[:, top:bottom] = convert(output)
        top = bottom
    return result


def _fit_affine_maps(image: Tensor, guide: Tensor) -> Tensor:
    """Return (12, h, w): the slopes of RGB with respect to each of the guide's channels, and then the offsets."""
    values = torch.cat([guide, image])
    means = _average_windows(values)
    products = _average_windows((guide[:, None] * values).flatten(0, 1)).unflatten(0, (3, 6))
    covariance, cross_covariance = (products - means[:3, None] * means).permute(2, 3, 0, 1).split(3, -1)
    ridge = REGULARIZATION * torch.eye(3, device=image.device)
    # The `_ex` variant does not synchronize to check for singular matrices, which the ridge term excludes.
    prior = torch.linalg.solve_ex(covariance.mean((0, 1)) + ridge / 100, cross_covariance.mean((0, 1))).result
    slopes = torch.linalg.solve_ex(covariance + ridge, cross_covariance + REGULARIZATION * prior).result
    slopes = _average_windows(slopes.flatten(2).permute(2, 0, 1))
    return torch.cat([slopes, image - (slopes.unflatten(0, (3, 3)) * guide[:, None]).sum(0)])


def _interpolate_rows(maps: Tensor, top: int, bottom: int, height: int, width: int) -> Tensor:
    """Return rows [`top`, `bottom`) of `maps` enlarged to (`height`, `width`), with `resize_bicubic`'s cubic kernel.

    The weights depend on a row's position in the whole image, so the strips have no seams.
    """
    scale = maps.shape[1] / height
    first, last = max(int(top * scale) - 2, 0), min(int(bottom * scale) + 3, maps.shape[1])
    centers = (torch.arange(top, bottom, dtype=torch.float64, device=maps.device) + 0.5) * scale - 0.5
    x = (centers[:, None] - torch.arange(first, last, device=maps.device)).abs().clamp(max=2).float()
    weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    return weights / weights.sum(1, keepdim=True) @ resize_bicubic(maps[:, first:last], last - first, width)


def resize_bicubic(x: Tensor, height: int, width: int) -> Tensor:
    return F.interpolate(x[None], (height, width), mode="bicubic", antialias=True)[0]


def _average_windows(x: Tensor) -> Tensor:
    return F.avg_pool2d(x, 2 * RADIUS + 1, 1, RADIUS, count_include_pad=False)


def _to_float(x: Tensor, device: torch.device) -> Tensor:
    x = x.to(device)
    return (normalize_pixels(x[None])[0] if x.dtype == torch.uint8 else x.float()).contiguous()
