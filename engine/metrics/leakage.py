"""Measures how much of the source's appearance leaks into translations, and how much structure they preserve."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from allaprima.engine.metrics.bootstrap import Estimate, resample_mean
from allaprima.engine.metrics.distances import check_sample_count
from allaprima.engine.metrics.swd import build_laplacian_pyramid

EDGE_GRID_SIZE = 16
# Lightness, red-green and yellow-blue, which are much less correlated than R, G and B.
OPPONENT_COLORS = ((1 / 3, 1 / 3, 1 / 3), (1 / 2, -1 / 2, 0), (1 / 4, 1 / 4, -1 / 2))


class LeakageScores(NamedTuple):
    leakage: float  # 1 − (1 − source_share) · structure: 0 is ideal, and a copy of either input scores 1
    source_share: float
    structure: float


def _compute_appearance(images: Tensor) -> Tensor:
    """Return the mean, standard deviation and mean magnitude of each pyramid band, per opponent color."""
    colors = torch.einsum("oc,nchw->nohw", torch.tensor(OPPONENT_COLORS, device=images.device), images.float())
    bands = [band.abs().mean((2, 3)) for band in build_laplacian_pyramid(colors, min_size=8)[:-1]]
    return torch.cat([colors.mean((2, 3)), colors.std((2, 3)), *bands], 1).double()


def compute_edge_map(images: Tensor) -> Tensor:
    """Return a coarse map of gradient magnitudes that is invariant to color, sign and global contrast."""
    x = F.adaptive_avg_pool2d(images.float(), 2 * EDGE_GRID_SIZE)
    cells = F.avg_pool2d(torch.cat(torch.gradient(x, dim=(2, 3)), 1).norm(dim=1, keepdim=True), 2).flatten(1).double()
    return F.normalize(cells - cells.mean(1, keepdim=True))


def compare_edge_maps(sources: Tensor, outputs: Tensor) -> Tensor:
    """Return the cosines between the (sources, D) edge maps and those of their (sources, outputs, D) outputs."""
    # Aligned photos share most of their layout, so subtract the mean over sources.
    return F.cosine_similarity((sources - sources.mean(0))[:, None], outputs - outputs.mean(0), dim=2, eps=1e-6)


def compute_leakage(sources: Tensor, references: Tensor, outputs: Tensor) -> LeakageScores:
    """Score `outputs[s, r]`, the translation of `sources[s]` in the style of `references[r]`."""
    check_sample_count("leakage", min(len(sources), len(references)), "sources and references")
    # The minimum of one gray level stops a statistic that is constant over the inputs from amplifying noise.
    input_std = torch.cat([_compute_appearance(sources), _compute_appearance(references)]).std(0).clamp(min=1)
    appearance = torch.stack([_compute_appearance(row) for row in outputs]) / input_std
    appearance -= appearance.mean((0, 1))
    means, mean_square = resample_mean(appearance), resample_mean(appearance.square().sum(2).mean(1))
    total_variance = mean_square - means.mean(1).square().sum(1)
    source_variance = mean_square - means.square().sum(2).mean(1)
    source_share = torch.where(total_variance > 1e-12, source_variance / total_variance, 1).clamp(0, 1)

    cosines = compare_edge_maps(compute_edge_map(sources), torch.stack([compute_edge_map(row) for row in outputs]))
    structure = resample_mean(cosines.mean(1)).clamp(0, 1)
    return LeakageScores(*map(Estimate.from_values, (1 - (1 - source_share) * structure, source_share, structure)))
