"""Selects the algorithm of a zero-padded convolution and of each gradient on a CPU. Filters are square.

oneDNN computes a float32 convolution and its input gradient near the peak rate, so only fewer products are faster.
Its weight gradient of a large channels-last map reaches a third of that rate or less.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torch.nn.grad
from torch import Tensor
from torch.compiler import is_compiling, is_exporting

from ..dispatch import is_transformed
from ..launch import allocate_map, get_memory_format
from ..library import register_operator
from . import windows, winograd

# With fewer channels on either side, or fewer pixels in a batch, Winograd's transforms cost more than they save.
MIN_WINOGRAD_CHANNELS, MIN_WINOGRAD_PIXELS = 128, 1024
MIN_MATRIX_CHANNELS, MIN_MATRIX_NUMEL = 32, 2**19  # of the input, for the weight gradient as a matrix product
# For 16-bit weight gradients oneDNN transposes each whole image, and one of this size does not stay in the cache.
MIN_NUMEL_FOR_STRIPS = 2**23
STRIP_HEIGHT = 32


def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: int = 1, padding: int = 0) -> Tensor:
    uses_winograd = _uses_winograd(x, weight.shape, stride)
    if not _needs_gradient(x, weight, bias):
        if uses_winograd:
            return (_conv2d_operator if is_compiling() else winograd.convolve)(x, weight, bias, padding)
    elif (uses_winograd and not is_compiling()) or (weight.requires_grad and _is_large(x, weight.shape, stride)):
        return _Conv.apply(x, weight, bias, stride, padding, False)
    return F.conv2d(x, weight, bias, stride, padding)


def conv_transpose2d(x: Tensor, weight: Tensor, stride: int = 1, padding: int = 0) -> Tensor:
    if _uses_winograd(x, weight.shape, stride):
        return conv2d(x, weight.flip(2, 3).transpose(0, 1), None, 1, 2 - padding)
    if _needs_gradient(weight) and _is_large(x, weight.shape, stride):
        return _Conv.apply(x, weight, None, stride, padding, True)
    return F.conv_transpose2d(x, weight, None, stride, padding)


def conv2d_weight(x: Tensor, shape: Sequence[int], grad: Tensor, stride: int = 1, padding: int = 0) -> Tensor:
    if not _needs_gradient(x, grad) and grad.dtype == x.dtype:
        if _uses_winograd(x, shape, stride) and not is_compiling():
            return winograd.compute_weight_gradient(x, grad, padding)
        if _is_large(x, shape, stride) and x.dtype == torch.float32:
            return windows.compute_weight_gradient(x, grad, shape[-1], stride, padding)
        if _is_large(x, shape, stride) and padding == 1:
            return _sum_strip_gradients(x, shape, grad)
    return torch.nn.grad.conv2d_weight(x, shape, grad, stride, padding)


def compute_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, stride: int, padding: int, output_mask: Sequence[bool]
) -> tuple[Any, Any, Any]:
    """Return the gradients of `conv2d` for `x`, `weight` and the bias, or None where `output_mask` is false."""
    dx = None
    if output_mask[0] and _uses_winograd(grad, weight.shape, stride):
        dx = conv_transpose2d(grad, weight, stride, padding)
    elif output_mask[0]:
        geometry = [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], 1
        dx = torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, [True, False, False])[0]
    dweight = conv2d_weight(x, weight.shape, grad, stride, padding) if output_mask[1] else None
    return dx, dweight, grad.sum((0, 2, 3)) if output_mask[2] else None


def _allocate_output(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    return allocate_map(x, (x.shape[0], weight.shape[0], *(length + 2 * padding - 2 for length in x.shape[2:])))


@register_operator("winograd_conv2d", fake=_allocate_output)
def _conv2d_operator(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """Select the algorithm at run time. A compiler would unroll the loop over chunks."""
    return conv2d(x, weight, bias, 1, padding).contiguous(memory_format=get_memory_format(x))


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, transposed: bool
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry, ctx.transposed = (stride, padding), transposed
        return conv_transpose2d(x, weight, stride, padding) if transposed else conv2d(x, weight, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), grad = ctx.saved_tensors, grad.contiguous(memory_format=torch.channels_last)
        stride, padding = ctx.geometry
        if not ctx.transposed:
            return *compute_gradients(grad, x, weight, stride, padding, ctx.needs_input_grad), None, None, None
        dx = conv2d(grad, weight, None, stride, padding) if ctx.needs_input_grad[0] else None
        return dx, conv2d_weight(grad, weight.shape, x, stride, padding), None, None, None, None


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def _is_supported(x: Tensor) -> bool:
    """Exports and function transforms get PyTorch's operators, and so do float32 products of reduced precision."""
    if is_exporting() or type(x) is not Tensor or not x.is_cpu or x.stride(1) != 1 or is_transformed():
        return False
    if x.dtype != torch.float32:
        return x.itemsize == 2 and (not torch.is_autocast_enabled("cpu") or x.dtype == torch.get_autocast_dtype("cpu"))
    mkldnn: Any = torch.backends.mkldnn
    return not torch.is_autocast_enabled("cpu") and (is_compiling() or mkldnn.matmul.fp32_precision in ("none", "ieee"))


def _uses_winograd(x: Tensor, shape: Sequence[int], stride: int) -> bool:
    is_wide = min(shape[0], shape[1]) >= MIN_WINOGRAD_CHANNELS and shape[-1] == 3 and stride == 1
    return is_wide and x.dtype == torch.float32 and _is_supported(x) and x.numel() >= MIN_WINOGRAD_PIXELS * x.shape[1]


def _is_large(x: Tensor, shape: Sequence[int], stride: int) -> bool:
    """Return whether a weight gradient has a faster algorithm than oneDNN's."""
    if is_compiling() or shape[-1] == 1 or shape[1] < MIN_MATRIX_CHANNELS or not _is_supported(x):
        return False
    if x.dtype == torch.float32:
        return x.numel() >= MIN_MATRIX_NUMEL
    return x.shape[1:].numel() >= MIN_NUMEL_FOR_STRIPS and shape[-1] == 3 and stride == 1


def _sum_strip_gradients(x: Tensor, shape: Sequence[int], grad: Tensor) -> Tensor:
    total = x.new_zeros(shape, dtype=torch.float32).contiguous(memory_format=torch.channels_last)
    for image, image_grad in zip(x.split(1), grad.split(1), strict=True):
        for row in range(0, x.shape[2], STRIP_HEIGHT):
            strip = image[:, :, max(row - 1, 0) : row + STRIP_HEIGHT + 1]
            top, bottom = int(row == 0), int(row + STRIP_HEIGHT >= x.shape[2])
            strip = F.pad(strip, (0, 0, top, bottom)) if top or bottom else strip
            total += torch.nn.grad.conv2d_weight(strip, shape, image_grad[:, :, row : row + STRIP_HEIGHT], 1, (0, 1))
    return total.to(x.dtype)
