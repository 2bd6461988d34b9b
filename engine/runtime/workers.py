"""Sizes and creates the thread pools that decode and encode images."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


def get_worker_count(model_uses_cpu: bool = False) -> int:
    """Return the usable CPUs per torchrun rank, at most 16. If `model_uses_cpu`, most are left to the model."""
    cpu_count = getattr(os, "process_cpu_count", lambda: len(os.sched_getaffinity(0)))()  # added in Python 3.13
    worker_count = max(1, min(16, cpu_count // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))
    return max(2, worker_count // 4) if model_uses_cpu else worker_count


@contextmanager
def open_thread_pool(worker_count: int | None = None) -> Iterator[ThreadPoolExecutor]:
    """Yield a thread pool that cancels its queued tasks on exit, so that an interrupt takes effect promptly."""
    pool = ThreadPoolExecutor(worker_count or get_worker_count())
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
