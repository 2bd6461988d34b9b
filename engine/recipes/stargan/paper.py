"""StarGAN v2's four updates, which compute each shared pass once."""

import torch
from torch import Tensor

from allaprima.engine.data import Batch
from allaprima.engine.data.domains import DomainInfo
from allaprima.engine.recipes.stargan.recipe import StarganRecipe
from allaprima.engine.recipes.stargan.settings import StarganSettings
from allaprima.engine.runtime.device import Runtime
from allaprima.engine.training.optimizers import AdamConfig
from allaprima.engine.training.recipe import LossTerms, NoiseSpec, StepCache, Update
from allaprima.models.augment import RANDOM_VALUE_COUNT, apply_augmentation
from allaprima.models.layers import freeze_parameters
from allaprima.models.stargan import LATENT_DIM, Discriminator, losses, r1


class PaperRecipe(StarganRecipe):
    def __init__(self, settings: StarganSettings, dataset_info: DomainInfo, runtime: Runtime) -> None:
        super().__init__(settings, dataset_info, runtime)
        self.dtype = runtime.dtype
        diversity = torch.zeros((), dtype=runtime.weight_dtype, device=runtime.device)
        self.weights = losses.LossWeights(
            settings.style_weight, diversity, settings.cycle_weight, self.penalty_weight, settings.reconstruction_weight
        )
        self.reconstructs_source = bool(settings.cycle_weight or settings.reconstruction_weight)

        model = self.model
        self.discriminator = runtime.move_to_device(Discriminator(settings.size, len(self.domains), settings.width))
        self.discriminators = {"discriminator": self.discriminator}
        self.networks = losses.TrainingNetworks(model, self.discriminator, self.noise_std)

        def configure_adam(*networks: torch.nn.Module, lr: float = settings.learning_rate) -> AdamConfig:
            parameters = [parameter for network in networks for parameter in network.parameters()]
            return AdamConfig(parameters, lr, (0.0, 0.99), settings.weight_decay)

        self.optimizers = {
            "generator": configure_adam(model.encoder, model.decoder),
            "mapping": configure_adam(model.mapping, lr=settings.mapping_learning_rate),
            "style_encoder": configure_adam(model.style_encoder),
            "discriminator": configure_adam(self.discriminator),
        }
        self.updates = [
            Update("discriminator_latent", ("discriminator",), self.compute_discriminator_latent_loss),
            Update("discriminator_reference", ("discriminator",), self.compute_discriminator_reference_loss),
            Update("generator_latent", ("generator", "mapping", "style_encoder"), self.compute_generator_latent_loss),
            Update("generator_reference", ("generator",), self.compute_generator_reference_loss),
        ]
        self.noise_specs = self._get_noise_specs()

    def update_schedules(self, step: int) -> bool:
        diversity = self.settings.diversity_weight * max(0.0, 1 - (step - 1) / self.settings.diversity_steps)
        self.weights.diversity.fill_(diversity)
        self.uses_diversity = diversity > 0
        return self.uses_diversity

    def compute_discriminator_latent_loss(self, batch: Batch, cache: StepCache) -> tuple[Tensor, LossTerms]:
        # The generator is constant until the third update, so updates 2 and 3 reuse this code, and update 3 this fake.
        with torch.set_grad_enabled(cache.keep_graphs):
            cache["latent"] = translation = self._translate_latent(batch)
        return self._discriminate(batch, "discriminator_latent", translation.fake)

    def compute_discriminator_reference_loss(self, batch: Batch, cache: StepCache) -> tuple[Tensor, LossTerms]:
        name = "discriminator_reference"
        with torch.no_grad():
            (style,) = self._encode_styles((batch["reference"], batch["target_domain"]))
            fake = self.networks.translate(cache["latent"].code.detach(), style, batch, name).fake
        return self._discriminate(batch, name, fake)

    def compute_generator_latent_loss(self, batch: Batch, cache: StepCache) -> tuple[Tensor, LossTerms]:
        weights, target = self.weights, batch["target_domain"]
        translation = cache.pop("latent")
        if not cache.keep_graphs:
            translation = self._translate_latent(batch)
        source_style, fake_style = self._encode_styles(
            (self._cast_source(batch), batch["source_domain"]) if self.reconstructs_source else None,
            (translation.fake, target) if weights.style else None,
        )
        with torch.no_grad():
            other_style = self.model.mapping(batch["latent2"], target) if self.uses_diversity else None
        styles = {"source_style": source_style, "fake_style": fake_style, "other_style": other_style}
        return losses.compute_generator_loss(self.networks, weights, batch, "generator_latent", translation, **styles)

    def compute_generator_reference_loss(self, batch: Batch, cache: StepCache) -> tuple[Tensor, LossTerms]:
        name, weights, target = "generator_reference", self.weights, batch["target_domain"]
        with torch.no_grad():
            style, source_style, other_style = self._encode_styles(
                (batch["reference"], target),
                (self._cast_source(batch), batch["source_domain"]) if self.reconstructs_source else None,
                (batch["reference2"], target) if self.uses_diversity else None,
            )
        translation = self.networks.translate(self.model.encoder(self._cast_source(batch)), style, batch, name)
        with freeze_parameters(self.model.style_encoder):
            fake_style = self.model.style_encoder(translation.fake, target) if weights.style else None
        styles = {"source_style": source_style, "fake_style": fake_style, "other_style": other_style}
        return losses.compute_generator_loss(self.networks, weights, batch, name, translation, **styles)

    def _cast_source(self, batch: Batch) -> Tensor:
        """Return the source in the compute dtype. The micro-batch keeps the copy for the step's later passes."""
        if "cast_source" not in batch:
            batch["cast_source"] = batch["source"].to(self.dtype)
        return batch["cast_source"]

    def _translate_latent(self, batch: Batch) -> losses.Translation:
        style = self.model.mapping(batch["latent"], batch["target_domain"])
        code = self.model.encoder(self._cast_source(batch))
        return self.networks.translate(code, style, batch, "generator_latent")

    def _discriminate(self, batch: Batch, name: str, fake: Tensor) -> tuple[Tensor, LossTerms]:
        real = apply_augmentation(self._cast_source(batch), batch, f"{name}/real")
        images = torch.cat([real, apply_augmentation(fake.detach(), batch, name)])
        domains = torch.cat([batch["source_domain"], batch["target_domain"]])
        return r1.compute_discriminator_loss(self.discriminator, self.settings.r1_weight, images, domains)

    def _encode_styles(self, *requests: tuple[Tensor, Tensor] | None) -> list:
        """Return the style of each (images, domains) from one batched pass, and None for each None."""
        if not any(requests):
            return list(requests)
        images, domains = zip(*filter(None, requests), strict=True)
        styles = self.model.style_encoder(torch.cat([image.to(self.dtype) for image in images]), torch.cat(domains))
        chunks = iter(styles.chunk(len(images)))
        return [request and next(chunks) for request in requests]

    def _get_noise_specs(self) -> dict[str, NoiseSpec]:
        specs = {"latent": NoiseSpec((LATENT_DIM,)), "latent2": NoiseSpec((LATENT_DIM,))}
        if self.networks.noise_std:
            channels, height, width = self.model.encoder.code_shape
            suffixes = ["", "/diversity", "/cycle"] + ["/reconstruction"] * bool(self.settings.reconstruction_weight)
            decodings = ["discriminator_reference"] + [
                f"generator_{kind}{suffix}" for kind in ("latent", "reference") for suffix in suffixes
            ]
            specs |= {f"noise/{name}": NoiseSpec((height, width, channels)) for name in decodings}
        if self.settings.diff_augment:
            names = [update.name for update in self.updates] + [f"{update.name}/real" for update in self.updates[:2]]
            specs |= {f"augment/{name}": NoiseSpec((RANDOM_VALUE_COUNT,), uniform=True) for name in names}
        return specs
