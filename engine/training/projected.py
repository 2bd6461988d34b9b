"""Two updates against a projected discriminator, which share one translation and one pass through the backbone."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from allaprima.engine.data import Batch
from allaprima.engine.data.demo import load_calibration_batch
from allaprima.engine.pretrained.weights import load_hub_weights
from allaprima.engine.settings.projected import ProjectedSettings
from allaprima.engine.settings.stored import DatasetInfo
from allaprima.engine.training.optimizers import AdamConfig
from allaprima.engine.training.recipe import LossTerms, NoiseSpec, Recipe, StepCache, Update, sum_terms
from allaprima.models import projected
from allaprima.models.augment import RANDOM_VALUE_COUNT, apply_augmentation
from allaprima.models.layers import freeze_parameters
from allaprima.models.resnet import ResNet
from allaprima.models.spectral_norm import run_power_iteration, share_normalized_weights

RESNET_REPOSITORY = "timm/resnet18.a1_in1k"
BETAS = (0.0, 0.99)
# Narrow networks need larger learning rates. An exponent of 1/2 keeps an update's size relative to the initial
# weights, and 1 keeps its effect on a layer's output.
WIDTH_EXPONENT = 0.75


class Translation(NamedTuple):
    real: Tensor
    real_domains: Tensor
    fake: Tensor
    fake_domains: Tensor
    terms: LossTerms  # the generator's weighted terms that need no features


class ProjectedStep[SettingsT: ProjectedSettings, InfoT: DatasetInfo, ModelT: nn.Module](
    Recipe[SettingsT, InfoT, ModelT]
):
    """A mixin for a recipe that has set `model`. Its constructor calls `configure_updates`."""

    def configure_updates(
        self, parameters: Iterable[nn.Parameter], learning_rate: float, domain_count: int, noise: dict[str, NoiseSpec]
    ) -> None:
        settings, runtime = self.settings, self.runtime
        backbone = ResNet(load_hub_weights("ResNet-18", RESNET_REPOSITORY), projected.count_stages(settings.size))
        # In float64 the statistics do not depend on the summation order, so all ranks compute the same ones.
        samples = [x.float() for x in backbone.double()(load_calibration_batch().double())]
        self.backbone = runtime.move_to_device(backbone)
        self.backbone.stages.to(runtime.dtype)  # avoids a cast by autocast in every pass
        self.heads = runtime.move_to_device(projected.ProjectedDiscriminator(samples, settings.size, domain_count))
        self.discriminators = {"heads": self.heads}
        self.optimizers = {
            "generator": AdamConfig(list(parameters), learning_rate / settings.width**WIDTH_EXPONENT, BETAS),
            "discriminator": AdamConfig(list(self.heads.parameters()), settings.head_learning_rate, BETAS),
        }
        self.updates = [
            Update("discriminator", ("discriminator",), self.compute_discriminator_loss),
            Update("generator", ("generator",), self.compute_generator_loss),
        ]
        augmentation = {"augment/backbone": NoiseSpec((RANDOM_VALUE_COUNT,), uniform=True)}
        self.noise_specs = noise | (augmentation if settings.diff_augment else {})

    @abstractmethod
    def translate(self, batch: Batch) -> Translation: ...

    def compute_feature_terms(self, real_maps: list[Tensor], fake_maps: list[Tensor]) -> LossTerms:
        """Return further weighted terms of the generator. Both images of a sample had the same augmentation."""
        return {}

    def resize_pretrained_weights(self, weights: dict[str, Tensor], source_size: int) -> dict[str, Tensor] | None:
        """The heads start anew, because the backbone's features of an object change with its size in pixels."""
        kept = {name: value for name, value in weights.items() if not name.startswith("heads.")}
        return super().resize_pretrained_weights(kept, source_size)

    def begin_step(self) -> None:
        run_power_iteration(self.heads)

    def compute_discriminator_loss(self, batch: Batch, cache: StepCache) -> tuple[Tensor, LossTerms]:
        with torch.set_grad_enabled(cache.keep_graphs):
            translation, real_maps, fake_maps = result = self._translate_and_extract(batch)
        if cache.keep_graphs:
            cache["translation"] = result
        with share_normalized_weights(self.heads):
            logits = self.heads([torch.cat([x, y.detach()]) for x, y in zip(real_maps, fake_maps, strict=True)])
        domains = translation.real_domains, translation.fake_domains
        return sum_terms(projected.compute_discriminator_terms(logits, *domains))

    def compute_generator_loss(self, batch: Batch, cache: StepCache) -> tuple[Tensor, LossTerms]:
        translation, real_maps, fake_maps = cache.pop("translation", None) or self._translate_and_extract(batch)
        with freeze_parameters(self.heads), share_normalized_weights(self.heads):
            adversarial = projected.compute_adversarial_loss(self.heads(fake_maps), translation.fake_domains)
        terms = translation.terms | self.compute_feature_terms(real_maps, fake_maps)
        return sum_terms({"adversarial": adversarial, **terms})

    def _translate_and_extract(self, batch: Batch) -> tuple[Translation, list[Tensor], list[Tensor]]:
        translation = self.translate(batch)
        real_maps, fake_maps = (
            self.heads.normalize(self.backbone(apply_augmentation(images, batch, "backbone", cutout=False)))
            for images in (translation.real, translation.fake)
        )
        return translation, real_maps, fake_maps
