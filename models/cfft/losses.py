"""The unweighted terms of Eq. 9. Each is a plain mean over samples, so micro-batches and ranks add up exactly."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from allaprima.kernels import contextual_loss, mean_distance
from allaprima.models.layers import get_accumulation_dtype, upcast_to_fp32

Maps = Sequence[Tensor]

# Over relu1_2, …, relu5_2.
MATCHING_WEIGHTS = (1 / 32, 1 / 16, 1 / 8, 1 / 4, 1)
PERCEPTUAL_LAYER = 3
CONTEXTUAL_LAYERS = ((2, 2, 2), (3, 1, 4), (4, 1, 8))  # layer index, average pooling size, weight


def _sum_terms(terms: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(terms)).sum(0)


def compute_alignment_loss(features: Maps, photo: Tensor) -> Tensor:
    """Eq. 4, summed over the cascade's inputs."""
    return _sum_terms(mean_distance(feature, photo) for feature in features).mean()


def compute_matching_loss(fake: Maps, photo: Maps, gains: Tensor, is_pseudo: Tensor) -> Tensor:
    """Eq. 5. The photo is the target only for a pseudo-exemplar. CoCosNet v2 divides by its batch of 2."""
    terms = (weight * gains[i] * mean_distance(fake[i], photo[i]) for i, weight in enumerate(MATCHING_WEIGHTS))
    return (_sum_terms(terms) * is_pseudo).mean() / 2


def compute_perceptual_loss(fake: Maps, photo: Maps, gains: Tensor) -> Tensor:
    """Eq. 6, as a mean square."""
    distances = mean_distance(fake[PERCEPTUAL_LAYER], photo[PERCEPTUAL_LAYER], squared=True)
    return distances.mean() * gains[PERCEPTUAL_LAYER].square()


def compute_contextual_loss(fake: Maps, exemplar: Maps) -> Tensor:
    """Eq. 7. Cosines do not depend on the layers' gains."""
    return _sum_terms(
        weight * contextual_loss(*(F.avg_pool2d(x, pool_size) if pool_size > 1 else x for x in (fake[i], exemplar[i])))
        for i, pool_size, weight in CONTEXTUAL_LAYERS
    )


def compute_color_loss(fake: Tensor, exemplar: Tensor) -> Tensor:
    """The distance between mean colors, which the paper does not have. VGG's deep layers are insensitive to color."""
    colors = (x.mean((2, 3), keepdim=True, dtype=get_accumulation_dtype(x)) for x in (fake, exemplar))
    return mean_distance(*colors).mean()


def compute_adversarial_loss(discriminator_outputs: Sequence[Maps]) -> Tensor:
    """The generator's part of Eq. 8, from the discriminator's output."""
    logits = [maps[-1] for maps in discriminator_outputs]
    return -_sum_terms(x.mean(dtype=get_accumulation_dtype(x)) for x in logits) / len(logits)


def compute_hinge_loss(logits: Maps) -> Tensor:
    """One half of the discriminator's part of Eq. 8, from each scale's logits. Negate those of fakes."""
    return _sum_terms(F.relu(1 - upcast_to_fp32(x)).mean() for x in logits) / len(logits)


def compute_discriminator_matching_loss(fake: Sequence[Maps], real: Sequence[Maps]) -> Tensor:
    """CoCosNet's distance between the discriminator's hidden maps, which the paper does not have."""
    pairs = (pair for a, b in zip(fake, real, strict=True) for pair in zip(a[:-1], b[:-1], strict=True))
    return _sum_terms(mean_distance(a, b) for a, b in pairs).mean() / len(fake)
