"""Datasets with one directory per domain, sampled as in StarGAN v2."""

import os
from typing import Self

import numpy as np
from torch import Tensor

from allaprima.engine.data.augment import IDENTITY_MATRIX, sample_resized_crops, transform_images
from allaprima.engine.data.decode import CropRequest
from allaprima.engine.data.files import StrPath, list_images, normalize_name
from allaprima.engine.data.index import compute_fingerprint, scan_photos
from allaprima.engine.data.loader import Batch, BatchSpec, TrainingData, create_rng, group_files
from allaprima.engine.data.splits import Splits, split_images
from allaprima.engine.errors import UsageError
from allaprima.engine.settings.stored import DatasetInfo


class DomainInfo(DatasetInfo, frozen=True):
    domains: list[str]


class DomainData(TrainingData):
    """Batches with the keys `source`, `source_domain`, `reference`, `reference2` and `target_domain`.

    Sources and references are sampled independently, with replacement, and with equal probability for each domain.
    A fixed permutation within each domain maps `reference` to `reference2`.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.domains = list(self.groups["train"])
        self._photos = [file for files in self.groups["train"].values() for file in files]
        self._counts = np.array([len(files) for files in self.groups["train"].values()])
        self._offsets = self._counts.cumsum() - self._counts
        self._permutations: dict[int, np.ndarray] = {}

    @classmethod
    def scan(cls, root: StrPath, size: int) -> Self:
        """Index ``root/<domain>/…``, with or without split directories."""
        names = list_images(root)
        splits = split_images(root, names)
        domains = {group.partition("/")[0] for group in splits["train"].values()} - {""}
        _validate_domains(root, splits, domains)
        splits = {
            split: {name: domain for name, group in members.items() if (domain := group.partition("/")[0]) in domains}
            for split, members in splits.items()
        }
        included = [name for members in splits.values() for name in members]
        files = dict(zip(included, scan_photos(root, included), strict=True))
        groups = {
            split: dict(sorted(group_files(members, files).items())) for split, members in splits.items() if members
        }
        return cls(size, groups, compute_fingerprint(files.items()), len(names) - len(files))

    def _describe_inputs(self) -> str:
        counts = [f"{name} {count:,}" for name, count in zip(self.domains[:6], self._counts, strict=False)]
        return f"in {len(self.domains)} domains ({', '.join(counts)}{', …' if len(self.domains) > 6 else ''})"

    def sample_batch(self, seed: int, step: int, batch_size: int, shard: slice) -> BatchSpec:
        if seed not in self._permutations:
            rng = create_rng(seed, "pair", 0)
            self._permutations[seed] = np.concatenate(
                [offset + rng.permutation(count) for offset, count in zip(self._offsets, self._counts, strict=True)]
            )
        # For each sample and role (source, reference, reference2): a domain, a file and six crop parameters.
        uniform = create_rng(seed, "step", step).random((batch_size, 3, 8))[shard].swapaxes(0, 1)
        domains = (uniform[:2, :, 0] * len(self.domains)).astype(np.int64)
        sources, references = self._offsets[domains] + (uniform[:2, :, 1] * self._counts[domains]).astype(np.int64)
        indices = np.concatenate([sources, references, self._permutations[seed][references]])
        matrices = sample_resized_crops(uniform[..., 2:].reshape(-1, 6))
        return BatchSpec([CropRequest(self._photos[index]) for index in indices], matrices, domains)

    def select_preview(self, count: int) -> BatchSpec:
        groups = list((self.groups["train"] | self.groups.get("val", {})).values())
        cycles, domains = np.divmod(np.arange(count), len(groups))
        if count < len(groups):
            domains = domains * len(groups) // count
        crops = []
        for role in range(3):
            for cycle, domain in zip(cycles, domains, strict=True):
                files = groups[domain]
                stride = max(1, len(files) // (3 * (int(cycles[-1]) + 1)))  # adjacent files are often near duplicates
                crops.append(CropRequest(files[(3 * cycle + role) * stride % len(files)]))
        return BatchSpec(crops, np.tile(IDENTITY_MATRIX, (3 * count, 1, 1)), np.stack([domains, domains]))

    def augment_batch(self, images: Tensor, matrices: Tensor, labels: Tensor, masks: Tensor | None) -> Batch:
        source, reference, reference2 = transform_images(images, matrices, self.size, "bilinear").chunk(3)
        source_domain, target_domain = labels.contiguous()
        domains = {"source_domain": source_domain, "target_domain": target_domain}
        return {"source": source, "reference": reference, "reference2": reference2, **domains}


def _validate_domains(root: StrPath, splits: Splits, domains: set[str]) -> None:
    """Raise `UsageError` if there are fewer than two domains, or if a directory could be a split or a domain."""
    if len(domains) < 2:
        raise UsageError(
            f"{root} needs an image directory for each of two or more domains, such as cat/ and dog/, but has "
            f"{f'only {min(domains)}' if domains else 'none'}. For a single directory of photos, use --model cfft"
        )
    train_groups = set(splits["train"].values())
    if "val" not in splits:
        for domain in domains - train_groups:
            if domain.lower() in ("train", "training") and sum(g.startswith(f"{domain}/") for g in train_groups) > 1:
                raise UsageError(
                    f"{root}: {domain} has only subdirectories, so it could be a split or a domain; "
                    f"rename it, or use {os.path.join(root, domain)} as the data directory"
                )
    elif domains.isdisjoint(group.partition("/")[0] for group in splits["val"].values()) and all(
        normalize_name(name).startswith(f"{group}/") for name, group in splits["train"].items() if group
    ):
        raise UsageError(
            f"{root}: {os.path.dirname(next(iter(splits['val'])))} could be a split or a domain; "
            f"rename it, or move its images into subdirectories named after the domains"
        )
