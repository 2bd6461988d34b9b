"""The Triton path of `mean_distance` as registered operators. Both inputs are dense and have one memory format."""

from typing import Any

import torch
from torch import Tensor

from ..library import register_operator


@register_operator("mean_distance_backward", fake=lambda grad, a, *_: torch.empty_like(a))
def _compute_gradient(grad: Tensor, a: Tensor, b: Tensor, squared: bool) -> Tensor:
    """Return the gradient of `a`. The distance is symmetric, so exchanging the inputs gives that of `b`."""
    from .kernels import launch_backward

    return launch_backward(grad, a, b, squared)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.squared = inputs[2]


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b = ctx.saved_tensors
    grad_a = _compute_gradient(grad, a, b, ctx.squared) if ctx.needs_input_grad[0] else None
    return grad_a, _compute_gradient(grad, b, a, ctx.squared) if ctx.needs_input_grad[1] else None, None


@register_operator(
    "mean_distance",
    fake=lambda a, *_: a.new_empty(a.shape[0], dtype=torch.float32),
    backward=_backward,
    setup_context=_setup_context,
)
def mean_distance(a: Tensor, b: Tensor, squared: bool) -> Tensor:
    from .kernels import launch_forward

    return launch_forward(a, b, squared)
