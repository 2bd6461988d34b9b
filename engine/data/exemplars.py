"""Datasets of photos with content inputs and exemplars."""

import functools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from torch import Tensor

from allaprima.engine.data import augment
from allaprima.engine.data.content import ContentSpec, encode_one_hot
from allaprima.engine.data.decode import CropRequest
from allaprima.engine.data.edges import detect_edges
from allaprima.engine.data.files import StrPath, list_images, match_names, raise_if_errors
from allaprima.engine.data.index import ImageFile, compute_fingerprint, scan_files, scan_photos
from allaprima.engine.data.loader import Batch, BatchSpec, TrainingData, create_rng, group_files
from allaprima.engine.data.masks import build_classes, ignore_class, match_classes
from allaprima.engine.data.pairs import read_pairs
from allaprima.engine.data.splits import Splits, split_images
from allaprima.engine.data.undetected import read_undetected
from allaprima.engine.errors import UsageError

_POSITION_COUNT = 5  # crop positions along an image's longer side, so that training covers the whole image

ExtractFunction = Callable[[Sequence[ImageFile]], Sequence[ImageFile | None]]  # None if nothing was detected


@dataclass(eq=False)
class ExemplarData(TrainingData):
    """Batches with the keys `photo`, `exemplar`, `is_pseudo` and `content0`, ….

    The contents are the masks, the conditions and the extractors' images, in that order, or else Canny edges.
    Each epoch is a permutation of the photos. With probability `real_share`, the exemplar is another photo from the
    same subdirectory. Otherwise `is_pseudo` is 1, and it is a paired photo or a warped copy of the photo.
    """

    content: list[ContentSpec]
    inputs: dict[str, list[ImageFile]] = field(repr=False)  # masks and conditions, by the photo's path
    pairs: dict[str, list[ImageFile]] = field(repr=False)  # paired photos, by the photo's path
    real_share: float
    undetected: Sequence[str] = ()  # the paths of the photos that are excluded because they have no content

    def __post_init__(self) -> None:
        super().__post_init__()
        self.classes = self.content[0].classes
        self._samples = [(files, index) for files in self.groups["train"].values() for index in range(len(files))]
        all_square = all(files[index].width == files[index].height for files, index in self._samples)
        self.crops_per_photo = (1 + len(next(iter(self.inputs.values())))) * (1 if all_square else _POSITION_COUNT)

    @classmethod
    def scan(
        cls,
        root: StrPath,
        size: int,
        masks: StrPath | None = None,
        conditions: Sequence[StrPath] = (),
        pairs: StrPath | None = None,
        real_share: float = 0.7,
        *,
        mask_ignore: int | str | None = None,
        extractors: Mapping[str, ExtractFunction] | None = None,
    ) -> Self:
        """Index the photos under `root`, and the files with the same stems under `masks` and each of `conditions`.

        `mask_ignore` is the id or "#rrggbb" color of pixels without a class. `extractors` run after all validation.
        """
        if not 0 <= real_share <= 1:
            raise UsageError(f"real_share must be between 0 and 1, but is {real_share}")
        directories = [*([] if masks is None else [masks]), *conditions]
        if os.path.realpath(root) in map(os.path.realpath, directories):
            raise UsageError(f"{root} is the photo directory; masks and conditions need separate directories")
        all_names = list_images(root, exclude=directories)
        splits = split_images(root, all_names)
        split_names = [name for members in splits.values() for name in members]
        names = _remove_undetected(root, split_names, conditions)
        matches = [match_names(root, names, directory) for directory in directories]
        pair_names = {} if pairs is None else _read_split_pairs(pairs, all_names, splits)

        photos, *columns = _scan_directories([root, *directories], [names, *matches], masks is not None)
        inputs = {photo.path: [column[row] for column in columns] for row, photo in enumerate(photos)}
        errors = [
            f"{file.path} is {file.width}×{file.height}, but {photo.path} is {photo.width}×{photo.height}"
            for photo in photos
            for file in inputs[photo.path]
            if not _has_same_aspect_ratio(photo, file)
        ]
        raise_if_errors("images whose aspect ratio differs from their photo's", errors)
        content = [ContentSpec(kind="picture") for _ in columns]
        if masks is not None:
            classes = build_classes({file.path: file.mask_info for file in columns[0] if file.mask_info})
            classes = classes if mask_ignore is None else ignore_class(classes, mask_ignore)
            content[0] = ContentSpec(kind="mask", classes=classes)

        files = dict(zip(names, photos, strict=True))
        for extractor, extract in (extractors or {}).items():
            content.append(ContentSpec(kind="picture", extractor=extractor))
            for (name, photo), file in zip(list(files.items()), extract(list(files.values())), strict=True):
                if file:
                    inputs[photo.path].append(file)
                else:
                    del files[name], inputs[photo.path]

        groups = {split: group_files(members, files) for split, members in _filter_splits(root, splits, files).items()}
        paired = {
            files[name].path: remaining
            for name, others in pair_names.items()
            if name in files and (remaining := [files[other] for other in others if other in files])
        }
        # Extracted files are not hashed, because their rounding depends on the device that fills the cache.
        fingerprint = compute_fingerprint(
            (name, file)
            for name, photo in files.items()
            for file in [photo, *inputs[photo.path][: len(columns)], *paired.get(photo.path, ())]
        )
        undetected = [os.path.join(root, name) for name in split_names if name not in files]
        content, excluded_count = content or [ContentSpec(kind="edges")], len(all_names) - len(split_names)
        return cls(size, groups, fingerprint, excluded_count, content, inputs, paired, real_share, undetected)

    def find_untrained_classes(self) -> dict[int, str]:
        """Map the channel of each class that occurs in no training mask to a validation mask that has it."""
        paths: dict[str, dict[int, str]] = {"train": {}, "val": {}}
        for split, groups in self.groups.items() if self.classes and "val" in self.groups else ():
            for mask in (self.inputs[photo.path][0] for photos in groups.values() for photo in photos):
                assert mask.mask_info
                paths[split] |= dict.fromkeys(match_classes(self.classes, mask.mask_info, mask.path), mask.path)
        channels = sorted(paths["val"].keys() - paths["train"].keys())
        return {channel: paths["val"][channel] for channel in channels if not self.classes[channel].ignored}

    @functools.cached_property
    def content_files(self) -> dict[Path, list[Path]]:
        """For each photo, the file to pass to `read_content` for each content input."""
        return {Path(path): [Path(file.path) for file in files] or [Path(path)] for path, files in self.inputs.items()}

    @functools.cached_property
    def paired_files(self) -> dict[Path, list[Path]]:
        """For each photo in the pairs file, the photos paired with it."""
        return {Path(path): [Path(file.path) for file in files] for path, files in self.pairs.items()}

    def _describe_inputs(self) -> str:
        class_count = self.content[0].channel_count
        labels = {"edges": "Canny edges", "picture": "a condition", "mask": f"masks of {class_count} classes"}
        paired = f", {len(self.pairs):,} of them paired" if self.pairs else ""
        return f"with {' and '.join(spec.extractor or labels[spec.kind] for spec in self.content)}{paired}"

    def sample_batch(self, seed: int, step: int, batch_size: int, shard: slice) -> BatchSpec:
        uniform = create_rng(seed, "step", step).random((batch_size, 14))[shard]
        photo_matrices, exemplar_matrices = map(augment.sample_shifted_crops, (uniform[:, :3], uniform[:, 3:6]))
        if any(spec.extractor == "poses" for spec in self.content):
            photo_matrices[:, 0, 0] = abs(photo_matrices[:, 0, 0])  # a skeleton's colors distinguish left from right
        warps = augment.sample_warps(exemplar_matrices, uniform[:, 6:10])
        photos, exemplars, is_pseudo = [], [], []
        for row, sample_index in enumerate(range((step - 1) * batch_size, step * batch_size)[shard]):
            epoch, offset = divmod(sample_index, len(self._samples))
            files, index = self._samples[_get_permutation(seed, epoch, len(self._samples))[offset]]
            exemplar_type, choice, position, exemplar_position = uniform[row, 10:]
            photo = _sample_crop(files[index], position)
            if is_real := exemplar_type < self.real_share and len(files) > 1:
                exemplar_index = (index + 1 + int(choice * (len(files) - 1))) % len(files)
                exemplar = _sample_crop(files[exemplar_index], exemplar_position)
            elif paired := self.pairs.get(photo.file.path):
                exemplar = _sample_crop(paired[int(choice * len(paired))], position)
                for matrices in (photo_matrices, exemplar_matrices):
                    matrices[row, 0, 0] = abs(matrices[row, 0, 0])  # a flip would swap the subject's left and right
            else:
                exemplar, exemplar_matrices[row] = photo, warps[row]
            photos.append(photo)
            exemplars.append(exemplar)
            is_pseudo.append(not is_real)
        return self._add_content(photos + exemplars, [photo_matrices, exemplar_matrices], is_pseudo)

    def select_preview(self, count: int) -> BatchSpec:
        files = [file for files in self.groups.get("val", self.groups["train"]).values() for file in files]
        stride = max(1, len(files) // count)
        indices = [row * stride + offset for offset in (0, max(1, stride // 2)) for row in range(count)]
        crops = [CropRequest(files[index % len(files)]) for index in indices]
        matrices = np.tile(augment.IDENTITY_MATRIX, (count, 1, 1))
        return self._add_content(crops, [matrices, matrices], [len(files) == 1] * count)

    def _add_content(self, crops: list[CropRequest], matrices: list[np.ndarray], is_pseudo: list[bool]) -> BatchSpec:
        """Extend `crops` and `matrices` (photos, then exemplars) with content inputs, cropped like their photos."""
        photos = crops[: len(is_pseudo)]
        rows = ([CropRequest(file, photo.position) for file in self.inputs[photo.file.path]] for photo in photos)
        columns = list(zip(*rows, strict=True))
        masks = columns.pop(0) if self.classes else ()
        crops = crops + [crop for column in columns for crop in column]
        matrices = matrices + matrices[:1] * len(columns)
        return BatchSpec(crops, np.concatenate(matrices), np.array(is_pseudo, np.float32), masks)

    def augment_batch(self, images: Tensor, matrices: Tensor, labels: Tensor, masks: Tensor | None) -> Batch:
        photo, exemplar, *content = augment.transform_images(images, matrices, self.size, "bicubic").split(len(labels))
        if masks is not None:
            class_indices = augment.resample_affine(masks[:, None], matrices[: len(masks)], self.size, "nearest")[:, 0]
            content.insert(0, encode_one_hot(class_indices, self.content[0].channel_count))
        inputs = {f"content{index}": tensor for index, tensor in enumerate(content or [detect_edges(photo)])}
        return {"photo": photo, "exemplar": exemplar, "is_pseudo": labels, **inputs}


def _remove_undetected(root: StrPath, names: list[str], conditions: Sequence[StrPath]) -> list[str]:
    """Return `names` without the photos that a directory in `conditions` lists as having no content."""
    if not (digests := {digest for directory in conditions for digest in read_undetected(directory)[1].values()}):
        return names
    return [name for name, photo in zip(names, scan_files(root, names), strict=True) if photo.digest not in digests]


def _filter_splits(root: StrPath, splits: Splits, names: Collection[str]) -> Splits:
    """Keep only `names`, the photos that have content. Raise `UsageError` if a split becomes empty."""
    filtered = {split: {x: group for x, group in members.items() if x in names} for split, members in splits.items()}
    if empty := [split for split, members in filtered.items() if not members]:
        count = len(splits[empty[0]])
        raise UsageError(f"no face or person was detected in any of the {count:,} {empty[0]} photos in {root}")
    return filtered


def _read_split_pairs(path: StrPath, names: Sequence[str], splits: Splits) -> dict[str, list[str]]:
    """Read the pairs of the photos in `splits`. A pair across splits is an error, since it leaks held-out photos."""
    pairs = read_pairs(path, names)
    included = [(name, members) for members in splits.values() for name in members if name in pairs]
    errors = [f"{name} and {other}" for name, members in included for other in pairs[name] if other not in members]
    raise_if_errors(f"pairs in {path} that cross splits", errors)
    return {name: pairs[name] for name, _ in included}


def _scan_directories(roots: Sequence[StrPath], names: Sequence[list[str]], has_masks: bool) -> list[list[ImageFile]]:
    """Scan the photos, the optional masks and the conditions, and report all of their errors together."""
    columns, errors = [], []
    for index, root in enumerate(roots):
        try:
            is_mask = has_masks and index == 1
            columns.append(scan_files(root, names[index], is_mask) if index else scan_photos(root, names[index]))
        except UsageError as error:
            errors.append(str(error))
    if errors:
        raise UsageError("\n".join(errors))
    return columns


def _has_same_aspect_ratio(photo: ImageFile, other: ImageFile) -> bool:
    """Compare aspect ratios, with a tolerance of one pixel for rounding."""
    small, large = sorted([(photo.width, photo.height), (other.width, other.height)])
    return abs(small[0] * large[1] - small[1] * large[0]) < max(large)


def _sample_crop(file: ImageFile, uniform: float) -> CropRequest:
    position = int(uniform * _POSITION_COUNT) / (_POSITION_COUNT - 1)
    return CropRequest(file) if file.width == file.height else CropRequest(file, position)


@functools.lru_cache(maxsize=4)
def _get_permutation(seed: int, epoch: int, count: int) -> np.ndarray:
    return create_rng(seed, "turn", epoch).permutation(count)
