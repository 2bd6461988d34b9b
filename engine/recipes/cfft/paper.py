"""CFFT-GAN's step: the generator's update by Eq. 9, then the discriminator's on the same fake."""

from collections.abc import Sequence

import torch
from torch import Tensor

from allaprima.engine.data import Batch
from allaprima.engine.pretrained.vgg import compute_layer_gains, load_vgg
from allaprima.engine.recipes.cfft.recipe import CfftRecipe, ContentInfo
from allaprima.engine.recipes.cfft.settings import CfftSettings
from allaprima.engine.runtime.device import Runtime
from allaprima.engine.training.optimizers import AdamConfig
from allaprima.engine.training.recipe import LossTerms, NoiseSpec, StepCache, Update, sum_terms
from allaprima.kernels import mark_region
from allaprima.models.augment import RANDOM_VALUE_COUNT, diff_augment
from allaprima.models.cfft import Discriminator, losses
from allaprima.models.cfft.layers import apply_init_gain
from allaprima.models.layers import freeze_parameters
from allaprima.models.spectral_norm import run_power_iteration, share_normalized_weights

BETAS = (0.0, 0.999)
compute_matching_loss = mark_region(losses.compute_matching_loss)


class PaperRecipe(CfftRecipe):
    def __init__(self, settings: CfftSettings, dataset_info: ContentInfo, runtime: Runtime) -> None:
        super().__init__(settings, dataset_info, runtime)
        self.discriminator = runtime.move_to_device(
            Discriminator(self.model.layout, settings.conditional_discriminator)
        )
        apply_init_gain(self.discriminator, settings.init_gain)
        vgg = load_vgg(settings.vgg)
        vgg.gains = compute_layer_gains(vgg, settings.vgg_scale)
        self.vgg = runtime.move_to_device(vgg)
        self.vgg.blocks.to(runtime.dtype)  # avoids a cast by autocast in every pass
        self.constants = {"vgg_gains": self.vgg.gains}

        self.discriminators = {"discriminator": self.discriminator}
        generator_lr, discriminator_lr = settings.learning_rate, settings.discriminator_learning_rate
        self.optimizers = {
            "generator": AdamConfig(list(self.model.parameters()), generator_lr, BETAS),
            "discriminator": AdamConfig(list(self.discriminator.parameters()), discriminator_lr, BETAS),
        }
        self.updates = [
            Update("generator", ("generator",), self.compute_generator_loss),
            Update("discriminator", ("discriminator",), self.compute_discriminator_loss),
        ]
        if settings.diff_augment:  # for the fake in the first update, and the real and the fake in the second
            self.noise_specs = {"augment": NoiseSpec((3, RANDOM_VALUE_COUNT), uniform=True)}

    def begin_step(self) -> None:
        run_power_iteration(self.model)
        run_power_iteration(self.discriminator)

    def compute_generator_loss(self, batch: Batch, cache: StepCache) -> tuple[Tensor, LossTerms]:
        with freeze_parameters(self.discriminator), share_normalized_weights(self.model, self.discriminator):
            fake, terms = self._compute_generator_terms(batch)
        cache["fake"] = fake.detach()
        return sum_terms(terms)

    def compute_discriminator_loss(self, batch: Batch, cache: StepCache) -> tuple[Tensor, LossTerms]:
        # In Eq. 8 the real image is the exemplar. CoCosNet's additions need the photo that belongs to the content.
        settings, fake = self.settings, cache.pop("fake")
        uses_photo = settings.conditional_discriminator or settings.discriminator_match_weight
        real = batch["photo" if uses_photo else "exemplar"]
        contents = [torch.cat([x, x]) for x in self.get_contents(batch) if settings.conditional_discriminator]
        uniform = torch.cat([batch["augment"][:, 1], batch["augment"][:, 2]]) if "augment" in batch else None
        with share_normalized_weights(self.discriminator):
            outputs = self._discriminate(torch.cat([real.to(fake.dtype), fake]), contents, uniform)
        real_logits, fake_logits = zip(*(maps[-1].chunk(2) for maps in outputs), strict=True)
        logits = {"real": real_logits, "fake": [-x for x in fake_logits]}
        terms = {name: settings.adversarial_weight * losses.compute_hinge_loss(x) for name, x in logits.items()}
        return sum_terms(terms)

    def _compute_generator_terms(self, batch: Batch) -> tuple[Tensor, LossTerms]:
        settings, model, gains, contents = self.settings, self.model, self.vgg.gains, self.get_contents(batch)
        photo, exemplar = batch["photo"], batch["exemplar"]
        reals, uniform = torch.cat([photo, exemplar]), batch["augment"][:, 0] if "augment" in batch else None
        # This pass comes first, so that its large early feature maps are freed before any graph is held.
        photo_maps, exemplar_maps = zip(*(maps.chunk(2) for maps in self.vgg(reals)), strict=True)
        photo_feature, exemplar_feature = model.photo_encoder(reals).chunk(2)
        features = model.encode(contents)
        fake = model.decode(contents, features, model.style(exemplar, exemplar_feature))
        fake_maps, outputs = self.vgg(fake), self._discriminate(fake, contents, uniform)
        terms = {
            "align": lambda: losses.compute_alignment_loss(features, photo_feature),
            "match": lambda: compute_matching_loss(fake_maps, photo_maps, gains, batch["is_pseudo"]),
            "perceptual": lambda: losses.compute_perceptual_loss(fake_maps, photo_maps, gains),
            "contextual": lambda: losses.compute_contextual_loss(fake_maps, exemplar_maps),
            "adversarial": lambda: losses.compute_adversarial_loss(outputs),
            "colour": lambda: losses.compute_color_loss(fake, exemplar),
            "discriminator_match": lambda: losses.compute_discriminator_matching_loss(
                outputs, self._discriminate(photo, contents, uniform)
            ),
        }
        weights = {name: getattr(settings, f"{name}_weight") for name in terms}
        return fake, {name: weights[name] * terms[name]() for name in terms if weights[name] or name == "adversarial"}

    def _discriminate(self, images: Tensor, contents: Sequence[Tensor], uniform: Tensor | None) -> list[list[Tensor]]:
        if uniform is not None:
            images = diff_augment(images, uniform)
            geometry_only = torch.cat([torch.full_like(uniform[:, :3], 0.5), uniform[:, 3:]], 1)
            contents = [diff_augment(x, geometry_only) for x in contents if self.settings.conditional_discriminator]
        return self.discriminator(images, contents)
