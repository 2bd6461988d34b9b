"""The values that `train` passes to its callbacks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from PIL import Image

from allaprima.engine.report.log import get_scalars
from allaprima.engine.settings import Settings


@dataclass
class TrainingEvent:
    """The results of one step. It holds no tensors, so keeping it uses no device memory."""

    step: int  # counted from 1, and continued by a resumed run
    losses: dict[str, float]  # by `update/term`; means over the global batch
    metrics: dict[str, float]  # by name; empty except at steps with an evaluation
    samples: Image.Image | None  # the sample grid, at steps that have one
    warnings: list[str]
    scalars: dict[str, float]  # every number of this step in `log.jsonl`, under its key there
    settings: Settings = field(repr=False)
    _is_stop_requested: bool = field(default=False, init=False, repr=False)

    def stop_training(self) -> None:
        """Make `train` save a checkpoint and return, on all ranks. Call it before the callback returns."""
        self._is_stop_requested = True

    @classmethod
    def from_record(cls, record: Mapping[str, Any], samples: Image.Image | None, settings: Settings) -> Self:
        scalars = get_scalars(record)
        losses, metrics = (
            {key.removeprefix(prefix): value for key, value in scalars.items() if key.startswith(prefix)}
            for prefix in ("loss/", "metric/")
        )
        return cls(record["step"], losses, metrics, samples, list(record.get("warnings", ())), scalars, settings)


Callback = Callable[[TrainingEvent], object]


def run_callbacks(callbacks: Sequence[Callback], events: Sequence[TrainingEvent]) -> bool:
    """Pass each event to each callback, in order. Return whether one of them has requested a stop."""
    for event in events:
        for callback in callbacks:
            callback(event)
    return any(event._is_stop_requested for event in events)
