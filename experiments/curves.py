"""Train the paper's settings and the preset `fast` for the same durations, and print their metrics at each."""

import argparse
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tabulate import tabulate

from allaprima.engine.errors import UsageError, run_command
from allaprima.engine.flags import parse_positive_int
from allaprima.engine.metrics.evaluation import evaluate
from allaprima.engine.settings import Settings
from allaprima.engine.training.callbacks import TrainingEvent
from allaprima.engine.training.loop import train
from experiments import trials

PAPER_FLAGS = {"bottleneck": ["--preset=afhq"], "cfft": ["--preset=ade20k", "--requires=nothing"]}
METRICS = ["kid", "leakage"]
COLUMNS = {"kid": "KID ↓", "structure": "Structure ↑"}


class Timer:
    """A callback that stops training `seconds` after the first step, which excludes loading and compilation."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.start_time = seconds, 0.0

    def __call__(self, event: TrainingEvent) -> None:
        self.start_time = self.start_time or time.monotonic()
        if time.monotonic() - self.start_time >= self.seconds:
            event.stop_training()


def measure_curve(settings: Settings, durations: Sequence[int], evaluate_model: partial) -> list[trials.Row]:
    """Train for each of the increasing total `durations` in turn, and evaluate the model after each."""
    rows = []
    for previous, duration in zip([0, *durations], durations, strict=False):
        model = train(settings, [Timer(duration - previous)])
        values = {result.metric: result.value for result in evaluate_model(model) if not result.source_domain}
        scores = {title: values[metric] for metric, title in COLUMNS.items()}
        rows.append({"Seconds": duration, "Steps": model.step, **scores})
    return rows


def main() -> None:
    epilog = "Other flags are passed to allaprima train."
    parser = argparse.ArgumentParser("python -m experiments.curves", None, __doc__, epilog, allow_abbrev=False)
    add = parser.add_argument
    add("--out", metavar="DIR", type=Path, default=Path("runs/experiments"), help="(default: runs/experiments)")
    add("--seeds", metavar="N", type=parse_positive_int, default=1, help="from seed 0 (default: 1)")
    add("--data", metavar="DIR", type=Path, required=True, help="images, laid out as for training")
    add("--model", choices=PAPER_FLAGS, default="bottleneck", help="(default: bottleneck)")
    add("--seconds", metavar="N", type=parse_positive_int, nargs="+", required=True, help="total training times")
    add("--variants", choices=["paper", "fast"], nargs="+", default=["paper", "fast"], help="(default: both)")
    options, flags = parser.parse_known_args()
    data = trials.ensure_validation_split(options.data, options.out, max_count=16)
    directory, variants = (
        options.out / f"{data.name}-{options.model}-curves",
        {"paper": PAPER_FLAGS[options.model], "fast": ["--preset=fast"]},
    )
    shared_flags = [f"--model={options.model}", f"--data={data}", "--evaluate-every=0", *flags]
    runs = [
        (name, trials.parse_trial_settings([*variants[name], *shared_flags], directory, name, seed))
        for name in options.variants
        for seed in range(options.seeds)
    ]
    if existing := [settings.out for _, settings in runs if settings.out and settings.out.exists()]:
        raise UsageError(f"{existing[0]} exists, and a timed run cannot resume; choose another --out")
    inputs = runs[0][1].model_dump(include={"masks", "conditions"})
    protocol: dict[str, Any] = {"inception": "torchvision", "outputs": 2} | ({} if inputs else {"styles": "reference"})
    evaluate_model = partial(evaluate, data=data, metrics=METRICS, **inputs, **protocol)
    rows = [
        {"Settings": name, "Seed": settings.seed, **row}
        for name, settings in runs
        for row in measure_curve(settings, sorted(set(options.seconds)), evaluate_model)
    ]
    print(tabulate(rows, "keys", "github", floatfmt=".3f"))


if __name__ == "__main__":
    run_command(main)
