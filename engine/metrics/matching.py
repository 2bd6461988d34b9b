"""Matches the files of any system's output directory to their sources, by the start of their names."""

import re
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from allaprima.engine.data.files import StemIndex, StrPath, get_stem, list_images, normalize_name, raise_if_errors
from allaprima.engine.errors import UsageError
from allaprima.engine.metrics.translations import MAX_LISTED_FILES

SEPARATOR = re.compile(r"[-_. ](?![^/]*/)")  # within the last path component


class Output(NamedTuple):
    path: Path
    suffix: str  # what follows the source's stem, such as "_fake_B" or "__dog"


def match_outputs(
    source_directory: StrPath, output_directory: StrPath, pattern: str | None, exclude: Sequence[StrPath] = ()
) -> tuple[dict[Path, list[Output]], list[str]]:
    """Return the equally many outputs of each source, and the names of the images that belong to no source.

    An output's stem is its source's, optionally followed by a separator and a suffix. The longest match wins. Only
    relative paths that match the glob `pattern` count, and without one a source may have only one output.
    """
    source_names = list_images(source_directory, exclude=[output_directory, *exclude])
    index, unmatched, ambiguous = StemIndex(source_names), [], []
    outputs: dict[str, list[Output]] = {name: [] for name in source_names}
    for name in list_images(output_directory, exclude=[source_directory, *exclude]):
        if not fnmatchcase(normalize_name(name), normalize_name(pattern or "*")):
            continue
        stem = get_stem(name)
        lengths = [len(stem), *reversed([match.start() for match in SEPARATOR.finditer(stem)])]
        length, found = next(((x, found) for x in lengths if (found := index.find_matches(stem[:x]))), (0, []))
        if len(found) == 1:
            outputs[found[0]].append(Output(Path(output_directory, name), stem[length:]))
        elif found:
            ambiguous.append(f"{name}: both {found[0]} and {found[1]} have its stem")
        else:
            unmatched.append(name)
    raise_if_errors(f"outputs without a unique source in {source_directory}", ambiguous)
    _check_output_counts(outputs, output_directory, pattern)
    return {Path(source_directory, name): files for name, files in outputs.items()}, unmatched


def _check_output_counts(outputs: dict[str, list[Output]], directory: StrPath, pattern: str | None) -> None:
    if missing := [name for name, files in outputs.items() if not files]:
        selection = f" that matches --pattern {pattern!r}" if pattern else ""
        summary = f"{len(missing):,} of the {len(outputs):,} sources have no output in {directory}{selection}, such as:"
        raise UsageError("\n  ".join([summary, *missing[:MAX_LISTED_FILES]]))
    name, files = max(outputs.items(), key=lambda item: len(item[1]))
    if len(files) > 1 and pattern is None:  # pix2pix, CycleGAN and CUT also write their inputs and targets
        summary = (
            f"{name} has {len(files):,} outputs in {directory}. Select the translations with --pattern, such as "
            "'*_fake_B.png' or 'fake_B/*', or pass --pattern '*' if all of these are translations:"
        )
        names = [file.path.relative_to(directory).as_posix() for file in files[:MAX_LISTED_FILES]]
        raise UsageError("\n  ".join([summary, *names]))
    count = Counter(map(len, outputs.values())).most_common(1)[0][0]
    errors = [f"{name}: {len(files):,}" for name, files in outputs.items() if len(files) != count]
    raise_if_errors(f"sources that do not have {count:,} outputs in {directory}, as the others do", errors)
