"""The base class of a model's evaluator: its options, its outputs and the leakage grid."""

import os
from abc import abstractmethod
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor, nn

from allaprima.engine.data import TrainingData
from allaprima.engine.data.files import StrPath
from allaprima.engine.errors import UsageError
from allaprima.engine.inference import Translator
from allaprima.engine.metrics.leakage import compute_leakage
from allaprima.engine.metrics.probe import compute_centroid, compute_translation_score
from allaprima.engine.metrics.scorer import FEATURE_NETWORKS, Scorer
from allaprima.engine.metrics.translations import OutputNames, Rows, Translation, find_outputs, index_references
from allaprima.engine.pretrained.metric_networks import load_dinov2, load_inception, load_lpips
from allaprima.engine.storage.files import write_atomic
from allaprima.engine.storage.grids import encode_png, to_uint8
from allaprima.engine.storage.results import MetricResult

GRID_METRICS = {"leakage", "translation_score"}
LEAKAGE_GRID_SIZE = 16


@dataclass(frozen=True)
class EvaluationOptions:
    limit: int | None = None  # maximum number of sources, of references and of real images
    outputs: int = 10  # translations per source and domain pair
    seed: int = 0
    inception: str | None = None  # None selects the network of the model's paper
    lpips: str = "alex"
    vgg: str = "vgg19"
    within: bool = False  # translate each domain to itself instead of to the other domains
    reduced: bool = False  # a few domain pairs, reference styles only and no progress bar
    styles: str | None = None  # "reference" or "sampled" selects one kind of style for a model with domains
    generated: StrPath | None = None  # read the outputs from this directory instead of computing them
    save_outputs: StrPath | None = None  # write the outputs and their manifest to this new or empty directory


def load_feature_network(network: str, inception: str, size: int) -> nn.Module:
    """`network` is a value of `FEATURE_NETWORKS`, and `size` that of the images."""
    return load_inception(inception) if network == "inception" else load_dinov2(size)


class Evaluator(Scorer):
    """One evaluation of a model on a data set. Call `prepare_metric` for each metric, then `run`."""

    DEFAULT_INCEPTION: ClassVar[str] = "torchvision"

    def __init__(self, model: Translator, data: TrainingData, options: EvaluationOptions) -> None:
        origin: dict[str, Any] = (
            {"model": str(Path(options.generated).resolve())}
            if options.generated
            else {"step": model.step, "precision": str(model.runtime.dtype).removeprefix("torch.")}
        )
        super().__init__(model.size, model.device, options.limit, options.seed, origin)
        self.model, self.options = model, options
        self.train_files, self.validation_files = data.files["train"], data.files.get("val", data.files["train"])
        self._generated_files: dict[str, Path] = {}

    @cached_property
    def output_names(self) -> OutputNames:
        """The file names under which outputs are saved and read."""
        return OutputNames(self.validation_root, self.model.specs)

    @cached_property
    def validation_root(self) -> Path:
        """The deepest directory that contains all validation images."""
        return Path(os.path.commonpath({file.parent for files in self.validation_files.values() for file in files}))

    def prepare_metric(self, metric: str) -> None:
        """Validate the image counts of `metric` and load its network, so that errors precede the evaluation."""
        self.check_metric(metric)
        if network := FEATURE_NETWORKS.get(metric):
            inception = self.options.inception or self.DEFAULT_INCEPTION
            self.networks[network] = load_feature_network(network, inception, self.model.size)
        elif metric == "lpips":
            self.networks["lpips"] = load_lpips(self.options.lpips)

    def run(self, metrics: Collection[str]) -> list[MetricResult]:
        if self.options.generated:
            translations = self.list_translations(metrics)
            self._generated_files = find_outputs(self.options.generated, translations, self.output_names)
        return self._compute_results(metrics, sum(1 for _ in self.list_translations(metrics)), self.options.reduced)

    def read_inputs(self, rows: Sequence[Sequence[Path]]) -> list[Tensor]:
        """Read the center crops of each row's source and conditions as one batch per model input."""
        samples = self.pool.map(lambda row: self.model.read(row, square=True), rows)
        return [torch.cat(column) for column in zip(*samples, strict=True)]

    def translate(self, inputs: Sequence[Tensor], styles: Sequence[Tensor]) -> Tensor:
        """Return uint8 translations of shape (sources, styles, 3, H, W)."""
        outputs = torch.stack([to_uint8(images) for images in self.model.render(inputs, styles)], 1)
        self.progress.update(len(outputs) * len(styles))
        return outputs

    def generate_outputs(self, rows: Rows) -> Iterator[tuple[Rows, Tensor]]:
        """Yield each batch of `rows` with its uint8 outputs (rows, columns, 3, H, W), from the model or from files."""
        for batch in batched(rows, self.model.batch):
            names = (self.output_names.get_name(item) for row in batch for item in row)
            if self.options.generated:
                images = self.read_images([self._generated_files[name] for name in names])
                self.progress.update(len(images))
                outputs = images.unflatten(0, (len(batch), -1))
            else:
                styles = [self.encode_styles(column) for column in zip(*batch, strict=True)]
                outputs = self.translate(self.read_inputs([row[0].inputs for row in batch]), styles)
                if self.options.save_outputs:
                    paths = [Path(self.options.save_outputs, name) for name in names]
                    list(self.pool.map(_save_image, paths, outputs.flatten(0, 1).cpu()))
            yield batch, outputs.contiguous()  # one memory format, so that both paths round identically

    def read_references(self, translations: Sequence[Translation]) -> Tensor:
        """Read the reference of each of `translations` as uint8. All or none of them are mirrored."""
        images = self.read_images([item.reference for item in translations if item.reference])
        return images.flip(3) if translations[0].mirror_reference else images

    def encode_styles(self, translations: Sequence[Translation]) -> Tensor:
        """Return one style code for each of `translations`, or a single code if they share their reference."""
        is_shared = len({item.reference for item in translations}) == 1
        return self.model.styles(self.read_references(translations[:1] if is_shared else translations))

    def get_centroid(self, real_files: Sequence[Path]) -> Tensor:
        return compute_centroid(self.get_real_features("dinov2", real_files))

    def compute_distances(
        self,
        metrics: Collection[str],
        real_files: Sequence[Path],
        features: dict[str, Tensor],
        rows: Rows = (),
        **fields: Any,
    ) -> Iterator[MetricResult]:
        """Compute FID, KID and realism, if in `metrics`, from `real_files` and the outputs' `features` by network.

        `rows` are the outputs' translations, from which KID finds those that share a source or a reference. Without
        `rows`, all outputs count as independent.
        """
        return self._compare_features(metrics, real_files, features, index_references(rows) if rows else None, **fields)

    def evaluate_grid(self, metrics: Collection[str], rows: Rows, **fields: Any) -> Iterator[MetricResult]:
        """Compute the leakage score with its two factors and, for `translation_score`, the domain shift.

        All of `rows` have the same references.
        """
        outputs = torch.cat([images for _, images in self.generate_outputs(rows)])
        scores = compute_leakage(
            self.read_images([row[0].photo for row in rows]), self.read_references(rows[0]), outputs
        )
        for name, value in scores._asdict().items():
            yield self.create_result(name, value, generated=len(rows) * len(rows[0]), **fields)
        if "translation_score" in metrics:
            # Two diagonals cover every source at an eighth of the cost of a full grid.
            images = torch.stack([row[(index + k) % len(row)] for index, row in enumerate(outputs) for k in range(2)])
            value = self.compute_shift(self.extract_features("dinov2", images), rows)
            fields |= self.describe_network("dinov2")
            yield self.create_result("domain_shift", value, generated=len(images), **fields)

    def list_translations(self, metrics: Collection[str]) -> Iterator[Translation]:
        """Yield all that `compute_metrics` passes to `generate_outputs`. Without any, outputs cannot be exchanged."""
        return iter(())

    def compute_shift(self, features: Tensor, rows: Rows) -> float:
        """Return `probe.compute_domain_shift` of the DINOv2 `features` of outputs of the grid `rows`."""
        raise UsageError(f"a {self.model.settings.model} model has no translation_score")

    @staticmethod
    @abstractmethod
    def scan_dataset(
        model: Translator, data: StrPath, masks: StrPath | None, conditions: Sequence[StrPath], pairs: StrPath | None
    ) -> TrainingData:
        """Return the data set that these arguments of `evaluate` describe."""


def create_translation_score(results: Sequence[MetricResult]) -> MetricResult:
    """Combine `domain_shift` and `leakage` among `results`."""
    shift, leakage = (next(x for x in results if x.metric == name) for name in ("domain_shift", "leakage"))
    value = compute_translation_score(shift.value, leakage.value)
    return replace(shift, metric="translation_score", value=value, generated=leakage.generated)


def _save_image(path: Path, image: Tensor) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(path, encode_png(Image.fromarray(image.permute(1, 2, 0).contiguous().numpy())))
