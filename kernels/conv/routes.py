"""Lists the routes among which the autotuner selects. The first is always cuDNN between Triton passes."""

from typing import Literal, NamedTuple

from torch import Tensor

from .. import dispatch
from ..launch import cdiv, next_power_of_2
from .specs import Stage, WeightGradient

# Below both, the latter for the larger feature map, compilation takes longer than a kernel saves in a typical run.
MIN_MACS, MIN_NUMEL = 2**28, 2**23
MAX_ROW_CHANNELS = 64  # on the side that a row kernel streams; the filter must fit in shared memory
MAX_ROW_TAPS = 3  # per stride; each needs an accumulator
MAX_GRADIENT_REGISTERS = 144  # of a thread, for the weight gradient's accumulators; half or less without wgmma


class LaunchConfig(NamedTuple):
    """A tile has `block_m` pixels and `block_n` output channels, and a matrix product has `block_k` inner columns."""

    block_m: int
    block_n: int
    block_k: int
    warp_count: int
    stage_count: int
    program_count: int = 0  # that a row kernel aims for when it divides the height into strips


class Route(NamedTuple):
    name: Literal["cudnn", "row", "gemm"]
    config: LaunchConfig = LaunchConfig(0, 0, 0, 0, 0)


def _supports_products(x: Tensor) -> bool:
    """Triton uses tensor cores only for 16-bit inputs from sm_80 on. The interpreter runs every route in any dtype."""
    return (x.itemsize == 2 and dispatch.get_compute_capability(x.device) >= 80) or dispatch.is_interpreter_enabled()


def _has_wgmma(x: Tensor) -> bool:
    """Hopper multiplies operands in shared memory, by 64 rows. Other GPUs also need registers for the operands."""
    return dispatch.get_compute_capability(x.device) == 90


def _round_block(size: int, limit: int) -> int:
    return min(max(next_power_of_2(size), 16), limit)


def list_conv_routes(stage: Stage) -> list[Route]:
    geometry, in_channels, out_channels = stage.geometry, stage.x.shape[1], stage.get_out_channels()
    routes, tap_count = [Route("cudnn")], cdiv(geometry.kernel_size, geometry.stride)
    if not _supports_products(stage.x):
        return routes
    folds_mirrors = geometry.reflect and geometry.transposed
    supports_padding = not folds_mirrors or (geometry.kernel_size == 3 and geometry.stride == 1 and min(stage.size) > 2)
    if in_channels <= MAX_ROW_CHANNELS and tap_count <= MAX_ROW_TAPS and supports_padding:
        tap_count = tap_count if geometry.transposed else geometry.kernel_size
        # An image's few channels share one chunk with their neighboring taps'.
        block_k = _round_block(in_channels * tap_count if in_channels < 16 else in_channels, 64)
        # A reduction needs two more tiles in registers, and the largest filter would exceed shared memory.
        is_largest, has_wgmma = tap_count * in_channels > 192, _has_wgmma(stage.x)
        block_n = _round_block(out_channels, 32 if stage.reduction or is_largest else 64)
        stage_count = 1 if is_largest and not has_wgmma else 2
        return [*routes, Route("row", LaunchConfig(64 if has_wgmma else 32, block_n, block_k, 4, stage_count, 528))]
    fuses_pass = not stage.epilogue.is_identity() or stage.reduction or geometry.reflect
    if in_channels % 16 == 0 and out_channels % 16 == 0 and fuses_pass and not folds_mirrors and stage.shortcut is None:
        routes.append(Route("gemm", LaunchConfig(128, _round_block(out_channels, 128), 64, 8, 3)))
    return routes


def list_weight_gradient_routes(problem: WeightGradient) -> list[Route]:
    size, (in_channels, out_channels) = problem.geometry.kernel_size, (x.shape[1] for x in problem.get_sides())
    is_narrow = in_channels <= MAX_ROW_CHANNELS and out_channels <= 2 * MAX_ROW_CHANNELS
    if not (is_narrow and cdiv(size, problem.geometry.stride) <= MAX_ROW_TAPS and _supports_products(problem.x)):
        return [Route("cudnn")]
    block_k, has_wgmma = _round_block(in_channels * size, 64), _has_wgmma(problem.x)
    row_count = size * cdiv(size * in_channels, block_k) * block_k  # of all accumulators together
    register_count = MAX_GRADIENT_REGISTERS if has_wgmma else 64 if problem.geometry.reflect else 72
    block_n = _round_block(out_channels, 64)
    warp_count = 4 if has_wgmma and row_count * block_n <= 128 * register_count else 8
    while row_count * block_n > 256 * register_count:
        block_n //= 2
    config = LaunchConfig(64 if has_wgmma else 32, block_n, block_k, warp_count, 2, 1056 // warp_count)
    return [Route("cudnn"), Route("row", config)]
