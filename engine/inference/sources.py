"""Finds the files that `translate` reads, and names those that it leaves out."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from allaprima.engine.data.files import find_images, is_video, list_images, match_stems
from allaprima.engine.data.index import compute_file_digest
from allaprima.engine.errors import UsageError, require_extra
from allaprima.engine.runtime.workers import open_thread_pool
from allaprima.engine.storage.provenance import read_tag


def find_rows(
    paths: Sequence[Path], conditions: Sequence[Path], out: Path, root: str | None, include_videos: bool | None
) -> list[tuple[Path, ...]]:
    """Return each file under `paths`, except earlier outputs, with its file of each condition.

    With `root`, the directories below it are reproduced in `out`. Videos in directories are included if
    `include_videos` is true, and named in a note if it is false.
    """
    rows: dict[str, tuple[Path, ...]] = {}
    for path in paths:
        if path.is_dir():
            output_directories = [out, out / os.path.relpath(path, root)] if root else [out]
            directory, files = path, _list_directory(path, conditions, output_directories, include_videos)
        else:
            directory, files = path.parent, find_images(path)
        columns = [
            match_stems(directory, files, condition) if condition.is_dir() else find_images(condition) * len(files)
            for condition in conditions
        ]
        rows |= {os.path.abspath(row[0]): row for row in zip(files, *columns, strict=True)}
    return list(rows.values())


def _list_directory(
    directory: Path, conditions: Sequence[Path], output_directories: Sequence[Path], include_videos: bool | None
) -> list[Path]:
    files = [directory / name for name in list_images(directory, conditions, include_videos is not None)]
    if videos := [file for file in files if is_video(file)]:
        if include_videos:
            require_extra("video", "translating a video")
        elif files := [file for file in files if not is_video(file)]:
            _print_note(f"pass --videos to include the videos in {directory}", videos)
        else:
            raise UsageError(f"{directory} contains no images; pass --videos to translate its videos")
    previous_outputs = _find_previous_outputs(directory, files, output_directories)
    if len(previous_outputs) == len(files):
        raise UsageError(f"{directory} contains only earlier outputs; choose an --out outside it to translate them")
    if previous_outputs:
        _print_note(f"skipped the earlier outputs in {directory}", sorted(previous_outputs))
    return [file for file in files if file not in previous_outputs]


def _find_previous_outputs(directory: Path, files: Sequence[Path], output_directories: Sequence[Path]) -> set[Path]:
    """Return the translations among `files` that are in one of `output_directories`, or whose source is in `files`.

    Other translations are valid sources, so that one command can read the outputs of another.
    """
    # An output directory above `directory` contains all of `files`, but receives no output among them.
    ancestors = directory.resolve().parents
    resolved_directories = [path.resolve() for path in output_directories if path.resolve() not in ancestors]
    with open_thread_pool() as pool:
        tags = zip(files, pool.map(read_tag, files), strict=True)
        digests = {file: tag.content_digest for file, tag in tags if tag and tag.command != "extract"}
        outputs = {file for file in digests if any(map(file.resolve().is_relative_to, resolved_directories))}
        if len(outputs) < len(digests):
            source_digests = set(pool.map(compute_file_digest, files))
            outputs |= {file for file, digest in digests.items() if digest in source_digests}
    return outputs


def _print_note(summary: str, files: Sequence[Path]) -> None:
    print(f"note: {summary} ({len(files):,}):", *files, sep="\n  ", file=sys.stderr)
