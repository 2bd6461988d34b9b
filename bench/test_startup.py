"""Startup latency of the commands and imports, each in a new process."""

import itertools
import subprocess
import sys

import pytest

from allaprima.__main__ import COMMANDS


def run_python(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


@pytest.mark.parametrize("contender", COMMANDS)
def test_help(run_benchmark, contender):
    calls = {name: lambda name=name: run_python("-m", "allaprima", name, "--help") for name in COMMANDS}
    run_benchmark("start-help", contender, lambda: calls, tolerance=None)


@pytest.mark.parametrize("contender", ["kernels", "torch"])
def test_import(run_benchmark, contender):
    calls = {name: lambda name=name: run_python("-c", f"import {name}") for name in ("kernels", "torch")}
    run_benchmark("start-import", contender, lambda: calls, tolerance=None)


def test_first_sample(run_benchmark, tmp_path):
    """Time the demo until it has written the sample grid and the checkpoint of its first step."""
    run_directories = (tmp_path / str(index) for index in itertools.count())
    calls = {
        "demo": lambda: run_python(
            "-m", "engine.train", "--steps", 1, "--compile", "off", "--out", next(run_directories)
        )
    }
    run_benchmark("start-first-picture", "demo", lambda: calls, tolerance=None)
