"""Checks that the tests of every operator share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from allaprima.kernels.self_check import compute_error_and_tolerance, compute_output_and_gradients

ROOT = Path(__file__).parents[2]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # on the CPU, Triton's interpreter runs the kernels
SHARED_MEMORY = {70: 96 * 1024, 80: 99 * 1024, 90: 227 * 1024}  # sm_86 and sm_89 take sm_80's tiles with less memory


def randn(*shape, dtype=torch.float32, seed=0, device=DEVICE):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def assert_matches(function, formula, *inputs, atol=0.0):
    """The output and every gradient are about as near to `formula` in float64 as `formula` is at the inputs' dtypes.

    `atol` is for results that are exactly zero in float64.
    """
    before = [x.clone() for x in inputs]
    actual = compute_output_and_gradients(function, inputs)
    eager = compute_output_and_gradients(formula, inputs)
    expected = compute_output_and_gradients(formula, [x.double() for x in inputs])
    coarsest = max((x.dtype for x in inputs), key=lambda dtype: torch.finfo(dtype).eps)
    for index, tensors in enumerate(zip(actual, eager, expected, strict=True)):
        label = f"gradient {index - 1}" if index else "output"
        assert tensors[0].shape == tensors[2].shape, label
        error, tolerance = compute_error_and_tolerance(*tensors, coarsest)
        assert error <= tolerance + atol, (
            f"{label} has an error of {error:.2e}; the tolerance is {tolerance + atol:.2e}"
        )
    for x, original, gradient in zip(inputs, before, actual[1:], strict=True):
        assert torch.equal(x, original), "an input changed"
        assert gradient.dtype == x.dtype


def run_python(*arguments, env=None):
    """Standard output of a fresh Python in the checkout, without Triton's interpreter."""
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    process = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=ROOT, env=inherited | (env or {}), capture_output=True, text=True
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def assert_compiles(launches, architectures=(70, 80, 90)):
    """Every kernel that `launches()` starts compiles as launched, without spills. Returns the kernels' names.

    `launches` is a top-level function of a test file. It runs in another process, once for each architecture, and calls
    operators with `backend="triton"` on CPU tensors. No kernel runs, so `torch.empty` of real sizes costs nothing.
    """
    output = run_python(
        "-m", "tests.kernels.compile_kernels", launches.__code__.co_filename, launches.__name__, *architectures
    )
    kernels = json.loads(output.splitlines()[-1])
    assert {kernel["architecture"] for kernel in kernels} == set(architectures)
    failures = [k for k in kernels if k["stack"] or k["shared"] > SHARED_MEMORY[k["architecture"]]]
    assert not failures, "spills or too much shared memory:\n" + "\n".join(map(str, failures))
    return {kernel["name"] for kernel in kernels}
