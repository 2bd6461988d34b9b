"""The formula of window attention, and the reshaping that other libraries' attention needs."""

import torch
from torch import Tensor

SHIFT_MASK_VALUE = -100.0  # Swin's value; −∞ would change the results of its checkpoints wherever logits are large


def partition_windows(x: Tensor, window: tuple[int, int]) -> Tensor:
    """Reshape (N, H, W, heads, dim) to (windows, tokens, heads, dim): a view if windows span the width, else a copy."""
    n, height, width, heads, dim = x.shape
    h, w = window
    x = x.reshape(n, height // h, h, width // w, w, heads, dim).transpose(2, 3)
    return x.reshape(n * (height // h) * (width // w), h * w, heads, dim)


def merge_windows(x: Tensor, window: tuple[int, int], like: Tensor) -> Tensor:
    """Invert `partition_windows`, returning a contiguous tensor in the shape of `like`."""
    n, height, width, heads, dim = like.shape
    h, w = window
    x = x.reshape(n, height // h, width // w, h, w, heads, dim).transpose(2, 3)
    return x.contiguous().view(like.shape)


def create_shift_mask(like: Tensor, window: tuple[int, int], shift: tuple[int, int]) -> Tensor:
    """Return the additive (windows per image, 1, tokens, tokens) mask that separates tokens that wrapped around."""
    height, width = like.shape[1:3]
    rows, columns = (
        torch.arange(size, device=like.device) >= size - s for size, s in zip((height, width), shift, strict=True)
    )
    regions = partition_windows((2 * rows[:, None] + columns).view(1, height, width, 1, 1), window).transpose(1, 2)
    return (regions != regions.mT).to(like.dtype) * SHIFT_MASK_VALUE


def window_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    window: tuple[int, int] | None = None,
    bias: Tensor | None = None,
    shift: tuple[int, int] = (0, 0),
) -> Tensor:
    window = window or (q.shape[1], q.shape[2])
    rolled = (x.roll((-shift[0], -shift[1]), (1, 2)) for x in (q, k, v))
    queries, keys, values = (partition_windows(x, window).transpose(1, 2) for x in rolled)
    logits = queries @ keys.mT * q.shape[-1] ** -0.5 + (0 if bias is None else bias)
    if any(shift):
        logits = logits + create_shift_mask(q, window, shift).repeat(q.shape[0], 1, 1, 1)
    return merge_windows((logits.softmax(-1).to(v.dtype) @ values).transpose(1, 2), window, q).roll(shift, (1, 2))
