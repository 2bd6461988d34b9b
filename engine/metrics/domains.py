"""StarGAN v2's protocol: every ordered pair of domains, with reference-guided and with sampled styles."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol, cast

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor

from allaprima.engine.data import DomainData, read_image
from allaprima.engine.data.files import StrPath
from allaprima.engine.data.images import get_square_box
from allaprima.engine.errors import UsageError
from allaprima.engine.inference import Translator
from allaprima.engine.metrics import DISTANCES, probe
from allaprima.engine.metrics.bootstrap import average_estimates, estimate_mean
from allaprima.engine.metrics.evaluator import (
    GRID_METRICS,
    LEAKAGE_GRID_SIZE,
    EvaluationOptions,
    Evaluator,
    create_translation_score,
)
from allaprima.engine.metrics.scorer import FEATURE_NETWORKS
from allaprima.engine.metrics.translations import Rows, Translation
from allaprima.engine.storage.results import MetricResult

TRAINING_PAIR_COUNT = 4
STYLE_MODES = ("reference", "sampled")


class SupportsDomains(Protocol):
    """The method that `DomainEvaluator` requires in addition to those of `Translator`."""

    def get_domain_index(self, name: str | None) -> int: ...


class DomainEvaluator(Evaluator):
    REAL_RESIZING = " (real images: bilinear)"

    def __init__(self, model: Translator, data: DomainData, options: EvaluationOptions) -> None:
        super().__init__(model, data, options)
        self.protocol = f"{'within' if options.within else 'across'} domains, {options.outputs} outputs per source"
        names = list(self.train_files)
        for name in names:
            cast(SupportsDomains, model).get_domain_index(name)
        if missing := [name for name in names if name not in self.validation_files]:
            raise UsageError(f"the validation split has no images of {', '.join(missing)}")
        # Ordered by target, so that only one set of real features is in memory at a time.
        self.pairs = [(source, target) for target in names for source in names if source != target]
        if options.reduced:
            indices = sorted({index * len(names) // TRAINING_PAIR_COUNT for index in range(TRAINING_PAIR_COUNT)})
            self.pairs = [(names[index - 1], names[index]) for index in indices]
        if options.within:
            self.pairs = list(dict.fromkeys((target, target) for _, target in self.pairs))
        if options.styles not in (None, *STYLE_MODES):
            raise UsageError(f"unknown styles {options.styles!r}; choose from {', '.join(STYLE_MODES)}")
        self.modes = (options.styles,) if options.styles else STYLE_MODES[: 1 if options.reduced else 2]
        self._centroids: dict[str, Tensor] = {}
        self._style_codes: dict[Path | int, Tensor] = {}  # of the current pair, by reference or by sample index

    @staticmethod
    def scan_dataset(
        model: Translator, data: StrPath, masks: StrPath | None, conditions: Sequence[StrPath], pairs: StrPath | None
    ) -> DomainData:
        if masks or conditions or pairs:
            raise UsageError(f"masks, conditions and pairs apply to cfft, but this model is {model.settings.model}")
        return DomainData.scan(data, model.size)

    def read_real_images(self, files: Sequence[Path]) -> Tensor:
        """Decode at full resolution and resize bilinearly, as StarGAN v2's evaluation loader does."""

        def read_file(file: Path) -> Tensor:
            image = read_image(file)
            crop = image.crop(get_square_box(*image.size))
            return pil_to_tensor(crop.resize((self.model.size, self.model.size), Image.Resampling.BILINEAR))

        return torch.stack(list(self.pool.map(read_file, files))).to(self.model.device)

    def get_sample_counts(self, metric: str) -> Iterator[tuple[int, str]]:
        if metric == "lpips" and self.options.outputs < 2:
            raise UsageError("lpips compares the outputs of one source, so it requires --outputs 2 or more")
        if metric == "translation_score" and self.options.within:
            raise UsageError("translation_score measures the change of domain, so it does not apply to --within")
        if metric in GRID_METRICS and "reference" not in self.modes:
            raise UsageError(f"{metric} needs reference styles, so it does not apply to --styles sampled")
        for source, target in self.pairs:
            if metric in DISTANCES:
                yield len(self.train_files[target]), f"training images of {target}"
                source_count = len(self.validation_files[source])
                if metric == "fid":
                    yield source_count * self.options.outputs, f"translations of {source}"
                else:
                    yield source_count, f"validation images of {source}"
            elif metric in GRID_METRICS:
                for name, files in zip((source, target), self._select_grid(source, target), strict=True):
                    yield len(files), f"validation images of {name} per grid axis"

    def list_translations(self, metrics: Collection[str]) -> Iterator[Translation]:
        for pair in self.pairs:
            for group in self._list_groups(metrics):
                for row in self._list_rows(group, *pair):
                    yield from row

    def encode_styles(self, translations: Sequence[Translation]) -> Tensor:
        return torch.stack([self._style_codes[item.reference or item.sample_index] for item in translations])

    def compute_shift(self, features: Tensor, rows: Rows) -> float:
        domains = rows[0][0].source_domain, rows[0][0].target_domain
        return probe.compute_domain_shift(
            features.unflatten(0, (len(rows), -1)), *map(self._get_domain_centroid, domains)
        )

    def compute_metrics(self, metrics: Collection[str]) -> Iterator[MetricResult]:
        groups: dict[tuple[str, str], list[MetricResult]] = defaultdict(list)
        for source, target in self.pairs:
            for group in self._list_groups(metrics):
                rows = self._list_rows(group, source, target)
                if not self.options.generated:
                    self._style_codes = self._compute_style_codes(rows, target)
                evaluate = self.evaluate_grid if group == "grid" else self._evaluate_rows
                for result in evaluate(metrics, rows, styles="reference" if group == "grid" else group):
                    result = replace(result, source_domain=source, target_domain=target)
                    groups[result.metric, result.styles].append(result)
        means = [_average_results(results) for results in groups.values()]
        for results, mean in zip(groups.values(), means, strict=True):
            yield from (*results, mean)
        if "domain_accuracy" in metrics:
            yield self._compute_real_accuracy()
        if "translation_score" in metrics:
            # Artifacts that resemble one domain shift opposite directions oppositely, so they cancel in the means.
            yield create_translation_score(means)

    def _list_groups(self, metrics: Collection[str]) -> list[str]:
        return [*(self.modes if set(metrics) - GRID_METRICS else ()), *(["grid"] if GRID_METRICS & {*metrics} else ())]

    def _select_grid(self, source: str, target: str) -> tuple[list[Path], ...]:
        """Return the sources and the references of the leakage score, which are disjoint."""
        if source == target:
            files = self.subsample(self.validation_files[source], 2 * LEAKAGE_GRID_SIZE)
            return files[::2], files[1::2]
        return tuple(self.subsample(self.validation_files[name], LEAKAGE_GRID_SIZE) for name in (source, target))

    def _list_rows(self, group: str, source: str, target: str) -> Rows:
        """Return the translations of one domain pair. `group` is "grid" or one of `STYLE_MODES`."""
        references: Sequence[Path | None]
        if group == "grid":
            files, references = self._select_grid(source, target)
            column_count = len(references)
        else:
            files, column_count = self.subsample(self.validation_files[source]), self.options.outputs
            count = len(files) * column_count
            references = [None] if group == "sampled" else self.subsample(self.validation_files[target], count)
        create = partial(Translation, group=group, source_domain=source, target_domain=target)
        # References are assigned round-robin, so that a source rarely gets the same one twice.
        return [
            [
                create(
                    photo=file, inputs=[file], reference=references[k % len(references)], index=index, sample_index=k
                )
                for index, k in enumerate(range(row * column_count, (row + 1) * column_count))
            ]
            for row, file in enumerate(files)
        ]

    def _compute_style_codes(self, rows: Rows, target: str) -> dict[Path | int, Tensor]:
        if references := list(dict.fromkeys(item.reference for row in rows for item in row if item.reference)):
            return dict(zip(references, self.model.styles(references, domain=target), strict=True))
        return dict(enumerate(self.model.styles(domain=target, count=len(rows) * len(rows[0]), seed=self.options.seed)))

    def _evaluate_rows(self, metrics: Collection[str], rows: Rows, styles: str) -> Iterator[MetricResult]:
        """Compute the distances, the domain accuracy and the diversity of one domain pair from the same outputs."""
        chunks: dict[str, list[Tensor]] = {FEATURE_NETWORKS[x]: [] for x in {*metrics} - GRID_METRICS - {"lpips"}}
        diversities = []
        for _, outputs in self.generate_outputs(rows):
            for network, batches in chunks.items():
                batches.append(self.extract_features(network, outputs.flatten(0, 1)))
            if "lpips" in metrics:
                diversities += [self.networks["lpips"].compute_diversity(group) for group in outputs]
        features, target = {name: torch.cat(batches) for name, batches in chunks.items()}, rows[0][0].target_domain
        yield from self.compute_distances(metrics, self.train_files[target], features, rows, styles=styles)
        create_result = partial(self.create_result, styles=styles, generated=len(rows) * len(rows[0]))
        if diversities:
            value = estimate_mean(torch.stack(diversities))
            yield create_result("lpips_diversity", value, network=self.networks["lpips"].network)
        if "domain_accuracy" in metrics:
            accuracy = self._compute_accuracy(features["dinov2"].unflatten(0, (len(rows), -1)), target)
            yield create_result("domain_accuracy", accuracy, **self.describe_network("dinov2"))

    def _get_domain_centroid(self, domain: str) -> Tensor:
        if domain not in self._centroids:
            self._centroids[domain] = self.get_centroid(self.train_files[domain])
        return self._centroids[domain]

    def _compute_accuracy(self, features: Tensor, domain: str) -> float:
        centroids = torch.stack([self._get_domain_centroid(name) for name in self.train_files])
        return probe.compute_accuracy(features, centroids, list(self.train_files).index(domain))

    def _compute_real_accuracy(self) -> MetricResult:
        """Return the probe's accuracy on the validation images, with the same weight for each target domain."""
        targets = dict.fromkeys(target for _, target in self.pairs)
        features = {name: self.get_real_features("dinov2", self.validation_files[name]) for name in targets}
        value = average_estimates(self._compute_accuracy(features[name], name) for name in targets)
        fields = self.describe_network("dinov2")
        count = sum(map(len, features.values()))
        return self.create_result("real_accuracy", value, styles="real images", generated=0, real=count, **fields)


def _average_results(results: Sequence[MetricResult]) -> MetricResult:
    return replace(
        results[0],
        value=average_estimates(result.value for result in results),
        source_domain="",
        target_domain="",
        generated=sum(result.generated for result in results),
        real=sum({result.target_domain: result.real for result in results}.values()),
    )
