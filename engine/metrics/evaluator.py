"""The evaluator base class: options, metric networks, outputs, features of real images and the leakage grid."""

import os
import random
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any, ClassVar

import torch
from PIL import Image
from torch import Tensor, nn
from tqdm import tqdm

from allaprima.engine.data import TrainingData, read_tensor
from allaprima.engine.data.files import StrPath
from allaprima.engine.errors import UsageError
from allaprima.engine.inference import Translator
from allaprima.engine.metrics.cache import get_cached_features
from allaprima.engine.metrics.distances import check_sample_count, compute_fid, compute_kid
from allaprima.engine.metrics.leakage import compute_leakage
from allaprima.engine.metrics.probe import compute_centroid, compute_translation_score
from allaprima.engine.metrics.translations import OutputNames, Rows, Translation, find_outputs, index_references
from allaprima.engine.pretrained.metric_networks import load_dinov2, load_inception, load_lpips
from allaprima.engine.runtime.workers import get_worker_count
from allaprima.engine.storage.files import write_atomic
from allaprima.engine.storage.grids import encode_png, to_uint8
from allaprima.engine.storage.results import ESTIMATORS, MetricResult

DISTANCES = ("fid", "kid", "kid_dinov2")
GRID_METRICS = {"leakage", "translation_score"}
FEATURE_NETWORKS = {"fid": "inception", "kid": "inception"} | dict.fromkeys(
    ("kid_dinov2", "domain_accuracy", "translation_score"), "dinov2"
)
HIGHER_IS_BETTER = {"lpips_diversity", "semantic", "style", "structure"}.union(
    {"domain_accuracy", "real_accuracy", "domain_shift", "translation_score"}
)
LEAKAGE_GRID_SIZE = 16
FEATURE_BATCH_SIZE = 32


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


class Evaluator(ABC):
    """One evaluation of a model on a data set. Call `prepare_metric` for each metric, then `run`."""

    DEFAULT_INCEPTION: ClassVar[str] = "torchvision"
    REAL_RESIZING: ClassVar[str] = ""  # describes how `read_real_images` differs from `read_images`
    protocol: str  # names the protocol and the options that change its results

    def __init__(self, model: Translator, data: TrainingData, options: EvaluationOptions) -> None:
        self.model, self.options = model, options
        self.train_files, self.validation_files = data.files["train"], data.files.get("val", data.files["train"])
        self.resizing = f"central square to {model.size} px, bicubic"
        self.networks: dict[str, Any] = {}
        self._real_features: dict[str, tuple[list[Path], Tensor]] = {}  # the last set of each network
        self._generated_files: dict[str, Path] = {}

    @cached_property
    def output_names(self) -> OutputNames:
        """The file names under which outputs are saved and read."""
        return OutputNames(self.validation_root, self.model.specs)

    @cached_property
    def validation_root(self) -> Path:
        """The deepest directory that contains all validation images."""
        return Path(os.path.commonpath({file.parent for files in self.validation_files.values() for file in files}))

    def check_metric(self, metric: str) -> None:
        """Raise `UsageError` if the data set or the options do not allow `metric`."""
        for count, description in self.get_sample_counts(metric):
            check_sample_count(metric, min(count, self.options.limit or count), description)

    def prepare_metric(self, metric: str) -> None:
        """Validate the image counts of `metric` and load its network, so that errors precede the evaluation."""
        self.check_metric(metric)
        if FEATURE_NETWORKS.get(metric) == "inception":
            self.networks["inception"] = load_inception(self.options.inception or self.DEFAULT_INCEPTION)
        elif FEATURE_NETWORKS.get(metric) == "dinov2":
            self.networks["dinov2"] = load_dinov2(self.model.size)
        elif metric == "lpips":
            self.networks["lpips"] = load_lpips(self.options.lpips)

    @torch.no_grad()
    def run(self, metrics: Collection[str]) -> list[MetricResult]:
        if self.options.generated:
            translations = self.list_translations(metrics)
            self._generated_files = find_outputs(self.options.generated, translations, self.output_names)
        networks = nn.ModuleDict(self.networks).to(self.model.device)
        total = sum(1 for _ in self.list_translations(metrics)) or None
        progress = tqdm(desc="evaluating", total=total, unit="image", leave=False, disable=self.options.reduced)
        try:
            with ThreadPoolExecutor(get_worker_count()) as self.pool, progress as self.progress:
                return list(self.compute_metrics(metrics))
        finally:
            networks.cpu()

    def subsample[Item](self, items: Sequence[Item], max_count: int | None = None) -> list[Item]:
        """Return a seeded random sample of at most `max_count` and at most `options.limit` items."""
        count = min(len(items), max_count or len(items), self.options.limit or len(items))
        return random.Random(self.options.seed).sample(items, count)

    def read_images(self, files: Sequence[Path]) -> Tensor:
        """Read the center crops of `files` as uint8."""
        crops = self.pool.map(lambda file: read_tensor(file, self.model.size), files)
        return to_uint8(torch.cat(list(crops)).to(self.model.device))

    def read_real_images(self, files: Sequence[Path]) -> Tensor:
        """Read the real images for Inception as uint8."""
        return self.read_images(files)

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

    def extract_features(self, network: str, images: Tensor) -> Tensor:
        return torch.cat([self.networks[network](batch) for batch in images.split(FEATURE_BATCH_SIZE)]).cpu()

    def describe_network(self, network: str) -> dict[str, str]:
        """Return the result fields `network` and `resizing` of a feature network."""
        module, real_resizing = self.networks[network], self.REAL_RESIZING if network == "inception" else ""
        return {"network": module.network, "resizing": f"{self.resizing}{real_resizing}, then {module.resizing}"}

    def get_real_features(self, network: str, real_files: Sequence[Path]) -> Tensor:
        """Return the features of at most `options.limit` of `real_files`, from the cache if possible."""
        files = sorted(self.subsample(real_files))
        read_images = self.read_real_images if network == "inception" else self.read_images

        def compute_features() -> Tensor:
            self.progress.set_postfix_str(f"reading {len(files):,} real images")
            batches = map(read_images, batched(files, FEATURE_BATCH_SIZE))
            features = torch.cat([self.extract_features(network, images) for images in batches])
            self.progress.set_postfix_str("")
            return features

        if network not in self._real_features or self._real_features[network][0] != files:
            protocol = "; ".join(self.describe_network(network).values())
            self._real_features[network] = files, get_cached_features(files, protocol, compute_features)
        return self._real_features[network][1]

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
        """Compute the `DISTANCES` in `metrics` between `real_files` and the outputs' `features`, keyed by network.

        `rows` are the outputs' translations, from which KID finds those that share a source or a reference. Without
        `rows`, all outputs count as independent.
        """
        for name in (name for name in DISTANCES if name in metrics):
            network = FEATURE_NETWORKS[name]
            real, generated = self.get_real_features(network, real_files), features[network]
            real, generated = real.to(self.model.device), generated.to(self.model.device)
            if name == "fid":
                value = compute_fid(real, generated)
            elif rows:
                value = compute_kid(real, generated.unflatten(0, (len(rows), -1)), index_references(rows))
            else:
                value = compute_kid(real, generated)
            counts = {"generated": len(generated), "real": len(real)}
            yield self.create_result(name, value, **fields, **counts, **self.describe_network(network))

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

    def create_result(self, metric: str, value: float, **fields: Any) -> MetricResult:
        origin: dict[str, Any] = (
            {"model": str(Path(self.options.generated).resolve())}
            if self.options.generated
            else {"step": self.model.step, "precision": str(self.model.runtime.dtype).removeprefix("torch.")}
        )
        protocol = self.protocol, self.options.limit and f"limit {self.options.limit}", ESTIMATORS.get(metric)
        return MetricResult(
            metric=metric,
            value=value,
            lower_is_better=metric not in HIGHER_IS_BETTER,
            seed=self.options.seed,
            protocol=", ".join(part for part in protocol if part),
            **{"network": "none", "resizing": self.resizing, **origin, **fields},
        )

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

    @abstractmethod
    def get_sample_counts(self, metric: str) -> Iterator[tuple[int, str]]:
        """Yield the size and a description of each image set of which `metric` needs at least two images."""

    @abstractmethod
    def compute_metrics(self, metrics: Collection[str]) -> Iterator[MetricResult]:
        """Yield the results of `metrics`."""


def create_translation_score(results: Sequence[MetricResult]) -> MetricResult:
    """Combine `domain_shift` and `leakage` among `results`."""
    shift, leakage = (next(x for x in results if x.metric == name) for name in ("domain_shift", "leakage"))
    value = compute_translation_score(shift.value, leakage.value)
    return replace(shift, metric="translation_score", value=value, generated=leakage.generated)


def _save_image(path: Path, image: Tensor) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(path, encode_png(Image.fromarray(image.permute(1, 2, 0).contiguous().numpy())))
