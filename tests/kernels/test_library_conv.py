"""The CPU's convolution algorithms against PyTorch's functions in float64."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import AotEagerAndRecordGraphs

from allaprima import kernels
from allaprima.kernels.conv import reference
from allaprima.kernels.library_conv import functional, windows, winograd
from tests.kernels.helpers import assert_matches
from tests.seeded import create_normal

OPERATORS_AND_REFERENCES = {
    "zeros": (partial(kernels.fused_conv2d, backend="torch"), partial(F.conv2d, padding=1)),
    "reflect": (kernels.reflect_conv2d, reference.reflect_conv2d),
    "stride": (partial(kernels.fused_conv2d, stride=2, backend="torch"), partial(F.conv2d, stride=2, padding=1)),
    "down": (kernels.conv2d_avgpool, reference.conv2d_avgpool),
    "up": (kernels.upsample_conv2d, reference.upsample_conv2d),
}


@pytest.fixture(autouse=True)
def lower_thresholds(monkeypatch):
    for name in [name for name in vars(functional) if name.startswith("MIN_")]:
        monkeypatch.setattr(functional, name, 1)
    monkeypatch.setattr(functional, "STRIP_HEIGHT", 4)
    monkeypatch.setattr(windows, "CHUNK_NUMEL", 2000)
    monkeypatch.setattr(winograd, "CHUNK_WINDOW_COUNT", 4)


def create_inputs(batch_size, height, width):
    x = create_normal("x", (batch_size, 8, height, width)).contiguous(memory_format=torch.channels_last)
    return x.float(), create_normal("weight", (5, 8, 3, 3)).float(), create_normal("bias", (5,)).float()


def spy_on(module, name):
    return mock.patch.object(module, name, wraps=getattr(module, name))


@pytest.mark.parametrize("name", OPERATORS_AND_REFERENCES)
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 4, 3), (2, 13, 10), (2, 5, 420)])
def test_float32_values_and_gradients_equal_the_formula(large_map_paths, name, shape):
    module = winograd if name in ("zeros", "reflect") else windows
    with spy_on(module, "compute_weight_gradient") as weight_gradient, spy_on(winograd, "convolve") as convolve:
        assert_matches(*OPERATORS_AND_REFERENCES[name], *create_inputs(*shape))
    assert (weight_gradient.call_count, convolve.call_count) == (1, 2 * (module is winograd))


@pytest.mark.parametrize("name", OPERATORS_AND_REFERENCES)
def test_second_derivatives_and_transforms_equal_the_formula(name):
    def differentiate(function, dtype):
        inputs = tuple(x.to(dtype).requires_grad_() for x in create_inputs(2, 6, 7))
        gradients = torch.autograd.grad(function(*inputs).mul_(2).square().sum(), inputs, create_graph=True)
        second = torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), inputs)
        functional_grad = torch.func.grad(lambda weight: function(inputs[0], weight, inputs[2]).square().sum())
        return *second, torch.func.jvp(function, inputs, inputs)[1], functional_grad(inputs[1])

    actual, expected = map(differentiate, OPERATORS_AND_REFERENCES[name], (torch.float32, torch.float64))
    for a, b in zip(actual, expected, strict=True):
        assert (a - b).norm() <= 1e-5 * b.norm()


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_compiled_inference_uses_winograd_and_an_export_does_not(needs_gradient):
    class Layer(torch.nn.Module):
        def forward(self, *inputs):
            return kernels.fused_conv2d(*inputs, backend="torch")

    inputs = tuple(x.requires_grad_(needs_gradient) for x in create_inputs(2, 6, 7))
    backend = AotEagerAndRecordGraphs()
    output = torch.compile(Layer(), fullgraph=True, backend=backend)(*inputs)
    torch.testing.assert_close(output, F.conv2d(*inputs, padding=1), rtol=1e-4, atol=1e-4)
    assert ("winograd" in backend.graphs[0].code) != needs_gradient
    assert "allaprima" not in torch.export.export(Layer(), inputs).graph_module.code


def test_vmap_equals_a_loop():
    x, weight, _ = create_inputs(2, 6, 7)
    function = partial(kernels.fused_conv2d, weight=weight, padding_mode="reflect")
    torch.testing.assert_close(torch.vmap(function)(x[:, None])[:, 0], function(x), rtol=1e-4, atol=1e-4)


def test_reduced_precision_products_are_not_transformed(monkeypatch):
    with spy_on(winograd, "convolve") as convolve:
        with torch.autocast("cpu"):
            assert functional.conv2d(*create_inputs(1, 8, 8)).dtype == torch.bfloat16
        monkeypatch.setattr(torch.backends.mkldnn, "matmul", mock.Mock(fp32_precision="bf16"))
        functional.conv2d(*create_inputs(1, 8, 8))
    assert not convolve.called


@pytest.mark.parametrize("name", ["zeros", "reflect"])
@pytest.mark.parametrize("height", [3, 4, 5, 12, 14])
def test_16_bit_strips_sum_to_the_full_gradient(large_map_paths, name, height):
    with spy_on(torch.nn.grad, "conv2d_weight") as weight_gradient:
        assert_matches(*OPERATORS_AND_REFERENCES[name], *(x.bfloat16() for x in create_inputs(2, height, 700)))
    assert weight_gradient.call_count == 2 * -(-height // 4)
