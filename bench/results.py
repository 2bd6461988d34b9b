"""Loads, saves and formats benchmark results."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tabulate import tabulate

from bench.harness import Timing


@dataclass
class GroupResult:
    """The timings of one group. Ratios are relative to the first contender, whose work `flops` and `bytes` count."""

    timings: dict[str, Timing]
    images: int = 0
    flops: int = 0
    bytes: int = 0

    @property
    def first_timing(self) -> Timing:
        return next(iter(self.timings.values()))

    def get_ratio(self, contender: str) -> float:
        return self.timings[contender].median / self.first_timing.median

    def format_utilization(self, machine: Mapping[str, Any]) -> str:
        if self.flops:
            return f"{self.flops / self.first_timing.median / machine['matrix_flops']:.0%} of matrix"
        return f"{self.bytes / self.first_timing.median / machine['copy_bandwidth']:.0%} of copy" if self.bytes else ""


def load_results(path: Path) -> tuple[dict[str, Any], dict[str, GroupResult]]:
    """Return the machine description and the results by group."""
    document = json.loads(path.read_text())
    return document["machine"], {
        group: GroupResult(**row | {"timings": {name: Timing(**timing) for name, timing in row["timings"].items()}})
        for group, row in document["races"].items()
    }


def save_results(path: Path, machine: Mapping[str, Any], results: Mapping[str, GroupResult]) -> None:
    """Write `results` to `path`. Its other groups are kept if they have the same hardware and versions."""
    if path.exists():
        stored_machine, stored_results = load_results(path)
        if all(stored_machine.get(key) == value for key, value in machine.items() if isinstance(value, str)):
            results = stored_results | dict(results)
    rounded = json.loads(json.dumps(results, default=asdict), parse_float=lambda text: float(f"{float(text):.4g}"))
    lines = ",\n".join(f"{json.dumps(group)}: {json.dumps(row)}" for group, row in rounded.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{{"machine": {json.dumps(machine)},\n"races": {{\n{lines}\n}}}}\n')


def format_duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}".replace("1e+03", "1000")


def format_markdown(headers: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    return tabulate(rows, list(headers), "github", disable_numparse=True)


def format_summary(machine: Mapping[str, Any], results: Mapping[str, GroupResult]) -> str:
    rows = [
        [
            group if timing is result.first_timing else "",
            name,
            format_duration(timing.median),
            f"±{(max(timing.seconds) - min(timing.seconds)) / 2 / timing.median:.0%}",
            "" if timing is result.first_timing else f"{result.get_ratio(name):.2f}×",
            f"{result.images / timing.median:.3g}" if result.images else "",
            f"{timing.peak_bytes / 1e6:,.1f}",
            result.format_utilization(machine) if timing is result.first_timing else "",
        ]
        for group, result in results.items()
        for name, timing in result.timings.items()
    ]
    headers = ["Group", "Contender", "Median", "Range", "Ratio", "Images/s", "Peak MB", "Utilization"]
    return format_markdown(headers, rows)
