"""Counts the cost of a training step on fake tensors, which gives the same result on every machine.

The engine is counted as it runs on a GPU without compilation: in bfloat16, through the Triton operators.
"""

import json
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from allaprima.engine.runtime.device import Runtime
from allaprima.kernels import dispatch
from bench.baselines.config import BaselineConfig
from bench.steps import STEP_BUILDERS

RUNTIME = Runtime(torch.device("cpu"), torch.bfloat16)
PAPER_BATCH_SIZES = {"bottleneck": 8, "cfft": 4, "munit": 1}


@dataclass
class Counts:
    flops: int = 0  # by the formulas of `FlopCounterMode`, which itself does not support a gradient penalty
    traffic_bytes: int = 0  # bytes that operators read and write, each tensor once
    peak_bytes: int = 0  # peak allocated bytes, excluding weights and optimizer state
    operator_calls: int = 0


def _list_tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def _list_new_storages(arguments: Any, result: Any) -> list[torch.UntypedStorage]:
    input_storages = {x.untyped_storage()._cdata for x in _list_tensors(arguments)}
    return [x.untyped_storage() for x in _list_tensors(result) if x.untyped_storage()._cdata not in input_storages]


def does_work(function: Any, arguments: Any, result: Any) -> bool:
    return not function.is_view and bool(function._schema.is_mutable or _list_new_storages(arguments, result))


def count_flops(function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    formula = flop_registry.get(function.overloadpacket)
    return formula(*args, **kwargs, out_val=result) if formula else 0


class _Counter(TorchDispatchMode):
    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self.counts, self.live_bytes = counts, 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        self.counts.flops += count_flops(function, args, kwargs or {}, result)
        if not does_work(function, (args, kwargs), result):
            return result
        new_storages = _list_new_storages((args, kwargs), result)
        for storage in new_storages:
            self.live_bytes += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())
        self.counts.peak_bytes = max(self.counts.peak_bytes, self.live_bytes)
        self.counts.traffic_bytes += sum(
            min(x.nbytes, x.untyped_storage().nbytes()) for x in _list_tensors((args, kwargs, result))
        )
        self.counts.operator_calls += 1
        return result

    def _free(self, size: int) -> None:
        self.live_bytes -= size


@contextmanager
def simulate_gpu() -> Iterator[None]:
    """Make operators select their Triton backend, and make reading a tensor value on the host an error."""
    with (
        mock.patch.object(dispatch, "get_triton_unsupported_reason", lambda *_: ""),
        FakeTensorMode(allow_non_fake_inputs=True),
    ):
        yield


def count_call(call: Callable[[], Any]) -> Counts:
    counts = Counts()
    with simulate_gpu(), _Counter(counts):
        call()
    return counts


@cache
def count_step(model: str, size: int, width: float, batch_size: int, contender: str = "engine") -> Counts:
    # Fused Adam keeps its step count in a tensor, whereas the default implementation reads it on the host.
    baselines = {"plain": BaselineConfig(fused_adam=True)} if contender == "plain" else {}
    return count_call(STEP_BUILDERS[model](size, width, batch_size, RUNTIME, baselines)[contender])


def count_step_flops(model: str, size: int, width: float) -> int:
    return count_step(model, size, width, 1).flops


if __name__ == "__main__":
    for model_name, batch_size in PAPER_BATCH_SIZES.items():
        print(json.dumps({"model": model_name, **asdict(count_step(model_name, 512, 1, batch_size))}), flush=True)
