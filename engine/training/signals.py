"""Defers termination signals, so that the training loop can save a checkpoint between steps."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import FrameType

# Deferred only if they would terminate the process, so that `nohup` and a caller's own handlers keep working.
OPTIONAL_SIGNALS = ("SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGVTALRM", "SIGXCPU", "SIGPWR", "SIGBREAK")

Handler = Callable[[int, FrameType | None], object]


class ForcedInterrupt(KeyboardInterrupt):
    """A second SIGINT, which exits without a checkpoint."""


@dataclass
class StopRequest:
    signal: int = 0
    handler_exit: BaseException | None = None  # what the caller's own handler of `signal` raised

    def create_exit(self, number: int) -> BaseException | None:
        """Return the exception to raise after the last save. `number` is the signal that stopped any rank, or 0."""
        if self.handler_exit or not number:
            return self.handler_exit
        return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def defer_signals() -> Iterator[StopRequest]:
    """Record termination signals in the result. A second SIGINT raises `ForcedInterrupt`."""
    request = StopRequest()

    def record_signal(number: int, frame: FrameType | None) -> None:
        if request.signal == number == signal.SIGINT:
            raise ForcedInterrupt
        request.signal = number

    def call_handler(handler: Handler, number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except (SystemExit, KeyboardInterrupt) as error:  # in the middle of a step, no consistent state can be saved
            request.signal, request.handler_exit = number, error

    handlers: dict[int, Handler] = {}
    if threading.current_thread() is threading.main_thread():
        handlers = {signal.SIGINT: record_signal, signal.SIGTERM: record_signal}
        for number in (number for number in signal.Signals if number.name in OPTIONAL_SIGNALS):
            if callable(handler := signal.getsignal(number)):
                handlers[number] = partial(call_handler, handler)
            elif handler == signal.SIG_DFL:
                handlers[number] = record_signal
    previous_handlers = {key: signal.signal(key, value) for key, value in handlers.items()}
    try:
        yield request
    finally:
        for key, previous_handler in previous_handlers.items():
            signal.signal(key, previous_handler)
