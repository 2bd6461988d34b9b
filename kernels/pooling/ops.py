"""The Triton path of `max_pool2x2` as registered operators. Feature maps are dense and channels-last."""

from typing import Any

import torch
from torch import Tensor

from ..launch import allocate_map
from ..library import register_operator


def _allocate_output(x: Tensor) -> Tensor:
    n, channels, height, width = x.shape
    return allocate_map(x, (n, channels, height // 2, width // 2))


@register_operator("max_pool2x2", fake=_allocate_output)
def _compute_output(x: Tensor) -> Tensor:
    from .kernels import launch_pooling

    y = _allocate_output(x)
    launch_pooling(x, y, None, None)
    return y


@register_operator("max_pool2x2_backward", fake=lambda grad, x, skip_grad: torch.empty_like(x))
def _compute_gradient(grad: Tensor, x: Tensor, skip_grad: Tensor | None) -> Tensor:
    from .kernels import launch_pooling

    grad_x = torch.empty_like(x)
    launch_pooling(x, grad, grad_x, skip_grad)
    return grad_x


class MaxPool(torch.autograd.Function):
    """Returns the output and the skip tensor, which is a view and therefore cannot be an operator's result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return _compute_output(x), x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, skip_grad: Tensor | None) -> Tensor | None:
        if grad is None:
            return skip_grad
        skip_grad = None if skip_grad is None else skip_grad.contiguous(memory_format=torch.channels_last)
        return _compute_gradient(grad.contiguous(memory_format=torch.channels_last), *ctx.saved_tensors, skip_grad)
