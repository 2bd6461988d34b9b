"""Every launch configuration that the autotuner can select gives the reference's results, and compiles."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from allaprima.kernels import adain, autotune, contextual_loss, group_norm, residual_mlp, spade, window_attention
from allaprima.kernels.attention import reference as attention_reference
from allaprima.kernels.autotune import force_candidate
from allaprima.kernels.contextual import ops as contextual_ops
from allaprima.kernels.mlp import reference as mlp_reference
from allaprima.kernels.norm import reference as norm_reference
from allaprima.kernels.self_check import compute_output_and_gradients
from tests.kernels.helpers import assert_compiles, assert_matches, randn

CALLS = {
    "adain": (
        partial(adain, backend="triton"),
        partial(norm_reference.instance_norm_affine, offset=1.0, eps=1e-5, slope=1.0),
        [(1, 40, 35, 33), (1, 40), (1, 40)],
    ),
    "spade": (
        partial(spade, factor=8, upsample=2, backend="triton"),
        partial(norm_reference.spade_norm, norm="positional", eps=1e-5, slope=1.0, factor=8, upsample=2),
        [(1, 70, 4, 12), (1, 70, 5, 15), (1, 70, 5, 15)],
    ),
    "attention": (
        partial(window_attention, backend="triton"),
        attention_reference.window_attention,
        [(1, 12, 16, 1, 16)] * 3,
    ),
    "biased_attention": (
        lambda q, k, v, bias: window_attention(q, k, v, 8, bias=bias, shift=3, backend="triton"),
        lambda q, k, v, bias: attention_reference.window_attention(q, k, v, (8, 8), bias, (3, 3)),
        [*[(1, 8, 16, 1, 16)] * 3, (1, 64, 64)],
    ),
    "group_norm": (
        lambda x, weight, bias: group_norm(x, 5, weight, bias, silu=True, backend="triton"),
        lambda x, weight, bias: F.silu(F.group_norm(x, 5, weight, bias)),
        [(1, 40, 35, 33), (40,), (40,)],
    ),
} | {
    f"mlp_{c}": (
        partial(residual_mlp, backend="triton"),
        mlp_reference.residual_mlp,
        [(150, c), (c,), (c,), (40, c), (40,), (c, 40), (c,)],
    )
    for c in (48, 100)
}


def make_inputs(shapes, dtype=torch.float16):
    tensors = [randn(*shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]
    return [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in tensors]


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CALLS)
def test_every_candidate_matches_reference(name, dtype):
    function, reference, shapes = CALLS[name]
    with mock.patch.object(autotune, "select_config", wraps=autotune.select_config) as select_config:
        assert_matches(function, reference, *make_inputs(shapes, dtype))
    assert all(call.kwargs["is_small"] for call in select_config.call_args_list)
    candidate_count = max(len(call.args[2]) for call in select_config.call_args_list)
    assert candidate_count > 1
    for index in range(1, candidate_count):
        with force_candidate(index):
            assert_matches(function, reference, *make_inputs(shapes, dtype))


def test_contextual_block_sizes_give_equal_results(monkeypatch):
    """The GPU's block sizes are divided so that a small input has several blocks."""
    block_sizes = tuple(numel // 2**9 for numel in contextual_ops.BLOCK_NUMEL["gpu"])
    monkeypatch.setattr(contextual_ops, "BLOCK_NUMEL", dict.fromkeys(("cpu", "gpu"), block_sizes))
    x = randn(2, 8, 12, 12)
    y = randn(2, 8, 12, 12, seed=1) / 4 + x.flip(3)
    for index in range(len(block_sizes)):
        with force_candidate(index):
            assert_matches(
                *(partial(contextual_loss, bandwidth=0.5, backend=name) for name in ("triton", "torch")), x, y
            )


def launch_alternative_candidates():
    model_shapes = {
        "adain": [(1, 64, 256, 256), (1, 64), (1, 64)],
        "spade": [(1, 128, 64, 64), *[(1, 128, 80, 80)] * 2],
        "attention": [(4, 64, 64, 4, 32)] * 3,
    }
    for index in (1, 2, 3):
        for name, shapes in model_shapes.items():
            with force_candidate(index):
                compute_output_and_gradients(CALLS[name][0], [x.cpu() for x in make_inputs(shapes)])


@pytest.mark.slow
def test_candidates_compile_without_spills():
    assert assert_compiles(launch_alternative_candidates, (80, 90)) >= {"attention_forward", "spade_backward_kernel"}
