"""Launches the kernels without matrix products: passes over feature maps, reductions and the filter conversion."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..launch import cdiv, launch_kernel
from ..norm.instance_kernels import merge_kernel
from . import pass_kernels
from .specs import Epilogue, Geometry, NormGradient, Stage, allocate_channels_last

PASS_TILE_PIXELS = 128
FILTER_BLOCK = 32

type Results = tuple[Tensor | None, Tensor | None, Tensor | None]  # the output, its reduction and the pooled input


class Outputs(NamedTuple):
    """The tensors that a stage's kernel writes. Each tile has a row of `partials`, and for statistics of `counts`."""

    y: Tensor | None
    pooled: Tensor | None
    partials: Tensor | None
    counts: Tensor | None


def launch_stage(kernel: Any, stage: Stage, tile_count: int, **arguments: Any) -> Results:
    """Launch a program for each sample, tile and `BLOCK_N` output channels, and reduce their partial results."""
    x, size, channels, geometry = stage.x, stage.size, stage.get_out_channels(), stage.geometry
    partials_shape = len(x), tile_count, stage.count_reduced_rows(), channels
    outputs = Outputs(
        y=None if stage.reduction == "statistics_only" else allocate_channels_last(x, channels, size),
        pooled=allocate_channels_last(x, x.shape[1], [x.shape[2] // 2, x.shape[3] // 2]) if stage.pool else None,
        partials=x.new_empty(partials_shape, dtype=torch.float32) if stage.reduction else None,
        counts=x.new_empty((len(x), tile_count), dtype=torch.float32) if "statistics" in stage.reduction else None,
    )
    grid = (len(x) * tile_count * cdiv(channels, arguments["BLOCK_N"]),)
    arguments |= dict(zip(("Act", "OutAct"), stage.split_activation(), strict=True)) | get_geometry_arguments(geometry)
    arguments |= {"Epilogue": stage.epilogue, "RESIDUAL_SHIFT": _get_residual_shift(stage.epilogue, size)}
    arguments |= {"H": x.shape[2], "W": x.shape[3], "C": x.shape[1], "out_H": size[0], "out_W": size[1]}
    launch_kernel(kernel, grid, x, Out=outputs, TRANSPOSED=geometry.transposed, **arguments)
    if outputs.counts is None:
        return outputs.y, None if outputs.partials is None else outputs.partials.sum(1), outputs.pooled
    statistics = x.new_empty((len(x), 2, channels), dtype=torch.float32)
    merge_arguments = outputs.partials, statistics, tile_count, 0, channels, 0, stage.eps
    options = {"BLOCK_PARTIALS": 32 if tile_count <= 128 else 512, "BLOCK_C": 8, "Counts": outputs.counts}
    launch_kernel(merge_kernel, (len(x) * cdiv(channels, 8),), *merge_arguments, **options)
    return outputs.y, statistics, outputs.pooled


def get_geometry_arguments(geometry: Geometry) -> dict[str, int]:
    return {
        "KERNEL": geometry.kernel_size,
        "STRIDE": geometry.stride,
        "PAD": geometry.padding,
        "REFLECT": geometry.reflect,
    }


def _get_residual_shift(epilogue: Epilogue, size: list[int]) -> int:
    return int(epilogue.residual is not None and list(epilogue.residual.shape[2:]) != list(size))


def _get_pass_tile(channels: int) -> dict[str, int]:
    return {"ALIGN": math.gcd(channels, 8), "BLOCK_M": PASS_TILE_PIXELS, "BLOCK_N": 8 if channels <= 8 else 32}


def run_window(stage: Stage) -> Results:
    """Average over windows, between the prologue and the epilogue. A transposed reflection sums its mirrors."""
    tile_count, geometry = cdiv(math.prod(stage.size), PASS_TILE_PIXELS), stage.geometry
    has_close_mirrors = geometry.transposed and min(stage.size) < 2 * geometry.padding + 2
    options = _get_pass_tile(stage.x.shape[1])
    return launch_stage(pass_kernels.window_kernel, stage, tile_count, CLOSE_MIRRORS=has_close_mirrors, **options)


def run_norm_gradient(problem: NormGradient) -> Tensor:
    (batch_size, channels, *size), dx = problem.x.shape, torch.empty_like(problem.x)
    options = _get_pass_tile(channels) | {"RESIDUAL_SHIFT": _get_residual_shift(problem.epilogue, size)}
    grid = (batch_size * cdiv(math.prod(size), PASS_TILE_PIXELS) * cdiv(channels, options["BLOCK_N"]),)
    arguments = problem.grad, problem.x, dx, problem.sums, problem.activation, problem.epilogue, *size, channels
    launch_kernel(pass_kernels.norm_gradient_kernel, grid, *arguments, problem.sums.stride(0), **options)
    return dx


def reduce_bias_sums(sums: Tensor, sample_weights: Tensor | None, scale: float) -> Tensor:
    """Return the `(C,)` sum of `sums`, which is `(N, parts, C)`, times `scale` and each sample's weight."""
    (batch_size, part_count, channels), result = sums.shape, sums.new_empty(sums.shape[2])
    arguments = sums, sample_weights, result, batch_size * part_count, part_count, channels, sums.stride(0), scale
    launch_kernel(pass_kernels.bias_kernel, (cdiv(channels, 16),), *arguments, BLOCK_M=128, BLOCK_N=16)
    return result


def copy_filter(source: Tensor, target: Tensor, flipped: bool, scale: float = 1.0) -> None:
    """Convert a weight to its filter, or apply the adjoint to a filter's gradient."""
    row_count, column_count, _, size = target.shape
    grid = cdiv(row_count, FILTER_BLOCK), cdiv(column_count, FILTER_BLOCK), size**2
    arguments = source, target, row_count, column_count, *source.stride(), *target.stride(), source.shape[-1], size
    scale *= 4 if flipped else 1  # nearest-neighbor upsampling is four times the average's adjoint
    launch_kernel(pass_kernels.filter_kernel, grid, *arguments, int(flipped), scale, BLOCK=FILTER_BLOCK)


def run_tangent(
    x: Tensor, tangent: Tensor, activated: Tensor | None, combined: Tensor, sample_weights: Tensor,
    tangent_weight: Tensor, slope: float,
) -> None:  # fmt: skip
    numel = x.shape[1:].numel()
    arguments = x, tangent, activated, combined, sample_weights, tangent_weight, numel, len(tangent), slope
    launch_kernel(pass_kernels.tangent_kernel, (len(x) * cdiv(numel, 2048),), *arguments, BLOCK=2048)
