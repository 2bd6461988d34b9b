"""Defers termination signals, so that the training loop can save a checkpoint between steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

# Deferred only if they would terminate the process, so that `nohup` and a caller's own handlers keep working.
OPTIONAL_SIGNALS = ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGVTALRM", "SIGXCPU", "SIGPWR", "SIGBREAK")


@dataclass
class StopRequest:
    signal: int = 0


@contextmanager
def defer_signals() -> Iterator[StopRequest]:
    """Record termination signals in the result. A second SIGINT raises KeyboardInterrupt."""
    request = StopRequest()

    def handle_signal(number: int, frame: object) -> None:
        if request.signal == number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal = number

    numbers = []
    if threading.current_thread() is threading.main_thread():
        optional = (number for number in signal.Signals if number.name in OPTIONAL_SIGNALS)
        numbers = [signal.SIGINT, signal.SIGTERM, *(n for n in optional if signal.getsignal(n) == signal.SIG_DFL)]
    previous_handlers = {number: signal.signal(number, handle_signal) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
