"""Runs each route of a convolution and of its weight gradient, and selects the fastest."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import autotune
from ..launch import cdiv, launch_kernel
from . import gemm_kernels, passes, routes, row_kernels
from .passes import Results, run_window
from .routes import LaunchConfig, Route
from .specs import IDENTITY, Geometry, Stage, WeightGradient

MIN_STRIP_HEIGHT = 16  # a strip also reads the rows above and below it

run_conv_norm_gradient = passes.run_norm_gradient


def run_conv_stage(stage: Stage) -> tuple[Tensor, ...]:
    if stage.filter is None:
        results = run_window(stage)
    else:
        size = stage.x.shape[2:] if stage.geometry.transposed else stage.size
        mac_count = len(stage.x) * math.prod(size) * stage.filter.numel()
        functions = {"cudnn": run_cudnn_conv, "row": run_row_conv, "gemm": run_gemm_conv}
        results = _run_fastest_route("conv", stage, routes.list_conv_routes(stage), functions, mac_count)
    return tuple(stage.x.new_empty(0) if result is None else result for result in results)


def run_conv_weight_gradient(problem: WeightGradient) -> tuple[Tensor, Tensor]:
    (inputs, outputs), geometry = problem.get_sides(), problem.geometry
    mac_count = outputs.numel() * geometry.kernel_size**2 * inputs.shape[1]
    candidates = routes.list_weight_gradient_routes(problem)
    functions = {"cudnn": run_cudnn_weight_gradient, "row": run_row_weight_gradient}
    filter_grad, bias_grad = _run_fastest_route("conv_weight_gradient", problem, candidates, functions, mac_count)
    weight_grad = torch.empty_like(problem.weight)
    target = weight_grad.transpose(0, 1) if geometry.flipped else weight_grad
    passes.copy_filter(filter_grad, target, geometry.flipped, problem.output_scale)
    return weight_grad, problem.x.new_empty(0, dtype=torch.float32) if bias_grad is None else bias_grad


def _run_fastest_route(
    name: str, problem: Any, candidates: list[Route], functions: dict[str, Any], mac_count: int
) -> Any:
    def run_route(route: Route) -> Any:
        return functions[route.name](problem, route.config)

    numel = max(problem.x.numel(), mac_count // problem.x.shape[1] // problem.geometry.kernel_size**2)
    select = partial(autotune.select_config, name, make_autotune_key(problem), candidates, run_route, problem.x.device)
    return run_route(select(is_small=mac_count < routes.MIN_MACS and numel < routes.MIN_NUMEL))


def make_autotune_key(value: Any) -> Any:
    """Replace each tensor in `value` by its shape and dtype, and each float by whether it is one."""
    if isinstance(value, Tensor):
        return *value.shape, value.dtype
    if isinstance(value, tuple | list):
        return tuple(map(make_autotune_key, value))
    return value == 1 if isinstance(value, float) else value


def run_cudnn_conv(stage: Stage, _: LaunchConfig) -> Results:
    filter_: Any = stage.filter
    if stage.geometry.transposed:
        (stage, pooled), padding = _run_prologue(stage), stage.geometry.padding
        # The adjoint of a reflection needs the gradient of the padded map, whose mirrors the last pass sums.
        last_geometry = (
            Geometry(padding=padding, reflect=True, transposed=True) if stage.geometry.reflect else Geometry()
        )
        stride, padding = stage.geometry.stride, padding - last_geometry.padding
        overlap = stage.geometry.kernel_size - stride - 2 * stage.geometry.padding
        extra = [out - length * stride - overlap for out, length in zip(stage.size, stage.x.shape[2:], strict=True)]
        y = F.conv_transpose2d(stage.x, filter_, None, stride, padding, extra)
    else:
        (stage, pooled), last_geometry = _run_prologue(stage, pads=True), Geometry()
        y = F.conv2d(stage.x, filter_, None, stage.geometry.stride, stage.geometry.padding)
    stage = stage._replace(x=y.contiguous(memory_format=torch.channels_last), filter=None, geometry=last_geometry)
    if stage.shortcut is not None and stage.shortcut_filter is not None:
        rows, shortcut_rows = (x.movedim(1, 3).flatten(0, 2) for x in (stage.x, stage.shortcut))
        rows.addmm_(shortcut_rows, stage.shortcut_filter.flatten(1).T)
    if last_geometry.reflect or not stage.epilogue.is_identity():
        return *run_window(stage)[:2], pooled
    return stage.x, run_window(stage._replace(reduction="statistics_only"))[1] if stage.reduction else None, pooled


def run_gemm_conv(stage: Stage, config: LaunchConfig) -> Results:
    (stage, pooled), phases = _run_prologue(stage), stage.geometry.stride if stage.geometry.transposed else 1
    tile_count = phases**2 * cdiv(math.prod(cdiv(length, phases) for length in stage.size), config.block_m)
    arguments = _get_config_arguments(config) | {"Filter": stage.filter, "out_C": stage.get_out_channels()}
    return *passes.launch_stage(gemm_kernels.gemm_conv_kernel, stage, tile_count, **arguments)[:2], pooled


def run_row_conv(stage: Stage, config: LaunchConfig) -> Results:
    phases, out_channels = stage.geometry.stride if stage.geometry.transposed else 1, stage.get_out_channels()
    size, copy_count = [cdiv(length, phases) for length in stage.size], len(stage.x) * phases**2
    strip_height, strip_count = _divide_into_strips(size, copy_count * cdiv(out_channels, config.block_n), config)
    arguments = _get_config_arguments(config) | {"Filter": stage.filter, "OUT_C": out_channels}
    arguments |= {"Shortcut": stage.shortcut, "ShortcutFilter": stage.shortcut_filter, "strip_height": strip_height}
    kernel, tile_count = row_kernels.row_conv_kernel, phases**2 * strip_count
    return passes.launch_stage(kernel, stage, tile_count, STAGES=config.stage_count, **arguments)


def run_cudnn_weight_gradient(problem: WeightGradient, _: LaunchConfig) -> tuple[Tensor, Tensor | None]:
    stage, _pooled = _run_prologue(Stage(problem.x, [], None, problem.geometry, problem.activation), pads=True)
    (inputs, outputs), geometry = problem._replace(x=stage.x).get_sides(), stage.geometry
    template = inputs.new_empty((outputs.shape[1], *[geometry.kernel_size] * 2, inputs.shape[1])).movedim(3, 1)
    layout = [geometry.stride] * 2, [geometry.padding] * 2, [1, 1], False, [0, 0], 1
    result = torch.ops.aten.convolution_backward(outputs, inputs, template, None, *layout, [False, True, False])[1]
    if not problem.needs_bias:
        return result, None
    size = list(problem.grad.shape[2:])
    statistics: Any = run_window(Stage(problem.grad, size, reduction="statistics_only", eps=1.0))[1]
    return result, passes.reduce_bias_sums(
        statistics[:, :1], problem.sample_weights, problem.output_scale * math.prod(size)
    )


def run_row_weight_gradient(problem: WeightGradient, config: LaunchConfig) -> tuple[Tensor, Tensor | None]:
    (inputs, outputs), geometry = problem.get_sides(), problem.geometry
    (batch_size, in_channels, *in_size), (_, out_channels, *out_size) = inputs.shape, outputs.shape
    copy_count = batch_size * cdiv(out_channels, config.block_n)
    strip_height, strip_count = _divide_into_strips(out_size, copy_count, config)
    shape = batch_size * strip_count, out_channels, geometry.kernel_size, geometry.kernel_size, in_channels
    partials = inputs.new_empty(shape, dtype=torch.float32)
    sums = partials.new_empty((batch_size, strip_count, out_channels)) if problem.needs_bias else None
    activations = (IDENTITY, problem.activation) if geometry.flipped else (problem.activation, IDENTITY)
    launch_kernel(
        row_kernels.row_weight_gradient_kernel,
        (copy_count * strip_count,),
        *(inputs, outputs, partials, sums, *activations, *in_size, *out_size, strip_height, in_channels, out_channels),
        STAGES=config.stage_count,
        **passes.get_geometry_arguments(geometry) | _get_config_arguments(config),
    )
    bias_grad = None if sums is None else passes.reduce_bias_sums(sums, problem.sample_weights, problem.output_scale)
    return partials.sum(0).movedim(3, 1), bias_grad


def _run_prologue(stage: Stage, pads: bool = False) -> tuple[Stage, Tensor | None]:
    """Activate, pool and, if `pads`, reflect the input in one pass. Return the remaining stage and the pooled input."""
    (prologue, remaining), geometry = stage.split_activation(), stage.geometry
    padding = geometry.padding if pads and geometry.reflect else 0
    if prologue.is_identity() and not padding and not stage.pool:
        return stage, None
    size, window = (
        [length + 2 * padding for length in stage.x.shape[2:]],
        Geometry(padding=padding, reflect=padding > 0),
    )
    x, _, pooled = run_window(Stage(stage.x, size, None, window, prologue, pool=stage.pool))
    assert x is not None
    geometry = geometry._replace(padding=0, reflect=False) if padding else geometry
    return stage._replace(x=x, geometry=geometry, activation=remaining, pool=False), pooled


def _divide_into_strips(size: list[int], copy_count: int, config: LaunchConfig) -> tuple[int, int]:
    """Return the height and the number of strips of a map, each of which `copy_count` programs process."""
    column_count = cdiv(size[1], config.block_m)
    height = max(cdiv(size[0], max(1, config.program_count // (copy_count * column_count))), MIN_STRIP_HEIGHT)
    return height, column_count * cdiv(size[0], height)


def _get_config_arguments(config: LaunchConfig) -> dict[str, Any]:
    blocks = {"BLOCK_M": config.block_m, "BLOCK_N": config.block_n, "BLOCK_K": config.block_k}
    return blocks | {"num_warps": config.warp_count, "num_stages": config.stage_count}
