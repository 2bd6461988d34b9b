"""CFFT-GAN's protocol: translate each validation photo's content with another photo as the exemplar."""

import random
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from allaprima.engine.data import ExemplarData
from allaprima.engine.data.files import StrPath
from allaprima.engine.errors import UsageError
from allaprima.engine.inference import Translator
from allaprima.engine.metrics import DISTANCES, probe, similarity, swd
from allaprima.engine.metrics.bootstrap import estimate_mean
from allaprima.engine.metrics.evaluator import (
    GRID_METRICS,
    LEAKAGE_GRID_SIZE,
    EvaluationOptions,
    Evaluator,
    create_translation_score,
)
from allaprima.engine.metrics.scorer import FEATURE_NETWORKS
from allaprima.engine.metrics.translations import Rows, Translation
from allaprima.engine.pretrained.vgg import load_vgg
from allaprima.engine.recipes.cfft.translator import ExemplarTranslator
from allaprima.engine.storage.grids import to_uint8
from allaprima.engine.storage.results import MetricResult

CONTENT_FLAGS = {"mask": "--masks", "picture": "a --conditions directory", "edges": "neither --masks nor --conditions"}


class ExemplarEvaluator(Evaluator):
    DEFAULT_INCEPTION = "pytorch-fid"

    def __init__(self, model: ExemplarTranslator, data: ExemplarData, options: EvaluationOptions) -> None:
        super().__init__(model, data, options)
        if options.within or options.styles:
            raise UsageError("within and styles do not apply to a cfft model, which has no domains")
        expected_kinds = [spec.kind for spec in model.specs]
        if [spec.kind for spec in data.content] != expected_kinds:
            flags = " and ".join(CONTENT_FLAGS[kind] for kind in expected_kinds)
            raise UsageError(f"this model was trained with {flags}; pass the same flags")
        self.content_files, self.paired_files = data.content_files, data.paired_files
        self.protocol = "exemplars from the pairs file" if self.paired_files else "shuffled exemplars"
        self.photos = [file for files in self.validation_files.values() for file in files]
        self.real_files = [file for files in self.train_files.values() for file in files]
        self.sources = self.subsample(self.photos)
        # The exemplar is the first paired photo, or the next photo in a shuffle of the subdirectory or of all photos.
        self.exemplars: dict[Path, Path] = {}
        for files in (self.photos, *(files for files in self.validation_files.values() if len(files) > 1)):
            order = random.Random(options.seed).sample(files, len(files))
            self.exemplars |= dict(zip(order, order[1:] + order[:1], strict=True))
        self.exemplars |= {photo: files[0] for photo, files in self.paired_files.items()}

    @staticmethod
    def scan_dataset(
        model: Translator, data: StrPath, masks: StrPath | None, conditions: Sequence[StrPath], pairs: StrPath | None
    ) -> ExemplarData:
        assert isinstance(model, ExemplarTranslator)
        return model.scan_photos(data, masks, conditions, pairs)

    def prepare_metric(self, metric: str) -> None:
        super().prepare_metric(metric)
        if metric in ("semantic", "style") and "vgg" not in self.networks:
            self.networks["vgg"] = load_vgg(self.options.vgg)

    def get_sample_counts(self, metric: str) -> Iterator[tuple[int, str]]:
        if metric != "lpips":
            yield len(self.sources), "photos to translate"
        if metric in DISTANCES:
            yield len(self.real_files), "training photos"

    def list_translations(self, metrics: Collection[str]) -> Iterator[Translation]:
        return (item for rows in self._list_groups(metrics).values() for row in rows for item in row)

    def compute_shift(self, features: Tensor, rows: Rows) -> float:
        """The source domain is the content inputs, as they are and tinted. The target domain is the photos."""
        sources = to_uint8(self.model.visualize_source(self.read_inputs([row[0].inputs for row in rows])[0]))
        copies = torch.cat([sources, probe.tint_images(sources, self.read_references(rows[0]))])
        source_centroid = probe.compute_centroid(self.extract_features("dinov2", copies))
        features = features.unflatten(0, (len(rows), -1))
        return probe.compute_domain_shift(features, source_centroid, self.get_centroid(self.real_files))

    def compute_metrics(self, metrics: Collection[str]) -> Iterator[MetricResult]:
        groups = self._list_groups(metrics)
        if "exemplar" in groups:
            yield from self._compute_unpaired_metrics(metrics, groups["exemplar"])
        if "paired" in groups:
            yield self._compute_paired_lpips(groups["paired"])
        if "grid" in groups:
            yield from (results := list(self.evaluate_grid(metrics, groups["grid"], styles="exemplar")))
            if "translation_score" in metrics:
                yield create_translation_score(results)

    def _list_groups(self, metrics: Collection[str]) -> dict[str, Rows]:
        """Return the translations that `metrics` need, by group."""
        exemplars: dict[str, dict[Path, list[Path]]] = {}
        if set(metrics) - GRID_METRICS - {"lpips"}:
            exemplars["exemplar"] = {photo: [self.exemplars[photo]] for photo in self.sources}
        if "lpips" in metrics:
            photos = self.subsample([photo for photo in self.photos if photo in self.paired_files])
            exemplars["paired"] = {x: [self.exemplars[x]] for x in photos} or {x: [x] for x in self.sources}
        if GRID_METRICS & set(metrics):
            photos = self.sources[:LEAKAGE_GRID_SIZE]
            exemplars["grid"] = dict.fromkeys(photos, self.subsample(self.photos[::-1], len(photos)))

        def create_row(group: str, photo: Path, references: list[Path]) -> list[Translation]:
            mirror = group == "paired" and photo not in self.paired_files
            create = partial(Translation, group=group, photo=photo, inputs=self.content_files[photo])
            return [create(reference=file, index=i, mirror_reference=mirror) for i, file in enumerate(references)]

        return {group: [create_row(group, *row) for row in rows.items()] for group, rows in exemplars.items()}

    def _generate_columns(self, rows: Rows) -> Iterator[tuple[list[Translation], Tensor, Tensor]]:
        """Yield batches of (translations, target photos, outputs) for `rows` of one column."""
        for batch, outputs in self.generate_outputs(rows):
            yield [row[0] for row in batch], self.read_images([row[0].photo for row in batch]), outputs[:, 0]

    def _compute_unpaired_metrics(self, metrics: Collection[str], rows: Rows) -> Iterator[MetricResult]:
        """Compute the distances, SWD and the VGG similarities from the same outputs."""
        chunks: dict[str, list[Tensor]] = defaultdict(list)
        networks = {FEATURE_NETWORKS[name] for name in DISTANCES if name in metrics}
        generator = torch.Generator().manual_seed(self.options.seed)
        for index, (batch, targets, outputs) in enumerate(self._generate_columns(rows)):
            for network in networks:
                chunks[network].append(self.extract_features(network, outputs))
            if "swd" in metrics and index * self.model.batch < swd.MAX_IMAGES:
                chunks["real_patches"].append(swd.sample_patches(targets, generator))
                chunks["generated_patches"].append(swd.sample_patches(outputs, generator))
            if "semantic" in metrics or "style" in metrics:
                output_features, target_features, exemplar_features = (
                    similarity.extract_vgg_features(self.networks["vgg"], x)
                    for x in (outputs, targets, self.read_references(batch))
                )
                has_masks = self.model.specs[0].kind == "mask"
                masks = self.read_inputs([x.inputs for x in batch])[0] if has_masks else torch.ones_like(targets[:, :1])
                chunks["semantic"].append(similarity.compute_semantic_score(output_features, target_features, masks))
                chunks["style"].append(similarity.compute_style_score(output_features, exemplar_features))

        features = {network: torch.cat(chunks[network]) for network in networks}
        yield from self.compute_distances(metrics, self.real_files, features, rows, styles="exemplar")
        if "swd" in metrics:
            real, generated = (torch.cat(chunks.pop(name)) for name in ("real_patches", "generated_patches"))
            value, count = swd.compute_swd(real, generated, self.model.device), len(real) // swd.PATCHES_PER_IMAGE
            yield self.create_result("swd", value, styles="exemplar", generated=count, real=count)
        resizing = f"{self.resizing}, then {similarity.INPUT_SIZE} px, antialiased bilinear"
        for name in (name for name in ("semantic", "style") if name in metrics):
            fields = {"styles": "exemplar", "network": str(self.options.vgg), "resizing": resizing}
            yield self._average_scores(name, chunks[name], fields)

    def _compute_paired_lpips(self, rows: Rows) -> MetricResult:
        """Compute LPIPS to the target photo, which is the ground truth only if the exemplar shows the same subject."""
        lpips, styles = self.networks["lpips"], "mirrored photo" if rows[0][0].mirror_reference else "paired photo"
        distances = [lpips.compute_distance(outputs, targets) for _, targets, outputs in self._generate_columns(rows)]
        return self._average_scores("lpips_paired", distances, {"styles": styles, "network": lpips.network})

    def _average_scores(self, metric: str, chunks: list[Tensor], fields: dict[str, str]) -> MetricResult:
        scores = torch.cat(chunks)
        return self.create_result(metric, estimate_mean(scores), generated=len(scores), real=len(scores), **fields)
