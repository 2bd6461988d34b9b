"""CUDA graphs, which launch a pass's thousands of kernels with one call."""

import gc
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten


class CudaGraphRunner:
    """Replays iterations that differ only in the values of their input tensors.

    An iteration is `set_inputs`, then the same `run` calls in the same order. The first runs eagerly, so that it can
    compile and autotune, and the second is captured. The next iteration overwrites each result.
    """

    def __init__(self, device: torch.device, enabled: bool = True) -> None:
        self.device, self.enabled = device, enabled and device.type == "cuda"
        self._key: Any = None
        self._inputs: list[torch.Tensor] = []
        self._pool: Any = None
        self._captured: dict[str, tuple[torch.cuda.CUDAGraph, Any]] = {}

    def set_inputs[T](self, inputs: T, phase: Hashable = None) -> T:
        """Return the static copy of `inputs` for the calls to read. A new shape or `phase` discards the graphs."""
        if not self.enabled:
            return inputs
        tensors, structure = tree_flatten(inputs)
        key = phase, structure, [(x.shape, x.dtype) for x in tensors]
        if key == self._key:
            torch._foreach_copy_(self._inputs, tensors)
            self._pool = self._pool or torch.cuda.graph_pool_handle()
        else:
            self._key, self._inputs, self._pool, self._captured = key, [x.clone() for x in tensors], None, {}
        return tree_unflatten(self._inputs, structure)

    def run[T](self, name: str, function: Callable[[], T]) -> T:
        if self._pool is None:
            return function()
        with torch.cuda.device(self.device):
            if name not in self._captured:
                gc.collect()  # freeing an old graph during a capture would invalidate the capture
                graph = torch.cuda.CUDAGraph()
                # The loader's threads keep using the device during the capture.
                with torch.cuda.graph(graph, self._pool, _get_capture_stream(self.device), "thread_local"):
                    self._captured[name] = graph, function()
            graph, result = self._captured[name]
            graph.replay()
        return result


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """Shared by all captures: backward runs on the forward's stream, and cuBLAS keeps a workspace per stream."""
    return torch.cuda.Stream(device)
