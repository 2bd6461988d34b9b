"""Encodes sample grids as JPEG thumbnails of bounded size."""

import io
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from PIL import Image

MAX_SIZE = 1280
MAX_BYTES = 120_000
MAX_FRAMES = 20  # of one run
MAX_PAGE_FRAMES = 60  # of all runs on a page, unless that leaves a run fewer than two


def load_thumbnail(path: Path) -> tuple[bytes, int, int]:
    """Return (JPEG data, width, height), cached until the file is modified."""
    return _encode_thumbnail(path, path.stat().st_mtime_ns)


@lru_cache(maxsize=3 * MAX_PAGE_FRAMES)
def _encode_thumbnail(path: Path, mtime_ns: int) -> tuple[bytes, int, int]:
    with Image.open(path) as file:
        image = file.convert("RGB")
    size = min(MAX_SIZE, max(image.size))
    while True:
        image.thumbnail((size, size))
        image.save(buffer := io.BytesIO(), "JPEG", quality=85, subsampling=0)
        if buffer.tell() <= MAX_BYTES:
            return buffer.getvalue(), *image.size
        size = size * 4 // 5


def load_frames(directory: Path, max_count: int) -> dict[Path, bytes]:
    """Return evenly spaced grids and the newest one as JPEG data, oldest first. `max_count` is at least 2."""
    paths = sorted((path for path in directory.glob("*.png") if path.stem.isdecimal()), key=lambda path: int(path.stem))
    frames, stride = {}, 1
    while len(paths[:-1:stride]) >= max_count:
        stride *= 2  # doubling selects a subset of the previous frames, so their thumbnails are cached
    for path in paths[:-1:stride] + paths[-1:]:
        with suppress(OSError):  # a corrupt image must not stop training
            frames[path] = load_thumbnail(path)[0]
    return frames
