"""The largest affinities of the contextual loss and their gradient, computed one block of rows at a time.

The forward pass computes both matrix products, the cosines and `weighted_value_sum`, for each block. The gradient of u
then needs no block, so a loss and its gradient cost the dense formula's two products and one exponential per entry.
"""

from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..launch import select_launch_config
from ..library import register_operator
from . import fallback
from .fallback import RowStats, gather_rows

# On a CPU a block fits in cache; on a GPU it is large enough to amortize the launches, or it fits in L2.
BLOCK_NUMEL = {"cpu": (2**21,), "gpu": (2**25, 2**23, 2**22)}
MIN_BLOCK_ROWS = 128  # with fewer rows, the matrix products are bound by reading v


def _get_block_sizes(u: Tensor) -> tuple[int, ...]:
    return BLOCK_NUMEL["cpu" if u.is_cpu else "gpu"]


def _iterate_blocks(u: Tensor, v: Tensor, numel: int) -> Iterator[tuple[slice, slice]]:
    """Yield several whole images or some rows of one, so that a block's slice of a per-row tensor is contiguous."""
    rows = max(numel // v.shape[1], MIN_BLOCK_ROWS)
    images = max(rows // u.shape[1], 1)
    for image in range(0, len(u), images):
        for row in range(0, u.shape[1], rows):
            yield slice(image, image + images), slice(row, row + rows)


def _get_backend_module(triton: bool) -> ModuleType:
    if not triton:
        return fallback
    from . import kernels

    return kernels


def _cast_operands(u: Tensor, v: Tensor, half: bool) -> tuple[Tensor, Tensor]:
    """Unit vectors and weights lie in [-1, 1], where float16 is eight times more precise than bfloat16 and as fast."""
    return (u.half(), v.half()) if half else (u, v)


def _allocate_outputs(
    u: Tensor, v: Tensor, bandwidth: float, epsilon: float, by_column: bool, triton: bool, half: bool, keep: bool
) -> list[Tensor]:
    """Allocate the largest affinities, each column's `argmax_row`, and the fields of `RowStats`."""
    n, height, channels = u.shape
    max_affinity = u.new_zeros(n, v.shape[1] if by_column else height)
    argmax_row = u.new_zeros(n, v.shape[1] if by_column else 0, dtype=torch.int64)
    row_max, inverse_temperature, sum_exp, moment = (u.new_zeros(n, height) for _ in range(4))
    argmax_column = u.new_zeros(n, height, dtype=torch.int64)  # indices must be in range without a launch too
    value_sum = u.new_empty(n, height, channels if keep else 0)
    return [max_affinity, argmax_row, row_max, argmax_column, inverse_temperature, sum_exp, moment, value_sum]


def _allocate_gradients(
    grad: Tensor, u: Tensor, v: Tensor, kept: list[Tensor], bandwidth: float, triton: bool, half: bool, target: bool
) -> tuple[Tensor, Tensor]:
    return u.new_empty(u.shape), v.new_empty(v.shape if target else 0)


def _count_matmul_flops(u: torch.Size, v: torch.Size) -> int:
    return 2 * u[0] * u[1] * v[1] * v[2]


@register_operator(
    "contextual_affinity_backward",
    fake=_allocate_gradients,
    flops=lambda grad, u, v, *args, out_shape: 2 * _count_matmul_flops(u, v) * args[-1],
)
def _backward(
    grad: Tensor, u: Tensor, v: Tensor, kept: list[Tensor], bandwidth: float, triton: bool, half: bool, target: bool
) -> tuple[Tensor, Tensor]:
    """The cosines' gradient is α_i e_ij, except β_i in `argmax_column`, plus `direct` in each column's `argmax_row`."""
    max_affinity, argmax_row, *fields = (x.contiguous() for x in kept)
    stats, module = RowStats(*fields), _get_backend_module(triton)
    by_column = argmax_row.shape[1] > 0
    # From here on, `grad` is with respect to log A_ij = t_i (s_ij − row_max_i) − log(1 + sum_exp_i).
    grad = (grad * max_affinity).contiguous()

    def sum_by_row(x: Tensor) -> Tensor:
        return torch.zeros_like(stats.row_max).scatter_add_(1, argmax_row, x)

    total = 1 + stats.sum_exp
    alpha = -(sum_by_row(grad) if by_column else grad) * stats.inverse_temperature / total
    # The maximum shifts the whole row and lowers its temperature: ∂t/∂row_max = bandwidth · t².
    beta = alpha * (bandwidth * stats.inverse_temperature * stats.moment - stats.sum_exp)
    if by_column:
        # Where a column is the argmax_column of its own argmax_row, s_ij − row_max_i is identically zero.
        is_below_max = stats.argmax_column.gather(1, argmax_row) != torch.arange(v.shape[1], device=v.device)
        direct = grad * stats.inverse_temperature.gather(1, argmax_row) * is_below_max
        beta += sum_by_row(bandwidth * torch.xlogy(direct, max_affinity * total.gather(1, argmax_row)) - direct)

    grad_u = module.compute_row_gradient(v, stats, alpha, beta)
    grad_v = v.new_zeros(v.shape if target else 0)
    if target:
        left, right = _cast_operands(u, v, half)
        with torch.autocast(u.device.type, enabled=False):
            for index in _iterate_blocks(u, v, _get_block_sizes(u)[0]):
                block_inputs = left[index], right[index[0]], RowStats(*(x[index] for x in stats))
                block = module.compute_cosine_gradient(*block_inputs, alpha[index], beta[index])
                grad_v[index[0]].baddbmm_(block.mT, u[index])
    if by_column:
        grad_u.scatter_add_(1, argmax_row[..., None].expand_as(v), direct[..., None] * v)
        if target:
            grad_v.addcmul_(direct[..., None], gather_rows(u, argmax_row))
    return grad_u, grad_v


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], *output)
    ctx.options = inputs[2:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _compute_gradients(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    if grads[0] is None:
        return (None,) * 8
    u, v, *saved = ctx.saved_tensors
    bandwidth, _, _, triton, half, keep = ctx.options
    if not keep:  # a program that was exported for inference is being differentiated
        saved = compute_max_affinity(u, v, *ctx.options[:-1], True)
    target = ctx.needs_input_grad[1]
    grad_u, grad_v = _backward(grads[0], u, v, saved, bandwidth, triton, half, target)
    return grad_u, grad_v if target else None, *(None,) * 6


@register_operator(
    "contextual_affinity",
    fake=_allocate_outputs,
    backward=_compute_gradients,
    setup_context=_setup_context,
    flops=lambda u, v, *args, out_shape: _count_matmul_flops(u, v) * (1 + args[-1]),
)
def compute_max_affinity(
    u: Tensor, v: Tensor, bandwidth: float, epsilon: float, by_column: bool, triton: bool, half: bool, keep: bool
) -> list[Tensor]:
    """Return each row's or each column's largest affinity first. `keep` also saves what the gradient needs."""
    args = u, v, bandwidth, epsilon, by_column, triton, half, keep
    numel = select_launch_config(
        "contextual_affinity", args, _get_block_sizes(u), lambda n: _reduce_blocks(n, *args)[0], v.shape[1]
    )
    return _reduce_blocks(numel, *args)


def _reduce_blocks(
    block_numel: int, u: Tensor, v: Tensor,
    bandwidth: float, epsilon: float, by_column: bool, triton: bool, half: bool, keep: bool,
) -> list[Tensor]:  # fmt: skip
    results = _allocate_outputs(u, v, bandwidth, epsilon, by_column, triton, half, keep)
    max_affinity, argmax_row, *fields = results
    stats, module = RowStats(*fields), _get_backend_module(triton)
    left, right = _cast_operands(u, v, half)
    with torch.autocast(u.device.type, enabled=False):
        for index in _iterate_blocks(u, v, block_numel):
            images, block_stats = index[0], RowStats(*(x[index] for x in stats))
            column_max = module.reduce_block(left[index], right[images], block_stats, bandwidth, epsilon, by_column)
            if by_column:
                value, row = column_max
                argmax_row[images] = torch.where(value > max_affinity[images], row + index[1].start, argmax_row[images])
                max_affinity[images] = torch.maximum(value, max_affinity[images])
    if by_column:
        max_affinity += 0 * stats.sum_exp.sum(1, keepdim=True)  # comparisons drop NaN, which must reach the loss
    else:
        torch.reciprocal(1 + stats.sum_exp, out=max_affinity)
    return results
