"""Launches the Triton kernels of the fused convolution, or cuDNN between Triton passes where that is faster."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import autotune
from ..launch import cdiv, launch_kernel, next_power_of_2
from ..norm.instance_kernels import merge_kernel
from . import kernels, plans
from .filters import prepare_filter, unfold_filter_gradient
from .plans import Plan
from .specs import IDENTITY, Activation, Epilogue, Geometry, allocate_channels_last, split_activation

PASS_TILE_SIZE = 4096
WEIGHT_GRADIENT_PROGRAMS = 528  # four for each multiprocessor of an H100

type Outputs = tuple[Tensor | None, Tensor | None, Tensor | None]  # the output, its reduction and the pooled input


def run_window(
    x: Tensor,
    geometry: Geometry,
    size: list[int],
    activation: Activation = IDENTITY,
    epilogue: Epilogue | None = None,
    reduction: str = "",
    eps: float = 0.0,
    pool: bool = False,
) -> Outputs:
    """Average `x` over windows, between the prologue and the epilogue. A transposed reflection sums its mirrors."""
    batch_size, channels, height, width = x.shape
    block_m, block_n = _get_pass_tile(channels)
    tile_count = cdiv(size[0] * size[1], block_m)
    output = None if reduction == "statistics_only" else allocate_channels_last(x, channels, size)
    pooled = allocate_channels_last(x, channels, [height // 2, width // 2]) if pool else None
    epilogue = _add_partials(epilogue or Epilogue(), activation, reduction, x, tile_count, channels)
    launch_kernel(
        kernels.window_kernel,
        (batch_size * tile_count * cdiv(channels, block_n),),
        *(x, output, pooled, *split_activation(activation, epilogue), epilogue, height, width, channels, *size),
        *geometry[:4],
        MIRRORS=_count_mirrors(geometry, size),
        RESIDUAL_SHIFT=_get_residual_shift(epilogue, size),
        ALIGN=math.gcd(channels, 8),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
    )
    return output, _reduce_partials(epilogue, size[0] * size[1], block_m, eps), pooled


def run_conv(
    x: Tensor,
    weight: Tensor,
    geometry: Geometry,
    size: list[int],
    activation: Activation,
    epilogue: Epilogue,
    reduction: str,
    eps: float,
    pool: bool,
) -> Outputs:
    filter_ = prepare_filter(weight, geometry, x.dtype)
    in_channels, out_channels = x.shape[1], filter_.shape[int(geometry.transposed)]
    activates = epilogue.gate is None and not activation.is_identity()
    tap_count = cdiv(geometry.kernel_size, geometry.stride if geometry.transposed else 1) ** 2
    candidates = plans.add_library_plan(plans.list_conv_plans(in_channels, out_channels, activates), x)
    is_small = len(x) * size[0] * size[1] * tap_count * in_channels * out_channels < plans.MIN_MACS
    arguments = x, filter_, geometry, size, activation, epilogue, reduction, eps, pool
    run = partial(_run_conv_plan, *arguments)
    return run(autotune.select_config("conv", _describe(arguments), candidates, run, x.device, is_small=is_small))


def _run_conv_plan(
    x: Tensor,
    filter_: Tensor,
    geometry: Geometry,
    size: list[int],
    activation: Activation,
    epilogue: Epilogue,
    reduction: str,
    eps: float,
    pool: bool,
    plan: Plan | None,
) -> Outputs:
    pooled, is_reflected = None, _count_mirrors(geometry, size) > 0
    if epilogue.gate is None and not is_reflected and (plan is None or plan.preactivate):
        x, geometry, pooled = _run_input_pass(x, geometry, activation, pads=plan is None, pool=pool)
        activation = IDENTITY
    padded_geometry = geometry._replace(padding=0, reflect=False) if is_reflected else geometry
    padded_size = [length + 2 * geometry.padding * is_reflected for length in size]
    if plan is None:
        y = _call_library_conv(x, filter_, padded_geometry, padded_size)
        if is_reflected:
            return run_window(y, Geometry(1, 1, geometry.padding, True, True), size, activation, epilogue, reduction)
        if epilogue.is_identity():
            return (
                y,
                run_window(y, Geometry(), size, reduction="statistics_only", eps=eps)[1] if reduction else None,
                pooled,
            )
        return *run_window(y, Geometry(), size, activation, epilogue, reduction, eps)[:2], pooled

    out_channels, phases = filter_.shape[int(geometry.transposed)], geometry.stride if geometry.transposed else 1
    border = allocate_channels_last(x, out_channels, padded_size) if is_reflected else None
    if border is not None:  # only its outermost pixels are written and read
        tile_count = cdiv(math.prod(padded_size) - math.prod(size), plan.block_m)
        tensors = x, filter_, border, None, None
        _launch_conv(tensors, padded_geometry, IDENTITY, Epilogue(), plan, tile_count, geometry.padding)
    pixel_count = cdiv(size[0], phases) * cdiv(size[1], phases)
    tile_count = phases**2 * cdiv(pixel_count, plan.block_m)
    output = allocate_channels_last(x, out_channels, size)
    fused_pooled = allocate_channels_last(x, x.shape[1], size) if pool and pooled is None else None
    epilogue = _add_partials(epilogue, activation, reduction, x, tile_count, out_channels)
    _launch_conv((x, filter_, output, fused_pooled, border), geometry, activation, epilogue, plan, tile_count)
    return (
        output,
        _reduce_partials(epilogue, pixel_count, plan.block_m, eps),
        fused_pooled if pooled is None else pooled,
    )


def _call_library_conv(x: Tensor, filter_: Tensor, geometry: Geometry, size: list[int]) -> Tensor:
    if geometry.transposed:
        overlap = geometry.kernel_size - 2 * geometry.padding - geometry.stride
        extra = [out - length * geometry.stride - overlap for out, length in zip(size, x.shape[2:], strict=True)]
        y = F.conv_transpose2d(x, filter_, None, geometry.stride, geometry.padding, extra)
    else:
        y = F.conv2d(x, filter_, None, geometry.stride, geometry.padding)
    return y.contiguous(memory_format=torch.channels_last)


def _launch_conv(
    tensors: tuple[Any, ...],
    geometry: Geometry,
    activation: Activation,
    epilogue: Epilogue,
    plan: Plan,
    tile_count: int,
    border_width: int = 0,
) -> None:
    (batch_size, in_channels, *in_size), (_, out_channels, *size) = tensors[0].shape, tensors[2].shape
    launch_kernel(
        kernels.conv_kernel,
        (batch_size * tile_count * cdiv(out_channels, plan.block_n),),
        *(*tensors, *split_activation(activation, epilogue), epilogue),
        *(*in_size, in_channels, *size, out_channels, *geometry[:5]),
        RESIDUAL_SHIFT=_get_residual_shift(epilogue, size),
        SINGLE_GROUP=in_channels <= min(plans.get_group_size(in_channels), plan.block_k),
        MIRRORS=_count_mirrors(geometry, size),
        BORDER=border_width,
        **_get_plan_settings(plan, in_channels, out_channels),
    )


def run_weight_gradient(
    x: Tensor,
    grad: Tensor,
    weight: Tensor,
    geometry: Geometry,
    activation: Activation,
    output_scale: float,
    sample_weights: Tensor | None,
    needs_bias: bool,
) -> tuple[Tensor, Tensor]:
    """Return the gradients of `weight` and the bias. For a `flipped` geometry, `grad` is on the filter's input side."""
    inputs, outputs = (grad, x) if geometry.flipped else (x, grad)
    candidates = plans.add_library_plan(plans.list_weight_gradient_plans(inputs.shape[1], outputs.shape[1]), x)
    is_small = outputs.numel() * geometry.kernel_size**2 * inputs.shape[1] < plans.MIN_MACS
    arguments = x, grad, geometry, activation, output_scale, sample_weights, needs_bias
    run = partial(_run_weight_gradient_plan, *arguments)
    plan = autotune.select_config(
        "conv_weight_gradient", _describe(arguments), candidates, run, x.device, is_small=is_small
    )
    filter_grad, bias_grad = run(plan)
    return unfold_filter_gradient(filter_grad, weight, geometry, output_scale), bias_grad


def _run_weight_gradient_plan(
    x: Tensor,
    grad: Tensor,
    geometry: Geometry,
    activation: Activation,
    output_scale: float,
    sample_weights: Tensor | None,
    needs_bias: bool,
    plan: Plan | None,
) -> tuple[Tensor, Tensor]:
    if plan is None:
        x, geometry, _ = _run_input_pass(x, geometry, activation, pads=True, pool=False)
        activation = IDENTITY
    inputs, outputs = (grad, x) if geometry.flipped else (x, grad)
    (batch_size, in_channels, *in_size), (_, out_channels, *out_size) = inputs.shape, outputs.shape
    shape = (out_channels, geometry.kernel_size, geometry.kernel_size, in_channels)
    if plan is None:
        layout = [geometry.stride] * 2, [geometry.padding] * 2, [1, 1], False, [0, 0], 1
        template = x.new_empty(shape).movedim(3, 1)
        result = torch.ops.aten.convolution_backward(outputs, inputs, template, None, *layout, [False, True, False])[1]
        means = run_window(grad, Geometry(), out_size, reduction="statistics_only", eps=1.0)[1] if needs_bias else None
        sums = None if means is None else means[:, :1]
        return result, _reduce_bias_sums(x, sums, sample_weights, output_scale * math.prod(out_size))

    settings = _get_plan_settings(plan, in_channels, out_channels)
    column_blocks = cdiv(in_channels, settings["GROUP"]) * cdiv(shape[1] ** 2, plan.block_k // settings["GROUP"])
    program_count = batch_size * (column_blocks + needs_bias) * cdiv(out_channels, plan.block_n)
    splits = max(1, min(WEIGHT_GRADIENT_PROGRAMS // program_count, math.prod(out_size) // (8 * plan.block_m)))
    partials = x.new_empty((batch_size * splits, *shape), dtype=torch.float32)
    sums = partials.new_empty((batch_size, splits, out_channels)) if needs_bias else None
    launch_kernel(
        kernels.weight_gradient_kernel,
        (program_count * splits,),
        *(inputs, outputs, partials, sums, *((IDENTITY, activation) if geometry.flipped else (activation, IDENTITY))),
        *(*in_size, in_channels, *out_size, out_channels, splits, *geometry[:4]),
        **settings,
    )
    return partials.sum(0).movedim(3, 1), _reduce_bias_sums(x, sums, sample_weights, output_scale)


def _reduce_bias_sums(x: Tensor, sums: Tensor | None, sample_weights: Tensor | None, scale: float) -> Tensor:
    if sums is None:
        return x.new_empty(0, dtype=torch.float32)
    batch_size, part_count, channels = sums.shape
    result = sums.new_empty(channels)
    arguments = sums, sample_weights, result, batch_size * part_count, part_count, channels, sums.stride(0), scale
    launch_kernel(kernels.bias_kernel, (cdiv(channels, 16),), *arguments, BLOCK_M=128, BLOCK_N=16)
    return result


def run_norm_gradient(grad: Tensor, x: Tensor, sums: Tensor, activation: Activation, epilogue: Epilogue) -> Tensor:
    batch_size, channels, *size = x.shape
    block_m, block_n = _get_pass_tile(channels)
    dx = allocate_channels_last(x, channels, size)
    launch_kernel(
        kernels.norm_gradient_kernel,
        (batch_size * cdiv(size[0] * size[1], block_m) * cdiv(channels, block_n),),
        *(grad, x, dx, sums, activation, epilogue, *size, channels, sums.stride(0)),
        RESIDUAL_SHIFT=_get_residual_shift(epilogue, size),
        ALIGN=math.gcd(channels, 8),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
    )
    return dx


def run_tangent(
    x: Tensor, tangent: Tensor, activated: Tensor | None, combined: Tensor, *weights: Tensor, slope: float
) -> None:
    numel = x.shape[1:].numel()
    arguments = x, tangent, activated, combined, *weights, numel, len(tangent), slope
    launch_kernel(kernels.tangent_kernel, (len(x) * cdiv(numel, 2048),), *arguments, BLOCK=2048)


def _run_input_pass(
    x: Tensor, geometry: Geometry, activation: Activation, *, pads: bool, pool: bool
) -> tuple[Tensor, Geometry, Tensor | None]:
    """Activate `x` and, if `pads`, apply its reflection padding. Returns the geometry that remains to be applied."""
    padding = geometry.padding if pads and geometry.reflect else 0
    if activation.is_identity() and not padding and not pool:
        return x, geometry, None
    size = [length + 2 * padding for length in x.shape[2:]]
    output, _, pooled = run_window(x, Geometry(1, 1, padding, padding > 0), size, activation, pool=pool)
    assert output is not None
    return output, geometry._replace(padding=0, reflect=False) if padding else geometry, pooled


def _add_partials(
    epilogue: Epilogue, activation: Activation, reduction: str, x: Tensor, tile_count: int, channels: int
) -> Epilogue:
    if not reduction:
        return epilogue
    row_count = 3 if reduction == "sums" and activation.slope_tensor is not None else 2
    return epilogue._replace(partials=x.new_empty((len(x), tile_count, row_count, channels), dtype=torch.float32))


def _reduce_partials(epilogue: Epilogue, pixel_count: int, block_m: int, eps: float) -> Tensor | None:
    if epilogue.partials is None:
        return None
    if epilogue.gate is not None:
        return epilogue.partials.sum(1)
    batch_size, tile_count, _, channels = epilogue.partials.shape
    statistics = epilogue.partials.new_empty((batch_size, 2, channels))
    arguments = epilogue.partials, statistics, tile_count, pixel_count, channels, block_m, eps
    block_parts = 32 if tile_count <= 128 else 512
    launch_kernel(merge_kernel, (batch_size * cdiv(channels, 8),), *arguments, BLOCK_PARTIALS=block_parts, BLOCK_C=8)
    return statistics


def _get_pass_tile(channels: int) -> tuple[int, int]:
    block_n = min(max(next_power_of_2(channels), 8), 64)
    return PASS_TILE_SIZE // max(block_n, 32), block_n


def _get_plan_settings(plan: Plan, in_channels: int, out_channels: int) -> dict[str, int]:
    return {
        "ALIGN": math.gcd(in_channels, 8),
        "OUT_ALIGN": math.gcd(out_channels, 8),
        "GROUP": min(plans.get_group_size(in_channels), plan.block_k),
        "BLOCK_M": plan.block_m,
        "BLOCK_N": plan.block_n,
        "BLOCK_K": plan.block_k,
        "num_warps": plan.warp_count,
        "num_stages": plan.stage_count,
    }


def _count_mirrors(geometry: Geometry, size: list[int]) -> int:
    """Return the kernels' `MIRRORS`, which is 0 except for the adjoint of reflection padding."""
    if not (geometry.reflect and geometry.transposed):
        return 0
    return 2 if min(size) >= 2 * geometry.padding + 2 else 3


def _get_residual_shift(epilogue: Epilogue, size: list[int]) -> int:
    return int(epilogue.residual is not None and list(epilogue.residual.shape[2:]) != list(size))


def _describe(value: Any) -> Any:
    """Return the autotuner's key for `value`: shapes and dtypes for tensors, and no values of floats."""
    if isinstance(value, Tensor):
        return *value.shape, value.dtype
    if isinstance(value, tuple | list):
        return tuple(map(_describe, value))
    return value == 1 if isinstance(value, float) else value
