"""Batched Canny edge detection on any device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

_LOW_THRESHOLD, _HIGH_THRESHOLD = 0.15, 0.35  # on the Sobel magnitude of gray values in [0, 1]
_HYSTERESIS_STEPS = 16  # fixed, because a convergence test would synchronize with the host


def detect_edges(images: Tensor) -> Tensor:
    """Return the Canny edges of (N, 3, H, W) `images` in [−1, 1] as binary float32 (N, 1, H, W).

    The Gaussian's sigma is max(1, shorter side / 256) pixels. Filters are sums of shifted slices, because a
    convolution's rounding, and therefore some edge pixels, would depend on the batch size, TF32 and autocast.
    """
    red, green, blue = images.float().unbind(1)
    gray = (0.299 / 2 * red + 0.587 / 2 * green + 0.114 / 2 * blue)[:, None]
    sigma = max(1, min(images.shape[2:]) / 256)
    radius = math.ceil(3 * sigma)
    gaussian = [math.exp(-0.5 * (offset / sigma) ** 2) for offset in range(-radius, radius + 1)]
    gaussian = [weight / sum(gaussian) for weight in gaussian]
    blurred = _apply_filter(_apply_filter(F.pad(gray, (radius + 1,) * 4, "replicate"), gaussian, 2), gaussian, 3)
    dx = _apply_filter(blurred[..., 2:] - blurred[..., :-2], [1, 2, 1], 2)
    dy = _apply_filter(blurred[:, :, 2:] - blurred[:, :, :-2], [1, 2, 1], 3)
    dx_squared, dy_squared = dx * dx, dy * dy
    magnitude_squared = dx_squared + dy_squared
    padded = F.pad(magnitude_squared, (1, 1, 1, 1))
    height, width = magnitude_squared.shape[2:]

    def find_maxima(step_y: int, step_x: int) -> Tensor:
        following = padded[:, :, 1 + step_y : 1 + step_y + height, 1 + step_x : 1 + step_x + width]
        preceding = padded[:, :, 1 - step_y : 1 - step_y + height, 1 - step_x : 1 - step_x + width]
        return (magnitude_squared > preceding) & (magnitude_squared >= following)  # a tie selects the first pixel

    tan_squared = math.tan(math.pi / 8) ** 2
    horizontal, vertical = dy_squared <= tan_squared * dx_squared, dx_squared < tan_squared * dy_squared
    same_sign = dx * dy > 0
    diagonal = ~(horizontal | vertical) & (same_sign & find_maxima(1, 1) | ~same_sign & find_maxima(1, -1))
    maxima = horizontal & find_maxima(0, 1) | vertical & find_maxima(1, 0) | diagonal
    # A larger sigma reduces every gradient, so the thresholds decrease with it.
    weak = maxima & (magnitude_squared >= _LOW_THRESHOLD**2 / sigma)
    strong = F.pad(maxima & (magnitude_squared >= _HIGH_THRESHOLD**2 / sigma), (1, 1, 1, 1))
    edges, above, center, below = strong[:, :, 1:-1, 1:-1], strong[:, :, :-2], strong[:, :, 1:-1], strong[:, :, 2:]
    for _ in range(_HYSTERESIS_STEPS):
        dilated = above | center | below
        torch.bitwise_and(dilated[..., :-2] | dilated[..., 1:-1] | dilated[..., 2:], weak, out=edges)
    return edges.float()


def _apply_filter(x: Tensor, taps: list[float], dim: int) -> Tensor:
    length = x.shape[dim] - len(taps) + 1
    result = x.narrow(dim, 0, length) * taps[0]
    for offset, weight in enumerate(taps[1:], 1):
        result += x.narrow(dim, offset, length) * weight
    return result
