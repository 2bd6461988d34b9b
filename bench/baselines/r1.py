"""StyleGAN2-ADA's method for a fast double backward through convolutions, which the R1 penalty needs."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class TransposedInputGradients(TorchFunctionMode):
    """Makes the input gradient of each `nn.Conv2d` called in this context an ordinary transposed convolution.

    PyTorch's own double backward computes a weight gradient by convolving with an image-sized filter, for which cuDNN
    has no fast kernel. Differentiating a transposed convolution once uses the regular weight gradient kernels.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not F.conv2d:
            return function(*args, **(kwargs or {}))
        x, weight, bias, stride, padding, dilation, groups = args
        assert (stride, dilation, groups) == ((1, 1), (1, 1), 1), "only stride, dilation and groups of 1 are supported"
        # This node leads only to `weight` and `bias`, so autograd skips it when it differentiates with respect to `x`.
        y = F.conv2d(x.detach(), weight, bias, padding=padding)
        return _AttachInputGradient.apply(y, x, weight.to(y.dtype), padding)


class _AttachInputGradient(torch.autograd.Function):
    """Returns `y`, the convolution of the detached `x`, and restores its gradient with respect to `x`."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, weight: Tensor, padding: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.padding = padding
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, Tensor, None, None]:
        return grad_y, F.conv_transpose2d(grad_y, ctx.saved_tensors[0], padding=ctx.padding), None, None
