"""The generator's loss: StarGAN v2's four terms, and the content bottleneck of Gabbay and Hoshen's Eq. 6 and 7."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from allaprima.models.augment import apply_augmentation
from allaprima.models.bottleneck import add_code_noise, compute_code_penalty
from allaprima.models.layers import freeze_parameters, upcast_to_fp32
from allaprima.models.stargan.networks import Discriminator, StarGAN


@dataclass(frozen=True)
class LossWeights:
    """Weights beside the adversarial term's 1. A term of weight zero is not computed."""

    style: float
    diversity: Tensor  # decays during a run
    cycle: float
    penalty: float
    reconstruction: float


class Translation(NamedTuple):
    code: Tensor  # of the source, without noise
    style: Tensor
    fake: Tensor


@dataclass(frozen=True)
class TrainingNetworks:
    """The networks with the random inputs of training, which the `batch` holds.

    Those are (N, H, W, C) noise for each decoding, under `noise/<name>`, and optionally DiffAugment's random values
    for each input of the discriminator, under `augment/<name>`.
    """

    model: StarGAN
    discriminator: Discriminator
    noise_std: float

    def translate(self, code: Tensor, style: Tensor, batch: Mapping[str, Tensor], name: str) -> Translation:
        noisy = code
        if self.noise_std:
            noisy = add_code_noise(code, batch[f"noise/{name}"], self.noise_std)
        return Translation(code, style, self.model.decoder(noisy, style))


def compute_generator_loss(
    networks: TrainingNetworks,
    weights: LossWeights,
    batch: Mapping[str, Tensor],
    name: str,
    translation: Translation,
    *,
    source_style: Tensor,
    fake_style: Tensor | None,
    other_style: Tensor | None,
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return the total and its unweighted terms. `name` prefixes this update's random inputs in `batch`."""
    code, style, fake = translation
    with freeze_parameters(networks.discriminator):
        logits = networks.discriminator(apply_augmentation(fake, batch, name), batch["target_domain"])
    adversarial = F.softplus(-upcast_to_fp32(logits)).mean()

    terms = {}
    if fake_style is not None:
        terms["style"] = _compute_l1(fake_style, style)
    if other_style is not None:
        with torch.no_grad():
            other = networks.translate(code.detach(), other_style, batch, f"{name}/diversity").fake
        terms["diversity"] = _compute_l1(fake, other)
    if weights.cycle:
        cycled = networks.translate(networks.model.encoder(fake), source_style, batch, f"{name}/cycle").fake
        terms["cycle"] = _compute_l1(cycled, batch["source"])
    if weights.reconstruction:
        reconstructed = networks.translate(code, source_style, batch, f"{name}/reconstruction").fake
        terms["reconstruction"] = _compute_l1(reconstructed, batch["source"])
    if weights.penalty:
        terms["penalty"] = compute_code_penalty(code)

    signed = vars(weights) | {"diversity": -weights.diversity}
    total = sum((signed[key] * term for key, term in terms.items()), adversarial)
    return total, {"adversarial": adversarial, **terms}


def _compute_l1(a: Tensor, b: Tensor) -> Tensor:
    return (a - upcast_to_fp32(b)).abs().mean()  # type promotion upcasts `a` without a copy
