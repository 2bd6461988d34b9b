"""Every launch configuration that the autotuner can select gives the reference's results, and compiles."""

from functools import partial
from unittest import mock

import pytest
import torch

from allaprima.kernels import adain, autotune, launch, spade, window_attention
from allaprima.kernels.attention import reference as attention_reference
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
}


def force_candidate(index):
    def select_config(name, key, candidates, run, device):
        hash(key)
        return candidates[min(index, len(candidates) - 1)]

    return mock.patch.object(autotune, "select_config", side_effect=select_config)


def make_inputs(shapes):
    tensors = [randn(*shape, dtype=torch.float16, seed=seed) for seed, shape in enumerate(shapes)]
    return [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x for x in tensors]


@pytest.mark.parametrize(("name", "index"), [(name, index) for name in CALLS for index in (1, 2)] + [("attention", 3)])
def test_candidate_matches_reference(name, index, monkeypatch):
    function, reference, shapes = CALLS[name]
    monkeypatch.setattr(launch, "MIN_TUNED_NUMEL", 0)
    with force_candidate(index) as select_config:
        assert_matches(function, reference, *make_inputs(shapes))
    assert select_config.call_count == 2  # forward and backward


def test_small_inputs_are_not_tuned():
    with force_candidate(1) as select_config:
        adain(*make_inputs([(1, 4, 4, 4), (1, 4), (1, 4)]), backend="triton")
    select_config.assert_not_called()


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
