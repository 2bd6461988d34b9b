"""Write a run's report, or one page that compares several runs."""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

from allaprima.engine.errors import UsageError, run_command
from allaprima.engine.settings.stored import RUN_FILE

MAX_RUN_COUNT = 64


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="allaprima report", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("runs", metavar="RUN", type=Path, nargs="+", help="run directories")
    add("--out", metavar="FILE", type=Path, help="the page (default: RUN/report.html; several runs: comparison.html)")
    add("--watch", action="store_true", help="keep rewriting the page until every run has finished")
    options = parser.parse_args(arguments)
    directories = list({path.resolve(): path for path in options.runs}.values())
    if len(directories) > MAX_RUN_COUNT:
        raise UsageError(f"a report can show at most {MAX_RUN_COUNT} runs, got {len(directories):,}")
    for directory in directories:
        if not any((directory / name).is_file() for name in (RUN_FILE, "log.jsonl", "evaluation.json")):
            raise UsageError(f"{directory} is not a run directory: it has no {RUN_FILE}, log.jsonl or evaluation.json")

    from allaprima.engine.report.page import REPORT_FILE, compute_refresh_interval, write_page
    from allaprima.engine.report.runs import load_runs

    own_report = directories[0] / REPORT_FILE if len(directories) == 1 else None
    path = options.out or own_report or Path("comparison.html")
    path.parent.mkdir(parents=True, exist_ok=True)

    def update_page() -> bool:
        """Return whether a run is unfinished."""
        runs = load_runs(directories)
        if not write_page(path, runs, is_live=options.watch or path == own_report):
            raise UsageError(f"{path} exists and was not written by allaprima; choose another --out")
        return any(run.is_unfinished for run in runs)

    is_unfinished, duration = update_page(), 0.0
    print(f"wrote {path}", flush=True)
    while options.watch and is_unfinished:
        time.sleep(compute_refresh_interval(duration))
        start_time = time.perf_counter()
        is_unfinished = update_page()
        duration = time.perf_counter() - start_time


if __name__ == "__main__":
    run_command(main)
