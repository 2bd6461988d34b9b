"""The registered operators of the Triton backend. Feature maps are dense and channels-last.

They take the fields of the named tuples in `specs.py` as flat arguments. Triton is imported at the first launch.
"""

from typing import Any

import torch
from torch import Tensor

from ..library import register_operator
from .specs import Activation, Epilogue, Geometry, allocate_channels_last


def _allocate_stage_outputs(x: Tensor, weight: Tensor | None, geometry: list[int], size: list[int], *rest: Any) -> Any:
    (slope_tensor, *_, reduction, _, pool), (*_, transposed, flipped) = rest[4:], geometry
    channels = x.shape[1] if weight is None else weight.shape[int(transposed != flipped)]
    row_count = 3 if reduction == "sums" and slope_tensor is not None else 2
    return (
        x.new_empty(0) if reduction == "statistics_only" else allocate_channels_last(x, channels, size),
        x.new_empty((x.shape[0], row_count, channels), dtype=torch.float32) if reduction else x.new_empty(0),
        allocate_channels_last(x, x.shape[1], [x.shape[2] // 2, x.shape[3] // 2]) if pool else x.new_empty(0),
    )


def _count_stage_flops(
    x: torch.Size, weight: torch.Size | None, geometry: list[int], size: list[int], *_: Any, **__: Any
) -> int:
    height, width = x[2:] if Geometry(*geometry).transposed else size  # type: ignore[arg-type]
    return 0 if weight is None else 2 * x[0] * height * width * weight[0] * weight[1] * geometry[0] ** 2


@register_operator("conv_stage", fake=_allocate_stage_outputs, flops=_count_stage_flops)
def conv_stage(
    x: Tensor,
    weight: Tensor | None,
    geometry: list[int],
    size: list[int],
    statistics: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    addend: Tensor | None,
    slope_tensor: Tensor | None,
    slope: float | None,
    scale_offset: float,
    bias: Tensor | None,
    gate: Tensor | None,
    residual: Tensor | None,
    output_scale: float,
    residual_scale: float,
    output_slope: float | None,
    reduction: str,
    eps: float,
    pool: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Apply a convolution, or a window average if `weight` is None, between a prologue and an epilogue.

    Returns the output, the `reduction` ("statistics", "statistics_only" or "sums") and, if `pool`, the 2×2 average of
    `x`. Results that were not requested are empty.
    """
    from . import launch

    activation = _make_activation(statistics, scale, shift, addend, slope_tensor, slope, scale_offset)
    epilogue = Epilogue(bias, gate, residual, output_scale, residual_scale, output_slope)
    arguments = _make_geometry(geometry), size, activation, epilogue, reduction, eps, pool
    outputs = launch.run_window(x, *arguments) if weight is None else launch.run_conv(x, weight, *arguments)
    output, reduced, pooled = (x.new_empty(0) if each is None else each for each in outputs)
    return output, reduced, pooled


def _count_weight_gradient_flops(
    x: torch.Size, grad: torch.Size, weight: torch.Size, geometry: list[int], *_: Any, **__: Any
) -> int:
    height, width = (x if Geometry(*geometry).flipped else grad)[2:]  # type: ignore[arg-type]
    return 2 * x[0] * height * width * weight[0] * weight[1] * geometry[0] ** 2


@register_operator(
    "conv_weight_gradient",
    fake=lambda x, grad, weight, *rest: (
        torch.empty_like(weight),
        x.new_empty(len(weight) * rest[-1], dtype=torch.float32),
    ),
    flops=_count_weight_gradient_flops,
)
def conv_weight_gradient(
    x: Tensor,
    grad: Tensor,
    weight: Tensor,
    geometry: list[int],
    statistics: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    addend: Tensor | None,
    slope_tensor: Tensor | None,
    slope: float | None,
    scale_offset: float,
    output_scale: float,
    sample_weights: Tensor | None,
    needs_bias: bool,
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `weight` and, if `needs_bias`, of the bias, to which `sample_weights` applies."""
    from . import launch

    activation = _make_activation(statistics, scale, shift, addend, slope_tensor, slope, scale_offset)
    return launch.run_weight_gradient(
        x, grad, weight, _make_geometry(geometry), activation, output_scale, sample_weights, needs_bias
    )


@register_operator("conv_norm_gradient", fake=lambda grad, x, *_: allocate_channels_last(x, x.shape[1], x.shape[2:]))
def conv_norm_gradient(
    grad: Tensor,
    x: Tensor,
    sums: Tensor,
    statistics: Tensor,
    scale: Tensor | None,
    scale_offset: float,
    residual: Tensor | None,
    residual_scale: float,
) -> Tensor:
    from . import launch

    activation = _make_activation(statistics, scale, None, None, None, None, scale_offset)
    epilogue = Epilogue(residual=residual, residual_scale=residual_scale)
    return launch.run_norm_gradient(grad, x, sums, activation, epilogue)


def _allocate_tangent_outputs(x: Tensor, tangent: Tensor, _: Tensor, __: Tensor, slope: float) -> tuple[Tensor, Tensor]:
    return tangent.new_empty(0) if slope == 1 else torch.empty_like(tangent), torch.empty_like(x)


@register_operator("leaky_relu_tangent", fake=_allocate_tangent_outputs)
def leaky_relu_tangent(
    x: Tensor, tangent: Tensor, sample_weights: Tensor, tangent_weight: Tensor, slope: float
) -> tuple[Tensor, Tensor]:
    from . import launch

    activated, combined = _allocate_tangent_outputs(x, tangent, sample_weights, tangent_weight, slope)
    weights = sample_weights.contiguous(), tangent_weight
    launch.run_tangent(x, tangent, None if slope == 1 else activated, combined, *weights, slope=slope)
    return activated, combined


def _make_geometry(fields: list[int]) -> Geometry:
    return Geometry(*fields[:3], *map(bool, fields[3:]))  # type: ignore[arg-type]


def _make_activation(statistics: Tensor | None, scale: Tensor | None, shift: Tensor | None, *rest: Any) -> Activation:
    scale, shift = (p if p is None or p.stride(-1) == 1 else p.contiguous() for p in (scale, shift))
    strides = (p.stride(0) if p is not None and p.ndim == 2 else 0 for p in (scale, shift))
    return Activation(statistics, scale, shift, *rest, *strides)
