"""Stores the autotuner's timings on disk. A missing, corrupt or unwritable entry only causes another measurement."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

LOCK_TIMEOUT = 120  # seconds; a suspended process can hold a lock indefinitely


@cache
def hash_sources() -> str:
    """Return a digest of this package's code and of the libraries' versions, which identifies cached results."""
    import triton

    digest = hashlib.sha256(repr((torch.__version__, triton.__version__)).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]


@contextmanager
def lock_if_possible(path: Path, timeout: float) -> Iterator[None]:
    """Hold the lock file `path`, unless it cannot be created or another process holds it for `timeout` seconds."""
    with ExitStack() as stack:
        with suppress(OSError, NotImplementedError):  # the latter on a file system without locks
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path, timeout))
        yield


def load_or_measure(
    directory: Path, problem: str, candidate_count: int, measure: Callable[[], list[float] | None]
) -> list[float] | None:
    """Return the stored durations of `problem`. Without a valid entry, call `measure` and store a result but None."""
    path = directory / f"{hashlib.sha256(problem.encode()).hexdigest()[:32]}.json"
    # Under the lock one process times the candidates, and the other ranks read its result.
    with lock_if_possible(path.with_suffix(".lock"), LOCK_TIMEOUT):
        durations = _read_durations(path, problem, candidate_count)
        if durations is None and (durations := measure()) is not None:
            with suppress(OSError):
                path.write_text(json.dumps({"problem": problem, "microseconds": durations}))
        return durations


def _read_durations(path: Path, problem: str, candidate_count: int) -> list[float] | None:
    """Return None unless the entry is complete. No prefix of an entry is valid JSON, so writes need not be atomic."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        entry = json.loads(path.read_bytes())
        durations = entry["microseconds"]
        if entry["problem"] == problem and len(durations) == candidate_count and all(x > 0 for x in durations):
            return durations
    return None
