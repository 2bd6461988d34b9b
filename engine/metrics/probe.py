"""A nearest-centroid probe on frozen features, and the scores that are derived from it.

Each domain has one centroid whatever its image count, so a large domain attracts no more images than a small one.
Scored features are (sources, D) or (sources, outputs, D).
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from allaprima.engine.metrics.bootstrap import Estimate, estimate_mean, resample_mean, stack_estimates

MIN_SEPARATION = 1e-6  # keeps the shift finite if two domains have the same images
SOFTPLUS_BETA = 10  # a shift of 0 keeps 7% of the score, and one of −0.4 keeps 0.2%


def compute_centroid(features: Tensor) -> Tensor:
    """Return the mean of the (N, D) `features`, each normalized to unit length."""
    return F.normalize(features.double()).mean(0)


def compute_accuracy(features: Tensor, centroids: Tensor, domain_index: int) -> float:
    """Return the fraction of `features` whose most similar row of `centroids`, by cosine, is `domain_index`."""
    return estimate_mean((features.double() @ F.normalize(centroids).T).argmax(-1) == domain_index)


def compute_domain_shift(features: Tensor, source_centroid: Tensor, target_centroid: Tensor) -> float:
    """Return the mean margin of `features` in [−1, 1]: −1 like the source domain, 1 like the target, 0 like neither."""
    axis = F.normalize(target_centroid, dim=0) - F.normalize(source_centroid, dim=0)
    margin = resample_mean((F.normalize(features.double(), dim=-1) @ axis).view(len(features), -1).mean(1))
    real_margin = torch.where(margin > 0, axis @ target_centroid, -axis @ source_centroid)
    return Estimate.from_values((margin / real_margin.clamp(min=MIN_SEPARATION)).clamp(-1, 1))


def compute_translation_score(domain_shift: float, leakage: float) -> float:
    """Return the positive part of `domain_shift`, smoothed by a softplus, times 1 − `leakage`. It is in [0, 1].

    Blurred outputs of early checkpoints have a slightly negative shift. With a hard clamp, they would tie with a copy
    of either input.
    """
    shifts, leakages = stack_estimates([domain_shift, leakage])
    shifted, ideal = (F.softplus(x, SOFTPLUS_BETA) for x in (shifts, shifts.new_ones(())))
    return Estimate.from_values(shifted / ideal * (1 - leakages))


def tint_images(images: Tensor, references: Tensor) -> Tensor:
    """Give each uint8 image the channel means and standard deviations of its reference."""
    (std, mean), (new_std, new_mean) = (torch.std_mean(x.float(), (2, 3), keepdim=True) for x in (images, references))
    return ((images - mean) * new_std / std.clamp(min=1) + new_mean).round().clamp(0, 255).byte()
