"""The `run_benchmark` fixture, which every benchmark uses, and the summary at the end of the session."""

import gc
import itertools
from pathlib import Path

import pytest
import torch

from allaprima.engine.runtime.allocator import retain_freed_memory
from bench import machine, results
from bench.harness import time_contenders, write_trace

RESULTS = pytest.StashKey[dict[str, results.GroupResult]]()
STARTED_GROUPS = pytest.StashKey[set[str]]()
PROFILES = pytest.StashKey[dict[str, str]]()
DEFAULT_RESULTS_PATH = Path(".benchmarks/results.json")


def pytest_addoption(parser):
    add_option = parser.getgroup("allaprima").addoption
    add_option("--results", metavar="FILE", type=Path, default=DEFAULT_RESULTS_PATH, help="JSON file for the results")
    add_option("--profile", metavar="DIR", type=Path, help="write Chrome traces, and print the slowest operators")


def pytest_configure(config):
    config.stash[RESULTS], config.stash[PROFILES], config.stash[STARTED_GROUPS] = {}, {}, set()
    config.option.benchmark_quiet = True  # the summary below replaces pytest-benchmark's, which has no ratios
    torch.backends.cudnn.benchmark = True
    retain_freed_memory()  # as `allaprima train` does, and for the baselines too


@pytest.fixture
def run_benchmark(request, pytestconfig):
    """Each contender is a test, but the first test of a group times all the calls that `build_calls()` returns."""
    stash, trace_directory = pytestconfig.stash, pytestconfig.getoption("profile", None)

    def run_group(group, contender, build_calls, *, tolerance=2e-2, seconds=0.25, round_counts=(), **workload):
        if group not in stash[RESULTS]:
            assert group not in stash[STARTED_GROUPS], f"the group {group} failed in the test of its first contender"
            stash[STARTED_GROUPS].add(group)
            torch.compiler.reset()
            gc.collect()
            calls = build_calls()
            timings = time_contenders(calls, tolerance=tolerance, seconds=seconds, round_counts=dict(round_counts))
            stash[RESULTS][group] = results.GroupResult(timings, **workload)
            for name, call in calls.items() if trace_directory else ():
                trace_directory.mkdir(parents=True, exist_ok=True)
                stash[PROFILES][f"{group}, {name}"] = write_trace(call, trace_directory / f"{group}-{name}.json")
        # pytest-benchmark reads its timer before and after each round, so this timer passes it the measured samples.
        samples = stash[RESULTS][group].timings[contender].seconds
        readings = itertools.chain.from_iterable((0.0, sample) for sample in samples)
        request.applymarker(pytest.mark.benchmark(group=group, timer=lambda: next(readings)))
        request.getfixturevalue("benchmark").pedantic(lambda: None, rounds=len(samples))

    return run_group


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if not config.stash[RESULTS]:
        return
    for title, table in config.stash[PROFILES].items():
        terminalreporter.section(title, "-")
        terminalreporter.line(table)
    info, path = machine.get_machine_info(), config.getoption("results", DEFAULT_RESULTS_PATH)
    results.save_results(path, info, config.stash[RESULTS])
    terminalreporter.section("each contender's time as a multiple of the first contender's")
    terminalreporter.line(results.format_summary(info, config.stash[RESULTS]))
    terminalreporter.line(
        f"\n{info['device']}, {info['precision']}: {info['matrix_flops'] / 1e9:,.0f} GFLOP/s in matrix products, "
        f"{info['copy_bandwidth'] / 1e9:,.0f} GB/s in copies. Stored in {path}."
    )
