"""The candidates among which the autotuner selects for each convolution."""

from typing import NamedTuple

from torch import Tensor

from .. import dispatch
from ..launch import next_power_of_2

MIN_MACS = 2**28  # below this, compilation takes longer than the kernel saves in a typical run


class Plan(NamedTuple):
    """Launch settings of a Triton matrix-product kernel. With `preactivate`, a separate pass applies the prologue."""

    block_m: int
    block_n: int
    block_k: int
    warp_count: int = 4
    stage_count: int = 3
    preactivate: bool = False


def get_group_size(channels: int) -> int:
    """Return the number of channels that one block of columns holds of each tap."""
    return channels if channels < 8 else min(next_power_of_2(channels), 64)


def list_conv_plans(in_channels: int, out_channels: int, activates: bool) -> list[Plan]:
    """With one stage, loads go through the L1 cache, where neighboring taps reuse them. More stages bypass it."""
    block_n, block_k = min(max(next_power_of_2(out_channels), 16), 128), max(get_group_size(in_channels), 32)
    if in_channels < 8:
        return [Plan(128, min(block_n, 64), block_k, 4, 1)]
    if block_n < 128:
        plans = [Plan(128, block_n, block_k, 4 if block_n < 64 else 8), Plan(128, block_n, block_k, 8, 1)]
        return plans + [plans[0]._replace(preactivate=True)] * activates
    preactivate = activates and in_channels >= 128
    return [Plan(128, block_n, block_k, 8, 3, preactivate), Plan(64, block_n, block_k, 4, 3, preactivate)]


def list_weight_gradient_plans(in_channels: int, out_channels: int) -> list[Plan]:
    """Each sample has its own partial sums, which wide layers cannot afford, so those get only one candidate."""
    plan = Plan(64, min(max(next_power_of_2(out_channels), 16), 64), 64)
    return [plan, plan._replace(block_k=128, warp_count=8)] if 8 <= in_channels <= 128 else [plan]


def add_library_plan(plans: list[Plan], x: Tensor) -> list[Plan | None]:
    """Put None, which stands for cuDNN with separate passes, first. It is the autotuner's reference and the default.

    Triton uses tensor cores only for 16-bit inputs from sm_80 on. The interpreter runs every plan in any dtype.
    """
    has_tensor_cores = x.itemsize == 2 and dispatch.get_compute_capability(x.device) >= 80
    return [None, *plans] if has_tensor_cores or dispatch.is_interpreter_enabled() else [None]
