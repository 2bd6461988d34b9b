"""The translations of a protocol: their file names, their manifest, and directories that contain their outputs."""

import csv
import hashlib
import io
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from allaprima.engine.data.files import StrPath, get_stem, list_images, raise_if_errors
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

    def get_output_name(self, root: Path) -> str:
        """Return the output's relative path. `root` contains the validation images.

        The hash covers the photo and the reference, so that the outputs for another seed, limit or pairs file are
        reported as missing instead of being scored against the wrong inputs.
        """
        names = [get_stem(file.relative_to(root).as_posix()) for file in (self.photo, self.reference) if file]
        digest = hashlib.sha256(os.fsencode("\0".join([*names, self.photo.suffix]))).hexdigest()[:12]
        parts = (self.group, self.source_domain, self.target_domain)
        return "/".join([*filter(None, parts), f"{self.photo.stem[:MAX_STEM_LENGTH]}-{self.index}-{digest}.png"])


Rows = Sequence[Sequence[Translation]]  # a row has the translations of one photo, and all rows have the same length


def write_manifest_file(path: Path, translations: Sequence[Translation], root: Path) -> None:
    """Write a CSV file with one row for each of `translations`."""
    condition_columns = [f"condition{index}" for index in range(1, len(translations[0].inputs))]
    writer = csv.writer(buffer := io.StringIO(), lineterminator="\n")
    writer.writerow(
        ["output", "source", *condition_columns, "reference", "mirror_reference", "source_domain", "target_domain"]
    )
    for item in translations:
        files = (file.absolute() if file else "" for file in (*item.inputs, item.reference))
        domains = item.source_domain, item.target_domain
        writer.writerow([item.get_output_name(root), *files, int(item.mirror_reference), *domains])
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(path, buffer.getvalue().encode(errors="surrogateescape"))


def find_outputs(directory: StrPath, names: Sequence[str]) -> dict[str, Path]:
    """Return the image under `directory` for each of `names`, in any image format."""
    files: dict[str, list[str]] = defaultdict(list)
    for name in list_images(directory):
        files[get_stem(name)].append(name)
    matches = {name: files[get_stem(name)] for name in names}
    if missing := [name for name, found in matches.items() if not found]:
        summary = (
            f"{directory} lacks {len(missing):,} of the {len(matches):,} outputs. Use the --data, --metrics, --styles, "
            "--limit, --outputs and --seed with which its manifest was written. The first missing files are:"
        )
        raise UsageError("\n  ".join([summary, *missing[:MAX_LISTED_FILES]]))
    duplicates = [" and ".join(found) for found in matches.values() if len(found) > 1]
    raise_if_errors(f"outputs with more than one file in {directory}", duplicates)
    return {name: Path(directory, found[0]) for name, found in matches.items()}
