"""Triton kernels of `residual_mlp` for `M` tokens, `C` channels and `K` hidden channels.

Each tile of the hidden activation exists only in registers, and both backward kernels recompute it.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from .. import dispatch
from ..launch import cdiv, launch_kernel, next_power_of_2

WEIGHT_GRADIENT_PROGRAMS = 264  # two for each multiprocessor of an H100


class Tile(NamedTuple):
    """A program owns `outer` tokens and loops over hidden channels in steps of `inner`, or the reverse for weights."""

    outer: int
    inner: int
    warp_count: int


def list_tiles(x: Tensor) -> list[Tile]:
    if dispatch.get_compute_capability(x.device) < 80:  # without tensor cores, both operands are held in registers
        return [Tile(16, 16, 8)]
    return [Tile(64, 32, 4), Tile(128, 32, 8)] if x.shape[-1] <= 64 else [Tile(32, 32, 4), Tile(64, 16, 8)]


@triton.jit
def _load_tile(Matrix: T, row: T, column: T, row_count: T, column_count: T) -> T:
    mask = (row < row_count)[:, None] & (column < column_count)[None, :]
    return tl.load(Matrix + row[:, None] * column_count + column[None, :], mask, 0.0)


@triton.jit
def _store_tile(Matrix: T, value: T, row: T, column: T, row_count: T, column_count: T) -> None:
    mask = (row < row_count)[:, None] & (column < column_count)[None, :]
    tl.store(Matrix + row[:, None] * column_count + column[None, :], value, mask)


@triton.jit
def _evaluate_gelu(z: T) -> tuple[T, T]:
    """Return the GELU and its derivative, which share one exponential.

    The normal distribution's tail is formula 26.2.17 of Abramowitz and Stegun. Its absolute error of 7.5e-8 is that of
    `0.5 + 0.5 * erf` in float32, which needs more instructions.
    """
    density, t = 0.3989422804014327 * tl.exp2(-0.7213475204444817 * z * z), 1 / (1 + 0.2316419 * tl.abs(z))
    tail = density * t * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    cdf = tl.where(z > 0, 1 - tail, tail)
    return z * cdf, cdf + z * density


@triton.jit
def _load_vector(Vector: T, index: T, size: T) -> T:
    return tl.load(Vector + index, index < size, 0.0).to(tl.float32)


@triton.jit
def _normalize(x: T, row_mask: T, c: T, C: T, eps: T) -> tuple[T, T]:
    """Return the rows of `x` with zero mean and unit variance, and their reciprocal standard deviations."""
    centered = tl.where((c < C)[None, :], x - (tl.sum(x, 1) / C)[:, None], 0.0)
    variance = tl.where(row_mask, tl.sum(centered * centered, 1) / C, 1.0)  # keeps masked rows finite if eps is 0
    rstd = tl.rsqrt(variance + tl.cast(eps, tl.float32))[:, None]
    return centered * rstd, rstd


# fmt: off
@triton.jit
def mlp_token_kernel(
    X: T, HiddenWeight: T, HiddenBias: T, OutputWeight: T, NormWeight: T, NormBias: T, OutputBias: T, Grad: T,
    Result: T, Normalized: T, RoundedGrad: T, Partials: T, eps: T, M: T, C: T, K: T,
    BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:
    """Write the output or, with `Grad`, the gradient of `X` and the other results of `launch_input_gradient`."""
    dtype: tl.constexpr = HiddenWeight.dtype.element_ty
    block = tl.program_id(0).to(tl.int64)
    m, c = block * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_C)
    unit, _ = _normalize(_load_tile(X, m, c, M, C).to(tl.float32), m < M, c, C, eps)
    normalized = (unit * _load_vector(NormWeight, c, C)[None, :] + _load_vector(NormBias, c, C)[None, :]).to(dtype)
    if Grad is not None:
        rounded_grad = _load_tile(Grad, m, c, M, C).to(dtype)
        _store_tile(Normalized, normalized, m, c, M, C)
        _store_tile(RoundedGrad, rounded_grad, m, c, M, C)

    result = tl.zeros([BLOCK_M, BLOCK_C], tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        hidden_weight, output_weight = _load_tile(HiddenWeight, k, c, K, C), _load_tile(OutputWeight, c, k, C, K)
        bias = _load_vector(HiddenBias, k, K)[None, :]
        hidden, derivative = _evaluate_gelu(tl.dot(normalized, tl.trans(hidden_weight)) + bias)
        if Grad is None:
            result = tl.dot(hidden.to(dtype), tl.trans(output_weight), result)
        else:
            result = tl.dot((tl.dot(rounded_grad, output_weight) * derivative).to(dtype), hidden_weight, result)

    x = _load_tile(X, m, c, M, C).to(tl.float32)  # loaded again, which frees its registers during the loop
    if Grad is None:
        result += x + _load_vector(OutputBias, c, C)[None, :]
    else:
        unit, rstd = _normalize(x, m < M, c, C, eps)
        grad = _load_tile(Grad, m, c, M, C).to(tl.float32)
        sums = Partials + block * 3 * C + c
        tl.store(sums, tl.sum(result * unit, 0), c < C)
        tl.store(sums + C, tl.sum(result, 0), c < C)
        tl.store(sums + 2 * C, tl.sum(grad, 0), c < C)
        result *= _load_vector(NormWeight, c, C)[None, :]
        result -= (tl.sum(result, 1) / C)[:, None] + unit * (tl.sum(result * unit, 1) / C)[:, None]
        result = result * rstd + grad
    _store_tile(Result, result, m, c, M, C)


@triton.jit
def mlp_weight_kernel(
    X: T, HiddenWeight: T, HiddenBias: T, OutputWeight: T, Grad: T, Partials: T, M: T, C: T, K: T,
    BLOCK_K: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_C: tl.constexpr,
) -> None:
    """`X` is the norm's output. Each split of the tokens, on the second grid axis, writes one row of `Partials`."""
    k, c = tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K), tl.arange(0, BLOCK_C)
    hidden_weight = _load_tile(HiddenWeight, k, c, K, C)
    output_weight = tl.trans(_load_tile(OutputWeight, c, k, C, K))
    bias = _load_vector(HiddenBias, k, K)
    hidden_weight_grad = tl.zeros([BLOCK_K, BLOCK_C], tl.float32)
    output_weight_grad = tl.zeros([BLOCK_K, BLOCK_C], tl.float32)
    bias_grad = tl.zeros([BLOCK_K], tl.float32)
    for block in range(tl.program_id(1), tl.cdiv(M, BLOCK_M), tl.num_programs(1)):
        m = tl.cast(block, tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
        x, grad = _load_tile(X, m, c, M, C), _load_tile(Grad, m, c, M, C)
        hidden, derivative = _evaluate_gelu(tl.dot(hidden_weight, tl.trans(x)) + bias[:, None])
        output_weight_grad = tl.dot(hidden.to(x.dtype), grad, output_weight_grad)
        hidden_grad = tl.dot(output_weight, tl.trans(grad)) * derivative
        hidden_weight_grad = tl.dot(hidden_grad.to(x.dtype), x, hidden_weight_grad)
        bias_grad += tl.sum(hidden_grad, 1)
    row = Partials + tl.program_id(1).to(tl.int64) * (2 * C + 1) * K
    _store_tile(row, hidden_weight_grad, k, c, K, C)
    _store_tile(row + K * C, tl.trans(output_weight_grad), c, k, C, K)
    tl.store(row + 2 * K * C + k, bias_grad, k < K)
# fmt: on


def _launch(kernel: Any, grid: tuple[int, ...], tile: Tile, x: Tensor, hidden_weight: Tensor, *tensors: Any) -> None:
    hidden, channels = hidden_weight.shape
    sizes = x.numel() // channels, channels, hidden, tile.outer, tile.inner, max(next_power_of_2(channels), 16)
    launch_kernel(kernel, grid, x, hidden_weight, *tensors, *sizes, num_warps=tile.warp_count, maxnreg=255)


def launch_forward(x: Tensor, *parameters: Tensor, eps: float, tile: Tile) -> Tensor:
    """`parameters` are in the order of `mlp_token_kernel`."""
    y, grid = torch.empty_like(x), (cdiv(x.shape[:-1].numel(), tile.outer),)
    _launch(mlp_token_kernel, grid, tile, x, *parameters, None, y, None, None, None, eps)
    return y


def launch_input_gradient(
    x: Tensor, *parameters: Tensor, grad: Tensor, eps: float, tile: Tile
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`parameters` are in the order of `mlp_token_kernel`, without `OutputBias`."""
    grad_x, block_count = torch.empty_like(x), cdiv(x.shape[:-1].numel(), tile.outer)
    normalized, rounded_grad = (torch.empty_like(x, dtype=parameters[0].dtype) for _ in range(2))
    partials = x.new_empty((block_count, 3, x.shape[-1]), dtype=torch.float32)
    outputs = grad_x, normalized, rounded_grad, partials
    _launch(mlp_token_kernel, (block_count,), tile, x, *parameters, None, grad, *outputs, eps)
    return grad_x, normalized, rounded_grad, partials.sum(0)


def launch_weight_gradient(
    x: Tensor, hidden_weight: Tensor, hidden_bias: Tensor, output_weight: Tensor, grad: Tensor, tile: Tile
) -> Tensor:
    block_count = cdiv(len(hidden_bias), tile.outer)
    split_count = max(1, min(WEIGHT_GRADIENT_PROGRAMS // block_count, x.shape[:-1].numel() // (4 * tile.inner)))
    partials = x.new_empty((split_count, 2 * hidden_weight.numel() + len(hidden_bias)), dtype=torch.float32)
    grid = block_count, split_count
    _launch(mlp_weight_kernel, grid, tile, x, hidden_weight, hidden_bias, output_weight, grad, partials)
    return partials.sum(0)
