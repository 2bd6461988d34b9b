"""The formula of the contextual loss, with the dense cosine matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor

# Mechrez's distance is (1 − cos) / 2 with ε = 1e-5. Only ratios of distances matter, so that is 1 − cos with 2ε.
EPSILON = {"cocosnet": 1e-3, "mechrez": 2e-5}


def _normalize_rows(x: Tensor, center: Tensor) -> Tensor:
    rows = (x - center).flatten(2).mT.contiguous()
    length = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    # A centered constant feature holds only rounding error and has no direction, so it and its gradient become zero.
    tolerance = center.detach().abs().amax(1).flatten(1)[..., None] * (
        4 * torch.finfo(rows.dtype).eps * x.shape[1] ** 0.5
    )
    return rows * torch.where(length <= tolerance, torch.inf, length).reciprocal()


def normalize_features(x: Tensor, y: Tensor, variant: str) -> tuple[Tensor, Tensor]:
    """Return both maps centered, as (N, positions, C) unit vectors, in at least float32."""
    dtype = torch.promote_types(torch.promote_types(x.dtype, y.dtype), torch.float32)
    center = y.mean(1 if variant == "cocosnet" else (0, 2, 3), keepdim=True, dtype=dtype)
    resize = variant == "cocosnet" and x.shape != y.shape
    x_center = F.interpolate(center, x.shape[2:], mode="nearest-exact") if resize else center
    return _normalize_rows(x, x_center), _normalize_rows(y, center)


def contextual_loss(x: Tensor, y: Tensor, *, variant: str = "cocosnet", bandwidth: float = 0.1) -> Tensor:
    u, v = normalize_features(x, y, variant)
    distance = 1 - u @ v.mT
    relative = distance / (distance.min(2, keepdim=True).values.clamp_min(0) + EPSILON[variant])
    affinity = ((1 - relative) / bandwidth).softmax(2)
    best = affinity.max(2 if variant == "cocosnet" else 1).values
    return -best.mean(1).log().mean()
