"""CUDA graphs, which launch a pass's thousands of kernels with one call."""

import gc
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from allaprima.kernels import lock_graph_capture

STREAM_POOL_SIZE = 32  # PyTorch returns this many streams of each priority in rotation

_stream_owners: WeakValueDictionary[torch.cuda.Stream, "CudaGraphRunner"] = WeakValueDictionary()


class CudaGraphRunner:
    """Replays iterations that differ only in the values of their input tensors.

    An iteration is `set_inputs`, then the same `run` calls in the same order. The first runs eagerly, so that it can
    compile and autotune, and the second is captured. The next iteration overwrites each result.

    Each runner captures on a stream of its own, because destroying a graph can free the cuBLAS workspace of its stream
    (pytorch/pytorch#193402). While other runners own all streams, it runs eagerly.
    """

    def __init__(self, device: torch.device, enabled: bool = True) -> None:
        self.device, self.enabled = device, enabled and device.type == "cuda"
        self._key: Any = None
        self._inputs: list[torch.Tensor] = []
        self._pool: Any = None
        self._stream: torch.cuda.Stream | None = None
        self._captured: dict[str, tuple[torch.cuda.CUDAGraph, Any]] = {}

    def set_inputs[T](self, inputs: T, phase: Hashable = None) -> T:
        """Return the static copy of `inputs` for the calls to read. A new shape or `phase` discards the graphs."""
        if not self.enabled:
            return inputs
        tensors, structure = tree_flatten(inputs)
        key = phase, structure, [(x.shape, x.dtype) for x in tensors]
        if key == self._key:
            torch._foreach_copy_(self._inputs, tensors)
            if self._pool is None and self._acquire_stream():
                self._pool = torch.cuda.graph_pool_handle()
        else:
            self._key, self._inputs, self._pool, self._captured = key, [x.clone() for x in tensors], None, {}
        return tree_unflatten(self._inputs, structure)

    def run[T](self, name: str, function: Callable[[], T]) -> T:
        if self._pool is None:
            return function()
        with torch.cuda.device(self.device):
            if name not in self._captured:
                with lock_graph_capture():
                    gc.collect()  # freeing an old graph during a capture would invalidate the capture
                    graph = torch.cuda.CUDAGraph()
                    # The loader's threads keep using the device during the capture.
                    with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                        result = function()
                self._captured[name] = graph, result
            graph, result = self._captured[name]
            graph.replay()
        return result

    def _acquire_stream(self) -> bool:
        """Return whether this runner owns a stream."""
        with lock_graph_capture():
            if self._stream is None:
                self._stream = next((x for x in _list_streams(self.device) if x not in _stream_owners), None)
            if self._stream is not None:
                _stream_owners[self._stream] = self
        return self._stream is not None


@cache
def _list_streams(device: torch.device) -> list[torch.cuda.Stream]:
    """Their priority keeps them distinct from the streams that the autotuner and most other code use."""
    return [torch.cuda.Stream(device, priority=-1) for _ in range(STREAM_POOL_SIZE)]
