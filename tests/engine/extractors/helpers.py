"""A substitute for the pretrained detectors, and photos for it."""

from typing import ClassVar

from PIL import Image, ImageOps

from allaprima.engine.extractors.base import Extractor
from tests.engine.runs import create_photo, save_image


class SolarizingExtractor(Extractor):
    """Detects nothing in a black photo, and records the size of each batch."""

    USES_DETECTION_SIZE = False
    batch_sizes: ClassVar[list[int]] = []

    def draw_batch(self, images, output_size):
        self.batch_sizes.append(len(images))
        return [ImageOps.solarize(image) if image.getbbox() else None for image in images]


def write_photos(directory, *names):
    """Write a distinct photo for each name. It is black if its name contains `empty`."""
    for number, name in enumerate(names):
        size = (72 + number, 48)
        save_image(Image.new("RGB", size) if "empty" in name else create_photo(number, *size), directory / name)
    return directory
