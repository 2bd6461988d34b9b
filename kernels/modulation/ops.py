"""The Triton path of `spade_modulation`: registered operators that prepare and combine cuBLAS matrix products.

`pack_cells` and `unpack_cells` are linear and are each other's transpose, so derivatives of any order use the kernel.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..library import register_operator
from .reference import Convolution, apply_output_convs
from .transforms import get_transform

SPLIT_COUNT = 8


def _allocate_packed(
    x: Tensor, gate: Tensor | None, kind: str, output_size: int, reflect: bool, dtype: Any
) -> list[Tensor]:
    transform, (n, channels, height, width) = get_transform(kind, output_size, True), x.shape
    cell_count = n * (height // transform.cell_size) * (width // transform.cell_size)
    if kind != "sums":  # tensor cores need 16-byte aligned rows, and a condition often has 67 or 151 channels
        channels += -channels % 8
    return [x.new_empty((batch, cell_count, terms * channels), dtype=dtype) for batch, terms in transform.groups]


def _allocate_map(
    packed: list[Tensor], gate: Tensor | None, bias: Tensor | None, shape: list[int], *options: Any
) -> Tensor:
    return torch.empty(shape, dtype=options[-1], device=packed[0].device, memory_format=torch.channels_last)


def _setup_pack(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, gate, *options, _ = inputs
    ctx.save_for_backward(gate)
    ctx.options = list(x.shape), *options, x.dtype


def _pack_backward(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    return unpack_cells(grads, *ctx.saved_tensors, None, *ctx.options), *[None] * 5


@register_operator("pack_cells", fake=_allocate_packed, backward=_pack_backward, setup_context=_setup_pack)
def pack_cells(
    x: Tensor, gate: Tensor | None, kind: str, output_size: int, reflect: bool, dtype: torch.dtype
) -> list[Tensor]:
    """Apply the transform `kind` to `x`, which counts as zero where `gate` is not positive."""
    from .kernels import launch_transform

    packed = _allocate_packed(x, gate, kind, output_size, reflect, dtype)
    launch_transform(x, packed, gate, None, get_transform(kind, output_size, True), True, reflect)
    return packed


def _setup_unpack(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    packed, gate, bias, _, *options, _ = inputs
    ctx.save_for_backward(gate)
    ctx.options = *options, packed[0].dtype
    ctx.bias_dtype = bias.dtype if bias is not None and bias.requires_grad else None


def _unpack_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    grads = pack_cells(grad, *ctx.saved_tensors, *ctx.options)
    middle = grads[0][len(grads[0]) // 2]  # already summed over the positions of each cell
    return grads, None, None if ctx.bias_dtype is None else middle.sum(0, dtype=ctx.bias_dtype), *[None] * 5


@register_operator("unpack_cells", fake=_allocate_map, backward=_unpack_backward, setup_context=_setup_unpack)
def unpack_cells(
    packed: list[Tensor], gate: Tensor | None, bias: Tensor | None, shape: list[int],
    kind: str, output_size: int, reflect: bool, dtype: torch.dtype,
) -> Tensor:  # fmt: skip
    """Apply the transpose of `pack_cells`, returning a channels-last map of this `shape`. Only "sums" takes `bias`."""
    from .kernels import launch_transform

    x = _allocate_map(packed, gate, bias, shape, dtype)
    packed, bias = [matrix.contiguous() for matrix in packed], None if bias is None else bias.contiguous()
    launch_transform(x, packed, gate, bias, get_transform(kind, output_size, False), False, reflect)
    return x


class _BatchedLinear(torch.autograd.Function):
    """`x @ weight.mT`, whose weight gradient is split over the cells: unsplit, it has too few tiles to fill a GPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return torch.bmm(x, weight.mT)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), grad_weight = ctx.saved_tensors, None
        if ctx.needs_input_grad[1]:
            splits = 1 if x.shape[1] % SPLIT_COUNT else SPLIT_COUNT
            left, right = (t.unflatten(1, (splits, x.shape[1] // splits)).flatten(0, 1) for t in (grad, x))
            grad_weight = torch.bmm(left.mT, right).unflatten(0, (-1, splits)).sum(1, dtype=weight.dtype)
        return torch.bmm(grad, weight) if ctx.needs_input_grad[0] else None, grad_weight


def _convolve_cells(x: Tensor, weight: Tensor, bias: Tensor, output_size: int, reflect: bool) -> Tensor:
    """Compute the hidden convolution (`output_size` 2 or 3), or the ReLU and an output convolution (4 or 5)."""
    gate, input_size = (x.detach(), 3) if output_size > 3 else (None, 1)
    differences = pack_cells(x, gate, "differences", output_size | 1, reflect, x.dtype)
    taps = pack_cells(weight, None, "taps", output_size | 1, False, x.dtype)
    products = [_BatchedLinear.apply(*operands) for operands in zip(differences, taps, strict=True)]
    shape = [x.shape[0], weight.shape[0], *(size // input_size * output_size for size in x.shape[2:])]
    return unpack_cells(products, None, bias, shape, "sums", output_size, False, x.dtype)


def compute_branches(
    condition: Tensor, hidden_conv: Convolution, output_convs: Sequence[Convolution], factor: int, reflect: bool
) -> list[Tensor]:
    hidden = _convolve_cells(condition, *hidden_conv, min(factor, 3), reflect)
    if factor < 4:  # all hidden values in a cell differ, so only the first convolution has redundant products
        return apply_output_convs(hidden, output_convs, reflect)
    parts = hidden.split([weight.shape[1] for weight, _ in output_convs], 1)
    return [_convolve_cells(x, *conv, min(factor, 5), reflect) for x, conv in zip(parts, output_convs, strict=True)]
