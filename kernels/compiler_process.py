"""The process that `precompile` starts. It reads pickled specializations, and prints the index of each that it ends."""

import multiprocessing
import os
import pickle
import signal
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import suppress

from .specialization import Specialization, activate_offline_driver

MAX_WORKER_COUNT = 32  # a compilation takes up to a gigabyte


def compile_specialization(specialization: Specialization) -> None:
    with suppress(Exception):  # the launch reports the error
        specialization.compile()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent process decides whether to stop
    specializations, target = pickle.load(sys.stdin.buffer)
    with os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1) as output:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Triton's debugging options print to standard output
        activate_offline_driver(target)
        worker_count = min(len(os.sched_getaffinity(0)), MAX_WORKER_COUNT, len(specializations))
        pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork"))
        try:
            indices = {pool.submit(compile_specialization, x): index for index, x in enumerate(specializations)}
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
            for future in as_completed(indices):
                print(indices[future], file=output)
        finally:
            pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    main()
