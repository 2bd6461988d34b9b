"""Each operator's Triton backend behaves like its PyTorch backend beyond values and gradients, or raises an error."""

import itertools
from contextlib import suppress
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from allaprima import kernels
from allaprima.kernels import dispatch, which_backend
from allaprima.kernels.self_check import CASES
from tests.kernels.helpers import DEVICE, randn

DIFFERENTIABLE_CASES = {
    f"{operator}-{index}": case
    for operator, cases in CASES.items()
    for index, case in enumerate(cases)
    if case.is_differentiable
}
LAYOUTS = {
    "contiguous": lambda x: x.contiguous(),
    "channels_last": lambda x: x.clone(memory_format=torch.channels_last),
    "sliced_channels_last": lambda x: x.repeat(1, 2, 1, 1).contiguous(memory_format=torch.channels_last)[
        :, : x.shape[1]
    ],
    "transposed": lambda x: x.mT.contiguous().mT,
}

parametrize_cases = pytest.mark.parametrize("case", DIFFERENTIABLE_CASES.values(), ids=DIFFERENTIABLE_CASES)


def create_inputs(case):
    return case.make_inputs(torch.device(DEVICE), torch.float16)


def compute_first_output(case, backend, *inputs):
    return tree_leaves(case.function(**case.make_arguments(inputs), backend=backend))[0]


def compute_tangent(function, x, tangent):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))).tangent


@parametrize_cases
@pytest.mark.parametrize("transform", [compute_tangent, lambda f, x, t: torch.func.jvp(f, (x,), (t,))[1]])
def test_forward_mode_never_drops_a_tangent(case, transform, monkeypatch):
    x, *others = create_inputs(case)
    with pytest.raises(RuntimeError, match="forward-mode"):
        transform(lambda x: compute_first_output(case, "triton", x, *others), x, torch.ones_like(x))
    monkeypatch.setattr(dispatch, "get_triton_unsupported_reason", lambda *_: "")
    with forward_ad.dual_level():
        assert which_backend(case.function, **case.make_arguments([x, *others])).backend == "torch"

    x, *others = (x.double() for x in (x, *others))
    tangent = randn(*x.shape, dtype=torch.float64, seed=5)

    def function(x):
        return compute_first_output(case, "torch", x, *others)

    try:
        actual = transform(function, x, tangent)
    except (NotImplementedError, RuntimeError) as error:
        assert any(term in str(error) for term in ("forward-mode", "forward AD", "jvp", "setup_context"))
    else:
        expected = (function(x + 1e-7 * tangent) - function(x - 1e-7 * tangent)) / 2e-7
        assert (actual - expected).norm() <= 0.05 * expected.norm()  # float16 inputs can tie in a maximum


@parametrize_cases
def test_output_can_be_modified_in_place(case):
    def compute_gradient(multiply):
        x, *others = create_inputs(case)
        output = compute_first_output(case, "triton", x.requires_grad_(), *others)
        return torch.autograd.grad(multiply(output, 2), x, randn(*output.shape, dtype=output.dtype))[0]

    if case.function is kernels.window_attention:  # like SDPA, its backward pass reads the output
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            compute_gradient(torch.Tensor.mul_)
    else:
        torch.testing.assert_close(compute_gradient(torch.Tensor.mul_), compute_gradient(torch.mul))


def get_layouts(outputs):
    tensors = [x for x in tree_leaves(outputs) if x is not None]
    return [(x.dtype, [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]) for x in tensors]


def assert_layouts_equal(function, inputs):
    """Fake tensors give the Triton backend's layouts without a launch. `opcheck` compares them with the real ones."""
    for layouts in itertools.product(LAYOUTS, ["contiguous", "channels_last"]):
        arguments = [LAYOUTS[layouts[index > 0]](x) if x.ndim == 4 else x for index, x in enumerate(inputs)]
        expected = function(*arguments, backend="torch")
        with FakeTensorMode(allow_non_fake_inputs=True), suppress(dispatch.BackendUnavailableError):
            assert get_layouts(function(*arguments, backend="triton")) == get_layouts(expected), layouts


@parametrize_cases
def test_output_layouts_and_dtypes_are_equal(case):
    assert_layouts_equal(lambda *inputs, backend: compute_first_output(case, backend, *inputs), create_inputs(case))


@pytest.mark.parametrize("shape", [(2, 1, 4, 6), (2, 3, 4, 6), (2, 3, 1, 1), (1, 3, 1, 4)])
@pytest.mark.parametrize(("size", "resample"), [(1, None), (3, None), (3, "up"), (3, "down")])
def test_convolution_layouts_are_equal_for_one_channel_or_pixel(shape, size, resample):
    def convolve(x, weight, backend):
        return kernels.fused_conv2d(x, weight, resample=resample, return_skip=resample == "down", backend=backend)

    shape = (*shape[:2], *(max(length, 2) for length in shape[2:])) if resample == "down" else shape
    assert_layouts_equal(convolve, [randn(*shape), randn(4, shape[1], size, size)])


def test_tangent_layouts_are_equal():
    inputs = [randn(2, 3, 4, 6), randn(2, 3, 4, 6), randn(2), randn()]
    assert_layouts_equal(partial(kernels.leaky_relu_tangent, negative_slope=0.2), inputs)
