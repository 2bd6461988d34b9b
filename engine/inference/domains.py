"""The base class of translators between named domains."""

from collections.abc import Sequence
from os import PathLike

import torch
from torch import Tensor

from allaprima.engine.data.domains import DomainInfo
from allaprima.engine.data.files import normalize_name
from allaprima.engine.data.splits import infer_domain
from allaprima.engine.errors import UsageError
from allaprima.engine.inference.inputs import ImageInput
from allaprima.engine.inference.translator import Translator
from allaprima.engine.runtime.device import Runtime
from allaprima.engine.storage.model import StoredModel


class DomainTranslator(Translator):
    def __init__(self, model: StoredModel[DomainInfo], runtime: Runtime, batch: int | None = None) -> None:
        super().__init__(model, runtime, batch)
        self.domains = list(model.dataset_info.domains)

    def get_domain_index(self, name: str | None) -> int:
        if name is None or normalize_name(name) not in self.domains:
            problem = "pass the target with --domain" if name is None else f"unknown domain {name!r}"
            raise UsageError(f"{problem}; this model has {', '.join(self.domains)}")
        return self.domains.index(normalize_name(name))

    def get_domain_indices(self, references: Sequence[ImageInput], domain: str | None) -> list[int]:
        """Return the index of `domain` for each reference, or else that of the domain which its directory names."""
        inferred = (infer_domain(x, self.domains) if isinstance(x, str | PathLike) else None for x in references)
        return [self.get_domain_index(name) for name in ([domain] * len(references) if domain else inferred)]

    def get_labels(self, references: Sequence[ImageInput], domain: str | None) -> list[Tensor]:
        return [torch.tensor(self.get_domain_indices(references, domain)).to(self.device, non_blocking=True)]

    def sample_latents(self, count: int, dimension: int, seed: int) -> Tensor:
        """Sample from N(0, I) on the CPU, so that a seed gives the same styles on every device."""
        latents = torch.randn(count, dimension, generator=torch.Generator().manual_seed(seed))
        return latents.to(self.device, self.runtime.weight_dtype)
