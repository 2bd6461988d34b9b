"""`spade_modulation` on every path, against convolutions of the upsampled condition."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from allaprima.kernels import SpadeBranch, dispatch, spade_modulation, which_backend
from allaprima.kernels.norm.reference import expand_reduced_grid
from allaprima.kernels.self_check import compute_output_and_gradients
from tests.kernels.helpers import assert_compiles, assert_matches, randn

WEIGHT_SHAPES = [(6, 3, 3, 3), (6,), (4, 6, 3, 3), (4,), (4, 6, 3, 3), (4,)]
PADDING_MODES = pytest.mark.parametrize("padding_mode", ["zeros", "reflect"])


def make_inputs(size=(2, 3), dtype=torch.float32, batch=2):
    return [randn(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate([(batch, 3, *size), *WEIGHT_SHAPES])]


def compute_reference(condition, *weights, factor, padding_mode="reflect", branch_count=1):
    def conv(x, weight, bias):
        return F.conv2d(F.pad(x, (1, 1, 1, 1), "reflect" if padding_mode == "reflect" else "constant"), weight, bias)

    hidden = conv(condition.repeat_interleave(factor, 2).repeat_interleave(factor, 3), *weights[:2]).relu()
    return torch.cat([conv(hidden, *weights[2:4]), *[conv(hidden, *weights[4:])] * branch_count], 1)


def run_operator(condition, *weights, factor, padding_mode="reflect", branch_count=1, backend="triton"):
    """The optional second branch has no beta."""
    branches = [SpadeBranch(*weights), SpadeBranch(*weights[:2], *weights[4:])][:branch_count]
    pairs = spade_modulation(condition, branches, factor=factor, padding_mode=padding_mode, backend=backend)
    return expand_reduced_grid(torch.cat([x for pair in pairs for x in pair if x is not None], 1), factor)


def assert_matches_reference(inputs, **options):
    assert_matches(partial(run_operator, **options), partial(compute_reference, **options), *inputs)


@PADDING_MODES
@pytest.mark.parametrize("summed_taps", [False, True])
@pytest.mark.parametrize("size", [(3, 4), (1, 1)])
@pytest.mark.parametrize("factor", [2, 3, 4, 5, 8, 11])
def test_torch_backend_is_exact_in_float64(factor, size, summed_taps, padding_mode, request):
    if summed_taps:
        request.getfixturevalue("large_map_paths")
    options, inputs = (
        {"factor": factor, "padding_mode": padding_mode, "branch_count": 2},
        make_inputs(size, torch.float64),
    )
    actual = compute_output_and_gradients(partial(run_operator, backend="torch", **options), inputs)
    torch.testing.assert_close(actual, compute_output_and_gradients(partial(compute_reference, **options), inputs))


@PADDING_MODES
@pytest.mark.parametrize(("factor", "size"), [(2, (3, 4)), (3, (1, 2)), (4, (3, 1)), (5, (1, 1)), (8, (3, 4))])
def test_triton_outputs_and_gradients(factor, size, padding_mode):
    assert_matches_reference(
        make_inputs(size), factor=factor, padding_mode=padding_mode, branch_count=1 + (factor == 4)
    )


def test_triton_with_several_ragged_tiles():
    shapes = [(1, 3, 1, 5), (131, 3, 3, 3), (131,), *[(2, 131, 3, 3), (2,)] * 2]
    assert_matches_reference([randn(*shape, seed=seed) for seed, shape in enumerate(shapes)], factor=2)


def test_triton_under_autocast_with_float32_weights():
    inputs = make_inputs()
    inputs[:3] = inputs[0].round(), inputs[1].round(), inputs[2].round() + 0.5  # no rounding changes the ReLU's mask
    autocast = torch.autocast(inputs[0].device.type, torch.float16)
    actual = compute_output_and_gradients(autocast(partial(run_operator, factor=8)), inputs)
    expected = compute_output_and_gradients(partial(compute_reference, factor=8), [x.double() for x in inputs])
    assert [x.dtype for x in actual] == [torch.float16] + [torch.float32] * len(inputs)
    for a, b in zip(actual, expected, strict=True):
        assert (a - b).norm() <= 2 * torch.finfo(torch.float16).eps * b.norm()


def test_triton_gradient_penalty():
    def differentiate_penalty(function, inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        gradients = torch.autograd.grad(function(*leaves, factor=4).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in gradients), leaves)

    inputs = make_inputs((2, 2))
    expected = differentiate_penalty(compute_reference, [x.double() for x in inputs])
    for a, b in zip(differentiate_penalty(run_operator, inputs), expected, strict=True):
        assert (a - b).norm() <= 1e-5 * b.norm()


@pytest.mark.parametrize("index", [0, 3])
def test_triton_with_one_differentiable_input(index):
    inputs = make_inputs((1, 2))

    def call(function, leaf):
        return function(*(leaf if i == index else x.to(leaf) for i, x in enumerate(inputs)), factor=5)

    assert_matches(partial(call, run_operator), partial(call, compute_reference), inputs[index])


def test_triton_with_an_empty_batch():
    output, *gradients = compute_output_and_gradients(partial(run_operator, factor=4), make_inputs(batch=0))
    assert output.shape == (0, 8, 8, 12) and not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_triton_compiles_as_one_graph(compiler):
    compiled = torch.compile(lambda *inputs: run_operator(*inputs, factor=8), fullgraph=True, backend=compiler)
    assert_matches(compiled, partial(compute_reference, factor=8), *make_inputs((2, 2)))


def test_packed_output_is_gamma_then_beta():
    condition, *weights = make_inputs()
    ((gamma, beta),) = spade_modulation(condition, [SpadeBranch(*weights)], factor=4)
    ((packed, missing),) = spade_modulation(condition, [SpadeBranch(*weights)], factor=4, packed=True)
    assert missing is None and torch.equal(packed, torch.cat([gamma, beta], 1))


def test_auto_selects_triton_only_for_large_conditions(monkeypatch):
    monkeypatch.setattr(dispatch, "get_triton_unsupported_reason", lambda *_: "")
    for size, expected in ((4, "torch"), (2048, "triton")):
        condition, *weights = make_inputs((1, 1))
        condition = condition.expand(2, 3, size, size)
        assert which_backend(spade_modulation, condition, [SpadeBranch(*weights)], factor=8).backend == expected


def test_factor_1_has_no_triton_backend():
    condition, *weights = make_inputs()
    with pytest.raises(RuntimeError, match="at factor 1"):
        which_backend(spade_modulation, condition, [SpadeBranch(*weights)], backend="triton")


def test_invalid_weight_is_named_in_error():
    condition, *weights = make_inputs()
    branch = SpadeBranch(*weights)
    with pytest.raises(ValueError, match=r"branches\[1\]\.gamma_weight"):
        spade_modulation(condition, [branch, branch._replace(gamma_weight=randn(4, 5, 3, 3))], factor=8)


def launch(factor, dtype, channels=72, hidden=128, output=128, padding_mode="reflect"):
    shapes = [(hidden, channels, 3, 3), (hidden,), (output, hidden, 3, 3), (output,)]
    weights = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    condition = torch.zeros(1, channels, 16, 16, dtype=dtype, requires_grad=True)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        ((y, _),) = spade_modulation(
            condition, [SpadeBranch(*weights)], factor=factor, padding_mode=padding_mode, backend="triton"
        )
    torch.autograd.grad(y, [condition, *weights], torch.empty_like(y))


def launch_model_shapes():
    launch(8, torch.float16)


def launch_other_shapes():
    launch(2, torch.bfloat16)
    launch(4, torch.bfloat16)
    launch(8, torch.float32, channels=3, hidden=67, output=1, padding_mode="zeros")
    launch(8, torch.float32)


@pytest.mark.slow
@pytest.mark.parametrize("launches", [launch_model_shapes, launch_other_shapes])
def test_kernel_compiles_without_spills(launches):
    assert assert_compiles(launches) == {"cell_transform_kernel"}


@pytest.mark.gpu
@pytest.mark.parametrize("factor", [2, 4, 8])
def test_model_sizes(factor):
    shapes = [(2, 67, 64, 64), (128, 67, 3, 3), (128,), *[(64, 128, 3, 3), (64,)] * 2]
    inputs = [randn(*shape, dtype=torch.float16, seed=seed) / 8 for seed, shape in enumerate(shapes)]
    assert_matches_reference(inputs, factor=factor, branch_count=2)
