"""Writes a self-contained HTML page for one or more runs."""

import base64
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from allaprima.engine.report.charts import build_sections
from allaprima.engine.report.runs import RunSummary, load_runs
from allaprima.engine.storage.files import write_atomic

REPORT_FILE = "report.html"
# Matches the head of every report that a release has written, so page.html must keep these lines.
REPORT_SIGNATURE = re.compile(r'(?s).{0,512}<link rel="icon" href="data:,">\s+<title>[^<]* · allaprima</'.encode())
REFRESH_INTERVAL = 15  # in seconds
MAX_WRITE_TIME_FRACTION = 0.01


def write_report(run_directory: Path) -> bool:
    """Render `report.html` from the run's files. Return False, without writing, if another program wrote that file."""
    return write_page(run_directory / REPORT_FILE, load_runs([run_directory]), is_live=True)


def write_page(path: Path, runs: Sequence[RunSummary], *, is_live: bool) -> bool:
    """Render `runs` to `path`. Return False, without writing, if another program wrote that file.

    `is_live` means that the file will be rewritten while a run is unfinished, so that the page should reload itself.
    """
    if path.exists() and not (path.is_file() and REPORT_SIGNATURE.match(path.read_bytes())):
        return False
    results = [(index, result) for index, run in enumerate(runs) for result in run.results if not result.source_domain]
    if len(runs) > 1:  # the values to compare become adjacent
        results.sort(key=lambda row: (row[1].metric, row[1].styles))
    page = _load_template().render(
        runs=runs,
        frame_steps=sorted({step for run in runs for step in run.frames}),
        results=results,
        sections=build_sections([run.log for run in runs]),
        properties={
            "Hardware": _compare_properties([run.record.get("hardware", {}) for run in runs]),
            "Settings": _compare_properties([run.settings for run in runs]),
        },
        refresh_interval=REFRESH_INTERVAL,
        last_log_time=max((run.log.modified_time for run in runs if is_live and run.is_unfinished), default=0),
    )
    write_atomic(path, page.encode(errors="replace"))
    return True


def compute_refresh_interval(write_seconds: float) -> float:
    """Return the seconds until the next write. The time of a write grows with the log, and must not slow training."""
    return max(REFRESH_INTERVAL, write_seconds / MAX_WRITE_TIME_FRACTION)


@cache
def _load_template() -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.get_template("page.html")


def _compare_properties(tables: Sequence[Mapping[str, Any]]) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """Return the values that all `tables` share, and each table's value for the other keys."""
    rows = {key: [each.get(key, "–") for each in tables] for table in tables for key in table}
    shared = {key: row[0] for key, row in rows.items() if all(value == row[0] for value in row)}
    return shared, {key: row for key, row in rows.items() if key not in shared}
