"""Writes TensorBoard events."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter

from allaprima.engine.report.log import get_scalars
from allaprima.engine.report.thumbnails import load_thumbnail


class EventWriter(SummaryWriter):
    """Writes the steps from `first_step` on. TensorBoard discards what an earlier process logged for those steps."""

    file_writer: Any

    def __init__(self, run_directory: Path, first_step: int) -> None:
        super().__init__(str(run_directory), purge_step=first_step)

    def add_record(self, record: Mapping[str, Any]) -> None:
        """Write the scalars of one `log.jsonl` record, and flush them so that SIGKILL loses none."""
        values = [Summary.Value(tag=name, simple_value=value) for name, value in get_scalars(record).items()]
        self.file_writer.add_summary(Summary(value=values), record["step"])
        self.flush()

    def add_sample_grid(self, step: int, path: Path) -> None:
        """Write the size-limited JPEG thumbnail of `path`; `add_image` would store a much larger PNG."""
        jpeg, width, height = load_thumbnail(path)
        image = Summary.Image(encoded_image_string=jpeg, width=width, height=height, colorspace=3)
        self.file_writer.add_summary(Summary(value=[Summary.Value(tag="samples", image=image)]), step)
