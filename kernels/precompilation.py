"""Compiles the Triton kernels of a pass in parallel, instead of one after another at their first launches."""

import hashlib
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import autotune
from .launch import intercept_launches
from .selection_cache import hash_sources, lock_if_possible
from .specialization import Specialization, specialize_launch

MIN_PARALLEL_COUNT = 8  # starting the compiler process takes as long as about four compilations
LOCK_TIMEOUT = 1800  # seconds

type Progress = Callable[..., Iterable[Any]]


def precompile(function: Callable[[], object], device: torch.device | str, progress: Progress | None = None) -> None:
    """Compile, on all cores, each kernel that `function` would launch or autotune on `device`, if that is a GPU.

    `function` is called once without its launches, so the operators return uninitialized values. It must not store
    them, or read them on the host. `progress` is called like `tqdm(iterable, total=count)`. The processes of one
    machine share the work through Triton's cache. A kernel that fails to compile raises its error at its launch.
    """
    device = torch.device(device)
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return
    specializations: dict[Specialization, None] = {}

    def record_launch(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], config: dict[str, Any]) -> None:
        specializations[specialize_launch(kernel, args, config)] = None

    with intercept_launches(record_launch), autotune.run_unmeasured_candidates():
        function()
    if len(specializations) < MIN_PARALLEL_COUNT:
        return
    from triton.runtime import driver

    with torch.cuda.device(device):
        compiled = compile_missing(specializations, driver.active.get_current_target(), progress)
    # Triton 3.6 also compiles a C launcher for each signature when it loads a kernel.
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(_load_kernel, device), compiled))


def _load_kernel(device: torch.device, specialization: Specialization) -> None:
    with suppress(Exception), torch.cuda.device(device):
        specialization.compile().run  # noqa: B018 (the property loads the kernel)


def compile_missing(
    specializations: Collection[Specialization], target: Any, progress: Progress | None = None
) -> list[Specialization]:
    """Add `specializations` to Triton's disk cache for the `GPUTarget` `target`, and return those that were missing."""
    from triton import knobs

    # Triton has no query for its cache, so an empty file beside its entries marks each compiled specialization.
    directory = Path(knobs.cache.dir, f"allaprima-{hash_sources()}-{target.arch}")
    markers = {x: directory / hashlib.sha256(repr(x).encode()).hexdigest()[:32] for x in specializations}
    with lock_if_possible(directory / "lock", LOCK_TIMEOUT):  # one process uses all cores, and the others wait
        missing = [specialization for specialization, marker in markers.items() if not os.path.exists(marker)]
        if len(missing) < MIN_PARALLEL_COUNT:
            return []
        indices = _run_compiler_process(missing, target)
        for index in indices if progress is None else progress(indices, total=len(missing)):
            with suppress(OSError):
                markers[missing[index]].touch()
    return missing


def _run_compiler_process(specializations: list[Specialization], target: Any) -> Iterator[int]:
    """Yield the index of each finished compilation.

    Threads would contend for the GIL, forking a process that uses CUDA is unsafe, and `multiprocessing`'s other start
    methods import the caller's script again.
    """
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-P", "-m", "allaprima.kernels.compiler_process"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process:
        assert process.stdin and process.stdout
        try:
            with suppress(BrokenPipeError), process.stdin:
                pickle.dump((specializations, target), process.stdin)
            yield from map(int, process.stdout)
        except BaseException:
            process.terminate()
            raise
