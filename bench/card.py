"""Time and profile each model's training step on this machine's GPU, for the engine and the tuned baseline.

Each contender has its own process, so a failure loses no other result. All processes compile in parallel. They then
take turns: each selects its kernels and is timed while no other process uses the device.
"""

import argparse
import csv
import gc
import json
import multiprocessing
import shutil
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from allaprima.engine.runtime.device import Runtime
from bench.baselines.trainer import WARMUP_STEP_COUNT
from bench.counts import PAPER_BATCH_SIZES
from bench.harness import DEVICE, ON_GPU, compute_max_error, profile_call, time_call, time_calls
from bench.machine import DTYPE, get_environment
from bench.steps import STEP_BUILDERS, Step, get_tuned_config

# By name: whether the contender compiles, and for a baseline its differences from the tuned config.
CONTENDERS: dict[str, tuple[bool, dict[str, Any] | None]] = {
    "engine": (True, None),
    "engine-eager": (False, None),
    "tuned": (True, {}),
    "tuned-eager": (False, {}),
    "tuned-no-graph": (True, {"cuda_graph": False}),
    "tuned-native-r1": (True, {"transposed_r1": False}),
}
TOLERANCE = 2e-2  # relative error of the first step's loss terms, as in the other benchmarks
ROUND_COUNT = 7
SAMPLE_SECONDS = 0.3
COMPILE_TIME_FRACTION = 0.7  # of --timeout


@dataclass
class Contender:
    """One training step. Its methods run in a worker process."""

    model: str
    name: str
    size: int
    width: float
    batch_size: int

    def build_step(self) -> Step:
        use_compile, changes = CONTENDERS[self.name]
        runtime = Runtime(DEVICE, DTYPE, use_compile)
        baselines = {} if changes is None else {"tuned": replace(get_tuned_config(runtime), **changes)}
        steps = STEP_BUILDERS[self.model](self.size, self.width, self.batch_size, runtime, baselines)
        return steps["tuned" if baselines else "engine"]

    def warm_up(self) -> dict[str, float]:
        """Compile by running one step, while the other processes do the same."""
        with discard_kernel_selections() if ON_GPU else nullcontext():
            return {"warm_up_seconds": time_call(self.build_step())[1]}

    def prepare(self) -> dict[str, Any]:
        """Build the step from the initial weights, and run it until its CUDA graphs replay."""
        torch.backends.cudnn.benchmark = True
        self.step = self.build_step()
        losses, first_step_seconds = time_call(self.step)
        result = {"first_step_seconds": first_step_seconds, "losses": [float(loss) for loss in losses]}
        time_calls(self.step, WARMUP_STEP_COUNT + 1)
        release_memory()  # cached blocks of kernel selection are not part of the step
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        self.repeat_count = max(1, round(SAMPLE_SECONDS / time_calls(self.step, 2)))
        return result | {"reserved_bytes": torch.cuda.max_memory_reserved() if ON_GPU else None}

    def time_step(self) -> float:
        return time_calls(self.step, self.repeat_count)

    def profile_step(self) -> list[tuple[str, int, float]]:
        """Return (name, calls, total microseconds) of each kernel of one step, or on a CPU of each operator."""
        rows = [
            (event.key, event.count, round(event.self_device_time_total if ON_GPU else event.self_cpu_time_total, 1))
            for event in profile_call(self.step).key_averages()
            if event.device_type.name.lower() == DEVICE.type and not event.is_user_annotation
        ]
        return sorted(rows, key=lambda row: -row[2])


@contextmanager
def discard_kernel_selections() -> Iterator[None]:
    """Keep the convolution kernels selected in this context out of the caches, since a shared GPU distorts timings."""
    from allaprima.kernels import autotune

    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(autotune._selections):
        shutil.copytree(autotune.get_cache_directory(DEVICE), directory, dirs_exist_ok=True)
        torch.backends.cudnn.deterministic = True  # part of the key under which cuDNN selections are cached
        try:
            with mock.patch.object(autotune, "get_cache_directory", lambda _: Path(directory)):
                yield
        finally:
            torch.backends.cudnn.deterministic = False


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def serve_requests(connection: Connection, contender: Contender) -> None:
    """Call each method of `contender` that `connection` names, and reply with (result, traceback)."""
    while True:
        method = connection.recv()
        try:
            reply = getattr(contender, method)(), None
        except Exception:
            reply = None, traceback.format_exc()
        if method == "warm_up":
            release_memory()
        connection.send(reply)


class Worker:
    """The process of one contender, and the results that it has returned."""

    def __init__(self, contender: Contender) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, child_connection = context.Pipe()
        self.process = context.Process(target=serve_requests, args=(child_connection, contender))
        self.process.start()
        child_connection.close()
        self.label = f"{contender.model}, {contender.name}"
        self.results: dict[str, Any] = {}
        self.connection.send("warm_up")

    def receive(self, method: str, deadline: float) -> Any:
        """Return the reply to `method`, or record the failure under `errors` and return None."""
        try:
            if not self.connection.poll(max(0, deadline - time.monotonic())):
                raise TimeoutError("no reply before the timeout")
            result, error = self.connection.recv()
        except (OSError, EOFError) as cause:
            self.stop()
            result, error = None, f"{cause!r}; the process ended with exit code {self.process.exitcode}"
        if error:
            self.results.setdefault("errors", {})[method] = error
            print(f"{self.label}: {method} failed: {error[-1500:]}", file=sys.stderr, flush=True)
        return result

    def call(self, method: str, deadline: float) -> Any:
        """Run `method` in the process. A failure stops the process, and every later call then returns None."""
        if self.connection.closed:
            return None
        with suppress(BrokenPipeError):  # `receive` reports a process that has ended
            self.connection.send(method)
        if (result := self.receive(method, deadline)) is None:
            self.stop()
        return result

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()


def measure_contenders(workers: Mapping[str, Worker], deadline: float) -> None:
    """Add each contender's losses, memory and interleaved timings to its `results`."""
    for worker in workers.values():
        worker.results |= worker.call("prepare", deadline) or {}
    for _ in range(ROUND_COUNT):
        for worker in workers.values():
            if seconds := worker.call("time_step", deadline):
                worker.results.setdefault("seconds", []).append(seconds)
    timed = {name: worker.results for name, worker in workers.items() if "seconds" in worker.results}
    for results in timed.values():
        reference_name, reference = next(iter(timed.items()))
        error = compute_max_error(*(torch.tensor(x["losses"]).unbind() for x in (results, reference)))
        results["median_seconds"] = statistics.median(results["seconds"])
        results["ratio"] = results["median_seconds"] / reference["median_seconds"]
        results |= {"reference": reference_name, "loss_error": error, "agrees": error <= TOLERANCE}


def write_profiles(workers: Mapping[str, Worker], path: Path, deadline: float) -> None:
    with path.open("w", newline="", buffering=1) as file:
        writer = csv.writer(file)
        writer.writerow(["contender", "name", "calls", "total_microseconds"])
        for name, worker in workers.items():
            writer.writerows((name, *row) for row in worker.call("profile_step", deadline) or ())


def format_results(results: Mapping[str, Any]) -> str:
    if "median_seconds" not in results:
        return "failed"
    memory = f", {results['reserved_bytes'] / 2**30:.1f} GiB reserved" if results["reserved_bytes"] else ""
    agreement = f"loss error {results['loss_error']:.2g}{'' if results['agrees'] else ' (DISAGREES)'}"
    duration = f"{1000 * results['median_seconds']:.1f} ms, {results['ratio']:.2f}× {results['reference']}"
    return f"{duration}, {agreement}{memory}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.card", description=__doc__)
    add = parser.add_argument
    add("--out", metavar="DIRECTORY", type=Path, required=True, help="for card.json and profile-MODEL.csv")
    add("--models", nargs="+", choices=STEP_BUILDERS, default=list(STEP_BUILDERS), help="(default: all)")
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS)[:3], help="(default: %(default)s)")
    add("--size", metavar="N", type=int, default=512, help="image size (default: 512)")
    add("--width", metavar="X", type=Fraction, default=1, help="factor on every channel count (default: 1)")
    add("--batch", metavar="N", type=int, help="batch size (default: 8 for bottleneck, 4 for cfft, 1 for munit)")
    add("--timeout", metavar="SECONDS", type=float, default=540, help="for the whole command (default: 540)")
    return parser.parse_args()


def main() -> int:
    options, start_time = parse_arguments(), time.monotonic()
    deadline, size, width = start_time + options.timeout, options.size, float(options.width)
    options.out.mkdir(parents=True, exist_ok=True)
    report: dict[str, Any] = {"machine": get_environment(), "size": size, "width": width, "models": {}}
    workers: dict[str, dict[str, Worker]] = {model: {} for model in options.models}

    def save_report() -> None:
        (options.out / "card.json").write_text(json.dumps(report, indent=1))

    with ExitStack() as stack:
        stack.callback(save_report)
        for model, group in workers.items():
            batch_size = options.batch or PAPER_BATCH_SIZES[model]
            for name in dict.fromkeys(options.contenders):
                group[name] = Worker(Contender(model, name, size, width, batch_size))
                stack.callback(group[name].stop)
            report["models"][model] = {"batch": batch_size, "contenders": {k: x.results for k, x in group.items()}}
        # A worker whose warm-up raises still gets its turn, because the parallel warm-up can run out of GPU memory.
        all_workers = [worker for group in workers.values() for worker in group.values()]
        for worker in all_workers:
            worker.results |= worker.receive("warm_up", start_time + COMPILE_TIME_FRACTION * options.timeout) or {}
            print(f"{worker.label}: warm-up ended after {time.monotonic() - start_time:.0f} s", flush=True)
            save_report()
        for model, group in workers.items():
            measure_contenders(group, deadline)
            save_report()
            write_profiles(group, options.out / f"profile-{model}.csv", deadline)
            for worker in group.values():
                worker.stop()
                print(f"{report['machine']['device']}: {worker.label}: {format_results(worker.results)}", flush=True)
    succeeded = (x.results.get("agrees") and x.results.get("errors", {}).keys() <= {"warm_up"} for x in all_workers)
    return 0 if all(succeeded) else 1


if __name__ == "__main__":
    sys.exit(main())
