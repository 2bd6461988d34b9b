import pytest
import torch

from allaprima.engine.runtime.device import Runtime
from allaprima.kernels import adain, compilation, compile_regions, fused_conv2d, mark_region
from bench.steps import STEP_BUILDERS

CPU = torch.device("cpu")


def test_only_large_cpu_maps_inside_the_context_are_compiled():
    double, gpu_double = mark_region(lambda x: 2 * x), mark_region(lambda x: 2 * x, ("cuda",))
    small, large = torch.ones(compilation.MIN_CPU_NUMEL - 1), torch.ones(compilation.MIN_CPU_NUMEL)
    with compile_regions(lambda function: lambda x: -function(x)):
        outputs = [double(small), double(large), gpu_double(large)]
    assert [float(y[0]) for y in (*outputs, double(large))] == [2, -2, 2, 2]


@pytest.mark.parametrize("compiles", [False, True])
def test_batch_size_one_keeps_channels_last_strides(compiles):
    x = torch.randn(1, 8, 4, 4).contiguous(memory_format=torch.channels_last).requires_grad_()
    style = torch.randn(1, 8)
    assert Runtime(CPU, compiles=compiles).compile(adain)(x, style, style).stride() == x.stride()
    assert fused_conv2d(x, torch.randn(8, 8, 3, 3), residual=x[:, :, :2, :2]).stride() == x.stride()


@pytest.mark.slow
def test_compiled_bottleneck_steps_equal_eager_ones(monkeypatch):
    monkeypatch.setattr(compilation, "MIN_CPU_NUMEL", 2**16)
    torch.set_default_dtype(torch.float64)
    try:
        eager, compiled = (
            STEP_BUILDERS["bottleneck"](32, 1 / 16, 2, Runtime(CPU, torch.float64, compiles), {})["engine"]
            for compiles in (False, True)
        )
        for _ in range(2):  # the second step's terms depend on the first's gradients
            torch.testing.assert_close(compiled(), eager(), rtol=1e-8, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)
