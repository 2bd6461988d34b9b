"""Turns the curves of one or more logs into SVG coordinates."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from allaprima.engine.report.log import Curve, LogSummary

SECTION_TITLES = {
    "metric/": "Metrics during training",
    "loss/": "Losses",
    "sample/": "Sample statistics",
    "": "Speed and schedules",
}
NOISY_PREFIXES = ("loss/", "images_per_second", "data_wait")  # the curves that are smoothed
SMOOTHING_RADIUS = 1 / 25  # as a fraction of a curve's points


class Series(NamedTuple):
    """One run's curve. Points are SVG coordinates in a 1000 × 1000 box."""

    run_index: int
    points: str
    unsmoothed_points: str  # empty if `points` is not smoothed
    last_value: float  # of `points`
    is_single_point: bool


class Chart(NamedTuple):
    title: str
    series: list[Series]
    step_range: tuple[float, float]
    value_range: tuple[float, float]


def build_sections(logs: Sequence[LogSummary]) -> dict[str, list[Chart]]:
    """Return one chart for each logged name, with a series for each log that has it, by section title."""
    sections: dict[str, list[Chart]] = {title: [] for title in SECTION_TITLES.values()}
    for name in dict.fromkeys(name for log in logs for name in log.curves):
        prefix = next(prefix for prefix in SECTION_TITLES if name.startswith(prefix))
        title = name.removeprefix(prefix).replace("/", " · ").replace("_", " ")
        curves = {index: log.curves[name] for index, log in enumerate(logs) if name in log.curves}
        sections[SECTION_TITLES[prefix]].append(_build_chart(title, curves, name.startswith(NOISY_PREFIXES)))
    return sections


def smooth_curve(curve: Curve) -> Curve:
    """Return the centered moving average. Its window narrows at the start, where values change fastest."""
    values, radius = [value for _, value in curve], int(len(curve) * SMOOTHING_RADIUS)
    radii = (min(radius, index // 2) for index in range(len(curve)))
    return [(curve[index][0], fmean(values[index - each : index + each + 1])) for index, each in enumerate(radii)]


def _build_chart(title: str, curves: Mapping[int, Curve], is_noisy: bool) -> Chart:
    steps = [step for curve in curves.values() for step, _ in curve]
    # A GAN's first losses can be 100 times the later ones, so they are excluded from the axis range.
    values = [value for curve in curves.values() for _, value in curve[len(curve) // 40 if is_noisy else 0 :]]
    (first_step, last_step), (low, high) = (min(steps), max(steps)), (min(values), max(values))

    def format_points(curve: Curve) -> str:
        vertices = curve * 2 if len(curve) == 1 else curve  # a polyline needs two vertices to be drawn
        return " ".join(f"{_scale(x, first_step, last_step)},{_scale(y, high, low)}" for x, y in vertices)

    series = []
    for index, curve in curves.items():
        shown = smooth_curve(curve) if is_noisy else curve
        unsmoothed_points = format_points(curve) if shown != curve else ""
        series.append(Series(index, format_points(shown), unsmoothed_points, shown[-1][1], len(curve) == 1))
    return Chart(title, series, (round(first_step), round(last_step)), (low, high))


def _scale(value: float, start: float, end: float) -> int:
    """Map [start, end] to [0, 1000]. The means of a constant curve differ by rounding, which is not a range."""
    return 500 if math.isclose(start, end) else round(1000 * min(max((value - start) / (end - start), -9), 10))
