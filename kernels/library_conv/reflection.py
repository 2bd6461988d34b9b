"""The 3×3 convolution with reflection padding, without a padded copy of a large map."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..dispatch import is_transformed
from ..launch import allocate_map, get_memory_format
from ..library import differentiate_reference, register_operator
from .functional import compute_gradients, conv2d

# Below these input sizes, a padded copy costs less than the dozens of small calls that correct the borders.
MIN_NUMEL_FOR_BORDER_CORRECTION = {"cuda": 2**24, "cpu": 2**20}


def reflect_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Reflection and zero padding differ only in the outermost outputs, so large maps pad with zeros and correct those.

    The corrections run inside an operator, because a compiler would turn them into copies of the whole map.
    """
    if torch.compiler.is_exporting():
        return _compute_formula(x, weight, bias)
    if x.numel() < max(MIN_NUMEL_FOR_BORDER_CORRECTION["cuda" if x.is_cuda else "cpu"], 2 * weight.numel()):
        return conv2d(reflection_pad(x, 1), weight, bias)
    return _reflect_conv2d(x, weight, bias)


def reflection_pad(x: Tensor, padding: int) -> Tensor:
    # Autocast would pad in float32 on a CPU, and CUDA's padding does not preserve channels-last.
    with torch.autocast("cpu", enabled=False):
        y = F.pad(x, (padding,) * 4, mode="reflect")
    return y if is_transformed() else y.contiguous(memory_format=get_memory_format(x))


def _compute_formula(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.conv2d(F.pad(x, (1,) * 4, mode="reflect"), weight, bias)


def _iterate_borders(x: Tensor, weight: Tensor) -> Iterator[tuple[int, int, int, Tensor, Tensor, tuple[int, int]]]:
    """Yield each border's axis, index and mirrored index, and the input, filter and padding of its correction.

    The corners belong to the top and bottom borders.
    """
    for axis in (2, 3):
        for index, mirrored_index in ((0, 1), (-1, -2)):
            line = x.narrow(axis, mirrored_index, 1)
            if axis == 2:
                line = torch.cat([line[..., 1:2], line, line[..., -2:-1]], 3)
            line, taps = (
                each.contiguous(memory_format=get_memory_format(x)) for each in (line, weight.narrow(axis, index, 1))
            )
            yield axis, index, mirrored_index, line, taps, (axis - 2, 0)


def _count_reflect_flops(x: torch.Size, weight: torch.Size, *_: Any, **__: Any) -> int:
    batch_size, _channels, height, width = x
    return 2 * batch_size * weight[0] * weight[1] * (9 * height * width + 6 * (height + width))


def _allocate_reflect_gradients(grad: Tensor, x: Tensor, weight: Tensor, output_mask: list[bool]) -> list[Tensor]:
    gradients = allocate_map(x, x.shape), allocate_map(weight, weight.shape), weight.new_empty(len(weight))
    return [gradient for gradient, needed in zip(gradients, output_mask, strict=True) if needed]


@register_operator(
    "reflect_conv2d_backward",
    fake=_allocate_reflect_gradients,
    flops=lambda grad, x, weight, output_mask, **_: _count_reflect_flops(x, weight) * sum(output_mask[:2]),
)
def _reflect_conv2d_backward(grad: Tensor, x: Tensor, weight: Tensor, output_mask: list[bool]) -> list[Tensor]:
    dx, dweight, dbias = compute_gradients(grad, x, weight, 1, 1, output_mask)
    for axis, index, mirrored_index, line, taps, padding in _iterate_borders(x, weight) if any(output_mask[:2]) else ():
        line_grad = grad.narrow(axis, index, 1).contiguous(memory_format=get_memory_format(x))
        arguments = None, (1, 1), padding, (1, 1), False, (0, 0), 1, [*output_mask[:2], False]
        dline, dtaps, _ = torch.ops.aten.convolution_backward(line_grad, line, taps, *arguments)
        if output_mask[0]:
            if axis == 2:
                dline[..., 2].add_(dline[..., 0])
                dline[..., -3].add_(dline[..., -1])
                dline = dline[..., 1:-1]
            dx.narrow(axis, mirrored_index, 1).add_(dline)
        if output_mask[1]:
            dweight.narrow(axis, index, 1).add_(dtaps)
    gradients = [dx.contiguous(memory_format=get_memory_format(x))] if output_mask[0] else []
    gradients += [dweight.contiguous(memory_format=get_memory_format(weight))] if output_mask[1] else []
    return gradients + [dbias] * output_mask[2]


def _setup_reflect_context(ctx: Any, inputs: tuple[Tensor, Tensor, Tensor | None], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _differentiate_reflect(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():
        return tuple(differentiate_reference(_compute_formula, ctx.saved_tensors, grad))
    output_mask, (x, weight, _) = [*ctx.needs_input_grad, False][:3], ctx.saved_tensors
    gradients = iter(
        _reflect_conv2d_backward(grad.contiguous(memory_format=get_memory_format(x)), x, weight, output_mask)
    )
    return tuple(next(gradients) if needed else None for needed in output_mask)


@register_operator(
    "reflect_conv2d",
    fake=lambda x, weight, bias: allocate_map(x, (x.shape[0], weight.shape[0], *x.shape[2:])),
    backward=_differentiate_reflect,
    setup_context=_setup_reflect_context,
    flops=_count_reflect_flops,
)
def _reflect_conv2d(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = conv2d(x, weight, bias, padding=1).contiguous(memory_format=get_memory_format(x))
    for axis, index, _, line, taps, padding in _iterate_borders(x, weight):
        y.narrow(axis, index, 1).add_(F.conv2d(line, taps, padding=padding))
    return y
