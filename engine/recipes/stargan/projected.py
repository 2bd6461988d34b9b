"""StarGAN v2's networks, trained against a projected discriminator with one translation per step."""

import torch
from torch import Tensor

from allaprima.engine.data import Batch
from allaprima.engine.data.domains import DomainInfo
from allaprima.engine.recipes.stargan.recipe import StarganRecipe
from allaprima.engine.recipes.stargan.settings import StarganSettings
from allaprima.engine.runtime.device import Runtime
from allaprima.engine.training.projected import ProjectedStep, Translation
from allaprima.engine.training.recipe import NoiseSpec
from allaprima.models.bottleneck import add_code_noise, compute_code_penalty
from allaprima.models.projected import compute_moment_loss, compute_structure_distances
from allaprima.models.stargan import LATENT_DIM, StarGAN

CANDIDATE_COUNT = 16  # sampled styles per reference
SELF_PAIR_PROBABILITY = 0.5  # that a source replaces a reference of its own domain
STYLE_PENALTY = 0.1  # the decoder's norms cancel much of a style's scale, which can otherwise grow without bound


class ProjectedRecipe(ProjectedStep[StarganSettings, DomainInfo, StarGAN], StarganRecipe):
    def __init__(self, settings: StarganSettings, dataset_info: DomainInfo, runtime: Runtime) -> None:
        super().__init__(settings, dataset_info, runtime)
        channels, height, width = self.model.encoder.code_shape
        noise = {"latents": NoiseSpec((CANDIDATE_COUNT, LATENT_DIM)), "noise": NoiseSpec((height, width, channels))}
        noise["self_pair"] = NoiseSpec((), uniform=True)
        self.configure_updates(self.model.parameters(), settings.learning_rate, len(self.domains), noise)

    def translate(self, batch: Batch) -> Translation:
        settings, model, dtype = self.settings, self.model, self.runtime.dtype
        source, reference, target = batch["source"], batch["reference"], batch["target_domain"]
        # The flip keeps the source's layout out of its style.
        is_self = (batch["source_domain"] == target) & (batch["self_pair"] < SELF_PAIR_PROBABILITY)
        reference = torch.where(is_self[:, None, None, None], source.flip(3), reference)
        code, style = model.encoder(source.to(dtype)), model.style_encoder(reference.to(dtype), target)
        noisy_code = add_code_noise(code, batch["noise"], self.noise_std)
        fake = model.decoder(noisy_code, style)
        terms = {
            "reconstruction": settings.reconstruction_weight * ((fake - source).abs().mean((1, 2, 3)) * is_self).mean(),
            "structure": settings.structure_weight * (compute_structure_distances(fake, source) * ~is_self).mean(),
            "moment": settings.moment_weight * compute_moment_loss(fake, reference),
            "style_penalty": STYLE_PENALTY * style.square().mean(),
            "mapping": self._compute_mapping_loss(style.detach(), batch["latents"], target),
        }
        if self.penalty_weight:
            terms["penalty"] = self.penalty_weight * compute_code_penalty(code)
        return Translation(source, batch["source_domain"], fake, target, terms)

    def _compute_mapping_loss(self, styles: Tensor, latents: Tensor, domains: Tensor) -> Tensor:
        """Move the nearest of several sampled styles toward each encoded one, so that samples cover all references.

        This is implicit maximum likelihood estimation (Li and Malik 2018). It needs no pass through the decoder.
        """
        candidates = self.model.mapping(latents.flatten(0, 1), domains[:, None].expand(-1, CANDIDATE_COUNT).flatten())
        return (candidates.unflatten(0, latents.shape[:2]) - styles[:, None]).square().mean(2).amin(1).mean()
