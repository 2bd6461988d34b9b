"""The forward and backward passes of the Triton backend, as sequences of the registered operators.

Only a layer's raw input is saved. The backward pass recomputes the activated feature map as it loads that input.
"""

from typing import Any

import torch
from torch import Tensor

from ..library import differentiate_reference
from . import ops, reference
from .ops import run_stage
from .specs import (
    IDENTITY,
    Activation,
    ConvInputs,
    ConvOptions,
    Epilogue,
    Geometry,
    NormGradient,
    Stage,
    WeightGradient,
    get_geometry,
    get_output_size,
)

BOX, BOX_ADJOINT, AVERAGE_POOL = Geometry(2, padding=1), Geometry(2), Geometry(2, stride=2)


def to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def compute_statistics(x: Tensor, eps: float) -> Tensor:
    return run_stage(Stage(x.detach(), list(x.shape[2:]), reduction="statistics_only", eps=eps))[1]


def prepare_filter(weight: Tensor, options: ConvOptions, dtype: torch.dtype) -> Tensor:
    if options.resample is None and weight.dtype == dtype and weight.is_contiguous(memory_format=torch.channels_last):
        return weight
    geometry = get_geometry(weight, options)
    return ops.fold_filter(weight, geometry.kernel_size, geometry.flipped, dtype)


def apply_box(x: Tensor, activation: Activation = IDENTITY, pool: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """Average every 2×2 window that overlaps the activated `x`. The size grows by one."""
    return run_stage(Stage(x, [x.shape[2] + 1, x.shape[3] + 1], None, BOX, activation, pool=pool))


def run_with_box(stage: Stage) -> tuple[Tensor, Tensor, Tensor]:
    """Run the stage of a resampling, with a separate pass on its large side if its filter does not include the box."""
    prologue, remaining = stage.split_activation()
    if stage.geometry.kernel_size == 4:
        return run_stage(stage)
    if stage.geometry.transposed:
        y = run_stage(Stage(stage.x, [length + 1 for length in stage.size], stage.filter, stage.geometry, prologue))[0]
        return run_stage(stage._replace(x=y, filter=None, geometry=BOX_ADJOINT, activation=remaining))
    x, _, pooled = apply_box(stage.x, prologue, stage.pool)
    output, reduced, _ = run_stage(stage._replace(x=x, activation=remaining, pool=False))
    return output, reduced, pooled


def compute_input_gradient(
    grad: Tensor,
    x: Tensor,
    filter_: Tensor | None,
    geometry: Geometry,
    options: ConvOptions,
    activation: Activation,
    skip_grad: Tensor | None = None,
    needs_sums: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `x` and of the activation's input, and the `(N, 2 or 3, C)` parameter gradients.

    For an upsampling, the caller applies the box to `grad`, once for both gradients.
    """
    skip = Epilogue(residual=skip_grad, residual_scale=0.25 if options.resample == "down" else 1.0)
    is_normalized, activation_input = activation.statistics is not None, None if activation.is_identity() else x
    epilogue = Epilogue() if is_normalized else skip
    epilogue = epilogue._replace(activation_input=activation_input, output_scale=options.output_scale)
    geometry = geometry if filter_ is None else geometry._replace(transposed=not geometry.transposed)
    stage = Stage(
        grad, list(x.shape[2:]), filter_, geometry, activation, epilogue, "sums" * (needs_sums or is_normalized)
    )
    grad, sums, _ = run_with_box(stage) if options.resample == "down" else run_stage(stage)
    if not is_normalized:
        return grad, grad, sums
    norm = Activation(activation.statistics, activation.scale, scale_offset=activation.scale_offset)
    return ops.run_norm_gradient(NormGradient(grad, x, sums, norm, skip)), grad, sums


def compute_weight_gradient(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    options: ConvOptions,
    activation: Activation,
    needs_bias: bool,
    sample_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    geometry = get_geometry(weight, options)
    if options.resample == "down" and geometry.kernel_size == 3:
        x, activation = apply_box(x, activation)[0], IDENTITY
    problem = WeightGradient(x, grad, weight, geometry, activation, options.output_scale, needs_bias, sample_weights)
    return ops.run_weight_gradient(problem)


class FusedConv(torch.autograd.Function):
    """Returns the output, its statistics and the skip tensor. With `weight` None, only the activation is applied."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        scale: Tensor | None,
        shift: Tensor | None,
        slope: Tensor | None,
        addend: Tensor | None,
        residual: Tensor | None,
        residual_weight: Tensor | None,
        statistics: Tensor | None,
        options: ConvOptions,
        return_statistics: bool,
        return_skip: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        activation = _make_activation(options, statistics, scale, shift, addend, slope)
        epilogue = Epilogue(bias, None, residual, options.output_scale, options.residual_scale, options.output_slope)
        size, filter_, geometry = list(x.shape[2:]), None, Geometry()
        if weight is not None:
            size, geometry = get_output_size(x, weight, options), get_geometry(weight, options)
            filter_ = prepare_filter(weight, options, x.dtype)
        reduction, pool = "statistics" if return_statistics else "", return_skip and options.resample == "down"
        stage = Stage(x, size, filter_, geometry, activation, epilogue, reduction, options.eps, pool)
        if residual_weight is not None:
            stage = stage._replace(epilogue=epilogue._replace(residual=None), shortcut=residual)
            stage = stage._replace(shortcut_filter=prepare_filter(residual_weight, options, x.dtype))
        output, reduced, pooled = run_stage(stage) if options.resample is None else run_with_box(stage)
        # Without a weight, the residual is not saved: the output is linear in it.
        inputs = x, weight, bias, scale, shift, slope, addend, stage.shortcut, residual_weight
        saved_output = None if options.output_slope is None else output
        ctx.save_for_backward(*inputs, statistics, saved_output, filter_, stage.shortcut_filter)
        ctx.options, ctx.geometry = options, geometry
        ctx.upsamples_residual = residual is not None and list(residual.shape[2:]) != size
        if return_statistics:
            ctx.mark_non_differentiable(reduced)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        skip = pooled if pool else x.view_as(x) if return_skip else None
        return output, reduced if return_statistics else None, skip

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: Tensor | None, skip_grad: Tensor | None) -> tuple[Any, ...]:
        *inputs, statistics, output, filter_, shortcut_filter = ctx.saved_tensors
        x, weight, _, scale, shift, slope, addend, shortcut, shortcut_weight = inputs
        options, needs_grad = ctx.options, ctx.needs_input_grad
        if grad is None:  # only the skip tensor was used
            grad = x.new_zeros((len(x), len(weight), *get_output_size(x, weight, options)))
        if torch.is_grad_enabled():
            return *_differentiate_with_graph(ctx, inputs, output, grad, skip_grad), None, None, None, None

        grad, size = to_channels_last(grad), list(grad.shape[2:])
        if output is not None:
            activation, epilogue = Activation(slope=options.output_slope), Epilogue(activation_input=output)
            grad = run_stage(Stage(grad, size, activation=activation, epilogue=epilogue))[0]
        activation = _make_activation(options, statistics, scale, shift, addend, slope)
        gradients: list[Tensor | None] = [None] * 13
        filter_grad = grad
        if options.resample == "up" and ctx.geometry.kernel_size == 3:
            filter_grad = apply_box(grad)[0]
        needs_sums = needs_grad[3] or needs_grad[4] or needs_grad[5]
        if needs_grad[0] or needs_sums or needs_grad[6]:
            skip_grad = None if skip_grad is None else to_channels_last(skip_grad)
            dx, dz, sums = compute_input_gradient(
                filter_grad, x, filter_, ctx.geometry, options, activation, skip_grad, needs_sums
            )
            gradients[0], gradients[6] = dx, dz if needs_grad[6] else None
            if needs_sums:
                gradients[3:6] = _split_sums(sums, (scale, shift, slope), needs_grad[3:6])
        fuses_bias = needs_grad[1] and needs_grad[2] and options.resample != "up"
        if needs_grad[1]:
            gradients[1], bias_grad = compute_weight_gradient(filter_grad, x, weight, options, activation, fuses_bias)
            gradients[2] = bias_grad if fuses_bias else None
        if needs_grad[2] and not fuses_bias:
            gradients[2] = _multiply(grad.sum((0, 2, 3), dtype=torch.float32), options.output_scale)
        if needs_grad[8]:
            gradients[8] = compute_weight_gradient(grad, shortcut, shortcut_weight, options, IDENTITY, False)[0]
        if needs_grad[7] and shortcut is not None:
            gradients[7] = compute_input_gradient(grad, shortcut, shortcut_filter, Geometry(), options, IDENTITY)[0]
        elif needs_grad[7] and ctx.upsamples_residual:
            size, epilogue = [size[0] // 2, size[1] // 2], Epilogue(output_scale=4 * options.residual_scale)
            gradients[7] = run_stage(Stage(grad, size, None, AVERAGE_POOL, epilogue=epilogue))[0]
        elif needs_grad[7]:
            gradients[7] = _multiply(grad, options.residual_scale)
        return tuple(gradients)


def _make_activation(options: ConvOptions, *tensors: Tensor | None) -> Activation:
    statistics, scale, shift, addend, slope = tensors
    offset = 1.0 if options.norm == "adain" else 0.0
    return Activation(statistics, scale, shift, addend, slope, options.negative_slope, offset)


def _multiply(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor


def _split_sums(sums: Tensor, parameters: tuple[Any, ...], needs_grad: tuple[bool, ...]) -> list[Tensor | None]:
    """Return the gradients of scale, shift and slope, summing over the batch once for all that share it."""
    is_shared = any(needed and p.ndim < 2 for p, needed in zip(parameters, needs_grad, strict=True))
    totals = sums.sum(0) if is_shared else sums
    gradients: list[Tensor | None] = []
    for index, (parameter, needed) in enumerate(zip(parameters, needs_grad, strict=True)):
        if not needed:
            gradients.append(None)
        elif index == 2:
            gradients.append(totals[2].sum().reshape(parameter.shape))
        else:
            gradients.append(sums[:, index] if parameter.ndim == 2 else totals[index])
    return gradients


def _differentiate_with_graph(
    ctx: Any, inputs: list[Any], output: Tensor | None, grad: Tensor, skip_grad: Tensor | None
) -> list[Tensor | None]:
    """Return the gradients of `inputs` from the formula, for `create_graph=True`."""
    options = ctx.options
    if output is not None:
        grad = torch.where(output > 0, grad, grad * options.output_slope)

    linear_options = options._replace(output_slope=None)
    gradients: list[Tensor | None] = [None] * len(inputs)
    if any(x is not None and x.requires_grad for x in inputs):
        gradients = differentiate_reference(
            lambda *x: reference.fused_conv2d(ConvInputs(*x), linear_options), inputs, grad
        )
    if skip_grad is not None and gradients[0] is not None:
        gradients[0] = gradients[0] + reference.backpropagate_skip(skip_grad, inputs[0], options)
    if ctx.needs_input_grad[7] and inputs[7] is None:
        grad = 4 * torch.nn.functional.avg_pool2d(grad, 2) if ctx.upsamples_residual else grad
        gradients[7] = grad * options.residual_scale
    return gradients
