"""Reads what a report shows of each run. An unreadable file becomes a warning, so that it cannot stop training."""

import json
import os
import tomllib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from allaprima.engine.report.labels import GridLabels, read_labels
from allaprima.engine.report.log import LogSummary, summarize_log
from allaprima.engine.report.thumbnails import MAX_FRAMES, MAX_PAGE_FRAMES, load_frames
from allaprima.engine.storage.results import MetricResult, load_results

MAX_CLEARED_WARNINGS = 12
FILE_READERS: dict[str, Callable[[Path], Any]] = {
    "settings.toml": lambda path: tomllib.loads(path.read_text(encoding="utf-8-sig")),
    "run.json": lambda path: dict(json.loads(path.read_bytes())),
    "evaluation.json": lambda path: load_results(path.parent),
}


@dataclass(frozen=True)
class RunSummary:
    name: str
    log: LogSummary
    settings: dict[str, Any]
    record: dict[str, Any]  # the contents of `run.json`
    results: Sequence[MetricResult]
    warnings: list[str]
    cleared_warnings: list[tuple[str, int]]  # each with the last step that had it
    frames: dict[int, bytes]  # JPEG sample grids by step
    labels: GridLabels | None

    @property
    def is_unfinished(self) -> bool:
        return isinstance(steps := self.settings.get("steps"), int) and self.log.step < steps


def load_runs(directories: Sequence[Path]) -> list[RunSummary]:
    """Return the runs, named by their directories or, if those names repeat, by their paths below a common parent."""
    paths = [directory.resolve() for directory in directories]
    names = [path.name for path in paths]
    if len(set(names)) < len(names):
        parent = os.path.commonpath([path.parent for path in paths])
        names = [str(path.relative_to(parent)) for path in paths]
    frame_count = min(MAX_FRAMES, max(2, MAX_PAGE_FRAMES // len(paths)))
    return [_load_run(path, name, frame_count) for path, name in zip(paths, names, strict=True)]


def _load_run(directory: Path, name: str, frame_count: int) -> RunSummary:
    log = summarize_log(directory / "log.jsonl")
    warnings = log.warnings[-1][1] if log.warnings else []
    last_steps = {text: step for step, texts in log.warnings for text in texts if text not in warnings}
    cleared_warnings = sorted(last_steps.items(), key=lambda item: -item[1])[:MAX_CLEARED_WARNINGS]
    contents: dict[str, Any] = {}
    for file_name, read_file in FILE_READERS.items():
        try:
            contents[file_name] = read_file(directory / file_name) if (directory / file_name).exists() else {}
        except (ValueError, TypeError, OSError) as error:
            contents[file_name], warnings = {}, [*warnings, f"Failed to read {file_name}: {error}"]
    settings, record, results = contents.values()
    frames, labels = load_frames(directory / "samples", frame_count), None
    if frames:
        with suppress(OSError):  # a resumed run has deleted the grid since
            labels = read_labels(next(reversed(frames)), settings.get("size"))
    frames_by_step = {int(path.stem): jpeg for path, jpeg in frames.items()}
    return RunSummary(name, log, settings, record, results, warnings, cleared_warnings, frames_by_step, labels)
