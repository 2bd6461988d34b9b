"""Trains and evaluates every variant of an experiment with every seed, and prints the means and ranges."""

import argparse
import multiprocessing
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from tabulate import tabulate

from allaprima.engine.data.files import list_images
from allaprima.engine.data.splits import split_images
from allaprima.engine.errors import UsageError
from allaprima.engine.flags import parse_positive_int
from allaprima.engine.settings import Settings
from allaprima.engine.settings.flags import parse_settings
from allaprima.engine.training.loop import train

Row = dict[str, float]
RunEvaluator = Callable[[Settings], dict[str, Row]]  # returns a finished run's metrics, keyed by table title


def create_parser(name: str, description: str | None, seed_count: int = 2) -> argparse.ArgumentParser:
    epilog = "Other flags are passed to allaprima train and override the default scale. Rerun to resume."
    parser = argparse.ArgumentParser(f"python -m experiments.{name}", None, description, epilog, allow_abbrev=False)
    add = parser.add_argument
    add("--out", metavar="DIR", type=Path, default=Path("runs/experiments"), help="(default: runs/experiments)")
    add("--seeds", metavar="N", type=parse_positive_int, default=seed_count, help="from seed 0 (default: %(default)s)")
    add("--jobs", metavar="N", type=parse_positive_int, default=1, help="parallel runs (default: 1)")
    return parser


def ensure_validation_split(data: Path, output_directory: Path, max_count: int) -> Path:
    """Return `data` if it has a validation split, and otherwise a split of it, made of symbolic links.

    The split holds out a third of each subdirectory, and at most `max_count` images of each.
    """
    splits = split_images(data, list_images(data))
    if "val" in splits:
        return data
    root, links, groups = output_directory / "data" / data.resolve().name, {}, defaultdict(list)
    if root.resolve().is_relative_to(data.resolve()):
        raise UsageError(f"--out {output_directory} is inside the data directory {data}; choose another")
    for name, group in splits["train"].items():
        groups[group].append(Path(name))
    for group, files in groups.items():
        count = min(max_count, len(files) // 3)
        validation_indices = {index * len(files) // count for index in range(count)}
        for index, file in enumerate(sorted(files)):
            links[root / ("val" if index in validation_indices else "train") / group / file.name] = (
                data / file
            ).resolve()
    if len(links) < len(splits["train"]):
        raise UsageError(f"the training directories of {data} share file names; add a val directory to it")
    # A link from an earlier state of `data` could put one image in both splits.
    for link in list(root.rglob("*")):
        if link.is_symlink() and link.readlink() != links.get(link):
            link.unlink()
    for link, target in links.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        if not link.is_symlink():
            link.symlink_to(target)
    return root


def parse_trial_settings(flags: Sequence[str], directory: Path, name: str, seed: int) -> Settings:
    return parse_settings([*flags, f"--seed={seed}", f"--out={directory / f'{name}-seed{seed}'}"])


def train_and_evaluate[Result](
    runs: Sequence[Settings], evaluators: Sequence[Callable[[Settings], Result]], job_count: int
) -> list[Result]:
    """Train or resume each of `runs`, and return the result of its evaluator."""
    if job_count == 1:
        return list(map(_run_trial, runs, evaluators))
    thread_count, context = max(1, torch.get_num_threads() // job_count), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(job_count, context, torch.set_num_threads, (thread_count,)) as pool:
        return list(pool.map(_run_trial, runs, evaluators))


def run_trials(
    variants: Mapping[str, Sequence[str]],
    shared_flags: Sequence[str],
    evaluator: RunEvaluator,
    directory: Path,
    options: argparse.Namespace,
) -> None:
    """Train each variant, whose flags override `shared_flags`, in `directory/<variant>-seed<N>`, and print tables."""
    trials = [
        (name, parse_trial_settings([*shared_flags, *flags], directory, name, seed))
        for seed in range(options.seeds)
        for name, flags in variants.items()
    ]
    results = train_and_evaluate([settings for _, settings in trials], [evaluator] * len(trials), options.jobs)
    for title, columns in results[0].items():
        rows = []
        for variant in variants:
            seed_rows = [result[title] for (name, _), result in zip(trials, results, strict=True) if name == variant]
            rows.append([variant, *(format_mean([row[column] for row in seed_rows]) for column in columns)])
        print(f"\n{title}: mean ± half the range of {options.seeds} seeds\n")
        print(tabulate(rows, ["Variant", *columns], "github", disable_numparse=True))


def _run_trial[Result](settings: Settings, evaluator: Callable[[Settings], Result]) -> Result:
    train(settings)
    return evaluator(settings)


def format_mean(values: Sequence[float], digits: int = 3) -> str:
    """Return the mean and, for several values, half their range."""
    spread = f" ± {(max(values) - min(values)) / 2:.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.{digits}f}{spread}"
