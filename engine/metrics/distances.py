"""Distances between two feature sets of shape (N, D)."""

import torch
from torch import Tensor

from allaprima.engine.errors import UsageError

KID_SUBSET_COUNT = 100
KID_SUBSET_SIZE = 1000


def check_sample_count(metric: str, count: int, description: str) -> None:
    if count < 2:
        raise UsageError(f"too few images for {metric}: expected at least 2 {description}, got {count}")


def compute_fid(real: Tensor, generated: Tensor) -> float:
    """Return ‖μ₁ − μ₂‖² + tr(Σ₁ + Σ₂ − 2·√(Σ₁Σ₂)), with unbiased covariances.

    With Σ = RᵀR, tr √(Σ₁Σ₂) is the sum of the singular values of R₁R₂ᵀ. The square root of the D×D product, which
    libraries compute, is slow and is dominated by rounding errors when N < D.
    """
    check_sample_count("FID", min(len(real), len(generated)), "images per set")
    real, generated = real.double().cpu(), generated.double().cpu()
    r1, r2 = (torch.linalg.qr((x - x.mean(0)) / (len(x) - 1) ** 0.5, mode="r").R for x in (real, generated))
    covariance_term = r1.square().sum() + r2.square().sum() - 2 * torch.linalg.svdvals(r1 @ r2.T).sum()
    return float(((real.mean(0) - generated.mean(0)).square().sum() + covariance_term).clamp(min=0))


def compute_kid(real: Tensor, generated: Tensor) -> float:
    """Return the unbiased squared MMD with the cubic kernel, averaged over seeded subsets. It can be negative."""
    from torchmetrics.image.kid import poly_mmd  # takes seconds to import

    subset_size = min(KID_SUBSET_SIZE, len(real), len(generated))
    check_sample_count("KID", subset_size, "images per set")
    generator = torch.Generator().manual_seed(0)

    def sample_rows(features: Tensor) -> Tensor:
        return features[torch.randperm(len(features), generator=generator)[:subset_size]].double()

    estimates = [poly_mmd(sample_rows(real), sample_rows(generated)) for _ in range(KID_SUBSET_COUNT)]
    return float(torch.stack(estimates).mean())
