"""What both ways of training CFFT-GAN share: the data, the network, its samples and its initialization."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from types import MethodType

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from allaprima.engine.data import Batch, ContentSpec, ExemplarData
from allaprima.engine.data.demo import write_demo
from allaprima.engine.pretrained.vgg import compute_vgg_digest
from allaprima.engine.recipes.cfft.dataset import check_mask_settings, scan_training_data
from allaprima.engine.recipes.cfft.settings import CfftSettings
from allaprima.engine.runtime.device import Runtime
from allaprima.engine.settings.stored import DatasetInfo
from allaprima.engine.storage.grids import SampleGrid
from allaprima.engine.training.recipe import Recipe
from allaprima.kernels import mark_region
from allaprima.models import spectral_norm
from allaprima.models.cfft import Layout, Translator
from allaprima.models.cfft.encoder import ResidualBlock
from allaprima.models.cfft.fusion import TransformerBlock
from allaprima.models.cfft.layers import apply_init_gain
from allaprima.models.cfft.spade import SpadeBlock

DEMO_PAIRS_FILE = "pairs.csv"
# The convolutional blocks gain from compilation only on a CPU, where their elementwise operators are not fused.
REGIONS: dict[type, Callable[..., Tensor]] = {
    ResidualBlock: mark_region(ResidualBlock.forward, ("cpu",)),
    SpadeBlock: mark_region(SpadeBlock.forward, ("cpu",)),
    TransformerBlock: mark_region(TransformerBlock.forward, ("cuda",)),
}


class ContentInfo(DatasetInfo, frozen=True):
    content: list[ContentSpec]
    vgg: str = ""  # hash of the VGG weights
    untrained_classes: list[int] = Field(default=[], exclude_if=lambda channels: not channels)  # as mask channels


def create_layout(settings: CfftSettings, dataset_info: ContentInfo) -> Layout:
    fusion = "cfft" if settings.fusion == "no-hiformer" else settings.fusion
    channels = tuple(spec.channel_count for spec in dataset_info.content)
    shape = settings.size, settings.width, channels, fusion, settings.features, settings.stages
    return Layout(*shape, color_input=settings.color_skip or settings.colour_weight > 0, color_skip=settings.color_skip)


def mark_regions(model: nn.Module) -> None:
    for module in model.modules():
        if forward := REGIONS.get(type(module)):
            module.forward = MethodType(forward, module)


class CfftRecipe(Recipe[CfftSettings, ContentInfo, Translator]):
    INFO_CLASS = ContentInfo

    def __init__(self, settings: CfftSettings, dataset_info: ContentInfo, runtime: Runtime) -> None:
        super().__init__(settings, dataset_info, runtime)
        self.model = runtime.move_to_device(Translator(create_layout(settings, dataset_info)))
        apply_init_gain(self.model, settings.init_gain)
        mark_regions(self.model)

    @classmethod
    def select_class(cls, settings: CfftSettings) -> "type[CfftRecipe]":
        name = "paper:PaperRecipe" if settings.backbone == "none" else "projected:ProjectedRecipe"
        return resolve_name(f"allaprima.engine.recipes.cfft.{name}")

    @staticmethod
    def write_demo(settings: CfftSettings, directory: Path) -> None:
        write_demo(directory, ("chelsea", "coffee", "rocket", "grass"), settings.size)
        # Crops of one photo share colors but not layout, so using them as exemplars does not reward copying.
        groups = (sorted(subdirectory.iterdir()) for subdirectory in sorted(directory.glob("*/*/")))
        lines = (",".join(crop.relative_to(directory).as_posix() for crop in crops) for crops in groups)
        (directory / DEMO_PAIRS_FILE).write_text("\n".join(lines))

    @staticmethod
    def scan_dataset(settings: CfftSettings, directory: Path) -> tuple[ExemplarData, ContentInfo]:
        check_mask_settings(settings)
        vgg = compute_vgg_digest(settings.vgg) if settings.backbone == "none" else ""
        pairs = settings.pairs or (None if settings.data else directory / DEMO_PAIRS_FILE)
        data, untrained_classes = scan_training_data(settings, directory, pairs)
        return data, ContentInfo(content=data.content, vgg=vgg, untrained_classes=untrained_classes)

    @staticmethod
    def build_network(settings: CfftSettings, dataset_info: ContentInfo) -> Translator:
        return Translator(create_layout(settings, dataset_info), spectral=False)

    @staticmethod
    def export_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return spectral_norm.fold_spectral_norm(weights)

    def resize_pretrained_weights(self, weights: dict[str, Tensor], source_size: int) -> dict[str, Tensor] | None:
        """Interpolate the position embeddings. Every other layer's name gives its stride in pixels at any size."""
        resized, grid = dict(weights), self.model.layout.grid
        for name in filter(re.compile(r"model\.fusions\.\d+\.position").fullmatch, weights):
            embedding = weights[name].T.unflatten(1, (math.isqrt(len(weights[name])), -1))[None]
            resized[name] = F.interpolate(embedding, grid, mode="bilinear", antialias=True)[0].flatten(1).T
        return resized

    def adapt_pretrained_weights(self, weights: dict[str, Tensor], source_info: ContentInfo) -> dict[str, Tensor]:
        """Match content channels by class, and compute the singular vectors, which stored models lack.

        Random singular vectors would inflate the weights in the first steps.
        """
        weights = weights | self._match_content_channels(weights, source_info)
        layers = (f"model.{key.removesuffix('.u')}" for key in self.model.state_dict() if key.endswith(".u"))
        return weights | {
            f"{layer}.u": spectral_norm.compute_top_singular_pair(weights[f"{layer}.weight"])[1]
            for layer in layers
            if f"{layer}.weight" in weights
        }

    def _match_content_channels(self, weights: dict[str, Tensor], source_info: ContentInfo) -> dict[str, Tensor]:
        """Return the weights of the convolutions that read the contents, reordered for this run's classes.

        Content channels are the last input channels of those layers. A new class keeps its initial weights.
        """
        infos = source_info, self.dataset_info
        has_ids = all(row.id is not None for info in infos for spec in info.content for row in spec.classes)
        source_labels, target_labels = (_label_channels(info.content, "id" if has_ids else "color") for info in infos)
        initial_weights = self.get_networks().state_dict()
        matched = {}
        for name in initial_weights.keys() & weights.keys():
            source, target = source_labels, target_labels
            if encoder := re.fullmatch(r"model\.content_encoders\.(\d+)\.(stem|.*mlp_shared)\.weight", name):
                source, target = ([x for x in labels if x[0] == int(encoder[1])] for labels in (source, target))
                offset = 0
            elif re.fullmatch(r"model\.generator\.(stem|.*mlp_shared)\.weight", name):
                offset = initial_weights[name].shape[1] - len(target)
            elif re.fullmatch(r"discriminator\.scales\.\d+\.stem\.weight", name):
                offset = 3  # an unconditional discriminator has no further channels
            else:
                continue
            old, new = weights[name].unbind(1), initial_weights[name].cpu().unbind(1)
            by_label = dict(zip(source, old[offset:], strict=False))
            columns = (by_label.get(label, initial) for label, initial in zip(target, new[offset:], strict=False))
            matched[name] = torch.stack([*old[:offset], *columns], 1)
        return matched

    def generate_samples(self, ema_model: Translator, preview: Batch) -> SampleGrid:
        with torch.device("meta"):
            model = self.build_network(self.settings, self.dataset_info)
        model.load_state_dict(self.export_weights(ema_model.state_dict()), assign=True)
        contents, exemplars = self.get_contents(preview), preview["exemplar"]
        features = model.encode(contents)
        outputs = [model.decode(contents, features, style).float() for style in model.style(exemplars).split(1)]
        sources = [visualize_content(x, spec.kind) for x, spec in zip(contents, self.dataset_info.content, strict=True)]
        return SampleGrid(torch.stack(sources).mean(0), exemplars, torch.stack(outputs, 1))

    def get_contents(self, batch: Batch) -> list[Tensor]:
        return [batch[f"content{index}"] for index in range(len(self.dataset_info.content))]


def _label_channels(contents: Sequence[ContentSpec], key: str) -> list[tuple[int, str, object]]:
    """Return (content index, kind, class `key` or channel index) for each channel of the concatenated contents."""
    return [
        (index, spec.kind, getattr(spec.classes[channel], key) if spec.kind == "mask" else channel)
        for index, spec in enumerate(contents)
        for channel in range(spec.channel_count)
    ]


def visualize_content(content: Tensor, kind: str) -> Tensor:
    """Return a content input as an RGB image in [−1, 1]."""
    if kind == "mask":
        # Irrational steps give any number of classes distinct colors.
        colors = (content.argmax(1, keepdim=True) + 1) * content.new_tensor([0.618, 0.414, 0.732]).view(3, 1, 1)
        return 2 * colors.frac() * content.amax(1, keepdim=True) - 1  # ignored pixels are black
    return (1 - 2 * content).expand(-1, 3, -1, -1) if kind == "edges" else content
