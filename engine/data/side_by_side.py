"""Detection of pix2pix-style files, which hold two images side by side."""

import os
from collections import Counter
from collections.abc import Mapping

import numpy as np
from PIL import Image

from allaprima.engine.data.files import raise_if_errors

_MIN_HALF_SIZE, _ALIGNMENT_SIZE, _SEAM_SIZE = 32, 128, 256  # side lengths of one half
DECODE_SIZE = (2 * _SEAM_SIZE, _SEAM_SIZE)
# The thresholds separate Edges2Shoes, and ADE20K and CMP Facade photos joined to their masks, from the photos alone.
_MIN_SEAM_FRACTION, _MIN_GRID_FRACTION, _MIN_ALIGNMENT = 0.35, 0.5, 0.12
_SEAM_MARGIN = 4  # in 8-bit levels, so that noise in a flat region is no seam
_SHIFTS = (3, 4, 6)  # in pixels
_MIN_PAIRS_IN_DIRECTORY = 3


def has_pair_shape(width: int, height: int) -> bool:
    return width > height and width % 2 == 0 and min(width // 2, height) >= _MIN_HALF_SIZE


def resembles_pair(image: Image.Image) -> bool:
    """Whether an RGB image has a seam at its center, or halves whose edges coincide. A photo rarely has either."""
    gray = image.convert("L")  # only the luminance has a sharp seam, because JPEG subsamples colors

    def reduce_halves(max_size: int) -> np.ndarray:
        size = 2 * min(gray.width // 2, max_size), min(gray.height, max_size)
        return np.asarray(gray.resize(size, Image.Resampling.BOX), np.float32)

    left, (center,), right = _measure_seams(reduce_halves(_SEAM_SIZE))
    if min(left.max(), right.max()) >= _MIN_GRID_FRACTION:  # a grid has seams and coinciding edges everywhere
        return False
    return bool(center > _MIN_SEAM_FRACTION) or _measure_alignment(reduce_halves(_ALIGNMENT_SIZE)) > _MIN_ALIGNMENT


def check_no_pairs(is_pair: Mapping[str, bool]) -> None:
    """Raise `UsageError` if most of the paths in `is_pair`, or most of those in one directory, resemble pairs."""
    pairs = [path for path in is_pair if is_pair[path]]
    totals, counts = (Counter(map(os.path.dirname, paths)) for paths in (is_pair, pairs))
    min_count = 1 if 2 * len(pairs) > len(is_pair) else _MIN_PAIRS_IN_DIRECTORY
    examples = {os.path.dirname(path): os.path.basename(path) for path in reversed(pairs)}
    errors = [
        f"{directory}: {count:,} of {totals[directory]:,} files, such as {examples[directory]}"
        for directory, count in counts.items()
        if count >= min_count and 2 * count > totals[directory]
    ]
    summary = "directories whose files hold two images side by side; split them with `allaprima prepare side-by-side`"
    raise_if_errors(summary, errors)


def _measure_seams(gray: np.ndarray) -> list[np.ndarray]:
    """For each boundary between columns, return the fraction of rows with a step over 3 × the mean of its 6 neighbors.

    The result is split into the left half, the center and the right half.
    """
    steps = np.abs(np.diff(gray, axis=1))
    count = steps.shape[1] - 6
    window = [steps[:, offset : offset + count] for offset in range(7)]
    fractions = (window.pop(3) > sum(window) / 2 + _SEAM_MARGIN).mean(0)
    return np.split(fractions, [count // 2, count // 2 + 1])


def _measure_alignment(gray: np.ndarray) -> float:
    """Return how far the correlation of the halves' edges exceeds that of horizontally shifted halves.

    The shifts cancel structure that is constant along a row, such as a horizon.
    """
    left, right = (np.sqrt(np.hypot(*np.gradient(half))) for half in np.split(gray, 2, axis=1))
    margin = max(_SHIFTS) + 1

    def crop_centered(edges: np.ndarray, shift: int) -> np.ndarray:
        crop = edges[:, margin + shift : shift - margin]
        return (crop - crop.mean()) / (crop.std() + 1e-3)

    reference = crop_centered(left, 0)
    shifts = (0, *_SHIFTS, *(-shift for shift in _SHIFTS))
    aligned, *shifted = (float((reference * crop_centered(right, shift)).mean()) for shift in shifts)
    return aligned - max(shifted)
