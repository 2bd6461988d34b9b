"""The functions of `fallback.py` in Triton, each as one pass over a block of cosines.

The matrix products use cuBLAS. A row's temperature depends on its maximum, so kernels that kept cosines in registers
would have to compute them twice, and again for every slice of 256 to 512 channels that an accumulator holds. With
hundreds of channels that costs more than writing a block once, and on sm_70 it would not use the tensor cores.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from triton.language import tensor as T

from ..launch import cdiv, launch_kernel, next_power_of_2
from .fallback import RowStats


@triton.jit
def _get_program_rows(row_count: T, BLOCK_M: tl.constexpr) -> T:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    # Rows past the end repeat the last one and store the same values, so loads and stores need no row mask.
    return tl.minimum(rows, row_count - 1)


@triton.jit
def contextual_rows(
    Cosines: T, Weights: T, RowMax: T, ArgmaxColumn: T, InverseTemperature: T, SumExp: T, Moment: T, row_count: T,
    width: T, bandwidth: T, epsilon: T, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    rows = _get_program_rows(row_count, BLOCK_M)
    row_max = tl.full((BLOCK_M,), -float("inf"), tl.float32)
    argmax_column = tl.zeros((BLOCK_M,), tl.int32)
    for start in range(0, width, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)[None, :]
        cosines = tl.load(Cosines + rows[:, None] * width + columns, columns < width, other=-float("inf"))
        value, index = tl.max(cosines, 1, return_indices=True)
        argmax_column = tl.where(value > row_max, start + index, argmax_column)
        row_max = tl.where(value > row_max, value, row_max)
    inverse_temperature = 1 / (bandwidth * (tl.maximum(1 - row_max, 0.0) + epsilon))
    sum_exp = tl.zeros((BLOCK_M,), tl.float32)
    moment = tl.zeros((BLOCK_M,), tl.float32)
    for start in range(0, width, BLOCK_N):  # the rows are still in cache
        columns = start + tl.arange(0, BLOCK_N)[None, :]
        offsets = rows[:, None] * width + columns
        shifted = tl.load(Cosines + offsets, columns < width, other=-1.0) - row_max[:, None]
        mask = (columns < width) & (columns != argmax_column[:, None])
        weights = tl.where(mask, tl.exp(shifted * inverse_temperature[:, None]), 0.0)
        sum_exp += tl.sum(weights, 1)
        if Weights is not None:
            moment += tl.sum(weights * shifted, 1)
            tl.store(Weights + offsets, weights.to(Weights.dtype.element_ty), columns < width)
    tl.store(RowMax + rows, row_max)
    tl.store(ArgmaxColumn + rows, argmax_column.to(tl.int64))
    tl.store(InverseTemperature + rows, inverse_temperature)
    tl.store(SumExp + rows, sum_exp)
    tl.store(Moment + rows, moment)


@triton.jit
def contextual_columns(
    Cosines: T, RowMax: T, InverseTemperature: T, SumExp: T, MaxAffinity: T, ArgmaxRow: T, height: T, width: T,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(width, BLOCK_N)
    image = (tl.program_id(0) // tiles).to(tl.int64)
    columns = tl.program_id(0) % tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    # Keep a per-element running maximum, and reduce over rows once after the loop.
    max_affinity = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    argmax_row = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for start in range(0, height, BLOCK_M):
        local = tl.minimum(start + tl.arange(0, BLOCK_M), height - 1)[:, None]
        rows = image * height + local
        cosines = tl.load(Cosines + rows * width + columns[None, :], columns[None, :] < width, other=-1.0)
        weights = tl.exp((cosines - tl.load(RowMax + rows)) * tl.load(InverseTemperature + rows))
        affinity = weights * (1 / (1 + tl.load(SumExp + rows)))
        argmax_row = tl.where(affinity > max_affinity, local, argmax_row)
        max_affinity = tl.where(affinity > max_affinity, affinity, max_affinity)
    value = tl.max(max_affinity, 0)
    first = tl.min(tl.where(max_affinity == value[None, :], argmax_row, height), 0)
    tl.store(MaxAffinity + image * width + columns, value, columns < width)
    tl.store(ArgmaxRow + image * width + columns, first.to(tl.int64), columns < width)


@triton.jit
def contextual_cosine_gradient(
    Cosines: T, Out: T, RowMax: T, ArgmaxColumn: T, InverseTemperature: T, Alpha: T, Beta: T, row_count: T, width: T,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    rows = _get_program_rows(row_count, BLOCK_M)[:, None]
    row_max, argmax_column = tl.load(RowMax + rows), tl.load(ArgmaxColumn + rows)
    inverse_temperature = tl.load(InverseTemperature + rows)
    alpha, beta = tl.load(Alpha + rows), tl.load(Beta + rows)
    for start in range(0, width, BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)[None, :]
        cosines = tl.load(Cosines + rows * width + columns, columns < width, other=-1.0)
        weights = tl.exp(tl.minimum(cosines - row_max, 0.0) * inverse_temperature)
        gradient = tl.where(columns == argmax_column, beta, alpha * weights)
        tl.store(Out + rows * width + columns, gradient, columns < width)


@triton.jit
def contextual_row_gradient(
    V: T, WeightedValueSum: T, Out: T, ArgmaxColumn: T, Alpha: T, Beta: T, v_strides: tl.tuple, height: T, row_count: T,
    width: T, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    rows = _get_program_rows(row_count, BLOCK_M)[:, None]
    matches = V + rows // height * v_strides[0] + tl.load(ArgmaxColumn + rows) * v_strides[1]
    alpha, beta = tl.load(Alpha + rows), tl.load(Beta + rows)
    for start in range(0, width, BLOCK_N):
        channels = start + tl.arange(0, BLOCK_N)[None, :]
        match = tl.load(matches + channels.to(tl.int64) * v_strides[2], channels < width)
        weighted_value_sum = tl.load(WeightedValueSum + rows * width + channels, channels < width)
        tl.store(Out + rows * width + channels, alpha * weighted_value_sum + beta * match, channels < width)


def _launch_by_rows(kernel: triton.JITFunction, like: Tensor, *arguments: object, **scalars: float) -> None:
    """Launch `kernel` over the rows of the contiguous tensor `like`, with sixteen elements per thread."""
    row_count, width = like.shape[0] * like.shape[1], like.shape[2]
    block_n = min(max(next_power_of_2(width), 128), 2048)
    config = {"BLOCK_M": 2048 // block_n, "BLOCK_N": block_n}
    launch_kernel(kernel, (cdiv(row_count, config["BLOCK_M"]),), *arguments, row_count, width, **scalars, **config)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return the batched matrix product, accumulated and stored in float32."""
    if a.dtype == torch.float16 and (a.is_cuda or is_fake(a)):  # fake tensors stand for a GPU; a CPU has no `out_dtype`
        return torch.bmm(a, b, out_dtype=torch.float32)
    return torch.bmm(a.float(), b.float())


def reduce_block(
    u: Tensor, v: Tensor, stats: RowStats, bandwidth: float, epsilon: float, by_column: bool
) -> tuple[Tensor, Tensor] | None:
    cosines = _matmul(u, v.mT)
    weights = torch.empty_like(cosines, dtype=v.dtype) if stats.weighted_value_sum.numel() else None
    _launch_by_rows(contextual_rows, cosines, cosines, weights, *stats[:5], bandwidth=bandwidth, epsilon=epsilon)
    if weights is not None:
        stats.weighted_value_sum.copy_(_matmul(weights, v))
    if not by_column:
        return None
    images, height, width = cosines.shape
    max_affinity, argmax_row = cosines.new_empty(images, width), stats.argmax_column.new_zeros(images, width)
    args = cosines, stats.row_max, stats.inverse_temperature, stats.sum_exp, max_affinity, argmax_row, height, width
    launch_kernel(contextual_columns, (images * cdiv(width, 32),), *args, BLOCK_M=64, BLOCK_N=32, num_warps=8)
    return max_affinity, argmax_row


def compute_cosine_gradient(u: Tensor, v: Tensor, stats: RowStats, alpha: Tensor, beta: Tensor) -> Tensor:
    cosines = _matmul(u, v.mT)
    out = torch.empty_like(cosines)
    _launch_by_rows(contextual_cosine_gradient, out, cosines, out, *stats[:3], alpha, beta)
    return out


def compute_row_gradient(v: Tensor, stats: RowStats, alpha: Tensor, beta: Tensor) -> Tensor:
    out = torch.empty_like(stats.weighted_value_sum)
    tensors = v, stats.weighted_value_sum, out, stats.argmax_column, alpha, beta
    _launch_by_rows(contextual_row_gradient, out, *tensors, v.stride(), out.shape[1])
    return out
