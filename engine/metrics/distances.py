"""Distances between the features of real and of generated images."""

import torch
from torch import Tensor

from allaprima.engine.errors import UsageError
from allaprima.engine.metrics.bootstrap import Estimate, draw_source_counts

KID_SUBSET_COUNT = 100
KID_SUBSET_SIZE = 1000


class TooFewImagesError(UsageError):
    """A metric is undefined on a set of one image."""


def check_sample_count(metric: str, count: int, description: str) -> None:
    if count < 2:
        raise TooFewImagesError(f"too few images for {metric}: expected at least 2 {description}, got {count}")


def compute_fid(real: Tensor, generated: Tensor) -> float:
    """Return ‖μ₁ − μ₂‖² + tr(Σ₁ + Σ₂ − 2·√(Σ₁Σ₂)), with unbiased covariances. The shapes are as for `compute_kid`.

    With Σ = RᵀR, tr √(Σ₁Σ₂) is the sum of the singular values of R₁R₂ᵀ. The square root of the D×D product, which
    libraries compute, is slow and is dominated by rounding errors when N < D.

    The bootstrap replicates are linear in each source's weight, since each exact one would need a decomposition.
    """
    source_count, real, generated = len(generated), real.double().cpu(), generated.flatten(0, -2).double().cpu()
    check_sample_count("FID", min(len(real), len(generated)), "images per set")
    x, y = ((features - features.mean(0)) / (len(features) - 1) ** 0.5 for features in (real, generated))
    r1, (q2, r2) = torch.linalg.qr(x, mode="r").R, torch.linalg.qr(y)
    _, singular_values, right = torch.linalg.svd(r1 @ r2.T, full_matrices=False)
    difference = generated.mean(0) - real.mean(0)
    value = difference.square().sum() + r1.square().sum() + r2.square().sum() - 2 * singular_values.sum()
    derivatives = y.square().sum(1) - (q2 @ right.T).square() @ singular_values
    derivatives += 2 * (generated - generated.mean(0)) @ difference / len(generated)
    changes = (draw_source_counts(source_count) - 1) @ derivatives.view(source_count, -1).sum(1)
    return Estimate.from_values((value + changes).clamp(min=0))


def compute_kid(real: Tensor, generated: Tensor, reference_ids: Tensor | None = None) -> float:
    """Return the unbiased squared MMD with the cubic kernel. It can be negative.

    `real` is (N, D). `generated` is (sources, outputs, D), or (sources, D) for one output per source. `reference_ids`
    is (sources, outputs), and equal for outputs of one reference. Outputs that share a source or a reference are not
    independent, so their pairs are excluded. Above `KID_SUBSET_SIZE` images, the result is a mean over seeded subsets.
    """
    check_sample_count("KID", min(len(real), len(generated)), "images per set")
    generated = generated.reshape(len(generated), -1, real.shape[1])
    if reference_ids is None:
        reference_ids = torch.zeros(generated.shape[:2], dtype=torch.int64)
    source_count = max(2, KID_SUBSET_SIZE // generated.shape[1])  # a subset has all outputs of its sources
    is_complete = len(real) <= KID_SUBSET_SIZE and len(generated) <= source_count
    generator, estimates, counts = torch.Generator().manual_seed(0), [], draw_source_counts(len(generated))
    for _ in range(1 if is_complete else KID_SUBSET_COUNT):
        real_indices = torch.randperm(len(real), generator=generator)[:KID_SUBSET_SIZE]
        source_indices = torch.randperm(len(generated), generator=generator)[:source_count]
        x, y = real[real_indices].double(), generated[source_indices].double()
        weights = counts[:, source_indices].to(y.device)
        real_term = _average_independent_pairs(x[:, None], x.new_ones(1, len(x)))
        generated_term = _average_independent_pairs(y, weights, reference_ids[source_indices])
        cross_term = weights @ _compute_kernel(y.flatten(0, 1), x).view(len(y), -1).mean(1) / weights.sum(1)
        estimates.append(real_term + generated_term - 2 * cross_term)
    return Estimate.from_values(torch.stack(estimates).nanmean(0))


def _compute_kernel(x: Tensor, y: Tensor) -> Tensor:
    return (x @ y.T / x.shape[1] + 1) ** 3


def _average_independent_pairs(features: Tensor, weights: Tensor, reference_ids: Tensor | None = None) -> Tensor:
    """Return the mean kernel between `features` (sources, outputs, D) of different sources and references.

    There is one result for each row of the sources' `weights`. Repeating an output does not change it.
    """
    source_count, output_count, _ = features.shape
    rows, shape = features.flatten(0, 1), (source_count, output_count) * 2
    source_ids = torch.arange(source_count).repeat_interleave(output_count)
    mask = source_ids[:, None] != source_ids
    if reference_ids is not None and len(reference_ids.unique()) > 1:  # a constant reference causes no dependence
        mask &= reference_ids.view(-1, 1) != reference_ids.flatten()
    mask = mask.to(features.device)
    sums, counts = (x.view(shape).sum((1, 3)) for x in (_compute_kernel(rows, rows) * mask, mask))
    means, is_counted = sums / counts.clamp(min=1), (counts > 0).to(weights.dtype)
    return (weights @ means * weights).sum(1) / (weights @ is_counted * weights).sum(1)
