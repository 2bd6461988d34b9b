"""What both ways of training StarGAN v2 share: the data, the network, its samples and its initialization."""

from pathlib import Path
from pkgutil import resolve_name

import torch
from torch import Tensor

from allaprima.engine.data import Batch, DomainData
from allaprima.engine.data.demo import write_demo
from allaprima.engine.data.domains import DomainInfo
from allaprima.engine.recipes.stargan.resizing import resize_weights
from allaprima.engine.recipes.stargan.settings import BottleneckSettings, StarganSettings
from allaprima.engine.runtime.device import Runtime
from allaprima.engine.storage.grids import SampleGrid
from allaprima.engine.training.recipe import Recipe
from allaprima.models.stargan import StarGAN

DEMO_PHOTOS = ("chelsea", "coffee", "rocket")


class StarganRecipe(Recipe[StarganSettings, DomainInfo, StarGAN]):
    INFO_CLASS = DomainInfo
    OPERATORS = frozenset({"fused_conv2d"})

    def __init__(self, settings: StarganSettings, dataset_info: DomainInfo, runtime: Runtime) -> None:
        super().__init__(settings, dataset_info, runtime)
        self.domains = dataset_info.domains
        self.noise_std, self.penalty_weight = 0.0, 0.0
        if isinstance(settings, BottleneckSettings):
            self.noise_std, self.penalty_weight = settings.noise, settings.penalty_weight
        self.model = runtime.move_to_device(self.build_network(settings, dataset_info))

    @classmethod
    def select_class(cls, settings: StarganSettings) -> "type[StarganRecipe]":
        name = "paper:PaperRecipe" if settings.backbone == "none" else "projected:ProjectedRecipe"
        return resolve_name(f"allaprima.engine.recipes.stargan.{name}")

    @staticmethod
    def write_demo(settings: StarganSettings, directory: Path) -> None:
        write_demo(directory, DEMO_PHOTOS, settings.size)

    @staticmethod
    def scan_dataset(settings: StarganSettings, directory: Path) -> tuple[DomainData, DomainInfo]:
        data = DomainData.scan(directory, size=settings.size)
        return data, DomainInfo(domains=list(data.domains))

    @staticmethod
    def build_network(settings: StarganSettings, dataset_info: DomainInfo) -> StarGAN:
        return StarGAN(settings.size, len(dataset_info.domains), settings.width)

    def generate_samples(self, ema_model: StarGAN, preview: Batch) -> SampleGrid:
        sources, references = preview["source"], preview["reference"]
        codes, styles = ema_model.encoder(sources), ema_model.style_encoder(references, preview["target_domain"])
        columns = [ema_model.decoder(codes, style.expand(len(codes), -1)) for style in styles]
        return SampleGrid(sources, references, torch.stack(columns, dim=1))

    def resize_pretrained_weights(self, weights: dict[str, Tensor], source_size: int) -> dict[str, Tensor] | None:
        return resize_weights(weights, self.get_networks().state_dict(), source_size, self.settings.size)

    def adapt_pretrained_weights(self, weights: dict[str, Tensor], source_info: DomainInfo) -> dict[str, Tensor]:
        """Match the per-domain heads by domain name. A new domain keeps its initial weights."""
        initial_weights = self.get_networks().state_dict()
        result = dict(weights)
        for name in weights.keys() & initial_weights.keys():
            if any(part in name for part in (".head.", ".unshared.", ".logits.")):
                source_rows = dict(zip(source_info.domains, weights[name], strict=True))
                rows = zip(self.domains, initial_weights[name], strict=True)
                result[name] = torch.stack([source_rows.get(domain, initial).to(initial) for domain, initial in rows])
        return result
