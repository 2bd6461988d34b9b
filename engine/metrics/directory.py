"""Scores one direction of any system from its output directory, without a trained run."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from allaprima.engine.data import read_tensor
from allaprima.engine.errors import UsageError
from allaprima.engine.metrics import DISTANCES
from allaprima.engine.metrics.bootstrap import estimate_mean
from allaprima.engine.metrics.evaluator import load_feature_network
from allaprima.engine.metrics.leakage import compare_edge_maps, compute_edge_map
from allaprima.engine.metrics.matching import Output
from allaprima.engine.metrics.scorer import FEATURE_BATCH_SIZE, FEATURE_NETWORKS, Scorer
from allaprima.engine.metrics.translations import index_keys
from allaprima.engine.storage.results import MetricResult

MIN_STRETCH_GAIN = 0.01  # in structure; square sources differ by less between the two ways of reading them


class DirectoryScorer(Scorer):
    def __init__(
        self, outputs: Mapping[Path, Sequence[Output]], real_files: Sequence[Path], inception: str, **options: Any
    ) -> None:
        super().__init__(**options)
        self.sources = self.subsample(list(outputs))
        self.rows, self.real_files, self.inception = [outputs[x] for x in self.sources], real_files, inception
        self.protocol = f"matched by stem, {len(self.rows[0])} output{'s' * (len(self.rows[0]) > 1)} per source"

    def get_sample_counts(self, metric: str) -> Iterator[tuple[int, str]]:
        yield len(self.sources), "sources"
        if metric in DISTANCES:
            if not self.real_files:
                raise UsageError(f"{metric} needs --real, the real images of the target domain")
            yield len(self.real_files), "real images"

    def prepare_metric(self, metric: str) -> None:
        self.check_metric(metric)
        if network := FEATURE_NETWORKS.get(metric):
            self.networks[network] = load_feature_network(network, self.inception, self._size)

    def run(self, metrics: Collection[str]) -> list[MetricResult]:
        return self._compute_results(metrics, len(self.rows) * len(self.rows[0]), is_quiet=False)

    def compute_metrics(self, metrics: Collection[str]) -> Iterator[MetricResult]:
        chunks: dict[str, list[Tensor]] = defaultdict(list)
        for files in batched((output.path for row in self.rows for output in row), FEATURE_BATCH_SIZE):
            images = self.read_images(files)
            chunks["edges"].append(compute_edge_map(images).cpu())
            for network in self.networks:
                chunks[network].append(self.extract_features(network, images))
            self.progress.update(len(files))
        features = {name: torch.cat(batches) for name, batches in chunks.items()}
        # Outputs with the same suffix may share a reference, so KID leaves out their pairs.
        reference_ids = index_keys([output.suffix for output in row] for row in self.rows)
        yield from self._compare_features(metrics, self.real_files, features, reference_ids, styles="given")
        if "structure" in metrics:
            yield self._compute_structure(features["edges"].unflatten(0, reference_ids.shape))

    def _compute_structure(self, output_edges: Tensor) -> MetricResult:
        """A system crops or stretches a rectangle to make it square, so use the version that the outputs resemble."""

        def read_edge_maps(file: Path) -> Tensor:
            images = [read_tensor(file, size) for size in (self._size, (self._size, self._size))]
            return compute_edge_map(torch.cat(images))

        source_edges = torch.stack(list(self.pool.map(read_edge_maps, self.sources)), 1)
        cropped, stretched = (estimate_mean(compare_edge_maps(edges, output_edges)) for edges in source_edges)
        fields = {"styles": "given", "generated": output_edges.shape[:2].numel()}
        if stretched > cropped + MIN_STRETCH_GAIN:
            return self.create_result("structure", stretched, resizing=f"{self.resizing}; sources stretched", **fields)
        return self.create_result("structure", cropped, **fields)
