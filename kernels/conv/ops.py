"""The registered operators of the Triton backend. Feature maps are dense and channels-last.

An operator's parameters are the fields of one problem class of `specs.py`. Triton is imported at the first launch.
"""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, get_type_hints

import torch
from torch import Tensor

from ..library import register_operator
from .specs import Activation, NormGradient, Stage, WeightGradient, allocate_channels_last


def _list_parameters(cls: Any) -> dict[str, Any]:
    parameters: dict[str, Any] = {}
    for name, annotation in get_type_hints(cls).items():
        parameters |= _list_parameters(annotation) if hasattr(annotation, "_fields") else {name: annotation}
    return parameters


def _flatten_fields(problem: Any) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in zip(problem._fields, problem, strict=True):
        fields.update(_flatten_fields(value) if isinstance(value, tuple) else {name: value})
    return fields


def _build_problem(cls: Any, fields: Mapping[str, Any]) -> Any:
    types = cls.__annotations__.items()
    return cls(**{name: _build_problem(x, fields) if hasattr(x, "_fields") else fields[name] for name, x in types})


def _register_problem(name: str, cls: Any, result: Any, fake: Any, flops: Any = None) -> Callable[[Any], Any]:
    """Register `launch.run_{name}` as an operator, and return a function that calls it with an instance of `cls`."""
    kind, annotations = inspect.Parameter.POSITIONAL_OR_KEYWORD, _list_parameters(cls)
    parameters = [inspect.Parameter(key, kind, annotation=value) for key, value in annotations.items()]

    def pass_problem(function: Any) -> Any:
        return lambda *args, **kwargs: function(
            _build_problem(cls, dict(zip(annotations, args, strict=False)) | kwargs)
        )

    def run(problem: Any) -> Any:
        from . import launch

        return getattr(launch, f"run_{name}")(problem._replace(activation=_set_strides(problem.activation)))

    function = pass_problem(run)
    function.__signature__ = inspect.Signature(parameters, return_annotation=result)
    operator = register_operator(name, fake=pass_problem(fake), flops=flops and pass_problem(flops))(function)
    return lambda problem: operator(**_flatten_fields(problem))


def _set_strides(activation: Activation) -> Activation:
    fields: dict[str, Any] = {}
    for name, parameter in (("scale", activation.scale), ("shift", activation.shift)):
        if parameter is not None:
            fields[name] = parameter = parameter if parameter.stride(-1) == 1 else parameter.contiguous()
            fields[f"{name}_stride"] = parameter.stride(0) if parameter.ndim == 2 else 0
    return activation._replace(**fields)


def _allocate_stage_outputs(stage: Stage) -> tuple[Tensor, Tensor, Tensor]:
    x, channels = stage.x, stage.get_out_channels()
    reduced_shape = x.shape[0], stage.count_reduced_rows(), channels
    return (
        x.new_empty(0) if stage.reduction == "statistics_only" else allocate_channels_last(x, channels, stage.size),
        x.new_empty(reduced_shape, dtype=torch.float32) if stage.reduction else x.new_empty(0),
        allocate_channels_last(x, x.shape[1], [x.shape[2] // 2, x.shape[3] // 2]) if stage.pool else x.new_empty(0),
    )


def _allocate_weight_gradients(problem: WeightGradient) -> tuple[Tensor, Tensor]:
    bias_size = problem.weight.shape[0] * problem.needs_bias
    return torch.empty_like(problem.weight), problem.x.new_empty(bias_size, dtype=torch.float32)


def _count_stage_flops(stage: Any) -> int:
    """Here and in the next function, each tensor is replaced by its shape."""
    size = stage.x[2:] if stage.geometry.transposed else stage.size
    filters = (shape for shape in (stage.filter, stage.shortcut_filter) if shape is not None)
    return 2 * stage.x[0] * math.prod(size) * sum(map(math.prod, filters))


def _count_weight_gradient_flops(problem: Any) -> int:
    inputs, outputs = problem.get_sides()
    return 2 * math.prod(outputs) * inputs[1] * problem.geometry.kernel_size**2


# A result that was not requested is empty.
run_stage = _register_problem(
    "conv_stage", Stage, tuple[Tensor, Tensor, Tensor], _allocate_stage_outputs, _count_stage_flops
)
run_weight_gradient = _register_problem(
    "conv_weight_gradient",
    WeightGradient,
    tuple[Tensor, Tensor],
    _allocate_weight_gradients,
    _count_weight_gradient_flops,
)
run_norm_gradient = _register_problem("conv_norm_gradient", NormGradient, Tensor, lambda x: torch.empty_like(x.x))


def _allocate_filter(weight: Tensor, size: int, flipped: bool, dtype: torch.dtype) -> Tensor:
    shape = weight.shape[int(flipped)], weight.shape[1 - flipped], size, size
    return torch.empty(shape, dtype=dtype, device=weight.device, memory_format=torch.channels_last)


@register_operator("conv_filter", fake=_allocate_filter)
def fold_filter(weight: Tensor, size: int, flipped: bool, dtype: torch.dtype) -> Tensor:
    """Return the filter that the kernels read: `(K, C, size, size)`, channels-last and in the feature maps' `dtype`.

    At size 4 it includes the 2×2 box. If `flipped`, it is that of the transposed convolution that upsamples.
    """
    from .passes import copy_filter

    target = _allocate_filter(weight, size, flipped, dtype)
    copy_filter(weight.transpose(0, 1) if flipped else weight, target, flipped)
    return target


def _allocate_tangent_outputs(x: Tensor, tangent: Tensor, _: Tensor, __: Tensor, slope: float) -> tuple[Tensor, Tensor]:
    return tangent.new_empty(0) if slope == 1 else torch.empty_like(tangent), torch.empty_like(x)


@register_operator("leaky_relu_tangent", fake=_allocate_tangent_outputs)
def leaky_relu_tangent(
    x: Tensor, tangent: Tensor, sample_weights: Tensor, tangent_weight: Tensor, slope: float
) -> tuple[Tensor, Tensor]:
    from .passes import run_tangent

    activated, combined = _allocate_tangent_outputs(x, tangent, sample_weights, tangent_weight, slope)
    run_tangent(
        x, tangent, None if slope == 1 else activated, combined, sample_weights.contiguous(), tangent_weight, slope
    )
    return activated, combined
