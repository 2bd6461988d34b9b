"""The forward and backward passes of the Triton backend, as sequences of the registered operators.

Only a layer's raw input is saved. The backward pass recomputes the activated feature map as it loads that input.
"""

from typing import Any

import torch
from torch import Tensor

from ..library import differentiate_reference
from . import ops, reference
from .specs import (
    IDENTITY,
    Activation,
    ConvInputs,
    ConvOptions,
    Epilogue,
    Geometry,
    get_geometry,
    get_output_size,
    split_activation,
)

PLAIN = Epilogue()
BOX_ADJOINT, AVERAGE_POOL = Geometry(2, 1, 0), Geometry(2, 2, 0)


def to_channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def run_stage(
    x: Tensor,
    weight: Tensor | None,
    geometry: Geometry,
    size: list[int],
    activation: Activation = IDENTITY,
    epilogue: Epilogue = PLAIN,
    reduction: str = "",
    eps: float = 0.0,
    pool: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    fields = [int(field) for field in geometry]
    return ops.conv_stage(x, weight, fields, size, *activation[:7], *epilogue[:6], reduction, eps, pool)


def compute_statistics(x: Tensor, eps: float) -> Tensor:
    return run_stage(x.detach(), None, Geometry(), list(x.shape[2:]), reduction="statistics_only", eps=eps)[1]


def apply_box(x: Tensor, activation: Activation = IDENTITY, pool: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """Average every 2×2 window that overlaps the activated `x`. The size grows by one."""
    return run_stage(x, None, Geometry(2, 1, 1), [x.shape[2] + 1, x.shape[3] + 1], activation, pool=pool)


def apply_filter(
    x: Tensor,
    weight: Tensor | None,
    options: ConvOptions,
    size: list[int],
    activation: Activation,
    epilogue: Epilogue,
    reduction: str,
    *,
    backward: bool = False,
    pool: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Apply the layer's linear map, or its adjoint if `backward`, with the separate pass that some geometries need."""
    geometry = Geometry() if weight is None else get_geometry(weight, options)
    geometry = geometry._replace(transposed=geometry.transposed != backward)
    # The backward pass of an upsampling applies the box itself, once for both gradients.
    needs_box = options.resample is not None and geometry.kernel_size == 3 and not (backward and geometry.flipped)
    prologue, gated = split_activation(activation, epilogue)
    if needs_box and not geometry.transposed:
        x, _, pooled = apply_box(x, prologue, pool=pool)
        output, reduced, _ = run_stage(x, weight, geometry, size, gated, epilogue, reduction, options.eps)
        return output, reduced, pooled
    if geometry.transposed and (needs_box or (geometry.reflect and geometry.stride > 1)):
        window = BOX_ADJOINT if needs_box else Geometry(1, 1, geometry.padding, True, True)
        padded_size = [length + (1 if needs_box else 2 * geometry.padding) for length in size]
        x = run_stage(x, weight, geometry._replace(padding=0, reflect=False), padded_size, prologue)[0]
        return run_stage(x, None, window, size, gated, epilogue, reduction, options.eps)
    return run_stage(x, weight, geometry, size, activation, epilogue, reduction, options.eps, pool)


def compute_input_gradient(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    options: ConvOptions,
    activation: Activation,
    skip_grad: Tensor | None,
    needs_sums: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `x` and of the activation's input, and the `(N, 2 or 3, C)` parameter gradients."""
    skip_scale = 0.25 if options.resample == "down" else 1.0
    residual = skip_grad if activation.statistics is None else None
    epilogue = Epilogue(None, None if activation.is_identity() else x, residual, options.output_scale, skip_scale)
    reduction = "sums" if needs_sums or activation.statistics is not None else ""
    grad, sums, _ = apply_filter(
        grad, weight, options, list(x.shape[2:]), activation, epilogue, reduction, backward=True
    )
    if activation.statistics is None:
        return grad, grad, sums
    arguments = activation.statistics, activation.scale, activation.scale_offset, skip_grad, skip_scale
    return ops.conv_norm_gradient(grad, x, sums, *arguments), grad, sums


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
    fields = [int(field) for field in geometry]
    return ops.conv_weight_gradient(
        x, grad, weight, fields, *activation[:7], options.output_scale, sample_weights, needs_bias
    )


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
        statistics: Tensor | None,
        options: ConvOptions,
        return_statistics: bool,
        return_skip: bool,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        activation = _make_activation(options, statistics, scale, shift, addend, slope)
        epilogue = Epilogue(bias, None, residual, options.output_scale, options.residual_scale, options.output_slope)
        size = list(x.shape[2:]) if weight is None else get_output_size(x, weight, options)
        reduction, pool = "statistics" if return_statistics else "", return_skip and options.resample == "down"
        output, reduced, pooled = apply_filter(x, weight, options, size, activation, epilogue, reduction, pool=pool)
        # Saving the residual would keep it alive only for second derivatives, in which it is linear.
        saved_output = None if options.output_slope is None else output
        ctx.save_for_backward(x, weight, bias, scale, shift, slope, addend, statistics, saved_output)
        ctx.options, ctx.upsamples_residual = options, residual is not None and list(residual.shape[2:]) != size
        if return_statistics:
            ctx.mark_non_differentiable(reduced)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        skip = pooled if pool else x.view_as(x) if return_skip else None
        return output, reduced if return_statistics else None, skip

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: Tensor | None, skip_grad: Tensor | None) -> tuple[Any, ...]:
        x, weight, bias, scale, shift, slope, addend, statistics, output = ctx.saved_tensors
        options, needs_grad = ctx.options, ctx.needs_input_grad
        if grad is None:  # only the skip tensor was used
            grad = x.new_zeros((len(x), len(weight), *get_output_size(x, weight, options)))
        if torch.is_grad_enabled():
            inputs = x, weight, bias, scale, shift, slope, addend
            return *_differentiate_with_graph(ctx, inputs, output, grad, skip_grad), None, None, None, None

        grad, size = to_channels_last(grad), list(grad.shape[2:])
        if output is not None:
            gate = Activation(slope=options.output_slope)
            grad = run_stage(grad, None, Geometry(), size, gate, Epilogue(gate=output))[0]
        activation = _make_activation(options, statistics, scale, shift, addend, slope)
        gradients: list[Tensor | None] = [None] * 12
        filter_grad = grad
        if options.resample == "up" and get_geometry(weight, options).kernel_size == 3:
            filter_grad = apply_box(grad)[0]
        needs_sums = needs_grad[3] or needs_grad[4] or needs_grad[5]
        if needs_grad[0] or needs_sums or needs_grad[6]:
            skip_grad = None if skip_grad is None else to_channels_last(skip_grad)
            dx, dz, sums = compute_input_gradient(filter_grad, x, weight, options, activation, skip_grad, needs_sums)
            gradients[0], gradients[6] = dx, dz if needs_grad[6] else None
            if needs_sums:
                gradients[3:6] = _split_sums(sums, (scale, shift, slope), needs_grad[3:6])
        fuses_bias = needs_grad[1] and needs_grad[2] and options.resample != "up"
        if needs_grad[1]:
            gradients[1], bias_grad = compute_weight_gradient(filter_grad, x, weight, options, activation, fuses_bias)
            gradients[2] = bias_grad if fuses_bias else None
        if needs_grad[2] and not fuses_bias:
            gradients[2] = _multiply(grad.sum((0, 2, 3), dtype=torch.float32), options.output_scale)
        if needs_grad[7] and ctx.upsamples_residual:
            epilogue = Epilogue(output_scale=4 * options.residual_scale)
            gradients[7] = run_stage(grad, None, AVERAGE_POOL, [size[0] // 2, size[1] // 2], IDENTITY, epilogue)[0]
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
    ctx: Any, inputs: tuple[Any, ...], output: Tensor | None, grad: Tensor, skip_grad: Tensor | None
) -> list[Tensor | None]:
    """Return the gradients of `inputs` and of the residual from the formula, for `create_graph=True`."""
    options = ctx.options
    if output is not None:
        grad = torch.where(output > 0, grad, grad * options.output_slope)

    linear_options = options._replace(output_slope=None)
    gradients: list[Tensor | None] = [None] * len(inputs)
    if any(ctx.needs_input_grad[:7]):
        gradients = differentiate_reference(
            lambda *x: reference.fused_conv2d(ConvInputs(*x), linear_options), inputs, grad
        )
    if skip_grad is not None and gradients[0] is not None:
        gradients[0] = gradients[0] + reference.backpropagate_skip(skip_grad, inputs[0], options)
    if ctx.needs_input_grad[7] and ctx.upsamples_residual:
        grad = 4 * torch.nn.functional.avg_pool2d(grad, 2)
    return [*gradients, grad * options.residual_scale if ctx.needs_input_grad[7] else None]
