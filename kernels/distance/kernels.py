"""Triton kernels of `mean_distance`. A program owns `BLOCK` consecutive elements of one sample."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import tensor as T

from ..launch import cdiv, launch_kernel

BLOCK_SIZE = 4096


@triton.jit
def _load_difference(A: T, B: T, sample_numel: T, BLOCK: tl.constexpr) -> tuple[T, T, T, T]:
    """Return this program's differences, sample, indices and mask."""
    block_count = tl.cdiv(sample_numel, BLOCK)
    n = (tl.program_id(0) // block_count).to(tl.int64)
    offset = tl.program_id(0) % block_count * BLOCK + tl.arange(0, BLOCK)
    index, mask = n * sample_numel + offset, offset < sample_numel
    difference = tl.load(A + index, mask, 0.0).to(tl.float32) - tl.load(B + index, mask, 0.0).to(tl.float32)
    return difference, n, index, mask


@triton.jit
def distance_kernel(A: T, B: T, Partials: T, sample_numel: T, SQUARED: tl.constexpr, BLOCK: tl.constexpr) -> None:
    difference, _, _, _ = _load_difference(A, B, sample_numel, BLOCK)
    distance = difference * difference if SQUARED else tl.abs(difference)
    tl.store(Partials + tl.program_id(0), tl.sum(distance, 0) / sample_numel)


@triton.jit
def distance_gradient_kernel(
    A: T, B: T, Grad: T, GradA: T, sample_numel: T, grad_stride: T, SQUARED: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    difference, n, index, mask = _load_difference(A, B, sample_numel, BLOCK)
    derivative = 2 * difference if SQUARED else (difference > 0).to(tl.float32) - (difference < 0).to(tl.float32)
    tl.store(GradA + index, derivative * (tl.load(Grad + n * grad_stride) / sample_numel), mask)


def launch_forward(a: Tensor, b: Tensor, squared: bool) -> Tensor:
    sample_numel = a.shape[1:].numel()
    partials = a.new_empty((len(a), cdiv(sample_numel, BLOCK_SIZE)), dtype=torch.float32)
    launch_kernel(distance_kernel, (partials.numel(),), a, b, partials, sample_numel, squared, BLOCK_SIZE, num_warps=8)
    return partials.sum(1)


def launch_backward(grad: Tensor, a: Tensor, b: Tensor, squared: bool) -> Tensor:
    sample_numel, grad_a = a.shape[1:].numel(), torch.empty_like(a)
    args = a, b, grad, grad_a, sample_numel, grad.stride(0), squared, BLOCK_SIZE
    launch_kernel(distance_gradient_kernel, (len(a) * cdiv(sample_numel, BLOCK_SIZE),), *args, num_warps=8)
    return grad_a
