"""The report on short and long logs, and the cost of callbacks."""

import itertools
import json
import shutil

import numpy as np
import pytest

from allaprima.engine.report.page import write_page
from allaprima.engine.report.runs import load_runs
from allaprima.engine.training.loop import train

SETTINGS = {"size": 32, "width": 1 / 16, "batch": 1, "compile": "off"}


@pytest.fixture(scope="module")
def demo_run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    train(SETTINGS | {"out": out, "steps": 2})
    return out


def write_long_run(source, target, step_count):
    """Copy a run, and extend its log and its sample grids to `step_count` steps."""
    shutil.copytree(source, target)
    record = json.loads((source / "log.jsonl").read_text().splitlines()[-1])
    names = [name for name in record if not name.startswith(("step", "sample/", "warnings"))]
    rows = np.random.default_rng(0).random((1000, len(names))).round(6).tolist()
    lines = itertools.cycle(json.dumps(dict(zip(names, row, strict=True)))[1:] for row in rows)
    with (target / "log.jsonl").open("w") as log:
        log.writelines(f'{{"step": {step}, {next(lines)}\n' for step in range(1, step_count + 1))
    for step in range(1000, step_count + 1, 1000):
        shutil.copy(source / "samples/0000002.png", target / f"samples/{step:07d}.png")
    return target


@pytest.mark.parametrize("contender", ["one run", "four runs"])
@pytest.mark.parametrize("step_count", [1000, 100_000])
def test_report(run_benchmark, demo_run, tmp_path, step_count, contender):
    def build_calls():
        runs = [write_long_run(demo_run, tmp_path / str(index), step_count) for index in range(4)]
        return {
            name: lambda count=count: write_page(tmp_path / "page.html", load_runs(runs[:count]), is_live=False)
            for name, count in (("one run", 1), ("four runs", 4))
        }

    run_benchmark(f"report-{step_count}", contender, build_calls, tolerance=None)


@pytest.mark.parametrize("contender", ["no callback", "callback"])
@pytest.mark.parametrize("step_count", [1, 10])
def test_train(run_benchmark, tmp_path, step_count, contender):
    """Time `train` on the demo, with its setup, its first and last sample grids, and its checkpoint."""
    directories = (tmp_path / str(index) for index in itertools.count())
    calls = {
        name: lambda callbacks=callbacks: train(SETTINGS | {"out": next(directories), "steps": step_count}, callbacks)
        for name, callbacks in (("no callback", []), ("callback", [[].append]))
    }
    run_benchmark(f"api-train-{step_count}", contender, lambda: calls, tolerance=None)
