from itertools import product

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from allaprima.kernels import reflect_conv2d
from allaprima.kernels.conv import reference
from allaprima.kernels.library_conv import reflection
from tests.kernels.helpers import DEVICE
from tests.seeded import create_normal


@pytest.fixture(params=[0, 2**40], ids=["borders", "copy"], autouse=True)
def padding_path(request, monkeypatch):
    monkeypatch.setattr(reflection, "MIN_NUMEL_FOR_BORDER_CORRECTION", dict.fromkeys(("cpu", "cuda"), request.param))


def create_inputs(shape, memory_format=torch.contiguous_format, dtype=torch.float64):
    x, weight = create_normal("x", shape), create_normal("weight", (5, shape[1], 3, 3))
    x, weight = (t.contiguous(memory_format=memory_format) for t in (x, weight))
    return [t.to(DEVICE, dtype).requires_grad_() for t in (x, weight, create_normal("bias", (5,)))]


def compute_results(function, tensors):
    y = function(*tensors)
    leaves = [t for t in tensors if t.requires_grad]
    return y, *torch.autograd.grad(y, leaves, create_normal("grad", y.shape).to(y))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("shape", [(2, 3, 9, 7), (32, 4, 2, 2), (16, 1, 3, 2), (4, 2, 3, 16)])
def test_matches_padded_convolution(shape, memory_format):
    tensors = create_inputs(shape, memory_format)
    actual = compute_results(reflect_conv2d, tensors)
    torch.testing.assert_close(actual, compute_results(reference.reflect_conv2d, tensors), rtol=1e-12, atol=1e-12)
    if shape[1] > 1:
        assert actual[0].is_contiguous(memory_format=memory_format)


def test_any_subset_of_gradients_and_no_bias():
    for requires_grad in [*product([True, False], repeat=3), (True, True), (False, True)]:
        if any(requires_grad):
            tensors = [
                t.requires_grad_(flag) for t, flag in zip(create_inputs((2, 3, 9, 7)), requires_grad, strict=False)
            ]
            torch.testing.assert_close(
                compute_results(reflect_conv2d, tensors), compute_results(reference.reflect_conv2d, tensors)
            )


def test_sliced_input():
    x, weight, bias = create_inputs((2, 6, 9, 14), torch.channels_last)
    tensors = x[:, 1:4, :, ::2], weight[:, :3], bias
    torch.testing.assert_close(
        compute_results(reflect_conv2d, tensors), compute_results(reference.reflect_conv2d, tensors)
    )


def test_follows_autocast():
    tensors = create_inputs((2, 8, 12, 12), torch.channels_last, torch.float32)
    with torch.autocast(tensors[0].device.type, torch.float16):
        actual = compute_results(reflect_conv2d, tensors)
    assert [t.dtype for t in actual] == [torch.float16] + [torch.float32] * 3
    for a, b in zip(actual, compute_results(reference.reflect_conv2d, tensors), strict=True):
        assert (a - b).norm() < 2e-3 * b.norm()


def test_compiles_as_one_graph():
    tensors = create_inputs((2, 3, 9, 7), torch.channels_last)
    torch.compiler.reset()
    compiled = torch.compile(reflect_conv2d, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compute_results(compiled, tensors), compute_results(reference.reflect_conv2d, tensors))


def test_flops_are_counted():
    counts = []
    for function in (reflect_conv2d, reference.reflect_conv2d):
        with FlopCounterMode(display=False) as counter:
            compute_results(function, create_inputs((1, 2, 32, 32)))
        counts.append(counter.get_total_flops())
    assert counts[1] <= counts[0] < 1.05 * counts[1]


@pytest.mark.parametrize(
    "shapes", [((1, 3, 1, 8), (4, 3, 3, 3)), ((1, 3, 8, 8), (4, 3, 5, 5)), ((3, 8, 8), (4, 3, 3, 3))]
)
def test_invalid_shapes_raise_value_error(shapes):
    with pytest.raises(ValueError, match=r"reflect_conv2d: (x|weight) must"):
        reflect_conv2d(*map(torch.zeros, shapes))


def test_second_derivatives_equal_the_formula():
    assert torch.autograd.gradgradcheck(
        reflect_conv2d, [x.detach().requires_grad_() for x in create_inputs((2, 2, 5, 6))]
    )
