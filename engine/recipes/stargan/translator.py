"""Translation between domains. The content bottleneck adds no noise at inference."""

from collections.abc import Sequence

import torch
from torch import Tensor

from allaprima.engine.data.domains import DomainInfo
from allaprima.engine.inference.domains import DomainTranslator
from allaprima.engine.inference.translator import ExportSignature
from allaprima.engine.recipes.stargan.recipe import StarganRecipe
from allaprima.engine.runtime.device import Runtime
from allaprima.engine.storage.model import StoredModel
from allaprima.models.stargan import LATENT_DIM, StarGAN
from allaprima.models.stargan.networks import CODE_SIZE


class StarganTranslator(DomainTranslator):
    OPERATORS = StarganRecipe.OPERATORS
    network: StarGAN

    def __init__(self, model: StoredModel[DomainInfo], runtime: Runtime, batch: int | None = None) -> None:
        super().__init__(model, runtime, batch)
        self.size_multiple = self.size // CODE_SIZE

    def sample_styles(self, domain: str | None, count: int, seed: int) -> Tensor:
        labels = torch.full((count,), self.get_domain_index(domain), device=self.device)
        return self.network.mapping(self.sample_latents(count, LATENT_DIM, seed), labels)

    def encode_style(self, images: Tensor, *labels: Tensor) -> Tensor:
        return self.network.style_encoder(images.to(self.runtime.dtype), *labels)

    def encode(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.network.encoder(inputs[0].to(self.runtime.dtype))

    def decode(self, code: Tensor, style: Tensor) -> Tensor:
        return self.network.decoder(code, style).to(self.runtime.weight_dtype).clamp(-1, 1)

    @staticmethod
    def get_export_signature(model: StoredModel, sampled: bool) -> ExportSignature:
        def translate(network: StarGAN, source: Tensor, *style_inputs: Tensor) -> Tensor:
            return network(source, (network.mapping if sampled else network.style_encoder)(*style_inputs)).clamp(-1, 1)

        image = (3, model.settings.size, model.settings.size)
        style_input = {"latent": (LATENT_DIM,)} if sampled else {"reference": image}
        return translate, {"source": image, **style_input, "domain": ()}
