"""Checks that contenders agree, then times them in interleaved rounds, so that drift affects all of them equally."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"

Call = Callable[[], Any]

MIN_SAMPLE_SECONDS = 0.01  # faster calls are timed in a loop
LONG_CALL_SECONDS = 3.0  # above this, the overhead of profiling CPU memory is negligible
MIN_ROUNDS, MAX_ROUNDS = 3, 25
MAX_TOTAL_SECONDS = 240  # a contender whose samples add up to this skips the remaining rounds


@dataclass
class Timing:
    """The measurements of one contender. The field names are the keys of the results file."""

    first_call: float  # seconds, including compilation
    peak_bytes: int = 0  # of tensors allocated during the call
    seconds: list[float] = field(default_factory=list)  # per call, one entry per round

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def time_contenders(
    contenders: Mapping[str, Call], *, tolerance: float | None, seconds: float, round_counts: Mapping[str, int] = {}
) -> dict[str, Timing]:
    """Time each contender for about `seconds`, after comparing its first outputs with those of the first contender.

    A call returns a tensor or a sequence of tensors. `tolerance` bounds each relative L2 error; None skips the check.
    `round_counts` fixes the number of samples of some contenders.
    """
    timings, outputs = {}, {}
    for name, call in contenders.items():
        output, duration = time_call(call)
        timings[name] = Timing(duration)
        if tolerance is not None:
            outputs[name] = copy_outputs(output)
    for name in list(outputs)[1:]:
        error = compute_max_error(outputs[name], next(iter(outputs.values())))
        assert error <= tolerance, f"{name} differs from {next(iter(outputs))} by {error:.2g}; tolerance {tolerance}"
    del outputs, output

    # The second call still fills caches and captures CUDA graphs. It measures memory, and is a sample only if long.
    durations = {}
    for name, call in contenders.items():
        timings[name].peak_bytes, durations[name] = _measure_peak_memory(call)
        if durations[name] < 1:
            durations[name] = time_calls(call, 1)
    round_count = min(max(round(seconds / max(MIN_SAMPLE_SECONDS, *durations.values())), MIN_ROUNDS), MAX_ROUNDS)
    if not ON_GPU and min(durations.values()) > LONG_CALL_SECONDS:
        for name, duration in durations.items():
            timings[name].seconds.append(duration)
    for _ in range(max([round_count, *round_counts.values()])):
        for name, call in contenders.items():
            samples = timings[name].seconds
            if len(samples) < round_counts.get(name, round_count) and sum(samples) < MAX_TOTAL_SECONDS:
                samples.append(time_calls(call, max(1, int(MIN_SAMPLE_SECONDS / durations[name]))))
    return timings


def time_call[Result](call: Callable[[], Result]) -> tuple[Result, float]:
    """Return the result of `call` and its duration in seconds, which CUDA events measure on a GPU."""
    if not ON_GPU:
        start_time = time.perf_counter()
        return call(), time.perf_counter() - start_time
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    result = call()
    end.record()
    torch.cuda.synchronize()
    return result, start.elapsed_time(end) / 1000


def time_calls(call: Call, repeat_count: int) -> float:
    """Return the mean duration in seconds of `repeat_count` consecutive calls."""

    def repeat_call() -> None:
        for _ in range(repeat_count):
            call()

    return time_call(repeat_call)[1] / repeat_count


def profile_call(call: Call, **options: Any) -> profile:
    with profile(activities=[ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * ON_GPU, **options) as profiler:
        time_call(call)
    return profiler


def write_trace(call: Call, path: Path) -> str:
    """Write a Chrome trace of one call to `path`, and return a table of its slowest operators."""
    profiler = profile_call(call, record_shapes=True)
    profiler.export_chrome_trace(str(path))
    return profiler.key_averages().table(sort_by=f"self_{'device' if ON_GPU else 'cpu'}_time_total", row_limit=15)


def copy_outputs(output: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [x.detach().to(torch.float32, copy=True) for x in ([output] if isinstance(output, Tensor) else output)]


def compute_max_error(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Return the largest relative L2 error over the pairs of tensors, or NaN if any error is NaN."""
    errors = [(a - b).norm() / b.norm().clamp_min(1e-30) for a, b in zip(actual, expected, strict=True)]
    return float(torch.stack(errors).max())


def _measure_peak_memory(call: Call) -> tuple[int, float]:
    """Return the peak bytes that `call` allocates, and its duration in seconds."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        seconds = time_calls(call, 1)
        return torch.cuda.max_memory_allocated() - initial_bytes, seconds
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        seconds = time_calls(call, 1)
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    deltas = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(deltas, initial=0)), seconds
