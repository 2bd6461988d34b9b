"""The labels of a sample grid's rows and columns, which are stored in its PNG file."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from allaprima.engine.data import TrainingData

PNG_KEY = "allaprima"


class Label(NamedTuple):
    group: str  # the domain or subdirectory, if any
    name: str


class GridLabels(NamedTuple):
    sources: list[Label]  # of the rows
    references: list[Label]  # of the columns

    def to_png_info(self) -> PngInfo:
        info = PngInfo()
        info.add_text(PNG_KEY, json.dumps(self._asdict()))
        return info


def label_preview(data: TrainingData, count: int) -> GridLabels:
    """Return the labels of the sample grid for `data.load_preview(count)`."""
    groups = {file.path: name for split in data.groups.values() for name, files in split.items() for file in files}
    axes = data.list_preview_files(count)
    return GridLabels(*([Label(groups[file.path], Path(file.path).name) for file in files] for files in axes))


def read_labels(path: Path, size: Any) -> GridLabels | None:
    """Return the labels stored in the grid `path`. Without any, number its cells of `size` pixels if they fit."""
    with Image.open(path) as image:
        (width, height), text = image.size, image.info.get(PNG_KEY, "")
    with suppress(ValueError, KeyError, TypeError):
        stored = json.loads(text)
        return GridLabels(*([Label(*label) for label in stored[key]] for key in GridLabels._fields))
    if not isinstance(size, int) or size < 1 or width % size or height % size:
        return None
    return GridLabels(*([Label("", str(index)) for index in range(1, length // size)] for length in (height, width)))
