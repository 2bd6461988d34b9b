"""Selects the fastest of an operator's launch configurations on the device, and caches the selection on disk."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path

import torch
from filelock import FileLock
from platformdirs import user_cache_path
from torch import Tensor

CALLS_PER_REPLAY = 4
REPLAY_COUNT = 3
MAX_ERROR_IN_EPS = 8  # relative L2 distance from the first candidate, in units of the coarsest output dtype's epsilon
MIN_TOLERANCE = 2e-3  # float32 candidates may differ by TF32 rounding

type Outputs = Tensor | Sequence[Tensor | None]

_selections: dict[Hashable, int] = {}


def select_config[Config](
    name: str, key: Hashable, candidates: Sequence[Config], run: Callable[[Config], Outputs], device: torch.device
) -> Config:
    """Return the candidate for which `run(candidate)` is fastest on `device` and agrees with the first candidate.

    `key` identifies the problem (shapes, dtypes and options), and its `repr` must be equal across processes. `run`
    must not modify its inputs. The first candidate is returned without timing on a device other than a GPU, under
    `torch.use_deterministic_algorithms`, with `ALLAPRIMA_AUTOTUNE=0`, and for a new `key` during CUDA graph capture.
    """
    if len(candidates) == 1 or device.type != "cuda" or torch.are_deterministic_algorithms_enabled():
        return candidates[0]
    problem = name, key, device
    if problem not in _selections:
        if os.environ.get("ALLAPRIMA_AUTOTUNE") == "0" or torch.cuda.is_current_stream_capturing():
            return candidates[0]
        description = repr((name, key, tuple(candidates)))
        path = get_cache_directory(device) / f"{hashlib.sha256(description.encode()).hexdigest()[:32]}.json"
        # Under the lock one process times the candidates, and the other ranks read its selection.
        with FileLock(path.with_suffix(".lock")), torch.cuda.device(device):
            if not path.exists():
                entry = {"problem": description, "microseconds": time_candidates(candidates, run)}
                path.with_suffix(".partial").write_text(json.dumps(entry))
                path.with_suffix(".partial").replace(path)
            durations = json.loads(path.read_text())["microseconds"]
        _selections[problem] = durations.index(min(durations))
    return candidates[_selections[problem]]


@cache
def get_cache_directory(device: torch.device) -> Path:
    """Return the directory of selections for this model of GPU and these versions of the libraries and the kernels."""
    digest = hashlib.sha256(repr((torch.__version__, version("triton"), torch.backends.cudnn.version())).encode())
    for source in sorted(Path(__file__).parent.glob("*/*kernels.py")):
        digest.update(source.read_bytes())
    device_name = torch.cuda.get_device_name(device).replace("/", "-")
    directory = user_cache_path("allaprima") / "autotune" / f"{device_name} {digest.hexdigest()[:12]}"
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def time_candidates[Config](candidates: Sequence[Config], run: Callable[[Config], Outputs]) -> list[float]:
    """Return each candidate's duration in microseconds, or infinity if it cannot run or disagrees with the first."""
    from triton.errors import TritonError

    expected = run(candidates[0])
    durations = []
    for candidate in candidates:
        try:
            is_valid = outputs_agree(run(candidate), expected)
        except (TritonError, RuntimeError):  # too little shared memory, or a failed compiler pass
            is_valid = False
        is_valid |= candidate is candidates[0]
        durations.append(time_call(lambda candidate=candidate: run(candidate)) if is_valid else math.inf)  # type: ignore[misc]
    return durations


def outputs_agree(actual: Outputs, expected: Outputs) -> bool:
    """Compare the elements that are finite in `expected`, since a float16 step that overflows also selects."""
    actual, expected = ([x] if isinstance(x, Tensor) else x for x in (actual, expected))
    pairs = [(a, b) for a, b in zip(actual, expected, strict=True) if a is not None and b is not None]
    epsilons = [torch.finfo(b.dtype).eps for _, b in pairs if b.is_floating_point()]
    tolerance = max(MIN_TOLERANCE, MAX_ERROR_IN_EPS * max(epsilons, default=0))
    for a, b in pairs:
        error, scale = (torch.linalg.vector_norm(x.where(b.isfinite(), 0), dtype=torch.float32) for x in (a - b, b))
        if not error <= tolerance * scale:
            return False
    return True


def time_call(call: Callable[[], object]) -> float:
    """Return the device time of `call` in microseconds. Replaying a CUDA graph leaves out Python's launch overhead."""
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
