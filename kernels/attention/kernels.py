"""Triton kernels of window attention, and their launches.

A program processes one tile of tokens of one head of one window, and addresses them in the grid by their strides, so
windows are never copied. Scores stay in registers, in base 2. The backward pass uses no atomics and is deterministic.

`tile_kernels` describes `geometry` and the layout of `Bias`, which may be `None`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from .. import dispatch
from ..launch import cdiv, launch_kernel, next_power_of_2
from .tile_kernels import (
    LOG2_E,
    add_bias,
    get_program_tokens,
    get_stats_offset,
    get_window_origin,
    load_tile,
    pad_bias,
    store_bias_tile,
    store_tile,
)

FLOAT32_MIN = tl.constexpr(torch.finfo(torch.float32).min)
TARGET_PROGRAM_COUNT = 1024  # of the kernels that sum the bias's gradient; each program stores one float32 tile
MIN_WINDOWS_PER_SPLIT = 4


@triton.jit
def _dot(a: T, b: T) -> T:
    """Multiply in the precision of `b`, accumulating in float32. The default, plain TF32, keeps only ten bits."""
    return tl.dot(a.to(b.dtype), b, input_precision="tf32x3")


@triton.jit
def attention_forward(
    Q: T, K: T, V: T, Out: T, LSE: T, Bias: T, q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple,
    out_strides: tl.tuple, geometry: tl.tuple, scale: T, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr, NEEDS_MASK: tl.constexpr, USE_INT64: tl.constexpr,
) -> None:  # fmt: skip
    origin, queries, stats_offset = get_program_tokens(geometry, BLOCK_M)
    token_count = geometry[2] * geometry[3]
    q = load_tile(Q, q_strides, origin, queries, geometry, BLOCK_D, USE_INT64)
    row_max = tl.full((BLOCK_M,), FLOAT32_MIN, tl.float32)  # finite, because a bias of −∞ can mask a whole tile
    row_sum = tl.zeros((BLOCK_M,), tl.float32)
    out = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for start in range(0, token_count, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        scores = _dot(q, tl.trans(load_tile(K, k_strides, origin, keys, geometry, BLOCK_D, USE_INT64)))
        # Small heads are bound by the work per score. Scaling after the maximum leaves one FMA and one exponential.
        factor = scale * LOG2_E
        if Bias is not None or geometry[6] + geometry[7] > 0:
            scores = add_bias(scores * factor, Bias, origin, queries[:, None], keys[None, :], geometry)
            factor = 1.0
        if NEEDS_MASK:
            scores = tl.where((keys < token_count)[None, :], scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * factor)
        weights = tl.exp2(scores * factor - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        out = out * rescale[:, None] + _dot(
            weights, load_tile(V, v_strides, origin, keys, geometry, BLOCK_D, USE_INT64)
        )
        row_max = new_max
    store_tile(Out, out_strides, origin, queries, geometry, out * (1 / row_sum)[:, None], BLOCK_D, USE_INT64)
    if LSE is not None:
        tl.store(LSE + stats_offset + queries, row_max + tl.log2(row_sum), queries < token_count)


@triton.jit
def _differentiate_window(
    pointers: tl.tuple, strides: tl.tuple, Bias: T, origin: tl.tuple, tokens: T, geometry: tl.tuple, scale: T,
    BLOCK_D: tl.constexpr, NEEDS_MASK: tl.constexpr, USE_INT64: tl.constexpr,
) -> T:  # fmt: skip
    """Store the gradients of q, k and v of a window that fits one tile, and return the gradient of its logits."""
    Q, K, V, Grad, GradQ, GradK, GradV = pointers
    q = load_tile(Q, strides[0], origin, tokens, geometry, BLOCK_D, USE_INT64)
    k = load_tile(K, strides[1], origin, tokens, geometry, BLOCK_D, USE_INT64)
    scores = _dot(q, tl.trans(k)) * (scale * LOG2_E)
    scores = add_bias(scores, Bias, origin, tokens[:, None], tokens[None, :], geometry)
    if NEEDS_MASK:
        scores = tl.where((tokens < geometry[2] * geometry[3])[None, :], scores, -float("inf"))
    weights = tl.exp2(scores - tl.max(scores, 1)[:, None])
    weights *= (1 / tl.sum(weights, 1))[:, None]
    grad = load_tile(Grad, strides[3], origin, tokens, geometry, BLOCK_D, USE_INT64)
    store_tile(
        GradV, strides[4], origin, tokens, geometry, _dot(tl.trans(weights.to(q.dtype)), grad), BLOCK_D, USE_INT64
    )
    grad_weights = _dot(grad, tl.trans(load_tile(V, strides[2], origin, tokens, geometry, BLOCK_D, USE_INT64)))
    grad_logits = weights * (grad_weights - tl.sum(weights * grad_weights, 1)[:, None])
    grad_scores = grad_logits.to(q.dtype)
    store_tile(GradQ, strides[4], origin, tokens, geometry, _dot(grad_scores, k) * scale, BLOCK_D, USE_INT64)
    store_tile(GradK, strides[4], origin, tokens, geometry, _dot(tl.trans(grad_scores), q) * scale, BLOCK_D, USE_INT64)
    return grad_logits


@triton.jit
def attention_backward_single_tile(
    Q: T, K: T, V: T, Grad: T, GradQ: T, GradK: T, GradV: T, Bias: T, GradBias: T, window_count: T, split_size: T,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple, grad_strides: tl.tuple, out_strides: tl.tuple,
    geometry: tl.tuple, scale: T, BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr, NEEDS_MASK: tl.constexpr,
    USE_INT64: tl.constexpr,
) -> None:  # fmt: skip
    """Compute all gradients of windows that fit one tile. It is memory-bound, so each input is read once.

    With `GradBias`, a program processes a split of `split_size` windows, and stores its share of the bias's gradient.
    """
    pointers = (Q, K, V, Grad, GradQ, GradK, GradV)
    if GradBias is None:
        origin, tokens, _ = get_program_tokens(geometry, BLOCK_M)
        _differentiate_window(
            pointers, (q_strides, k_strides, v_strides, grad_strides, out_strides), Bias, origin, tokens, geometry,
            scale, BLOCK_D, NEEDS_MASK, USE_INT64,
        )  # fmt: skip
    else:
        head, split, tokens = tl.program_id(0) % geometry[4], tl.program_id(0) // geometry[4], tl.arange(0, BLOCK_M)
        grad_bias = tl.zeros((BLOCK_M, BLOCK_M), tl.float32)
        for window in range(split * split_size, tl.minimum((split + 1) * split_size, window_count)):
            grad_bias += _differentiate_window(
                pointers, (q_strides, k_strides, v_strides, grad_strides, out_strides), Bias,
                get_window_origin(window, head, geometry), tokens, geometry, scale, BLOCK_D, NEEDS_MASK, USE_INT64,
            )  # fmt: skip
        store_bias_tile(GradBias, split * geometry[4] + head, tokens, tokens, geometry, grad_bias)


@triton.jit
def attention_backward_queries(
    Q: T, K: T, V: T, Grad: T, Out: T, LSE: T, Delta: T, GradQ: T, Bias: T, q_strides: tl.tuple,
    k_strides: tl.tuple, v_strides: tl.tuple, grad_strides: tl.tuple, out_strides: tl.tuple, geometry: tl.tuple,
    scale: T, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, NEEDS_MASK: tl.constexpr,
    USE_INT64: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the gradient of q, and each query's `Delta` = grad · out for `attention_backward_keys`."""
    origin, queries, stats_offset = get_program_tokens(geometry, BLOCK_M)
    token_count = geometry[2] * geometry[3]
    q = load_tile(Q, q_strides, origin, queries, geometry, BLOCK_D, USE_INT64)
    grad = load_tile(Grad, grad_strides, origin, queries, geometry, BLOCK_D, USE_INT64)
    out = load_tile(Out, out_strides, origin, queries, geometry, BLOCK_D, USE_INT64)
    delta = tl.sum(grad.to(tl.float32) * out.to(tl.float32), 1)
    tl.store(Delta + stats_offset + queries, delta, queries < token_count)
    lse = tl.load(LSE + stats_offset + queries, queries < token_count, other=0.0)
    grad_q = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for start in range(0, token_count, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        k = load_tile(K, k_strides, origin, keys, geometry, BLOCK_D, USE_INT64)
        v = load_tile(V, v_strides, origin, keys, geometry, BLOCK_D, USE_INT64)
        logits = _dot(q, tl.trans(k)) * (scale * LOG2_E)
        logits = add_bias(logits, Bias, origin, queries[:, None], keys[None, :], geometry) - lse[:, None]
        if NEEDS_MASK:
            logits = tl.where((keys < token_count)[None, :], logits, -float("inf"))
        grad_q += _dot(tl.exp2(logits) * (_dot(grad, tl.trans(v)) - delta[:, None]), k)
    store_tile(GradQ, out_strides, origin, queries, geometry, grad_q * scale, BLOCK_D, USE_INT64)


@triton.jit
def attention_backward_keys(
    Q: T, K: T, V: T, Grad: T, LSE: T, Delta: T, GradK: T, GradV: T, Bias: T, q_strides: tl.tuple,
    k_strides: tl.tuple, v_strides: tl.tuple, grad_strides: tl.tuple, out_strides: tl.tuple, geometry: tl.tuple,
    scale: T, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, NEEDS_MASK: tl.constexpr,
    USE_INT64: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the gradients of k and v. Scores are transposed, so that no product needs a transposed accumulator."""
    origin, keys, stats_offset = get_program_tokens(geometry, BLOCK_M)
    token_count = geometry[2] * geometry[3]
    k = load_tile(K, k_strides, origin, keys, geometry, BLOCK_D, USE_INT64)
    v = load_tile(V, v_strides, origin, keys, geometry, BLOCK_D, USE_INT64)
    grad_k = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    grad_v = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
    for start in range(0, token_count, BLOCK_N):
        queries = start + tl.arange(0, BLOCK_N)
        q = load_tile(Q, q_strides, origin, queries, geometry, BLOCK_D, USE_INT64)
        grad = load_tile(Grad, grad_strides, origin, queries, geometry, BLOCK_D, USE_INT64)
        lse = tl.load(LSE + stats_offset + queries, queries < token_count, other=0.0)
        delta = tl.load(Delta + stats_offset + queries, queries < token_count, other=0.0)
        logits = _dot(k, tl.trans(q)) * (scale * LOG2_E)
        logits = add_bias(logits, Bias, origin, queries[None, :], keys[:, None], geometry) - lse[None, :]
        if NEEDS_MASK:
            logits = tl.where((keys < token_count)[:, None], logits, -float("inf"))
        weights = tl.exp2(logits)
        grad_v += _dot(weights, grad)
        grad_k += _dot(weights * (_dot(v, tl.trans(grad)) - delta[None, :]), q)
    store_tile(GradK, out_strides, origin, keys, geometry, grad_k * scale, BLOCK_D, USE_INT64)
    store_tile(GradV, out_strides, origin, keys, geometry, grad_v, BLOCK_D, USE_INT64)


@triton.jit
def attention_backward_bias(
    Q: T, K: T, V: T, Grad: T, LSE: T, Delta: T, Bias: T, GradBias: T, window_count: T, split_size: T,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple, grad_strides: tl.tuple, out_strides: tl.tuple,
    geometry: tl.tuple, scale: T, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    NEEDS_MASK: tl.constexpr, USE_INT64: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one tile of the bias's gradient, summed over a split of `split_size` windows."""
    token_count, heads, program = geometry[2] * geometry[3], geometry[4], tl.program_id(0)
    key_tiles, query_tiles = (token_count + BLOCK_N - 1) // BLOCK_N, (token_count + BLOCK_M - 1) // BLOCK_M
    head, split = program % heads, program // heads // key_tiles // query_tiles
    keys = program // heads % key_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    queries = program // heads // key_tiles % query_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    grad_bias = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for window in range(split * split_size, tl.minimum((split + 1) * split_size, window_count)):
        origin, stats_offset = get_window_origin(window, head, geometry), get_stats_offset(window, head, geometry)
        q = load_tile(Q, q_strides, origin, queries, geometry, BLOCK_D, USE_INT64)
        k = load_tile(K, k_strides, origin, keys, geometry, BLOCK_D, USE_INT64)
        lse = tl.load(LSE + stats_offset + queries, queries < token_count, other=0.0)
        logits = _dot(q, tl.trans(k)) * (scale * LOG2_E)
        logits = add_bias(logits, Bias, origin, queries[:, None], keys[None, :], geometry) - lse[:, None]
        if NEEDS_MASK:
            logits = tl.where((keys < token_count)[None, :], logits, -float("inf"))
        grad = load_tile(Grad, grad_strides, origin, queries, geometry, BLOCK_D, USE_INT64)
        v = load_tile(V, v_strides, origin, keys, geometry, BLOCK_D, USE_INT64)
        delta = tl.load(Delta + stats_offset + queries, queries < token_count, other=0.0)
        grad_bias += tl.exp2(logits) * (_dot(grad, tl.trans(v)) - delta[:, None])
    store_bias_tile(GradBias, split * heads + head, queries, keys, geometry, grad_bias)


def get_tile_config(
    token_count: int, dim: int, itemsize: int, capability: int, backward: bool = False
) -> dict[str, int]:
    """Return the launch configuration with the largest tiles that spill no registers."""
    block_d = max(16, next_power_of_2(dim))  # the minimum for `tl.dot`
    if capability < 80:  # without tensor cores, each thread holds whole rows of both operands
        block_m, block_n, warps = 16, 16, 8
    elif itemsize == 4:  # tf32x3 computes three products of split operands
        block_m, block_n, warps = (64, 32, 4) if block_d <= 32 else (16, 16, 4)
        if backward and block_d == 32 and token_count % block_n:  # masks need registers too
            block_n = 16
    elif block_d <= 32:
        block_m, block_n, warps = (64, 64, 4) if backward else (128, 64, 4)
    else:
        block_m, block_n, warps = 64, 32, 4 if block_d == 64 else 8
    padded_tokens = max(16, next_power_of_2(token_count))
    if padded_tokens < block_m and block_d <= 32:
        warps = padded_tokens // 16
    blocks = {"BLOCK_M": min(block_m, padded_tokens), "BLOCK_N": min(block_n, padded_tokens), "BLOCK_D": block_d}
    return blocks | {"num_warps": warps, "num_stages": 3 if itemsize == 2 and block_d <= 32 else 2}


def get_candidate_configs(q: Tensor, token_count: int, backward: bool, is_biased: bool) -> list[dict[str, int]]:
    """Return the default configuration and the alternatives to time, if the best one depends on the GPU."""
    capability = dispatch.get_compute_capability(q.device)
    default = get_tile_config(token_count, q.shape[-1], q.element_size(), capability, backward)
    if is_biased and token_count > default["BLOCK_N"]:  # the bias's tile needs registers too
        return [default | {"BLOCK_M": min(default["BLOCK_M"], 64), "BLOCK_N": min(default["BLOCK_N"], 32)}]
    if is_biased and backward and default["BLOCK_M"] == 64:
        # The bias and its gradient stay in registers, which leaves too few to prefetch the next window on sm_80.
        return [default | {"num_stages": 1}, default | {"num_stages": 2, "num_warps": 8 if capability < 90 else 4}]
    if capability < 80 or q.element_size() != 2 or default["BLOCK_D"] > 32 or token_count <= 128:
        return [default]
    alternatives = [(128, 32, 4)] if backward else [(64, 64, 4), (128, 128, 8)]  # each with another tile per warp
    return [default] + [default | {"BLOCK_M": m, "BLOCK_N": n, "num_warps": warps} for m, n, warps in alternatives]


def _plan_launch(
    tensors: list[Tensor], h: int, w: int, shift: tuple[int, int], config: dict[str, int]
) -> tuple[tuple[int], list[Any], dict[str, int]]:
    """Return the grid, the arguments after the pointers, and the full configuration. The last tensor is an output."""
    (n, height, width, heads, dim), config = tensors[0].shape, dict(config)
    config["NEEDS_MASK"] = h * w % config["BLOCK_N"] != 0
    rows, columns = (height, width) if any(shift) else (h, w)  # a shifted window wraps around the grid
    config["USE_INT64"] = any(rows * x.stride(1) + columns * x.stride(2) + dim * x.stride(4) >= 2**31 for x in tensors)
    # A constant window size turns divisions of token indices into shifts and removes masks that are always true.
    geometry = (height // h, width // w, *map(tl.constexpr, (h, w, heads, dim, *shift)))
    grid = (n * (height // h) * (width // w) * heads * cdiv(h * w, config["BLOCK_M"]),)
    return grid, [*(x.stride() for x in tensors), geometry, dim**-0.5], config


def launch_forward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, h: int, w: int, config: dict[str, int],
    bias: Tensor | None, shift: tuple[int, int],
) -> None:  # fmt: skip
    grid, args, config = _plan_launch([q, k, v, out], h, w, shift, config)
    launch_kernel(attention_forward, grid, q, k, v, out, lse, pad_bias(bias), *args, **config)


def launch_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, grads: list[Tensor], h: int, w: int,
    config: dict[str, int], bias: Tensor | None, shift: tuple[int, int],
) -> None:  # fmt: skip
    """Fill `grads` with the gradients of q, k and v and, if it has a fourth tensor, of `bias`."""
    grad_q, grad_k, grad_v, *grad_bias = grads
    grid, args, config = _plan_launch([q, k, v, grad, grad_q], h, w, shift, config)
    inputs, bias, partials, splits, split_grid = (q, k, v, grad), pad_bias(bias), None, (0, 0), grid
    if bias is not None and grad_bias:
        window_count = q.shape[:3].numel() // (h * w)
        tile_count = len(bias) * cdiv(h * w, config["BLOCK_M"]) * cdiv(h * w, config["BLOCK_N"])
        split_size = max(MIN_WINDOWS_PER_SPLIT, cdiv(window_count * tile_count, TARGET_PROGRAM_COUNT))
        partials = bias.new_empty((cdiv(window_count, split_size), *bias.shape), dtype=torch.float32)
        splits, split_grid = (window_count, split_size), (len(partials) * tile_count,)
    if h * w <= config["BLOCK_N"]:
        del config["BLOCK_N"]
        outputs = grad_q, grad_k, grad_v
        launch_kernel(
            attention_backward_single_tile, split_grid, *inputs, *outputs, bias, partials, *splits, *args, **config
        )
    else:
        delta, out = torch.empty_like(lse), out.contiguous()
        launch_kernel(attention_backward_queries, grid, *inputs, out, lse, delta, grad_q, bias, *args, **config)
        launch_kernel(attention_backward_keys, grid, *inputs, lse, delta, grad_k, grad_v, bias, *args, **config)
        if partials is not None:
            pointers = *inputs, lse, delta, bias, partials
            launch_kernel(attention_backward_bias, split_grid, *pointers, *splits, *args, **config)
    if partials is not None:
        grad_bias[0].copy_(partials.sum(0)[..., : h * w])
