"""The part of an evaluation that needs no model: reading images, their features, and distances to real images."""

import random
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from tqdm import tqdm

from allaprima.engine.data import read_tensor
from allaprima.engine.metrics import DISTANCES
from allaprima.engine.metrics.bootstrap import add_interval
from allaprima.engine.metrics.cache import get_cached_features
from allaprima.engine.metrics.distances import check_sample_count, compute_fid, compute_kid
from allaprima.engine.metrics.realism import compute_realism
from allaprima.engine.runtime.workers import get_worker_count
from allaprima.engine.storage.grids import to_uint8
from allaprima.engine.storage.results import ESTIMATORS, MetricResult

FEATURE_NETWORKS = {"fid": "inception", "kid": "inception"} | dict.fromkeys(
    ("kid_dinov2", "realism", "domain_accuracy", "translation_score"), "dinov2"
)
HIGHER_IS_BETTER = {"lpips_diversity", "semantic", "style", "structure", "realism", "precision", "recall"}.union(
    {"domain_accuracy", "real_accuracy", "domain_shift", "translation_score"}
)
FEATURE_BATCH_SIZE = 32


class Scorer(ABC):
    """Scores images of `size` px. `origin` has the fields of each result that say where the outputs came from."""

    REAL_RESIZING: ClassVar[str] = ""  # describes how `read_real_images` differs from `read_images`
    protocol: str  # names the protocol and the options that change its results

    def __init__(self, size: int, device: torch.device, limit: int | None, seed: int, origin: dict[str, Any]) -> None:
        self._size, self._device, self._limit, self._seed, self._origin = size, device, limit, seed, origin
        self.resizing = f"central square to {size} px, bicubic"
        self.networks: dict[str, Any] = {}
        self._real_features: dict[str, tuple[list[Path], Tensor]] = {}  # the last set of each network

    def check_metric(self, metric: str) -> None:
        """Raise `UsageError` if the data set or the options do not allow `metric`."""
        for count, description in self.get_sample_counts(metric):
            check_sample_count(metric, min(count, self._limit or count), description)

    @torch.no_grad()
    def _compute_results(self, metrics: Collection[str], image_count: int, is_quiet: bool) -> list[MetricResult]:
        networks = nn.ModuleDict(self.networks).to(self._device)
        progress = tqdm(desc="evaluating", total=image_count or None, unit="image", leave=False, disable=is_quiet)
        try:
            with ThreadPoolExecutor(get_worker_count()) as self.pool, progress as self.progress:
                return list(map(add_interval, self.compute_metrics(metrics)))
        finally:
            networks.cpu()

    def subsample[Item](self, items: Sequence[Item], max_count: int | None = None) -> list[Item]:
        """Return a seeded random sample of at most `max_count` items, and at most as many as the limit."""
        count = min(len(items), max_count or len(items), self._limit or len(items))
        return random.Random(self._seed).sample(items, count)

    def read_images(self, files: Sequence[Path]) -> Tensor:
        """Read the center crops of `files` as uint8."""
        crops = self.pool.map(lambda file: read_tensor(file, self._size), files)
        return to_uint8(torch.cat(list(crops)).to(self._device))

    def read_real_images(self, files: Sequence[Path]) -> Tensor:
        """Read the real images for Inception as uint8."""
        return self.read_images(files)

    def extract_features(self, network: str, images: Tensor) -> Tensor:
        return torch.cat([self.networks[network](batch) for batch in images.split(FEATURE_BATCH_SIZE)]).cpu()

    def describe_network(self, network: str) -> dict[str, str]:
        """Return the result fields `network` and `resizing` of a feature network."""
        module, real_resizing = self.networks[network], self.REAL_RESIZING if network == "inception" else ""
        return {"network": module.network, "resizing": f"{self.resizing}{real_resizing}, then {module.resizing}"}

    def get_real_features(self, network: str, real_files: Sequence[Path]) -> Tensor:
        """Return the features of `subsample(real_files)`, from the cache if possible."""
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

    def _compare_features(
        self,
        metrics: Collection[str],
        real_files: Sequence[Path],
        features: dict[str, Tensor],
        reference_ids: Tensor | None,
        **fields: Any,
    ) -> Iterator[MetricResult]:
        """`reference_ids` is (sources, outputs) as in `compute_kid`, or None if all outputs are independent."""
        for name in (name for name in DISTANCES if name in metrics):
            network = FEATURE_NETWORKS[name]
            real, outputs = self.get_real_features(network, real_files), features[network]
            generated = outputs.unflatten(0, (len(outputs if reference_ids is None else reference_ids), -1))
            if name == "realism":
                values = compute_realism(real, generated)._asdict()
            elif name == "fid":
                values = {name: compute_fid(real, generated)}
            else:
                values = {name: compute_kid(real.to(self._device), generated.to(self._device), reference_ids)}
            details = fields | {"generated": len(outputs), "real": len(real)} | self.describe_network(network)
            yield from (self.create_result(metric, value, **details) for metric, value in values.items())

    def create_result(self, metric: str, value: float, **fields: Any) -> MetricResult:
        """The result gets an interval if `value` is from `bootstrap.estimate_mean` or another `Estimate`."""
        protocol = self.protocol, self._limit and f"limit {self._limit}", ESTIMATORS.get(metric)
        return MetricResult(
            metric=metric,
            value=value,
            lower_is_better=metric not in HIGHER_IS_BETTER,
            seed=self._seed,
            protocol=", ".join(part for part in protocol if part),
            **{"network": "none", "resizing": self.resizing, **self._origin, **fields},
        )

    @abstractmethod
    def prepare_metric(self, metric: str) -> None:
        """Call `check_metric`, and put the network of `metric` in `networks`."""

    @abstractmethod
    def get_sample_counts(self, metric: str) -> Iterator[tuple[int, str]]:
        """Yield the size and a description of each image set of which `metric` needs at least two images."""

    @abstractmethod
    def compute_metrics(self, metrics: Collection[str]) -> Iterator[MetricResult]:
        """Yield the results of `metrics`."""
