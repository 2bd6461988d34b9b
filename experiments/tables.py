"""Train and evaluate the rows of one of the papers' tables, and print the results beside the published values."""

import argparse
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import combinations
from pathlib import Path
from pkgutil import resolve_name
from statistics import fmean
from typing import Any, NamedTuple

from tabulate import tabulate

from allaprima.engine.data import DomainData
from allaprima.engine.errors import UsageError, run_command
from allaprima.engine.flags import parse_positive_int
from allaprima.engine.inference import load
from allaprima.engine.metrics.evaluation import evaluate
from allaprima.engine.metrics.evaluator import EvaluationOptions
from allaprima.engine.pretrained import INCEPTION_NAMES, LPIPS_BACKBONES
from allaprima.engine.pretrained.metric_networks import load_inception, load_lpips
from allaprima.engine.pretrained.weights import MissingWeightsError
from allaprima.engine.registry import get_model_spec
from allaprima.engine.report.page import write_report
from allaprima.engine.settings import Settings
from allaprima.engine.settings.stored import MODEL_FILE
from allaprima.engine.storage.files import write_atomic
from allaprima.engine.storage.results import MetricResult, save_results
from experiments import trials
from experiments.published import TABLES, VARIANTS, Column, Table

MAX_VALIDATION_COUNT = 500  # per subdirectory, as in AFHQ
PATH_FLAGS = {
    "data": "the photos; a table with several data sets measures those that are given",
    "masks": "class masks, which ade20k requires",
    "conditions": "content images to use instead of extracted ones",
    "pairs": "the file of paired photos, which deepfashion's LPIPS uses",
}


class Trial(NamedTuple):
    dataset: str
    variant: str
    settings: Settings


class Measurement(NamedTuple):
    """The outcome of one run."""

    values: dict[Column, float]
    notes: list[str]  # its scale and protocols


def parse_dataset_paths(options: argparse.Namespace, table: Table) -> dict[str, dict[str, Path]]:
    """Return the values of `PATH_FLAGS` by data set and flag."""
    datasets = list(dict.fromkeys(column.dataset for column in table.columns))
    paths: dict[str, dict[str, Path]] = defaultdict(dict)
    for flag in PATH_FLAGS:
        for text in getattr(options, flag):
            name, separator, path = text.partition("=")
            if not separator or name not in datasets:
                if len(datasets) > 1:
                    raise UsageError(f"--{flag} {text}: expected NAME=PATH, with a NAME from {', '.join(datasets)}")
                name, path = datasets[0], text
            if flag in paths[name]:
                raise UsageError(f"--{flag} is given twice for {name}")
            paths[name][flag] = Path(path).expanduser()
    if incomplete := [name for name, values in paths.items() if "data" not in values]:
        raise UsageError(f"--data is missing for {', '.join(incomplete)}")
    return paths


def list_trials(table: Table, options: argparse.Namespace, flags: Sequence[str]) -> Iterator[Trial]:
    """Yield the runs of `table`. Their directories do not depend on the table, so that tables share runs."""
    for dataset, paths in parse_dataset_paths(options, table).items():
        directory = options.out / "papers" / dataset
        data = trials.ensure_validation_split(paths["data"], directory, MAX_VALIDATION_COUNT)
        path_flags = [f"--{flag}={path}" for flag, path in (paths | {"data": data}).items()]
        for variant in filter(None, (row.variant for row in table.rows)):
            runs: dict[str, list[str]] = {variant: []}
            if variant == "munit":  # a model has two domains, so the paper trains one for each pair
                pairs = combinations(DomainData.scan(data, 128).domains, 2)
                runs = {"-".join([variant, *pair]): ["--domains", *pair] for pair in pairs}
            for name, run_flags in runs.items():
                all_flags = ["--preset", dataset, *flags, *path_flags, *VARIANTS[variant], *run_flags]
                for seed in range(options.seeds):
                    yield Trial(dataset, variant, trials.parse_trial_settings(all_flags, directory, name, seed))


def check_metric_networks(table: Table, model_name: str, options: dict[str, Any]) -> None:
    """Load the networks of FID and LPIPS, so that missing weights are reported before any training."""
    metrics, defaults = {column.metric for column in table.columns}, EvaluationOptions(**options)
    try:
        if "fid" in metrics:
            load_inception(defaults.inception or resolve_name(get_model_spec(model_name).evaluator).DEFAULT_INCEPTION)
        if "lpips" in metrics:
            load_lpips(defaults.lpips)
    except MissingWeightsError as error:
        raise UsageError(f"{error}{error.flag_hint}") from None


def measure_run(settings: Settings, columns: Sequence[Column], options: dict[str, Any]) -> Measurement:
    """Evaluate a finished run, unless an earlier command has done so at this step with these options."""
    assert settings.out and settings.data
    model = load(settings.out, device=settings.device, precision=settings.precision)
    metrics = sorted({column.metric for column in columns} - {"parameters"})
    options = options | settings.model_dump(include={"masks", "conditions", "pairs", "vgg"})
    # The key omits the data, because training has just verified that it is unchanged.
    key = json.dumps([model.step, str(model.runtime.dtype), metrics, options], sort_keys=True, default=str)
    cache_path = settings.out / "tables" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    if not cache_path.exists():
        results = [replace(result, model=MODEL_FILE) for result in evaluate(model, settings.data, metrics, **options)]
        save_results(settings.out, results)
        write_report(settings.out)
        cache_path.parent.mkdir(exist_ok=True)
        write_atomic(cache_path, json.dumps([asdict(x) for x in results if not x.source_domain]).encode())
    means = [MetricResult(**fields) for fields in json.loads(cache_path.read_bytes())]

    def get_value(column: Column) -> float:
        if column.metric == "parameters":
            return sum(parameter.numel() for parameter in model.network.fusions.parameters()) / 1e6
        return next(x.value for x in means if x.metric.startswith(column.metric) and column.styles in ("", x.styles))

    scale = f"{settings.size} px, width {settings.width:g}, batch {settings.batch}, step {model.step:,}"
    protocols = (f"{x.metric} ({x.styles}): {x.sample_counts}; network: {x.network}; {x.protocol}" for x in means)
    return Measurement({column: get_value(column) for column in columns}, [scale, *protocols])


def format_table(table: Table, measurements: Sequence[tuple[Trial, Measurement]]) -> str:
    """Return the Markdown table, followed by the scale and the protocols of its measured rows."""

    def format_cell(variant: str, column: Column) -> str:
        by_seed = defaultdict(list)  # MUNIT has one run for each pair of domains
        for trial, measurement in measurements:
            if (trial.dataset, trial.variant) == (column.dataset, variant):
                by_seed[trial.settings.seed].append(measurement.values[column])
        return trials.format_mean([fmean(values) for values in by_seed.values()], column.digits) if by_seed else "–"

    rows = []
    for row in table.rows:
        published = (f"{value:.{column.digits}f}" for value, column in zip(row.values, table.columns, strict=True))
        rows.append([row.title, "published", *published])
        if row.variant:
            rows.append([row.title, "measured", *(format_cell(row.variant, column) for column in table.columns)])
    headers = ["Method", "Source", *(column.title for column in table.columns)]
    notes: dict[str, dict[str, None]] = defaultdict(dict)  # ordered sets, because runs repeat each other's notes
    for trial, measurement in measurements:
        notes[f"{trial.settings.model} on {trial.dataset}"] |= dict.fromkeys(measurement.notes)
    paragraphs = ("\n- ".join([f"Measured for {name}:", *lines]) for name, lines in notes.items())
    body = tabulate(rows, headers, "github", disable_numparse=True)
    return "\n" + "\n\n".join([table.title, body, *paragraphs])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = trials.create_parser("tables", __doc__, seed_count=1)
    add = parser.add_argument
    add("table", choices=TABLES)
    for flag, description in PATH_FLAGS.items():
        add(f"--{flag}", metavar="[NAME=]PATH", action="append", default=[], required=flag == "data", help=description)
    add("--limit", metavar="N", type=parse_positive_int, help="as for allaprima evaluate")
    add("--outputs", metavar="N", type=parse_positive_int, help="as for allaprima evaluate")
    add("--inception", choices=INCEPTION_NAMES, help="as for allaprima evaluate")
    add("--lpips", choices=LPIPS_BACKBONES, help="as for allaprima evaluate")
    options, flags = parser.parse_known_args(arguments)
    if 1 in (options.limit, options.outputs):
        raise UsageError("--limit and --outputs must be at least 2")
    evaluation_options = {
        name: value for name in ("limit", "outputs", "inception", "lpips") if (value := getattr(options, name))
    }

    table = TABLES[options.table]
    table_trials = list(list_trials(table, options, flags))
    check_metric_networks(table, table_trials[0].settings.model, evaluation_options)
    columns = ([column for column in table.columns if column.dataset == trial.dataset] for trial in table_trials)
    evaluators = [partial(measure_run, columns=each, options=evaluation_options) for each in columns]
    measurements = trials.train_and_evaluate([trial.settings for trial in table_trials], evaluators, options.jobs)
    print(format_table(table, list(zip(table_trials, measurements, strict=True))))


if __name__ == "__main__":
    run_command(main)
