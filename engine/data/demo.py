"""The demo dataset: crops of the photos in `photos/`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from allaprima.engine.data.augment import normalize_pixels
from allaprima.engine.data.files import StrPath
from allaprima.engine.data.images import read_image
from allaprima.engine.errors import UsageError

_PHOTO_DIRECTORY = Path(__file__).with_name("photos")
_COLOR_FILES = ("chelsea.png", "coffee.png", "rocket.jpg", "hubble_deep_field.jpg", "retina.jpg")
_GRAY_FILES = ("brick.png", "grass.png", "gravel.png")
_PHOTO_PATHS = {Path(name).stem: _PHOTO_DIRECTORY / name for name in _COLOR_FILES + _GRAY_FILES}
_CROP_COUNTS = {"train": 96, "val": 8}
_CANDIDATES_PER_CROP = 4


def load_demo_photo(name: str) -> Image.Image:
    if name not in _PHOTO_PATHS:
        raise UsageError(f"unknown demo photo {name!r}; expected one of {', '.join(_PHOTO_PATHS)}")
    return read_image(_PHOTO_PATHS[name])


def load_demo_photos() -> dict[str, Image.Image]:
    return {name: load_demo_photo(name) for name in _PHOTO_PATHS}


def load_calibration_batch() -> Tensor:
    """Return the photos at 96 px in [−1, 1], as a fixed sample on which to measure a pretrained network's features."""
    pixels = np.stack([np.asarray(photo.resize((96, 96))) for photo in load_demo_photos().values()])
    return normalize_pixels(torch.from_numpy(pixels).permute(0, 3, 1, 2))


def write_demo(directory: StrPath, photos: Sequence[str], size: int) -> None:
    """Write ``directory/{train,val}/<photo>/NNN.png`` deterministically. Crops of different splits may overlap."""
    for name in photos:
        photo, rng = load_demo_photo(name), np.random.default_rng(list(name.encode()))
        for split, count in _CROP_COUNTS.items():
            Path(directory, split, name).mkdir(parents=True, exist_ok=True)
            for index, box in enumerate(_sample_boxes(photo, count, rng)):
                crop = photo.resize((size, size), Image.Resampling.BICUBIC, box)
                crop.save(Path(directory, split, name, f"{index:03}.png"), compress_level=1)


def _sample_boxes(photo: Image.Image, count: int, rng: np.random.Generator) -> list[tuple[float, float, float, float]]:
    """Return the random squares with the highest low-frequency contrast, whose shapes remain visible in outputs."""
    gray = photo.convert("L")
    boxes = []
    for scale, x, y in rng.random((count * _CANDIDATES_PER_CROP, 3)):
        size = min(photo.size) * (0.3 + 0.35 * scale)
        left, top = x * (photo.width - size), y * (photo.height - size)
        boxes.append((left, top, left + size, top + size))
    contrast = [np.asarray(gray.resize((8, 8), Image.Resampling.BOX, box)).std() for box in boxes]
    return [boxes[index] for index in sorted(np.argsort(contrast, kind="stable")[-count:])]
