"""The Triton path of the norms as registered operators. Triton is imported at the first launch."""

from typing import Any

import torch
from torch import Tensor

from ..launch import allocate_map, run_tuned
from ..library import differentiate_reference, register_operator
from . import reference


def _allocate_outputs(x: Tensor, norm: str | None, upsample: int = 1) -> tuple[Tensor, Tensor]:
    """Allocate the output, and the means and reciprocal standard deviations that backward does not recompute."""
    n, c, h, w = x.shape
    group_count = n if norm == "instance" else int(norm == "batch")
    return allocate_map(x, (n, c, h * upsample, w * upsample)), x.new_empty((group_count, 2, c), dtype=torch.float32)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.options = inputs[3:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _make_backward(formula: Any, compute_gradients: Any) -> Any:
    """Return an autograd formula that calls `compute_gradients`, or differentiates `formula` under `create_graph`."""

    def backward(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
        *inputs, stats = ctx.saved_tensors
        gradients = []
        if grad is not None and torch.is_grad_enabled():
            gradients = differentiate_reference(lambda *inputs: formula(*inputs, *ctx.options), inputs, grad)
        elif grad is not None:
            gradients = compute_gradients(grad, *inputs, stats, *ctx.options)
        return *gradients, *[None] * (3 + len(ctx.options) - len(gradients))

    return backward


def _reduce_parameter_gradients(sums: Tensor, *parameters: Tensor | None) -> list[Tensor | None]:
    """Convert the float32 `(N, 2, C)` gradients of scale and shift to the shapes and dtypes of `parameters`."""
    return [
        sums[:, index].sum_to_size(p.shape).to(p.dtype) if p is not None and p.requires_grad else None
        for index, p in enumerate(parameters)
    ]


@register_operator("plane_norm_backward", fake=lambda grad, x, *_: _allocate_outputs(x, "instance"))
def _instance_norm_backward(
    grad: Tensor, x: Tensor, gamma: Tensor | None, beta: Tensor | None, stats: Tensor, offset: float, slope: float
) -> tuple[Tensor, Tensor]:
    from .instance_kernels import TILES, launch_backward

    def run(tile: Any) -> tuple[Tensor, Tensor]:
        dx = allocate_map(x, x.shape)
        return dx, launch_backward(grad, x, gamma, beta, stats, dx, offset, slope, tile)

    return run_tuned("plane_norm_backward", (grad, x), TILES, run)


def _compute_instance_norm_gradients(
    grad: Tensor, x: Tensor, gamma: Any, beta: Any, stats: Tensor, offset: float, eps: float, slope: float
) -> list[Tensor | None]:
    dx, sums = _instance_norm_backward(grad, x, gamma, beta, stats, offset, slope)
    return [dx, *_reduce_parameter_gradients(sums, gamma, beta)]


@register_operator(
    "plane_norm",
    fake=lambda x, *_: _allocate_outputs(x, "instance"),
    backward=_make_backward(reference.instance_norm_affine, _compute_instance_norm_gradients),
    setup_context=_setup_context,
)
def instance_norm_affine(
    x: Tensor, gamma: Tensor | None, beta: Tensor | None, offset: float, eps: float, slope: float
) -> tuple[Tensor, Tensor]:
    from .instance_kernels import TILES, launch_forward

    def run(tile: Any) -> tuple[Tensor, Tensor]:
        y, stats = _allocate_outputs(x, "instance")
        launch_forward(x, gamma, beta, y, stats, offset, eps, slope, tile)
        return y, stats

    return run_tuned("plane_norm", (x,), TILES, run)


def _allocate_spade_gradients(grad: Tensor, x: Tensor, gamma: Tensor, beta: Tensor | None, *_: Any) -> list[Tensor]:
    return [allocate_map(x, p.shape, p.dtype) for p in (x, gamma, beta) if p is not None]


# fmt: off
@register_operator("group_norm_backward", fake=lambda grad, x, *_: _allocate_outputs(x, "instance"))
def _group_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, stats: Tensor,
    group_size: int, slope: float, silu: bool,
) -> tuple[Tensor, Tensor]:
    from .group_kernels import launch_backward
    from .instance_kernels import TILES

    def run(tile: Any) -> tuple[Tensor, Tensor]:
        dx, sums = _allocate_outputs(x, "instance")
        launch_backward(grad, x, weight, bias, stats, dx, sums, group_size, slope, silu, tile)
        return dx, sums

    return run_tuned("group_norm_backward", (grad, x, silu), TILES, run)


def _compute_group_norm_gradients(
    grad: Tensor, x: Tensor, weight: Any, bias: Any, stats: Tensor,
    group_size: int, eps: float, slope: float, silu: bool,
) -> list[Tensor | None]:
    dx, sums = _group_norm_backward(grad, x, weight, bias, stats, group_size, slope, silu)
    return [dx, *_reduce_parameter_gradients(sums, weight, bias)]


@register_operator(
    "group_norm",
    fake=lambda x, *_: _allocate_outputs(x, "instance"),
    backward=_make_backward(reference.group_norm, _compute_group_norm_gradients),
    setup_context=_setup_context,
)
def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, group_size: int, eps: float, slope: float, silu: bool
) -> tuple[Tensor, Tensor]:
    from .group_kernels import launch_forward
    from .instance_kernels import TILES

    def run(tile: Any) -> tuple[Tensor, Tensor]:
        y, stats = _allocate_outputs(x, "instance")
        launch_forward(x, weight, bias, y, stats, group_size, eps, slope, silu, tile)
        return y, stats

    return run_tuned("group_norm", (x, silu), TILES, run)


@register_operator("pixel_norm_backward", fake=_allocate_spade_gradients)
def _spade_backward(
    grad: Tensor, x: Tensor, gamma: Tensor, beta: Tensor | None, stats: Tensor,
    norm: str | None, eps: float, slope: float, factor: int, upsample: int,
) -> list[Tensor]:
    from .spade_kernels import BACKWARD_TILES, launch_backward

    def run(tile: Any) -> list[Tensor]:
        gradients = _allocate_spade_gradients(grad, x, gamma, beta)
        launch_backward(grad, x, gamma, beta, stats, gradients, norm, eps, slope, factor, upsample, tile)
        return gradients

    return run_tuned("pixel_norm_backward", (grad, x, gamma, beta, norm, factor), BACKWARD_TILES, run)


@register_operator(
    "pixel_norm",
    fake=lambda x, gamma, beta, norm, eps, slope, factor, upsample: _allocate_outputs(x, norm, upsample),
    backward=_make_backward(reference.spade_norm, _spade_backward),
    setup_context=_setup_context,
)
def spade_norm(
    x: Tensor, gamma: Tensor, beta: Tensor | None,
    norm: str | None, eps: float, slope: float, factor: int, upsample: int,
) -> tuple[Tensor, Tensor]:
    from .instance_kernels import TILES
    from .spade_kernels import launch_forward

    def run(tile: Any) -> tuple[Tensor, Tensor]:
        y, stats = _allocate_outputs(x, norm, upsample)
        launch_forward(x, gamma, beta, y, stats, norm, eps, slope, factor, upsample, tile)
        return y, stats

    return run_tuned("pixel_norm", (x, gamma, beta, norm, factor, upsample), TILES, run)
# fmt: on
