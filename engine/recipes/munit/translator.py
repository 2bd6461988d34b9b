"""Translation between MUNIT's two domains. The content bottleneck adds no noise at inference."""

import copy
from collections.abc import Iterator, Sequence
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from allaprima.engine.data.domains import DomainInfo
from allaprima.engine.errors import UsageError
from allaprima.engine.inference.domains import DomainTranslator
from allaprima.engine.inference.inputs import ImageInputs, to_list
from allaprima.engine.inference.translator import ExportSignature
from allaprima.engine.runtime.device import Runtime
from allaprima.engine.storage.model import StoredModel
from allaprima.models.munit import CODE_STRIDE, Generator, Munit


class MunitTranslator(DomainTranslator):
    """A style code ends in the index of its domain, which selects the networks. Sources are from the other domain.

    Each pass runs on the view for its target domain. The views share the weights, and have their own CUDA graphs.
    """

    OPERATORS = frozenset({"fused_conv2d", "instance_norm"})
    network: Munit
    size_multiple = CODE_STRIDE
    _source: Generator  # this and `_target`: only of a view
    _target: Generator

    def __init__(self, model: StoredModel[DomainInfo], runtime: Runtime, batch: int | None = None) -> None:
        super().__init__(model, runtime, batch)
        self._views = [self._create_view(1 - target, target) for target in range(2)]

    def create_within_domain_translator(self) -> Self:
        """Return a translator whose sources are from the domain of their style."""
        translator = copy.copy(self)
        translator._views = [self._create_view(target, target) for target in range(2)]
        return translator

    def enable_compilation(self) -> None:
        for translator in (self, *self._views):
            DomainTranslator.enable_compilation(translator)

    def styles(
        self, references: ImageInputs | None = None, *, domain: str | None = None, count: int = 1, seed: int = 0
    ) -> Tensor:
        if references is None or not (images := to_list(references)):
            return super().styles(references, domain=domain, count=count, seed=seed)
        targets, rows = self.get_domain_indices(images, domain), {}
        for target in set(targets):
            group = [image for image, each in zip(images, targets, strict=True) if each == target]
            rows[target] = iter(DomainTranslator.styles(self._views[target], group, domain=self.domains[target]))
        return torch.stack([next(rows[target]) for target in targets])

    def sample_styles(self, domain: str | None, count: int, seed: int) -> Tensor:
        latents = self.sample_latents(count, self.network.style_dim, seed)
        return F.pad(latents, (0, 1), value=self.get_domain_index(domain))

    def render(self, inputs: Sequence[Tensor], styles: Sequence[Tensor]) -> Iterator[Tensor]:
        targets = [set(style[:, -1].tolist()) for style in styles]
        if not all(each <= {0, 1} for each in targets):
            raise UsageError("munit has a style space for each domain; interpolate between references of one domain")
        # These generators are lazy, so a view encodes the sources only if a style needs it.
        outputs = [
            DomainTranslator.render(view, inputs, [x for x, each in zip(styles, targets, strict=True) if index in each])
            for index, view in enumerate(self._views)
        ]
        for style, indices in zip(styles, targets, strict=True):
            images = [next(outputs[index]) for index in range(2) if index in indices]
            yield images[0] if len(images) == 1 else _select_domain(style[:, -1].to(self.device), images)

    def encode_style(self, images: Tensor, *labels: Tensor) -> Tensor:
        style = self._target.style_encoder(images.to(self.runtime.dtype))
        return torch.cat([style, labels[0][:, None].to(style.dtype)], 1)

    def encode(self, inputs: Sequence[Tensor]) -> Tensor:
        return self._source.encoder(inputs[0].to(self.runtime.dtype))

    def decode(self, code: Tensor, style: Tensor) -> Tensor:
        return self._target.decoder(code, style[:, :-1]).to(self.runtime.weight_dtype)

    @staticmethod
    def get_export_signature(model: StoredModel, sampled: bool) -> ExportSignature:
        def translate(network: Munit, source: Tensor, style_input: Tensor, domain: Tensor) -> Tensor:
            images = [
                target.decoder(other.encoder(source), style_input if sampled else target.style_encoder(style_input))
                for other, target in ((network.b, network.a), (network.a, network.b))
            ]
            return _select_domain(domain, images)

        image = (3, model.settings.size, model.settings.size)
        style_shapes = {"latent": (model.network.style_dim,)} if sampled else {"reference": image}
        return translate, {"source": image, **style_shapes, "domain": ()}

    def _create_view(self, source: int, target: int) -> Self:
        view = copy.copy(self)
        view._source, view._target = self.network.get_generator(source), self.network.get_generator(target)
        view._compiled = {}
        return view


def _select_domain(domain: Tensor, images: Sequence[Tensor]) -> Tensor:
    return torch.where(domain[:, None, None, None] == 0, images[0], images[1])
