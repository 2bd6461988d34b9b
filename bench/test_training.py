"""The training step of each model, against the plain and the tuned baseline."""

import os

import pytest
import torch

from allaprima.engine.runtime.device import Runtime
from bench.baselines.config import BaselineConfig
from bench.counts import count_step_flops
from bench.harness import DEVICE
from bench.machine import DTYPE
from bench.steps import STEP_BUILDERS, get_tuned_config

# On a GPU, the papers' batch sizes if the plain baseline and the other contenders' CUDA graphs fit in memory.
MEMORY_GIB = torch.cuda.mem_get_info()[1] >> 30 if DEVICE.type == "cuda" else 0
BATCH_SIZES = {"bottleneck": min(8, max(1, MEMORY_GIB // 9)), "cfft": min(4, max(1, MEMORY_GIB // 28)), "munit": 1}
HOST_MEMORY_GIB = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 30
CASES = {
    "128-quarter-eager": (128, 1 / 4, False),  # as in a short run, where compilation takes longer than it saves
    "128-eager": (128, 1, False),
    "256-eager": (256, 1, False),
    "128": (128, 1, True),
    "256": (256, 1, True),
    "512": (512, 1, True),
}
CPU_HEADLINE_ROUND_COUNTS = {"engine": 5, "tuned": 5, "plain": 1}


def get_marks(model, name):
    if name == "512" and model != "munit":
        return pytest.mark.headline
    return () if name == "128-quarter-eager" else pytest.mark.slow


@pytest.mark.parametrize("contender", ["engine", "tuned", "plain"])
@pytest.mark.parametrize(
    ("model", "name", "size", "width", "use_compile"),
    [
        pytest.param(model, name, *case, id=f"{model}-{name}", marks=get_marks(model, name))
        for model in STEP_BUILDERS
        for name, case in CASES.items()
    ],
)
def test_step(run_benchmark, model, name, size, width, use_compile, contender):
    runtime, batch_size = Runtime(DEVICE, DTYPE, use_compile), BATCH_SIZES[model]
    baselines = {"tuned": get_tuned_config(runtime), "plain": BaselineConfig()}
    if (model, size, DEVICE.type) == ("cfft", 512, "cpu") and HOST_MEMORY_GIB < 30:
        del baselines["plain"]
        if contender == "plain":
            pytest.skip("the plain baseline needs more than 23 GB of memory")
    run_benchmark(
        f"train-{model}-{name}",
        contender,
        lambda: STEP_BUILDERS[model](size, width, batch_size, runtime, baselines),
        images=batch_size,
        flops=batch_size * count_step_flops(model, size, width),
        seconds=2,
        round_counts=CPU_HEADLINE_ROUND_COUNTS if size == 512 and DEVICE.type == "cpu" else {},
    )
