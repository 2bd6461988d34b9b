"""Precision, recall and the realism score of Kynkäänniemi et al. (2019).

A set of features stands for the union of spheres around them, each of which reaches its third nearest neighbor.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from allaprima.engine.metrics.bootstrap import Estimate, draw_source_counts, estimate_mean
from allaprima.engine.metrics.distances import check_sample_count

NEIGHBOR_COUNT = 3
MAX_SPHERE_COUNT = 5000  # of a seeded subset, because the cost is quadratic
MAX_REALISM = 2.0  # a copy of a real image would score infinity
BLOCK_ROWS = 1024


class RealismScores(NamedTuple):
    realism: float  # above 1 inside the real spheres, and falling with the distance outside them
    precision: float  # the fraction of outputs inside a real sphere
    recall: float  # the fraction of real images inside an output's sphere


def compute_realism(real: Tensor, generated: Tensor) -> RealismScores:
    """Score the (sources, outputs, D) features `generated` against the (N, D) features `real`."""
    check_sample_count("realism", min(len(real), len(generated)), "images per set")
    real, generated = real[_select_subset(len(real))].double().cpu(), generated.double().cpu()
    radii, scores = _compute_radii(real), []
    # The large spheres of outliers would make arbitrary images realistic. Mutual neighbors tie, up to rounding.
    is_dense = radii <= radii.median() * (1 + 1e-9)
    for block in generated.flatten(0, 1).split(BLOCK_ROWS):
        distances = torch.cdist(block, real)
        ratios = (radii / distances)[:, is_dense].nan_to_num(MAX_REALISM).amax(1).clamp(max=MAX_REALISM)
        scores.append(torch.stack([ratios, (distances <= radii).any(1)]))
    realism, precision = (estimate_mean(x.view(len(generated), -1)) for x in torch.cat(scores, 1))
    return RealismScores(realism, precision, _compute_recall(real, generated[:, 0]))


def _compute_recall(real: Tensor, generated: Tensor) -> Estimate:
    """`generated` has one output per source. More would be each other's neighbors, and shrink the spheres."""
    subset = _select_subset(len(generated))
    is_inside = torch.cdist(generated[subset], real) <= _compute_radii(generated[subset])[:, None]
    values = (draw_source_counts(len(generated))[:, subset].float() @ is_inside.float() > 0).double().mean(1)
    # A replicate lacks a third of the spheres, so the replicates are shifted back around the value.
    values[1:] += values[0] - values[1:].mean()
    return Estimate.from_values(values.clamp(0, 1))


def _select_subset(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:MAX_SPHERE_COUNT]


def _compute_radii(features: Tensor) -> Tensor:
    rank = min(NEIGHBOR_COUNT + 1, len(features))  # each row's smallest distance is to itself
    return torch.cat([torch.cdist(block, features).kthvalue(rank).values for block in features.split(BLOCK_ROWS)])
