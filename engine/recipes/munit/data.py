"""Unpaired images of exactly two domains."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from allaprima.engine.data import Batch, DomainData
from allaprima.engine.data.augment import sample_resized_crops, transform_images
from allaprima.engine.data.decode import CropRequest
from allaprima.engine.data.index import ImageFile
from allaprima.engine.data.loader import BatchSpec, create_rng
from allaprima.engine.errors import UsageError


class DomainPairData(DomainData):
    """Batches with the keys `image_a` and `image_b`, each sampled with replacement from its domain."""

    @staticmethod
    def select_domains(data: DomainData, names: Sequence[str]) -> "DomainPairData":
        """Return the domains `names` of `data`. Without names, `data` must have two domains."""
        available = ", ".join(data.domains)
        if not names and len(data.domains) != 2:
            raise UsageError(f"munit trains on two domains; pass --domains with two of {available}")
        if missing := [name for name in names if name not in data.domains]:
            raise UsageError(f"the data has no domain {missing[0]!r}; it has {available}")
        groups = {
            split: selected
            for split, domains in data.groups.items()
            if (selected := {name: files for name, files in domains.items() if name in (names or data.domains)})
        }
        pair = DomainPairData(data.size, groups, data.fingerprint, 0)
        omitted_count = sum(data.count_images(split) - pair.count_images(split) for split in data.groups)
        return replace(pair, excluded_count=data.excluded_count + omitted_count)

    def sample_batch(self, seed: int, step: int, batch_size: int, shard: slice) -> BatchSpec:
        # For each sample and domain: a file and six crop parameters.
        uniform = create_rng(seed, "step", step).random((batch_size, 2, 7))[shard].swapaxes(0, 1)
        crops = [
            CropRequest(files[int(value * len(files))])
            for files, values in zip(self.groups["train"].values(), uniform[..., 0], strict=True)
            for value in values
        ]
        return BatchSpec(crops, sample_resized_crops(uniform[..., 1:].reshape(-1, 6)), np.arange(2))

    def select_preview(self, count: int) -> BatchSpec:
        crops, matrices, _, _ = super().select_preview(2 * count)  # its sources alternate between the domains
        return BatchSpec([*crops[: 2 * count : 2], *crops[1 : 2 * count : 2]], matrices[: 2 * count], np.arange(2))

    def list_preview_files(self, count: int) -> tuple[list[ImageFile], list[ImageFile]]:
        """The first half of each domain's images are sources, and the second half references."""
        (files_a, files_b), half = super().list_preview_files(count), count // 2
        return files_a[:half] + files_b[:half], files_a[half:] + files_b[half:]

    def augment_batch(self, images: Tensor, matrices: Tensor, labels: Tensor, masks: Tensor | None) -> Batch:
        image_a, image_b = transform_images(images, matrices, self.size, "bilinear").chunk(2)
        return {"image_a": image_a, "image_b": image_b}
