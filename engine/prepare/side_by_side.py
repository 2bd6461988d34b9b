"""Splitting of pix2pix-style files, each of which has two images side by side."""

from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from allaprima.engine.data.files import get_stem, list_images
from allaprima.engine.data.frames import FRAMES_ERROR, has_several_frames
from allaprima.engine.data.images import convert_to_srgb, open_image
from allaprima.engine.errors import UsageError
from allaprima.engine.prepare.output import write_dataset


def write_halves(source: Path, output: Path, names: Sequence[str]) -> int:
    """Write the left and right halves to ``output/<name>/``, keeping the subdirectories of `source`."""
    left, right = names
    if left.casefold() == right.casefold() or any(not name or name[0] == "." or "/" in name for name in names):
        raise UsageError(f"--names expects two different names with no / or leading dot, not {left!r} and {right!r}")

    def split_image(name: str) -> dict[str, Image.Image]:
        with open_image(source / name) as file:
            image = convert_to_srgb(file)
            if has_several_frames(file):
                raise UsageError(f"{source / name}: {FRAMES_ERROR}")
        width, height = image.size
        if width % 2:
            raise UsageError(f"{source / name}: width {width} is odd; expected two images of equal width")
        return {
            f"{left}/{get_stem(name)}": image.crop((0, 0, width // 2, height)),
            f"{right}/{get_stem(name)}": image.crop((width // 2, 0, width, height)),
        }

    return write_dataset(output, [source], list_images(source), split_image)
