"""The Triton path of `residual_mlp` as registered operators.

Tensors are contiguous, and both weight matrices have the dtype of the matrix products.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..launch import run_tuned
from ..library import register_operator


def _make_flop_formula(product_count: int) -> Callable[..., int]:
    return lambda x, hidden_weight, *_, **__: product_count * 2 * math.prod(x) * hidden_weight[0]


@register_operator("residual_mlp", fake=lambda x, *_: torch.empty_like(x), flops=_make_flop_formula(2))
def _compute_output(
    x: Tensor, hidden_weight: Tensor, hidden_bias: Tensor, output_weight: Tensor, norm_weight: Tensor,
    norm_bias: Tensor, output_bias: Tensor, eps: float,
) -> Tensor:  # fmt: skip
    from .kernels import launch_forward, list_tiles

    inputs = x, hidden_weight, hidden_bias, output_weight, norm_weight, norm_bias, output_bias
    run = partial(launch_forward, *inputs, eps=eps)
    return run_tuned("residual_mlp", inputs[:2], list_tiles(x), lambda tile: run(tile=tile), len(hidden_weight))


def _allocate_input_gradient(x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    normalized, grad = (torch.empty_like(x, dtype=weight.dtype) for _ in range(2))
    return torch.empty_like(x), normalized, grad, x.new_empty((3, x.shape[-1]), dtype=torch.float32)


@register_operator("residual_mlp_input_gradient", fake=_allocate_input_gradient, flops=_make_flop_formula(3))
def _compute_input_gradient(
    x: Tensor, hidden_weight: Tensor, hidden_bias: Tensor, output_weight: Tensor, norm_weight: Tensor,
    norm_bias: Tensor, grad: Tensor, eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Return the gradient of `x`, two operands for `_compute_weight_gradients`, and `(3, C)` parameter gradients.

    The operands are the norm's output and `grad` in 16 bits. The rows are for `norm_weight`, `norm_bias` and
    `output_bias`.
    """
    from .kernels import launch_input_gradient, list_tiles

    inputs = x, hidden_weight, hidden_bias, output_weight, norm_weight, norm_bias
    run = partial(launch_input_gradient, *inputs, grad=grad, eps=eps)
    return run_tuned(
        "residual_mlp_input_gradient", inputs[:2], list_tiles(x), lambda tile: run(tile=tile), len(hidden_weight)
    )


@register_operator(
    "residual_mlp_weight_gradient",
    fake=lambda x, weight, bias, *_: x.new_empty(2 * weight.numel() + bias.numel(), dtype=torch.float32),
    flops=_make_flop_formula(4),
)
def _compute_weight_gradients(
    x: Tensor, hidden_weight: Tensor, hidden_bias: Tensor, output_weight: Tensor, grad: Tensor
) -> Tensor:
    """Return the flattened gradients of `hidden_weight`, `output_weight` and `hidden_bias`, concatenated."""
    from .kernels import launch_weight_gradient, list_tiles

    run = partial(launch_weight_gradient, x, hidden_weight, hidden_bias, output_weight, grad)
    return run_tuned("residual_mlp_weight_gradient", (x, hidden_weight), list_tiles(x), run, len(hidden_weight))


class ResidualMlp(torch.autograd.Function):
    """Casts the weights itself, so that the gradients of float32 parameters are never rounded to 16 bits."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, norm_weight: Tensor, norm_bias: Tensor, hidden_weight: Tensor, hidden_bias: Tensor,
        output_weight: Tensor, output_bias: Tensor, eps: float, dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        inputs = x, hidden_weight.to(dtype), hidden_bias, output_weight.to(dtype), norm_weight, norm_bias
        ctx.save_for_backward(*inputs, hidden_weight, output_weight)
        ctx.eps = eps
        return _compute_output(*inputs, output_bias, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, hidden_weight, hidden_bias, output_weight, norm_weight, norm_bias, *uncast_weights = ctx.saved_tensors
        if torch.is_grad_enabled():  # the saved casts have no graph, and would hide a second derivative as zero
            hidden_weight, output_weight = (weight.to(hidden_weight.dtype) for weight in uncast_weights)
        parameters = hidden_weight, hidden_bias, output_weight
        gradients: list[Tensor | None] = [None] * 9
        gradients[0], normalized, grad, sums = _compute_input_gradient(
            x, *parameters, norm_weight, norm_bias, grad.contiguous(), ctx.eps
        )
        gradients[1], gradients[2], gradients[6] = sums.unbind()
        if any(ctx.needs_input_grad[3:6]):
            sizes = [hidden_weight.numel(), output_weight.numel(), hidden_bias.numel()]
            first, second, gradients[4] = _compute_weight_gradients(normalized, *parameters, grad).split(sizes)
            gradients[3], gradients[5] = first.view_as(hidden_weight), second.view_as(output_weight)
        return tuple(gradients)
