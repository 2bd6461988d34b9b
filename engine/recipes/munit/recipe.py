"""MUNIT's two updates, which share the content codes of the real images."""

from pathlib import Path

import torch
from torch import Tensor, nn

from allaprima.engine.data import Batch, DomainData
from allaprima.engine.data.demo import write_demo
from allaprima.engine.data.domains import DomainInfo
from allaprima.engine.recipes.munit.data import DomainPairData
from allaprima.engine.recipes.munit.settings import MunitSettings
from allaprima.engine.runtime.device import Runtime
from allaprima.engine.storage.grids import SampleGrid
from allaprima.engine.training.optimizers import AdamConfig
from allaprima.engine.training.recipe import LossTerms, NoiseSpec, Recipe, StepCache, Update
from allaprima.kernels import mean_distance
from allaprima.models.augment import RANDOM_VALUE_COUNT, apply_augmentation
from allaprima.models.bottleneck import add_code_noise, compute_code_penalty
from allaprima.models.layers import freeze_parameters, upcast_to_fp32
from allaprima.models.munit import CODE_STRIDE, Discriminator, Generator, Munit

DEMO_PHOTOS = ("chelsea", "rocket")
OTHER_DOMAIN = {"a": "b", "b": "a"}


class MunitRecipe(Recipe[MunitSettings, DomainInfo, Munit]):
    """The suffixes `a` and `b` of batch keys and loss terms denote the first and the second domain."""

    INFO_CLASS = DomainInfo
    OPERATORS = frozenset({"fused_conv2d", "instance_norm", "mean_distance"})

    def __init__(self, settings: MunitSettings, dataset_info: DomainInfo, runtime: Runtime) -> None:
        super().__init__(settings, dataset_info, runtime)
        self.model = runtime.move_to_device(self.build_network(settings, dataset_info))
        self.generators = {"a": self.model.a, "b": self.model.b}
        discriminator_width = settings.discriminator_width or settings.width
        self.discriminator = runtime.move_to_device(
            nn.ModuleDict({domain: Discriminator(discriminator_width) for domain in self.generators})
        )
        self.discriminators = {"discriminator": self.discriminator}
        self.optimizers = {
            name: AdamConfig(list(network.parameters()), settings.learning_rate, (0.5, 0.999), settings.weight_decay)
            for name, network in (("discriminator", self.discriminator), ("generator", self.model))
        }
        self.updates = [
            Update("discriminator", ("discriminator",), self.compute_discriminator_loss),
            Update("generator", ("generator",), self.compute_generator_loss),
        ]
        self.noise_specs = self._get_noise_specs()

    @staticmethod
    def write_demo(settings: MunitSettings, directory: Path) -> None:
        write_demo(directory, DEMO_PHOTOS, settings.size)

    @staticmethod
    def scan_dataset(settings: MunitSettings, directory: Path) -> tuple[DomainPairData, DomainInfo]:
        data = DomainPairData.select_domains(DomainData.scan(directory, size=settings.size), settings.domains)
        return data, DomainInfo(domains=list(data.domains))

    @staticmethod
    def build_network(settings: MunitSettings, dataset_info: DomainInfo) -> Munit:
        return Munit(settings.width, settings.style_dim, settings.mlp_dim)

    def get_learning_rate_scale(self, step: int) -> float:
        return 0.5 ** ((step - 1) // self.settings.halve_every)

    def compute_discriminator_loss(self, batch: Batch, cache: StepCache) -> tuple[Tensor, LossTerms]:
        cache["images"] = images = {key: batch[f"image_{key}"].to(self.runtime.dtype) for key in self.generators}
        # This update leaves the generators unchanged, so the next one reuses the codes and their graphs.
        with torch.set_grad_enabled(cache.keep_graphs):
            codes = self._encode_contents(images)
        if cache.keep_graphs:
            cache["codes"] = codes
        terms: LossTerms = {}
        for domain, generator in self.generators.items():
            with torch.no_grad():
                code = self._add_noise(codes[OTHER_DOMAIN[domain]], batch, f"discriminator_{domain}")
                fake = generator.decoder(code, batch[f"discriminator_style_{domain}"])
            real = apply_augmentation(images[domain], batch, f"real_{domain}")
            fake = apply_augmentation(fake, batch, f"discriminator_{domain}")
            scores = (upcast_to_fp32(x).chunk(2) for x in self.discriminator[domain](torch.cat([real, fake])))
            errors = [((real - 1).square() + fake.square()).mean() for real, fake in scores]
            terms[f"adversarial_{domain}"] = torch.stack(errors).sum()
        return terms["adversarial_a"] + terms["adversarial_b"], terms

    def compute_generator_loss(self, batch: Batch, cache: StepCache) -> tuple[Tensor, LossTerms]:
        images, settings = cache.pop("images"), self.settings
        codes = cache.pop("codes", None) or self._encode_contents(images)
        terms: LossTerms = {}
        for domain, generator in self.generators.items():
            terms |= self._compute_generator_terms(generator, domain, images[domain], codes, batch)
        weights = {
            "adversarial": 1.0,
            "reconstruction": settings.reconstruction_weight,
            "style": settings.style_weight,
            "content": settings.content_weight,
            "penalty": settings.penalty_weight,
        }
        return torch.stack([weights[name.partition("_")[0]] * term for name, term in terms.items()]).sum(), terms

    def generate_samples(self, ema_model: Munit, preview: Batch) -> SampleGrid:
        """The first half of the rows and of the columns is from the first domain."""
        generators = ema_model.a, ema_model.b
        sources, references = zip(preview["image_a"].chunk(2), preview["image_b"].chunk(2), strict=True)
        codes = torch.cat([generator.encoder(x) for generator, x in zip(generators, sources, strict=True)])
        columns = [
            generator.decoder(codes, style.expand(len(codes), -1))
            for generator, images in zip(generators, references, strict=True)
            for style in generator.style_encoder(images)
        ]
        return SampleGrid(torch.cat(sources), torch.cat(references), torch.stack(columns, dim=1))

    def resize_pretrained_weights(self, weights: dict[str, Tensor], source_size: int) -> dict[str, Tensor]:
        return weights  # the networks do not depend on the size

    def adapt_pretrained_weights(self, weights: dict[str, Tensor], source_info: DomainInfo) -> dict[str, Tensor]:
        """Match the networks by domain name. A new domain takes those of the domain that it replaces."""
        if set(enumerate(source_info.domains)).isdisjoint(enumerate(reversed(self.dataset_info.domains))):
            return weights
        parts = ((name.split(".", 2), value) for name, value in weights.items())
        return {f"{network}.{OTHER_DOMAIN[domain]}.{name}": value for (network, domain, name), value in parts}

    def _encode_contents(self, images: dict[str, Tensor]) -> dict[str, Tensor]:
        return {domain: generator.encoder(images[domain]) for domain, generator in self.generators.items()}

    def _add_noise(self, code: Tensor, batch: Batch, name: str) -> Tensor:
        if not self.settings.noise:
            return code
        return add_code_noise(code, batch[f"noise/{name}"], self.settings.noise)

    def _compute_generator_terms(
        self, generator: Generator, domain: str, image: Tensor, codes: dict[str, Tensor], batch: Batch
    ) -> LossTerms:
        """Return the terms of the two images that `generator` decodes, in one pass, for its `domain`."""
        source, style = OTHER_DOMAIN[domain], batch[f"generator_style_{domain}"]
        own_code = self._add_noise(codes[domain], batch, f"reconstruction_{domain}")
        source_code = self._add_noise(codes[source], batch, f"generator_{domain}")
        styles = torch.cat([generator.style_encoder(image), style])
        reconstruction, fake = generator.decoder(torch.cat([own_code, source_code]), styles).chunk(2)
        with freeze_parameters(self.discriminator[domain]):
            scores = self.discriminator[domain](apply_augmentation(fake, batch, f"generator_{domain}"))
        terms = {
            f"adversarial_{domain}": torch.stack([(upcast_to_fp32(x) - 1).square().mean() for x in scores]).sum(),
            f"reconstruction_{domain}": mean_distance(reconstruction, batch[f"image_{domain}"]).mean(),
            f"style_{domain}": (generator.style_encoder(fake) - style).abs().mean(),
            f"content_{source}": mean_distance(generator.encoder(fake), codes[source]).mean(),
        }
        if self.settings.penalty_weight:
            terms[f"penalty_{domain}"] = compute_code_penalty(codes[domain])
        return terms

    def _get_noise_specs(self) -> dict[str, NoiseSpec]:
        updates, code_size = [update.name for update in self.updates], self.settings.size // CODE_STRIDE
        specs = {f"{name}_style": NoiseSpec((self.settings.style_dim,)) for name in updates}
        if self.settings.noise:
            shape = code_size, code_size, self.model.a.decoder.code_channels
            specs |= {f"noise/{name}": NoiseSpec(shape) for name in (*updates, "reconstruction")}
        if self.settings.diff_augment:
            specs |= {f"augment/{name}": NoiseSpec((RANDOM_VALUE_COUNT,), uniform=True) for name in (*updates, "real")}
        return {f"{name}_{domain}": spec for name, spec in specs.items() for domain in self.generators}
