"""Window attention through another library's fused attention, with the windows as its batch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .reference import create_shift_mask, merge_windows, partition_windows

MAX_FP32_TOKENS = 256  # up to this window size, SDPA on a CPU is faster in float32 than in 16 bits
MAX_BATCH = 65_535  # PyTorch's and xformers' CUDA kernels put the batch on a grid axis with this limit


def _run_sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.is_cpu and q.itemsize == 2 and q.shape[1] <= MAX_FP32_TOKENS:
        with torch.autocast("cpu", enabled=False):
            return _run_sdpa(q.float(), k.float(), v.float()).to(q.dtype)
    return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


def window_attention(q: Tensor, k: Tensor, v: Tensor, window: tuple[int, int], backend: str) -> Tensor:
    attention = _run_sdpa
    if backend == "xformers":
        from xformers.ops import memory_efficient_attention

        attention = memory_efficient_attention
    # Fused attention needs contiguous channels. Without them, PyTorch would materialize the scores.
    windows = [x if x.stride(-1) == 1 else x.contiguous() for x in (partition_windows(x, window) for x in (q, k, v))]
    if q.is_cuda and windows[0].shape[0] > MAX_BATCH:
        out = torch.cat([attention(*part) for part in zip(*(x.split(MAX_BATCH) for x in windows), strict=True)])
    else:
        out = attention(*windows)
    return merge_windows(out, window, q)


class _PermuteRows(torch.autograd.Function):
    """`x[order]` for a permutation. Its gradient is a gather too, which is faster than autograd's scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.contiguous().index_select(0, *ctx.saved_tensors), None, None


class TokenPermutation:
    """Reorders the tokens of (N, H, W, ...) tensors in one copy, so that token `i` of an image is its `order[i]`."""

    def __init__(self, order: Tensor, batch_size: int) -> None:
        order, token_count = order.flatten(), order.numel()
        inverse = torch.empty_like(order).scatter_(0, order, torch.arange(token_count, device=order.device))
        offsets = torch.arange(batch_size, device=order.device)[:, None] * token_count
        self.order, self.inverse = (offsets + order).flatten(), (offsets + inverse).flatten()

    def apply(self, x: Tensor) -> Tensor:
        return _PermuteRows.apply(x.flatten(0, 2), self.order, self.inverse).view(x.shape)

    def invert(self, x: Tensor) -> Tensor:
        return _PermuteRows.apply(x.flatten(0, 2), self.inverse, self.order).view(x.shape)


def _attend_with_mask(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """Attend among (batch, tokens, heads, dim) tensors, adding the (heads, tokens, tokens) `mask` to the logits."""
    if q.is_cpu and q.itemsize == 2 and q.shape[1] <= MAX_FP32_TOKENS:
        with torch.autocast("cpu", enabled=False):
            return _attend_with_mask(q.float(), k.float(), v.float(), mask).to(q.dtype)
    q, k, v, mask = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask.to(q.dtype)
    # SDPA has no second derivative and, on a CPU, no fused kernel for the gradient of a mask.
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v, mask))
    if needs_gradient or (q.is_cuda and max(q.shape[:2]) > MAX_BATCH):
        logits = torch.add(mask, q @ k.contiguous().mT, alpha=q.shape[-1] ** -0.5)
        return (logits.softmax(-1) @ v).transpose(1, 2)
    return F.scaled_dot_product_attention(q, k, v, mask[None]).transpose(1, 2)


def biased_window_attention(
    q: Tensor, k: Tensor, v: Tensor, window: tuple[int, int], bias: Tensor | None, shift: tuple[int, int]
) -> Tensor:
    if bias is not None and not any(shift):
        queries, keys, values = (partition_windows(x, window) for x in (q, k, v))
        return merge_windows(_attend_with_mask(queries, keys, values, bias), window, q)
    # One gather rolls and partitions. It makes the windows further heads, so that all images share one mask.
    n, height, width, heads, dim = q.shape
    indices = torch.arange(height * width, device=q.device).view(1, height, width, 1, 1)
    windows = partition_windows(indices.roll((-shift[0], -shift[1]), (1, 2)), window)
    permutation, (window_count, token_count) = TokenPermutation(windows.transpose(0, 1), n), windows.shape[:2]
    mask = create_shift_mask(q, window, shift)
    mask = mask.expand(-1, heads, -1, -1) if bias is None else mask + bias
    queries, keys, values = (permutation.apply(x).view(n, token_count, window_count * heads, dim) for x in (q, k, v))
    return permutation.invert(_attend_with_mask(queries, keys, values, mask.flatten(0, 1)).reshape(q.shape))
