"""Print a lower bound on the GPU time of each model's training step, and its counts of launches and compilations.

This needs no GPU. Each launch costs the largest of its memory, matrix and instruction-issue times, and each autotuned
call its cheapest candidate. cuDNN, cuBLAS and PyTorch's kernels are assumed to reach the first two.
"""

import argparse
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple
from unittest import mock

from tabulate import tabulate
from torch import Tensor
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from tqdm import tqdm
from triton.backends.compiler import GPUTarget

from allaprima.kernels import autotune, dispatch
from allaprima.kernels.launch import intercept_launches
from allaprima.kernels.precompilation import compile_missing
from allaprima.kernels.specialization import Specialization, activate_offline_driver, specialize_launch
from bench.counts import PAPER_BATCH_SIZES, RUNTIME, count_flops, does_work, simulate_gpu
from bench.machine_code import count_instructions, read_machine_code
from bench.steps import STEP_BUILDERS


class Device(NamedTuple):
    issue_rate: float  # warp instructions a second: 4 schedulers × multiprocessors × clock
    flop_rate: float  # achievable, in 16 bits
    bandwidth: float  # achievable, in bytes a second


DEVICES = {80: Device(432 * 1.41e9, 280e12, 1.75e12), 90: Device(528 * 1.98e9, 790e12, 3.0e12)}  # A100 and H100


class Launch(NamedTuple):
    byte_count: int
    flops: int = 0
    specialization: Specialization | None = None  # this, `grid` and `scalars`: of a Triton kernel
    grid: tuple[int, ...] = ()
    scalars: tuple[tuple[str, int], ...] = ()


class Selection(NamedTuple):
    """An autotuned call, with the work of each candidate."""

    candidates: dict[str, list["Launch | Selection"]]


type Work = list[Launch | Selection]


@dataclass
class Call:
    """One operator call. `floor` has its arguments and results, without any intermediate tensor."""

    name: str
    floor: Launch
    work: Work = field(default_factory=list)


def count_bytes(tree: Any) -> int:
    tensors = {(x.untyped_storage()._cdata, x.storage_offset()): x for x in tree_leaves(tree) if isinstance(x, Tensor)}
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors.values())


class Recorder(TorchDispatchMode):
    """Records operator calls on fake tensors, and inside this project's operators each launch of each candidate."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.work: Work | None = None  # of the current call
        self.selections: dict[Any, Selection] = {}

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        name = str(function.overloadpacket)
        if not does_work(function, (args, kwargs), result) or "empty" in name:
            return result
        floor = Launch(count_bytes((args, kwargs, result)), count_flops(function, args, kwargs, result))
        if self.work is not None:
            self.work.append(floor)
            return result
        self.calls.append(call := Call(name + _classify_convolution(name, args), floor, [floor]))
        if function.namespace == "allaprima" and name != "allaprima.adam_step":  # that one needs real addresses
            with self:
                call.work = self._record(partial(OPDEFS[function.name()]._init_fn, *args, **kwargs))
        return result

    def _record(self, function: Callable[[], object]) -> Work:
        outer_work, work = self.work, []
        self.work = work
        function()
        self.work = outer_work
        return work

    def record_launch(self, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], config: dict[str, Any]) -> None:
        assert self.work is not None
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | config
        scalars = tuple((name, value) for name, value in arguments.items() if isinstance(value, int))
        self.work.append(Launch(count_bytes((args, config)), 0, specialize_launch(kernel, args, config), grid, scalars))

    def select_config(self, name: str, key: Any, candidates: Sequence[Any], run: Any, _: Any, is_small: bool) -> Any:
        """Return the first candidate. Its launches, which follow, are replaced by those of all candidates."""
        assert self.work is not None
        if not is_small:
            if (name, key) not in self.selections:
                self.selections[name, key] = Selection({repr(x): self._record(partial(run, x)) for x in candidates})
            self.work.append(self.selections[name, key])
        return candidates[0]


def _classify_convolution(name: str, args: Sequence[Any]) -> str:
    filter_ = args[2] if name in ("allaprima.conv_stage", "allaprima.conv_weight_gradient") else None
    return "" if filter_ is None else ", up to 64 channels" if min(filter_.shape[:2]) <= 64 else ", wide"


def record_calls(function: Callable[[], object], architecture: int) -> list[Call]:
    """Return the calls of `function` on fake tensors, whose kernels are then compiled for `architecture`."""
    recorder, target = Recorder(), GPUTarget("cuda", architecture, 32)
    with (
        mock.patch.object(autotune, "select_config", recorder.select_config),
        mock.patch.object(dispatch, "get_compute_capability", lambda _: architecture),
        intercept_launches(recorder.record_launch),
        simulate_gpu(),
        recorder,
    ):
        function()
    compile_missing(list_specializations(recorder.calls), target, partial(tqdm, desc="compiling", leave=False))
    activate_offline_driver(target)
    return recorder.calls


def iterate_launches(work: Work) -> Iterator[Launch]:
    for item in work:
        if isinstance(item, Launch):
            yield item
        else:
            yield from iterate_launches([x for candidate in item.candidates.values() for x in candidate])


def list_specializations(calls: Sequence[Call]) -> list[Specialization]:
    launches = iterate_launches([item for call in calls for item in call.work])
    return list(dict.fromkeys(launch.specialization for launch in launches if launch.specialization))


@cache
def bound_launch(launch: Launch, architecture: int) -> float:
    """Return a lower bound in seconds."""
    device = DEVICES[architecture]
    instruction_count, flops = 0.0, launch.flops
    if launch.specialization:
        instruction_count, flops = count_instructions(
            launch.specialization.compile(), launch.grid, dict(launch.scalars)
        )
    return max(launch.byte_count / device.bandwidth, flops / device.flop_rate, instruction_count / device.issue_rate)


def has_spills(work: Work) -> bool:
    kernels = (launch.specialization.compile() for launch in iterate_launches(work) if launch.specialization)
    return any(read_machine_code(kernel.asm["cubin"]).stack_bytes for kernel in kernels)


def bound_candidates(selection: Selection, architecture: int) -> dict[str, tuple[float, int]]:
    """Return each candidate's seconds and launch count. As in the autotuner, only the first may spill."""
    return {
        name: (math.inf, 0) if index and has_spills(work) else bound_work(work, architecture)
        for index, (name, work) in enumerate(selection.candidates.items())
    }


def bound_work(work: Work, architecture: int) -> tuple[float, int]:
    """Return the seconds and the launch count."""
    seconds, launch_count, items = 0.0, 0, iter(work)
    for item in items:
        if isinstance(item, Launch):
            seconds, launch_count = seconds + bound_launch(item, architecture), launch_count + 1
        else:
            best_seconds, best_count = min(bound_candidates(item, architecture).values())
            seconds, launch_count = seconds + best_seconds, launch_count + best_count
            for _ in next(iter(item.candidates.values())):  # the launches of the returned candidate
                next(items)
    return seconds, launch_count


def bound_step(model: str, architecture: int, size: int = 512) -> tuple[dict[str, Any], list[tuple[Any, ...]]]:
    """Return the totals, and each operator's name, call count, floor and bound in milliseconds."""
    calls = record_calls(STEP_BUILDERS[model](size, 1, PAPER_BATCH_SIZES[model], RUNTIME, {})["engine"], architecture)
    milliseconds, launch_count = defaultdict(list), 0
    for call in calls:
        floor, (bound, count) = bound_launch(call.floor, architecture), bound_work(call.work, architecture)
        milliseconds[call.name].append((1000 * floor, 1000 * max(floor, bound)))
        launch_count += count
    rows = [(name, len(pairs), *map(sum, zip(*pairs, strict=True))) for name, pairs in milliseconds.items()]
    totals = {"model": model, "architecture": f"sm_{architecture}"}
    totals |= {"bound_ms": round(sum(row[3] for row in rows), 2), "floor_ms": round(sum(row[2] for row in rows), 2)}
    totals |= {"launch_count": launch_count, "compilation_count": len(list_specializations(calls))}
    return totals, sorted(rows, key=lambda row: -row[3])


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.bounds", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=STEP_BUILDERS, default=["bottleneck", "cfft"], help="(default: %(default)s)")
    add("--architectures", nargs="+", type=int, choices=DEVICES, default=list(DEVICES), help="(default: %(default)s)")
    add("--size", metavar="N", type=int, default=512, help="image size (default: 512)")
    add("--operators", metavar="N", type=int, default=0, help="also print a table of the N costliest operators")
    options = parser.parse_args()
    for model in options.models:
        for architecture in options.architectures:
            totals, rows = bound_step(model, architecture, options.size)
            print(json.dumps(totals), flush=True)
            if options.operators:
                print(
                    tabulate(rows[: options.operators], ["operator", "calls", "floor ms", "bound ms"], floatfmt=".2f")
                )


if __name__ == "__main__":
    main()
