"""Describes the hardware and library versions, and measures the peak matrix throughput and copy bandwidth."""

import platform
from functools import cache
from importlib.metadata import distributions

import torch

from allaprima.engine.runtime.device import Runtime, select_precision
from bench.harness import DEVICE, time_calls

DTYPE = select_precision(DEVICE)


def get_environment() -> dict[str, str]:
    return {
        "device": Runtime(DEVICE).describe_device(),
        "precision": str(DTYPE).removeprefix("torch."),
        "python": platform.python_version(),
        # A checkout runs without being installed, and Triton exists only on Linux.
        **{name: x.version for name in ("allaprima", "torch", "triton") for x in distributions(name=name)},
    }


@cache
def get_machine_info() -> dict[str, str | float]:
    size, length = (8192, 2**28) if DEVICE.type == "cuda" else (2048, 2**26)
    matrix = torch.randn(size, size, device=DEVICE, dtype=DTYPE)
    source, target = torch.ones(2, length, device=DEVICE).unbind()
    return {
        **get_environment(),
        "matrix_flops": 2 * size**3 / min(time_calls(lambda: matrix @ matrix, 2) for _ in range(4)),
        "copy_bandwidth": 2 * source.nbytes / min(time_calls(lambda: target.copy_(source), 2) for _ in range(4)),
    }
