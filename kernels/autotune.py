"""Selects the fastest of an operator's launch configurations on the device, and caches the selection on disk."""

import math
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from platformdirs import user_cache_path
from torch import Tensor

from .capture import lock_graph_capture
from .selection_cache import hash_sources, load_or_measure

CALLS_PER_REPLAY = 4
REPLAY_COUNT = 3
MAX_ERROR_IN_EPS = 2  # of the coarsest output dtype; each of two candidates may round an intermediate and the result
MIN_TOLERANCE = 2e-3  # float32 candidates may differ by TF32 rounding

type Outputs = Tensor | Sequence[Tensor | None]

# If this holds a list, `launch_kernel` appends each compiled kernel that it launches.
launched_kernels: ContextVar[list[Any] | None] = ContextVar("launched_kernels", default=None)
_forced_index: ContextVar[int | None] = ContextVar("forced_index", default=None)
_is_dry_run = ContextVar("is_dry_run", default=False)
_selections: dict[Hashable, int] = {}


@contextmanager
def set_context_variable[T](variable: ContextVar[T], value: T) -> Iterator[None]:
    """Set `variable` in the block. Backward passes run on the calling thread, so that they read the value too."""
    token = variable.set(value)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        variable.reset(token)


def force_candidate(index: int) -> AbstractContextManager[None]:
    """Make `select_config` return the candidate at `index`, or the last one, for problems of any size."""
    return set_context_variable(_forced_index, index)


def run_unmeasured_candidates() -> AbstractContextManager[None]:
    """Make `select_config` run each candidate of a new problem once, instead of timing it, and store no selection."""
    return set_context_variable(_is_dry_run, True)


def select_config[Config](
    name: str,
    key: Hashable,
    candidates: Sequence[Config],
    run: Callable[[Config], Outputs],
    device: torch.device,
    *,
    is_small: bool = False,
) -> Config:
    """Return the candidate for which `run(candidate)` is fastest on `device` and agrees with the first candidate.

    `key` identifies the problem (shapes, dtypes and options), and its `repr` must be equal across processes. `run`
    must not modify its inputs. The first candidate is returned without timing if `is_small`, on a device other than a
    GPU, under `torch.use_deterministic_algorithms`, with `ALLAPRIMA_AUTOTUNE=0`, and for a new `key` during CUDA graph
    capture. It is also returned, and nothing is stored, if its outputs are zero or not finite or if memory runs out.
    """
    if (index := _forced_index.get()) is not None:
        return candidates[min(index, len(candidates) - 1)]
    if is_small or len(candidates) == 1 or device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        return candidates[0]
    problem = name, key, device
    if problem not in _selections:
        if os.environ.get("ALLAPRIMA_AUTOTUNE") == "0" or torch.cuda.is_current_stream_capturing():
            return candidates[0]
        description = repr((name, key, tuple(candidates)))
        measure = partial(_run_candidates if _is_dry_run.get() else time_candidates, candidates, run)
        try:
            with torch.cuda.device(device):
                durations = load_or_measure(get_cache_directory(device), description, len(candidates), measure)
        except torch.OutOfMemoryError:  # timing needs several copies of the outputs
            durations = [0.0]
        if durations is None:  # a later call may have other inputs
            return candidates[0]
        _selections[problem] = durations.index(min(durations))
    return candidates[_selections[problem]]


@cache
def get_cache_directory(device: torch.device) -> Path:
    """Return the directory of selections for this model of GPU and these versions of the libraries and this package."""
    device_name = torch.cuda.get_device_name(device).replace("/", "-")
    return (
        user_cache_path("allaprima") / "autotune" / f"{device_name} {torch.backends.cudnn.version()} {hash_sources()}"
    )


def _run_candidates[Config](candidates: Sequence[Config], run: Callable[[Config], Outputs]) -> None:
    for candidate in candidates[1:]:
        run(candidate)


def time_candidates[Config](candidates: Sequence[Config], run: Callable[[Config], Outputs]) -> list[float] | None:
    """Return each candidate's duration in microseconds, or infinity if it is invalid.

    Returns None if the first candidate's outputs cannot validate the others.
    """
    expected = run(candidates[0])
    if not is_valid_reference(expected):
        return None
    validity = [True] + [_is_valid_candidate(partial(run, candidate), expected) for candidate in candidates[1:]]
    del expected
    pairs = zip(candidates, validity, strict=True)
    return [time_call(partial(run, candidate)) if is_valid else math.inf for candidate, is_valid in pairs]


def _is_valid_candidate(call: Callable[[], Outputs], expected: Outputs) -> bool:
    """Return whether `call` compiles without register spills and agrees with `expected`."""
    from triton.errors import TritonError

    kernels: list[Any] = []
    try:
        with set_context_variable(launched_kernels, kernels):
            actual = call()
    except torch.OutOfMemoryError:
        raise
    except (TritonError, RuntimeError):  # too little shared memory, or a failed compiler pass
        return False
    return not any(kernel.n_spills for kernel in kernels) and outputs_agree(actual, expected)


def _list_tensors(outputs: Outputs) -> list[Tensor]:
    return [x for x in ([outputs] if isinstance(outputs, Tensor) else outputs) if x is not None and x.numel()]


def is_valid_reference(outputs: Outputs) -> bool:
    """Return whether each of `outputs` is finite and not all zero. A wrong kernel can reproduce any other output."""
    return all(0 < torch.linalg.vector_norm(x, math.inf) < math.inf for x in _list_tensors(outputs))


def outputs_agree(actual: Outputs, expected: Outputs) -> bool:
    """Return whether every element of `actual` is within rounding error of `expected`. NaN agrees with nothing.

    An element that results from cancellation has the rounding error of its larger terms. So its bound is relative to
    the largest magnitude in its innermost vector, such as its pixel's channels, and at least to the tensor's RMS.
    """
    actual, expected = _list_tensors(actual), _list_tensors(expected)
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return False
    coarsest = max((torch.finfo(x.dtype) for x in (*actual, *expected)), key=lambda info: info.eps)
    tolerance = max(MIN_TOLERANCE, MAX_ERROR_IN_EPS * coarsest.eps)
    for a, b in zip(actual, expected, strict=True):
        dim = min(range(b.ndim), key=lambda dim: (b.shape[dim] == 1, b.stride(dim)))
        error, magnitude = (torch.linalg.vector_norm(x, math.inf, dim).float() for x in (a - b, b))
        rms = torch.linalg.vector_norm(b, dtype=torch.float32) / math.sqrt(b.numel())
        # Below the smallest normal number, rounding errors are absolute.
        bound = tolerance * magnitude.maximum(rms).clamp_min(torch.finfo(b.dtype).smallest_normal)
        if not ((error <= bound) & bound.isfinite()).all():
            return False
    return True


def time_call(call: Callable[[], object]) -> float:
    """Return the device time of `call` in microseconds. Replaying a CUDA graph leaves out Python's launch overhead."""
    with lock_graph_capture():
        graph, stream = torch.cuda.CUDAGraph(), _get_capture_stream(torch.cuda.current_device())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                for _ in range(CALLS_PER_REPLAY):
                    call()
            finally:
                graph.capture_end()
            events = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAY_COUNT + 1)]
            for event in events:
                graph.replay()
                event.record()
        stream.synchronize()
        del graph
        torch.cuda.empty_cache()  # releases the graph's private memory pool
    return 1000 * min(map(torch.cuda.Event.elapsed_time, events, events[1:])) / CALLS_PER_REPLAY


@cache
def _get_capture_stream(index: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(index)
