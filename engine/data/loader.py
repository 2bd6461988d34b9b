"""The base class of datasets, and the prefetching batch iterator."""

import abc
import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from allaprima.engine.data.decode import CropRequest, DaliDecoder, PillowDecoder, copy_to_device, select_loader
from allaprima.engine.data.index import ImageFile
from allaprima.engine.data.masks import MaskClass
from allaprima.engine.data.rules import get_rules_version
from allaprima.engine.errors import UsageError

Batch = dict[str, Tensor]

_PREFETCH_STEPS = 3
_MAX_CACHE_BYTES = 256 << 20  # a dataset whose decoded crops fit in this size is decoded only once


class BatchSpec(NamedTuple):
    """One batch before any file is read."""

    images: Sequence[CropRequest]
    affine_matrices: np.ndarray  # one per image
    labels: np.ndarray
    masks: Sequence[CropRequest] = ()


@dataclass(eq=False)
class TrainingData(abc.ABC):
    """Scanned files, and the sampler that maps a seed and a step to a batch."""

    size: int
    groups: dict[str, dict[str, list[ImageFile]]] = field(repr=False)  # by split, then by domain or subdirectory
    fingerprint: str
    excluded_count: int
    classes: Sequence[MaskClass] = field(default=(), init=False)
    crops_per_photo: int = field(default=1, init=False)
    rules_version: int = field(default_factory=get_rules_version, init=False)

    def __post_init__(self) -> None:
        # If photos are large enough, decode them above `size`, so that crops need no upsampling.
        sizes = (min(file.width, file.height) for files in self.groups["train"].values() for file in files)
        self.decode_size = self.size * 5 // 4 if max(sizes) > self.size else self.size

    @functools.cached_property
    def files(self) -> dict[str, dict[str, list[Path]]]:
        """Photo paths by split ("train", and "val" if it exists), then by domain or subdirectory."""
        return {
            split: {name: [Path(file.path) for file in files] for name, files in groups.items()}
            for split, groups in self.groups.items()
        }

    def count_images(self, split: str) -> int:
        return sum(map(len, self.groups.get(split, {}).values()))

    def describe(self) -> str:
        """Return a one-line summary."""
        parts = [f"{self.count_images('train'):,} training images {self._describe_inputs()}"]
        if "val" in self.groups:
            parts.append(f"{self.count_images('val'):,} for validation")
        if self.excluded_count:
            parts.append(f"{self.excluded_count:,} in other directories excluded")
        return "; ".join(parts)

    def load_preview(self, count: int, device: torch.device | str) -> Batch:
        """Load a fixed batch without augmentation, from the validation split if it exists."""
        with contextlib.closing(PillowDecoder(self.size, torch.device(device), self.classes)) as decoder:
            return _submit_batch(self, self.select_preview(count), decoder)()

    def list_preview_files(self, count: int) -> tuple[list[ImageFile], list[ImageFile]]:
        """Return the files of the rows and of the columns of the sample grid for `load_preview(count)`."""
        files = [request.file for request in self.select_preview(count).images]
        return files[:count], files[count : 2 * count]

    @abc.abstractmethod
    def _describe_inputs(self) -> str: ...

    @abc.abstractmethod
    def sample_batch(self, seed: int, step: int, batch_size: int, shard: slice) -> BatchSpec:
        """Return the rows `shard` of a step's global batch, as a pure function of the arguments."""

    @abc.abstractmethod
    def select_preview(self, count: int) -> BatchSpec: ...

    @abc.abstractmethod
    def augment_batch(self, images: Tensor, matrices: Tensor, labels: Tensor, masks: Tensor | None) -> Batch:
        """Augment the decoded fields of a `BatchSpec` on their device, without host synchronization."""


def group_files(groups: Mapping[str, str], files: Mapping[str, ImageFile]) -> dict[str, list[ImageFile]]:
    """Return the files of each group, given the group and the file of each name."""
    grouped: dict[str, list[ImageFile]] = {}
    for name, group in groups.items():
        grouped.setdefault(group, []).append(files[name])
    return grouped


def create_rng(seed: int, stream: str, index: int) -> np.random.Generator:
    """Create an independent generator. `stream` is part of the seed: changing it changes how stored runs resume."""
    return np.random.default_rng([seed % 2**64, int.from_bytes(stream.encode()), index])


def batches(
    data: TrainingData,
    *,
    seed: int,
    batch: int,
    steps: Iterable[int],
    rank: int = 0,
    ranks: int = 1,
    device: torch.device | str = "cpu",
    loader: str = "auto",
) -> Generator[Batch, None, None]:
    """Yield this rank's contiguous shard of each step's global batch, with prefetching. Close the generator after use.

    Images are channels-last float32 in [−1, 1]. Batches share no memory with each other.
    """
    if batch < ranks:
        raise UsageError(f"batch size {batch} is too small to shard across {ranks} ranks")
    device = torch.device(device)
    decoder_class = DaliDecoder if select_loader(loader, device) == "dali" else PillowDecoder
    shard = slice(batch * rank // ranks, batch * (rank + 1) // ranks)
    use_cache = data.count_images("train") * data.crops_per_photo * data.decode_size**2 * 3 <= _MAX_CACHE_BYTES

    def generate_batches() -> Generator[Batch, None, None]:
        with contextlib.closing(decoder_class(data.decode_size, device, data.classes, use_cache)) as decoder:
            submitted = (_submit_batch(data, data.sample_batch(seed, step, batch, shard), decoder) for step in steps)
            pending = collections.deque(itertools.islice(submitted, _PREFETCH_STEPS))
            while pending:
                result = pending.popleft()()
                pending.extend(itertools.islice(submitted, 1))
                yield result

    return generate_batches()


def _submit_batch(data: TrainingData, spec: BatchSpec, decoder: PillowDecoder) -> Callable[[], Batch]:
    get_images = decoder.submit(spec.images)
    get_masks = decoder.submit(spec.masks) if spec.masks else lambda: None
    upload = functools.partial(copy_to_device, device=decoder.device)
    return lambda: data.augment_batch(get_images(), upload(spec.affine_matrices), upload(spec.labels), get_masks())
