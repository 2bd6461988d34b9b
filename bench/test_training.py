"""The training step of each model, against the plain and the tuned baseline."""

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


@pytest.mark.parametrize("contender", ["engine", "tuned", "plain"])
@pytest.mark.parametrize(
    ("name", "size", "width", "use_compile"),
    [
        # As in a short run, where compilation takes longer than it saves.
        pytest.param("128-quarter-eager", 128, 1 / 4, False, id="128-quarter-eager"),
        pytest.param("128-eager", 128, 1, False, id="128-eager", marks=pytest.mark.slow),
        pytest.param("256-eager", 256, 1, False, id="256-eager", marks=pytest.mark.slow),
        pytest.param("128", 128, 1, True, id="128", marks=pytest.mark.slow),
        pytest.param("256", 256, 1, True, id="256", marks=pytest.mark.slow),
        pytest.param("512", 512, 1, True, id="512", marks=pytest.mark.headline),
    ],
)
@pytest.mark.parametrize("model", STEP_BUILDERS)
def test_step(run_benchmark, model, name, size, width, use_compile, contender):
    runtime, batch_size = Runtime(DEVICE, DTYPE, use_compile), BATCH_SIZES[model]
    run_benchmark(
        f"train-{model}-{name}",
        contender,
        lambda: STEP_BUILDERS[model](
            size, width, batch_size, runtime, {"tuned": get_tuned_config(runtime), "plain": BaselineConfig()}
        ),
        images=batch_size,
        flops=batch_size * count_step_flops(model, size, width),
        seconds=2,
    )
