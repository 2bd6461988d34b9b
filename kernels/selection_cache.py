"""Stores the autotuner's timings on disk. A missing, corrupt or unwritable entry only causes another measurement."""

import hashlib
import json
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock

LOCK_TIMEOUT = 120  # seconds; a suspended process can hold a lock indefinitely


def load_or_measure(
    directory: Path, problem: str, candidate_count: int, measure: Callable[[], list[float] | None]
) -> list[float] | None:
    """Return the stored durations of `problem`. Without a valid entry, call `measure` and store a result but None."""
    path = directory / f"{hashlib.sha256(problem.encode()).hexdigest()[:32]}.json"
    with ExitStack() as stack:
        # Under the lock one process times the candidates, and the other ranks read its result.
        with suppress(OSError, NotImplementedError):  # the latter on a file system without locks
            directory.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock"), LOCK_TIMEOUT))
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
