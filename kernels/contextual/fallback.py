"""The PyTorch steps on one block of rows of the cosine matrix. `kernels.py` has the same functions in Triton.

Row i has cosines s_ij = u_i · v_j, whose maximum `row_max` is in column `argmax_column`. With the inverse temperature
t = 1 / (bandwidth · (1 − row_max + ε)) and weights e_ij = exp(t · (s_ij − row_max)), the affinity is e_ij / Σ_j e_ij.

The weight of `argmax_column` is exactly one, and every sum here excludes it. Its terms cancel in the gradient, where
t², which reaches 10⁸, would amplify their rounding errors.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# Weights below 2⁻⁸⁶ change no sum, and subnormal ones would slow a CPU's matrix product many times over.
MIN_LOGIT = -86.0

# PyTorch runs float32 matrix products in MKL, which is half as fast as oneDNN on AMD's AVX-512. Only AMD has SSE4a.
USE_ONEDNN = torch.backends.mkldnn.is_available() and all(map(torch.cpu.get_capabilities().get, ("sse4a", "avx512_f")))
MIN_ONEDNN_MACS = 2**24  # per image; smaller products do not justify one call per image


class RowStats(NamedTuple):
    """Per-row statistics that the forward pass saves. Only the gradient needs the last two."""

    row_max: Tensor
    argmax_column: Tensor
    inverse_temperature: Tensor
    sum_exp: Tensor  # Σ e_ij, excluding the maximum
    moment: Tensor  # Σ e_ij (s_ij − row_max)
    weighted_value_sum: Tensor  # Σ e_ij v_j, with zero channels if no gradient is needed


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    if USE_ONEDNN and a.is_cpu and a.dtype == torch.float32 and a[0].numel() * b.shape[2] >= MIN_ONEDNN_MACS:
        # A channels-last 1×1 convolution is a matrix product. The dilation has no effect, except to select oneDNN.
        inputs, weights = a[:, None, :, None].movedim(4, 2), b.mT[..., None, None]
        products = [F.conv2d(x, w, dilation=2)[0, :, :, 0].T for x, w in zip(inputs, weights, strict=True)]
        return torch.stack(products) if len(a) > 1 else products[0][None]
    return torch.bmm(a, b)


def _compute_weights(cosines: Tensor, stats: RowStats) -> Tensor:
    logits = cosines.sub_(stats.row_max[..., None]).mul_(stats.inverse_temperature[..., None] / math.log(2))
    return logits.clamp_(MIN_LOGIT, 0).exp2_()


def reduce_block(
    u: Tensor, v: Tensor, stats: RowStats, bandwidth: float, epsilon: float, by_column: bool
) -> tuple[Tensor, Tensor] | None:
    """Fill `stats`. With `by_column`, return each column's largest affinity in the block, and its row index."""
    cosines = _matmul(u, v.mT)
    torch.max(cosines, 2, out=(stats.row_max, stats.argmax_column))
    torch.reciprocal((1 - stats.row_max).clamp_min_(0).add_(epsilon).mul_(bandwidth), out=stats.inverse_temperature)
    weights = _compute_weights(cosines, stats).scatter_(2, stats.argmax_column[..., None], 0)
    torch.sum(weights, 2, out=stats.sum_exp)
    if stats.weighted_value_sum.numel():
        stats.weighted_value_sum.copy_(_matmul(weights, v))
        weighted_cosines = torch.linalg.vecdot(u, stats.weighted_value_sum)
        torch.addcmul(weighted_cosines, stats.sum_exp, stats.row_max, value=-1, out=stats.moment)
    if not by_column:
        return None
    return weights.scatter_(2, stats.argmax_column[..., None], 1).div_(1 + stats.sum_exp[..., None]).max(1)


def compute_cosine_gradient(u: Tensor, v: Tensor, stats: RowStats, alpha: Tensor, beta: Tensor) -> Tensor:
    """Return the block with α_i e_ij in each row, except for β_i in `argmax_column`."""
    weights = _compute_weights(_matmul(u, v.mT), stats)
    return weights.mul_(alpha[..., None]).scatter_(2, stats.argmax_column[..., None], beta[..., None])


def gather_rows(x: Tensor, index: Tensor) -> Tensor:
    """Return row `index[n, i]` of each `x[n]`."""
    return x[torch.arange(len(x), device=x.device)[:, None], index]


def compute_row_gradient(v: Tensor, stats: RowStats, alpha: Tensor, beta: Tensor) -> Tensor:
    """Return the cosine gradient times v for all rows, from the saved statistics and without recomputing a block."""
    matches = gather_rows(v, stats.argmax_column).mul_(beta[..., None])
    return matches.addcmul_(stats.weighted_value_sum, alpha[..., None]).contiguous()
