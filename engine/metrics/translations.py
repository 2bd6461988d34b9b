"""The translations of a protocol: their file names, their manifest, and directories that contain their outputs."""

import csv
import hashlib
import io
import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from allaprima.engine.data import ContentSpec
from allaprima.engine.data.files import StrPath, get_stem, list_images, raise_if_errors
from allaprima.engine.data.index import compute_file_digest
from allaprima.engine.errors import UsageError
from allaprima.engine.storage.files import write_atomic

MANIFEST_FILE = "manifest.csv"
MAX_LISTED_FILES = 10
MAX_STEM_LENGTH = 40  # four bytes per character stay within the limit of 255 bytes for a file name


@dataclass(frozen=True, slots=True, kw_only=True)
class Translation:
    """One output of a protocol."""

    group: str  # the subdirectory of the output
    photo: Path  # the validation image that `inputs` belong to
    inputs: Sequence[Path]  # the source, then its conditions
    reference: Path | None  # None for a sampled style
    index: int = 0  # among the outputs of `photo` in `group`
    source_domain: str = ""
    target_domain: str = ""
    mirror_reference: bool = False
    sample_index: int = 0  # among the sampled styles of the domain pair


Rows = Sequence[Sequence[Translation]]  # a row has the translations of one photo, and all rows have the same length


def index_references(rows: Rows) -> Tensor:
    """Return (rows, columns) integers that are equal for translations with the same reference or sampled style."""
    return index_keys([item.reference or item.sample_index for item in row] for row in rows)


def index_keys(rows: Iterable[Iterable[Hashable]]) -> Tensor:
    """Return (rows, columns) integers that are equal where the keys in `rows` are."""
    indices: dict[Hashable, int] = {}
    return torch.tensor([[indices.setdefault(key, len(indices)) for key in row] for row in rows])


class OutputNames:
    """Names each output by a hash of the names and contents of its input files.

    Outputs for other data, or for another seed, limit or pairs file, are therefore reported as missing instead of being
    scored against the wrong inputs.
    """

    def __init__(self, root: Path, specs: Sequence[ContentSpec]) -> None:
        """`root` contains the validation images, and `specs` describe `Translation.inputs`."""
        self.root, self.specs, self._hash_file = root, specs, cache(compute_file_digest)

    def get_name(self, item: Translation) -> str:
        """Return the relative path of the output."""
        return self._format_name(item, self._hash_files([item.photo, *item.inputs, item.reference]))

    def find_former_name(self, item: Translation, manifest: dict[str, list[Path | None]]) -> str | None:
        """Return the output's name from before names covered contents, if `manifest` lists equal files for it."""
        name = self._format_name(item, [])
        if not (listed := manifest.get(name)) or not all(file.is_file() for file in listed if file):
            return None
        actual, expected = (self._hash_files([None, *files]) for files in (listed, [*item.inputs, item.reference]))
        return name if actual == expected else None

    def _hash_files(self, files: Sequence[Path | None]) -> list[str]:
        """Hash a photo, its inputs and a reference. Extracted inputs are omitted, because they vary by device."""
        extracted = {index for index, spec in enumerate(self.specs, 1) if spec.extractor}
        return [self._hash_file(file) for index, file in enumerate(files) if file and index not in extracted]

    def _format_name(self, item: Translation, digests: Sequence[str]) -> str:
        names = [get_stem(file.relative_to(self.root).as_posix()) for file in (item.photo, item.reference) if file]
        digest = hashlib.sha256(os.fsencode("\0".join([*names, item.photo.suffix, *digests]))).hexdigest()[:12]
        parts = (item.group, item.source_domain, item.target_domain)
        return "/".join([*filter(None, parts), f"{item.photo.stem[:MAX_STEM_LENGTH]}-{item.index}-{digest}.png"])


def write_manifest_file(path: Path, translations: Sequence[Translation], names: OutputNames) -> None:
    """Write a CSV file with one row for each of `translations`."""
    condition_columns = [f"condition{index}" for index in range(1, len(translations[0].inputs))]
    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    writer.writerow(
        ["output", "source", *condition_columns, "reference", "mirror_reference", "source_domain", "target_domain"]
    )
    for item in translations:
        files = (file.absolute() if file else "" for file in (*item.inputs, item.reference))
        domains = item.source_domain, item.target_domain
        writer.writerow([names.get_name(item), *files, int(item.mirror_reference), *domains])
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(path, buffer.getvalue().encode(errors="surrogateescape"))


def _read_manifest_file(path: Path) -> dict[str, list[Path | None]]:
    """Return the inputs and the reference of each output. A missing or malformed file lists none."""
    text = path.read_text("utf-8-sig", "surrogateescape") if path.is_file() else ""
    try:
        return {row[0]: [Path(x) if x else None for x in row[1:-3]] for row in csv.reader(io.StringIO(text)) if row}
    except csv.Error:
        return {}


def find_outputs(directory: StrPath, translations: Iterable[Translation], names: OutputNames) -> dict[str, Path]:
    """Return the image under `directory` for each of `translations`, in any image format, by its output name."""
    files: dict[str, list[str]] = defaultdict(list)
    for name in list_images(directory):
        files[get_stem(name)].append(name)
    manifest, matches = _read_manifest_file(Path(directory, MANIFEST_FILE)), {}
    for item in translations:
        name = names.get_name(item)
        matches[name] = files[get_stem(name)] or files[get_stem(names.find_former_name(item, manifest) or name)]
    if missing := [name for name, found in matches.items() if not found]:
        summary = (
            f"{directory} lacks {len(missing):,} of the {len(matches):,} outputs. Its manifest must have been written "
            "for the same input images, and with the same --metrics, --styles, --limit, --outputs and --seed. "
            "The first missing files are:"
        )
        raise UsageError("\n  ".join([summary, *missing[:MAX_LISTED_FILES]]))
    duplicates = [" and ".join(found) for found in matches.values() if len(found) > 1]
    raise_if_errors(f"outputs with more than one file in {directory}", duplicates)
    return {name: Path(directory, found[0]) for name, found in matches.items()}
