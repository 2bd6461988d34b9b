"""Render the tables and the plot of the manual's speed pages from stored results.

A table goes between `<!-- KIND PATTERN -->` and `<!-- end -->`, where the pattern is a glob that selects groups.
"""

import argparse
import re
from collections import defaultdict
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from matplotlib.figure import Figure

from bench.counts import PAPER_BATCH_SIZES, count_step
from bench.results import GroupResult, format_duration, format_markdown, load_results

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
REGION = re.compile(r"(<!-- (\w+) (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
MODES = ("eager-forward", "eager-both", "compiled-forward", "compiled-both")

Results = Mapping[str, GroupResult]


def format_times(results: Results) -> str:
    """Return a table with each contender's time, and its ratio to the first contender's."""
    names = list(dict.fromkeys(name for result in results.values() for name in result.timings))

    def format_cell(result: GroupResult, name: str) -> str:
        if name not in result.timings:
            return ""
        ratio = "" if result.timings[name] is result.first_timing else f" ({result.get_ratio(name):.2f}×)"
        return format_duration(result.timings[name].median) + ratio

    return format_markdown(
        ["Group", *names],
        ([group, *(format_cell(result, name) for name in names)] for group, result in results.items()),
    )


def format_memory(results: Results) -> str:
    names = list(next(iter(results.values())).timings)
    rows = (
        [group, *(f"{timing.peak_bytes / 1e6:,.0f} MB" for timing in result.timings.values())]
        for group, result in results.items()
    )
    return format_markdown(["Group", *names], rows)


def format_operators(results: Results) -> str:
    """Return a table with the engine's time in each mode, and the ratio of the fastest baseline's time to it."""
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for group, result in results.items():
        for mode in filter(group.endswith, MODES):
            ratio = min(map(result.get_ratio, list(result.timings)[1:]))
            cells[group.removesuffix(f"-{mode}")][mode] = f"{format_duration(result.first_timing.median)}, {ratio:.2f}×"
    modes = [mode for mode in MODES if any(mode in row for row in cells.values())]
    return format_markdown(
        ["Case", *modes], ([case, *(row.get(mode, "") for mode in modes)] for case, row in sorted(cells.items()))
    )


def format_counts(_: Results) -> str:
    rows = []
    for model, batch in PAPER_BATCH_SIZES.items():
        for contender in ("engine", "plain"):
            step = count_step(model, 512, 1, batch, contender)
            per_image = f"{step.flops / batch / 1e9:,.0f}", f"{step.traffic_bytes / batch / 1e9:.1f}"
            rows.append(
                [
                    f"{model}, batch {batch}",
                    contender,
                    *per_image,
                    f"{step.peak_bytes / 1e9:.1f}",
                    f"{step.operator_calls:,}",
                ]
            )
    return format_markdown(
        ["Step", "", "GFLOP per image", "GB of traffic per image", "Peak GB of activations", "Operator calls"], rows
    )


TABLES = {"times": format_times, "memory": format_memory, "operators": format_operators, "counts": format_counts}


def plot_step_times(results: Results, title: str, path: Path) -> None:
    figure = Figure((8, 1.9), layout="constrained")
    for axes, (group, result) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        seconds = [timing.median for timing in result.timings.values()]
        bars = axes.barh(list(result.timings), seconds, color=["#1f6feb", "#8c959f", "#8c959f"])
        axes.bar_label(bars, list(map(format_duration, seconds)), padding=3)
        axes.set(title=group, xlim=(0, 1.2 * max(seconds)), xticks=[], frame_on=False)
        axes.invert_yaxis()
    figure.suptitle(title, fontsize="medium")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.tables", description=__doc__)
    parser.add_argument(
        "results", type=Path, nargs="?", default=DOCS_DIRECTORY / "speed.json", help="(default: docs/speed.json)"
    )
    parser.add_argument("--page", type=Path, help="(default: both speed pages of docs/)")
    options = parser.parse_args()
    machine, results = load_results(options.results)

    def select_groups(pattern: str) -> Results:
        return {group: result for group, result in results.items() if fnmatchcase(group, pattern)}

    def render_region(region: re.Match[str]) -> str:
        start, kind, pattern, end = region.groups()
        selected = select_groups(pattern)
        return f"{start}{TABLES[kind](selected) if selected else 'Not measured.'}\n{end}"

    pages = [options.page] if options.page else [DOCS_DIRECTORY / "speed.md", DOCS_DIRECTORY / "speed-features.md"]
    for page in pages:
        page.write_text(REGION.sub(render_region, page.read_text()))
    if headline := select_groups("train-*-512"):
        plot_step_times(
            headline,
            f"One training step: {machine['device']}, {machine['precision']}",
            pages[0].with_suffix(".png"),
        )


if __name__ == "__main__":
    main()
