"""Summarizes `log.jsonl`, parsing a bounded sample of its lines."""

import json
import math
import random
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import batched
from pathlib import Path
from statistics import fmean
from typing import Any

MAX_SAMPLED_LINES = 2400
MAX_CURVE_POINTS = 240

Curve = list[tuple[float, float]]


@dataclass
class LogSummary:
    step: int = 0
    curves: dict[str, Curve] = field(default_factory=dict)
    speed: float = 0  # the last `images_per_second`
    modified_time: int = 0  # of the file, in seconds since the epoch
    warnings: list[tuple[int, list[str]]] = field(default_factory=list)  # one entry per step with a health check


def get_scalars(record: Mapping[str, Any]) -> dict[str, float]:
    """Return the finite numbers of a log record, except the step."""
    return {key: x for key, x in record.items() if key != "step" and isinstance(x, int | float) and math.isfinite(x)}


def summarize_log(path: Path) -> LogSummary:
    if not path.exists():
        return LogSummary()
    summary = LogSummary(modified_time=int(path.stat().st_mtime))
    curves: dict[str, Curve] = defaultdict(list)
    for line in _sample_lines(path):
        try:
            record = json.loads(line)
            summary.step = int(record["step"])
        except (ValueError, KeyError, TypeError):  # truncated by SIGKILL, or written by another program
            continue
        for name, value in get_scalars(record).items():
            curves[name].append((summary.step, value))
            if name == "images_per_second":
                summary.speed = value
        if "warnings" in record:
            summary.warnings.append((summary.step, record["warnings"]))
    summary.curves = {name: _downsample_curve(curve) for name, curve in curves.items()}
    return summary


def _sample_lines(path: Path) -> list[bytes]:
    """Return the first line, the last two, those with warnings or metrics, and a sample of the rest.

    The sample is random because a fixed stride can miss a term that is logged every k-th step.
    """
    with path.open("rb") as file:
        count = sum(1 for _ in file)
        indices = {0, count - 2, count - 1, *random.Random(0).sample(range(count), min(count, MAX_SAMPLED_LINES))}
        file.seek(0)
        return [line for i, line in enumerate(file) if i in indices or b'"warnings"' in line or b'"metric/' in line]


def _downsample_curve(curve: Curve) -> Curve:
    """Return the means of groups of consecutive points. The endpoints are kept, so that the step axis is exact."""
    if len(curve) <= MAX_CURVE_POINTS:
        return curve
    groups = [curve[:1], *batched(curve[1:-1], math.ceil(len(curve) / (MAX_CURVE_POINTS - 2))), curve[-1:]]
    return [(fmean(step for step, _ in group), fmean(value for _, value in group)) for group in groups]
