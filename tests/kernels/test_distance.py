from functools import partial

import pytest
import torch

from allaprima.kernels import mean_distance
from tests.kernels.helpers import assert_compiles, assert_matches, randn


@pytest.mark.parametrize("dtypes", [(torch.float32,) * 2, (torch.bfloat16,) * 2, (torch.float16, torch.float32)])
@pytest.mark.parametrize("squared", [False, True])
@pytest.mark.parametrize("shape", [(2, 5, 29, 31), (3, 1, 1, 1)])
def test_matches_formula(shape, squared, dtypes):
    # The ReLU creates ties, and the memory formats differ.
    a, b = (randn(*shape, dtype=dtype, seed=seed).relu() for seed, dtype in enumerate(dtypes))
    assert_matches(
        partial(mean_distance, squared=squared, backend="triton"),
        lambda a, b: (a - b).abs().pow(1 + squared).mean((1, 2, 3)),
        a.contiguous(memory_format=torch.channels_last),
        b,
    )


def test_compiled_gradient_of_strided_input():
    a, b = randn(2, 3, 4, 10).requires_grad_(), randn(2, 3, 4, 5, seed=1)
    compiled = torch.compile(partial(mean_distance, backend="triton"), fullgraph=True, backend="aot_eager")
    actual = torch.autograd.grad(compiled(a[..., ::2], b).sum(), a)
    torch.testing.assert_close(actual, torch.autograd.grad(2 * (a[..., ::2] - b).abs().mean(), a))


def test_empty_batch_and_errors():
    a = randn(2, 3, 4, 5).requires_grad_()
    assert mean_distance(a[:0], a[:0], backend="triton").shape == (0,)
    with pytest.raises(ValueError, match="b must have shape"):
        mean_distance(a, a[:1])
    distance = mean_distance(a, torch.zeros_like(a), squared=True, backend="triton")
    with pytest.raises(RuntimeError, match="second derivatives"):
        torch.autograd.grad(distance.sum(), a, create_graph=True)[0].sum().backward()


def launch_shapes():
    for shape, dtype, squared in [((4, 64, 512, 512), torch.float16, False), ((3, 3, 5, 7), torch.float32, True)]:
        a = torch.empty(shape, dtype=dtype, requires_grad=True)
        torch.autograd.grad(mean_distance(a, a.detach(), squared=squared, backend="triton").sum(), a)


@pytest.mark.slow
def test_kernels_compile_without_spills():
    assert assert_compiles(launch_shapes) == {"distance_kernel", "distance_gradient_kernel"}
