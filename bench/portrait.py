"""The portrait on which the face extractors are tested and timed."""

from pathlib import Path

from PIL import Image

from allaprima.engine.data import read_image


def load_portrait() -> Image.Image:
    """Return the top left 416×264 pixels of NASA's public domain photo of Eileen Collins, from scikit-image 0.26."""
    return read_image(Path(__file__).with_suffix(".png"))
