from functools import partial
from unittest import mock

import pytest
import torch

from allaprima.kernels import residual_mlp, which_backend
from allaprima.kernels.mlp import ops, reference
from tests.kernels.helpers import DEVICE, assert_compiles, assert_matches, randn

mlp = partial(residual_mlp, backend="triton")


def create_inputs(shape, hidden, dtype=torch.float16):
    channels = shape[-1]
    shapes = [shape, (channels,), (channels,), (hidden, channels), (hidden,), (channels, hidden), (channels,)]
    return [randn(*shape, dtype=dtype, seed=seed) / 2 for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize(("shape", "hidden"), [((3, 179, 5), 70), ((2, 3, 11, 128), 33), ((3,), 1)])
def test_matches_formula(shape, hidden):
    assert_matches(mlp, reference.residual_mlp, *create_inputs(shape, hidden))


def test_zero_eps_ignores_rows_past_the_last_token():
    assert_matches(partial(mlp, eps=0), partial(reference.residual_mlp, eps=0), *create_inputs((5, 8), 9))


@pytest.mark.gpu
@pytest.mark.parametrize("channels", [64, 128])
def test_model_sizes(channels):
    x, *parameters = create_inputs((4, 64, 64, channels), 512)
    assert_matches(mlp, reference.residual_mlp, x, *(p / 4 for p in parameters))


@pytest.mark.parametrize("index", range(7))
def test_gradient_of_single_strided_input(index):
    inputs = [x.repeat_interleave(2, -1)[..., ::2] for x in create_inputs((7, 6), 9)]

    def call(function, value):
        return function(*(value if i == index else x.to(value.dtype) for i, x in enumerate(inputs)))

    assert_matches(partial(call, mlp), partial(call, reference.residual_mlp), inputs[index])


def test_compiled_autocast_keeps_float32_gradients():
    inputs = [x.requires_grad_() for x in create_inputs((9, 8), 20, torch.float32)]
    with torch.autocast(DEVICE, torch.float16):
        y = torch.compile(mlp, fullgraph=True, backend="aot_eager")(*inputs)
        assert torch.equal(y, mlp(*inputs))  # the PyTorch backend would round differently
    assert y.dtype == torch.float32
    expected = torch.autograd.grad(reference.residual_mlp(*inputs).sum(), inputs)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), inputs), expected, atol=1e-2, rtol=1e-2)


def test_empty_batch_and_errors():
    x, *parameters = create_inputs((4, 8), 20)
    assert mlp(x[:0], *parameters).shape == (0, 8)
    with pytest.raises(ValueError, match="norm_weight must have shape"):
        mlp(x[:, :7], *parameters)
    with pytest.raises(RuntimeError, match="at most 128 channels"):
        which_backend(residual_mlp, *create_inputs((4, 129), 20), backend="triton")
    weight = parameters[2].float().requires_grad_()
    (gradient,) = torch.autograd.grad(mlp(x, *parameters[:2], weight, *parameters[3:]).sum(), weight, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivatives"):
        gradient.sum().backward()


def launch_all_tiles():
    with mock.patch.object(ops, "run_tuned", lambda name, args, tiles, run: list(map(run, tiles))[-1]):
        for shape, hidden in [((4096, 64), 512), ((4096, 128), 512), ((77, 12), 100)]:
            inputs = [x.cpu().requires_grad_() for x in create_inputs(shape, hidden, torch.float32)]
            with torch.autocast("cpu", torch.float16):
                y = mlp(*inputs)
            torch.autograd.grad(y, inputs, torch.empty_like(y))


@pytest.mark.slow
def test_kernels_compile_without_spills():
    assert assert_compiles(launch_all_tiles) == {"mlp_token_kernel", "mlp_weight_kernel"}
