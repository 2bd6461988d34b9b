"""Window attention, partitioning included, against SDPA and, on a GPU, xformers and FlexAttention."""

import math
from functools import partial
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention

from allaprima.kernels import window_attention
from allaprima.kernels.attention import reference
from allaprima.kernels.attention.reference import create_shift_mask, merge_windows, partition_windows
from bench.harness import ON_GPU
from bench.operators import BATCH_SIZE, MODES, create_calls, format_shape, randn

BASELINES = ["sdpa"] + ["flex"] * ON_GPU + ["xformers"] * (ON_GPU and find_spec("xformers") is not None)


def attend_in_windows(attention, qkv, window):
    q, k, v = (partition_windows(x, window).transpose(1, 2) for x in qkv.unbind(3))
    return merge_windows(attention(q, k, v).transpose(1, 2), window, qkv[:, :, :, 0])


@pytest.mark.parametrize("contender", ["engine", *BASELINES])
@pytest.mark.parametrize("mode", [*MODES[:2], pytest.param("compiled-both", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "case",  # (grid size, window size, head size)
    [(64, 64, 32), (64, 32, 16), (64, 8, 16), pytest.param((28, 7, 32), marks=pytest.mark.slow)],
    ids=format_shape,
)
def test_window_attention(run_benchmark, case, mode, contender):
    grid_size, window, shape = case[0], (case[1], case[1]), (BATCH_SIZE, case[0], case[0], 3, 4, case[2])

    def build_calls():
        functions = {
            "engine": lambda qkv: window_attention(*qkv.unbind(3), window),
            "sdpa": partial(attend_in_windows, F.scaled_dot_product_attention, window=window),
            "flex": partial(attend_in_windows, torch.compile(flex_attention, dynamic=False), window=window),
            "xformers": lambda qkv: window_attention(*qkv.unbind(3), window, backend="xformers"),
        }
        return create_calls(mode, {name: functions[name] for name in ("engine", *BASELINES)}, [randn(*shape)])

    flops = math.prod(shape) // 3 * math.prod(window) * (14 if mode.endswith("both") else 4)
    run_benchmark(
        f"window_attention-{grid_size}-window{case[1]}-head{case[2]}-{mode}", contender, build_calls, flops=flops
    )


def attend_in_shifted_windows(qkv, bias, window, shift):
    mask = (bias + create_shift_mask(qkv, window, shift)).repeat(len(qkv), 1, 1, 1)
    attention = partial(F.scaled_dot_product_attention, attn_mask=mask)
    return attend_in_windows(attention, qkv.roll((-shift[0], -shift[1]), (1, 2)), window).roll(shift, (1, 2))


@pytest.mark.parametrize("contender", ["engine", "sdpa", "formula"])
@pytest.mark.parametrize("mode", [*MODES[:2], pytest.param("compiled-both", marks=pytest.mark.slow)])
def test_shifted_window_attention(run_benchmark, mode, contender):
    """The first stage of Swin-T, with the gradient of its bias."""
    shape, window, shift = (64 if ON_GPU else 2, 56, 56, 3, 3, 32), (7, 7), (3, 3)

    def build_calls():
        functions = {
            "engine": lambda qkv, bias: window_attention(*qkv.unbind(3), window, bias=bias, shift=shift),
            "sdpa": partial(attend_in_shifted_windows, window=window, shift=shift),
            "formula": lambda qkv, bias: reference.window_attention(*qkv.unbind(3), window, bias, shift),
        }
        return create_calls(mode, functions, [randn(*shape), randn(3, 49, 49)])

    flops = math.prod(shape) // 3 * 49 * (14 if mode.endswith("both") else 4)
    run_benchmark(f"window_attention-56-shifted7-head32-{mode}", contender, build_calls, flops=flops)
