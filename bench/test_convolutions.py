"""The fused convolutions against their formulas."""

import pytest
import torch.nn.functional as F

from allaprima import kernels
from allaprima.kernels.conv import reference
from bench.operators import BATCH_SIZE, MODES, create_calls, format_shape, randn

FORMULAS = {
    "upsample_conv2d": reference.upsample_conv2d,
    "conv2d_avgpool": reference.conv2d_avgpool,
    "reflect_conv2d": reference.reflect_conv2d,
}


@pytest.mark.parametrize("contender", ["engine", "torch"])
@pytest.mark.parametrize("mode", [*MODES[:2], pytest.param("compiled-both", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "shape",
    [(2, 512, 16, 16), (BATCH_SIZE, 64, 256, 256), pytest.param((3, 96, 50, 38), marks=pytest.mark.slow)],
    ids=format_shape,
)
@pytest.mark.parametrize("name", FORMULAS)
def test_convolution(run_benchmark, name, shape, mode, contender):
    def build_calls():
        inputs = [randn(*shape), randn(shape[1], shape[1], 3, 3) / shape[1] ** 0.5, randn(shape[1])]
        return create_calls(mode, {"engine": getattr(kernels, name), "torch": FORMULAS[name]}, inputs)

    run_benchmark(f"{name}-{format_shape(shape)}-{mode}", contender, build_calls)


def evaluate_separately(x, weight, scale, shift, residual):
    return (
        F.conv2d(F.leaky_relu(x * scale[..., None, None] + shift[..., None, None], 0.2), weight, padding=1) + residual
    ) * 0.7


@pytest.mark.parametrize("contender", ["engine", "torch"])
@pytest.mark.parametrize("mode", ["eager-both", "compiled-both"])
@pytest.mark.parametrize(
    "shape",
    [(BATCH_SIZE, 32, 512, 512), (BATCH_SIZE, 64, 256, 256), pytest.param((3, 48, 200, 150), marks=pytest.mark.slow)],
    ids=format_shape,
)
def test_fused_convolution(run_benchmark, shape, mode, contender):
    def evaluate_fused(x, weight, scale, shift, residual):
        return kernels.fused_conv2d(
            x, weight, scale=scale, shift=shift, negative_slope=0.2, residual=residual, output_scale=0.7
        )

    def build_calls():
        weight = randn(shape[1], shape[1], 3, 3) / shape[1] ** 0.5
        inputs = [randn(*shape), weight, randn(*shape[:2]), randn(*shape[:2]), randn(*shape)]
        return create_calls(mode, {"engine": evaluate_fused, "torch": evaluate_separately}, inputs)

    # In 16 bits, an activation's input rounds to either side of zero, and that element's gradient differs fivefold.
    run_benchmark(f"fused_conv2d-{format_shape(shape)}-{mode}", contender, build_calls, tolerance=0.1)
