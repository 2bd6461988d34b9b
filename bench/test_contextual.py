"""The contextual loss against its dense formula, in float32, with a gradient for the generated features only."""

from functools import partial

import pytest
import torch

from allaprima.kernels import contextual_loss
from allaprima.kernels.contextual import reference
from bench.operators import BATCH_SIZE, MODES, create_calls, format_shape, randn


@pytest.mark.parametrize("contender", ["engine", "dense"])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "shape",
    [
        (BATCH_SIZE, 256, 64, 64),
        *(
            pytest.param(shape, marks=pytest.mark.slow)
            for shape in [(2, 512, 8, 8), (3, 96, 30, 40), (1, 256, 128, 128)]
        ),
    ],
    ids=format_shape,
)
@pytest.mark.parametrize("variant", ["cocosnet", pytest.param("mechrez", marks=pytest.mark.slow)])
def test_contextual_loss(run_benchmark, variant, shape, mode, contender):
    def build_calls():
        x, y = (randn(*shape, dtype=torch.float32) for _ in range(2))
        functions = {"engine": contextual_loss, "dense": reference.contextual_loss}
        return create_calls(
            mode, {name: partial(function, y=y, variant=variant) for name, function in functions.items()}, [x]
        )

    run_benchmark(f"contextual_loss-{variant}-{format_shape(shape)}-{mode}", contender, build_calls)
