"""The extractor base class, and the loading of an extractor by name."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import groupby
from pkgutil import resolve_name
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from allaprima.engine.data.images import ImageSource, get_source_name, read_image
from allaprima.engine.errors import UsageError, require_extra
from allaprima.engine.extractors import EXTRACTOR_CLASSES
from allaprima.engine.pretrained.weights import MissingWeightsError

DETECTION_SIZE = 512  # the shorter side at which faces and people are detected, whatever the output's size
MAX_ASPECT_RATIO = 8


class ExtractorUnavailableError(OSError):
    """An extractor's library or weights are missing. Unlike a `UsageError`, it is not caused by one input file."""


class Photo(NamedTuple):
    image: Image.Image  # at the size that the detector reads
    output_size: tuple[int, int]  # (width, height)


class Extractor(ABC):
    """Draws an RGB content image with each photo's aspect ratio and a shorter side of `size`. Not thread-safe."""

    USES_DETECTION_SIZE: ClassVar[bool] = True

    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self.device = size, device

    def read_photo(self, source: ImageSource) -> Photo:
        """Decode and resize one input of `extract`. It may be called from any thread."""
        image, name = read_image(source), get_source_name(source)
        output_size = get_resized_size(image.size, self.size, name)
        input_size = get_resized_size(image.size, DETECTION_SIZE, name) if self.USES_DETECTION_SIZE else output_size
        # Canny edges are computed from this image, so it must not be smaller than the output.
        return Photo(image.resize(max(input_size, output_size), Image.Resampling.BICUBIC), output_size)

    @torch.no_grad()
    def extract(self, photos: Sequence[Photo]) -> list[Image.Image | None]:
        """Return each photo's content image, or None if nothing was detected. Neighbors of equal size share a batch."""
        groups = groupby(photos, lambda photo: (photo.image.size, photo.output_size))
        return [x for (_, size), group in groups for x in self.draw_batch([photo.image for photo in group], size)]

    @abstractmethod
    def draw_batch(self, images: Sequence[Image.Image], output_size: tuple[int, int]) -> Sequence[Image.Image | None]:
        """Implement `extract` for `images` of one size."""

    def stack_images(self, images: Sequence[Image.Image]) -> Tensor:
        """Return `images` as uint8 (N, 3, H, W) on the device."""
        return torch.from_numpy(np.stack([np.asarray(x) for x in images])).to(self.device).permute(0, 3, 1, 2)


def get_resized_size(image_size: tuple[int, int], size: int, name: str) -> tuple[int, int]:
    """Scale (width, height) so that the shorter side is `size`. `name` identifies the image in an error."""
    (width, height), shorter = image_size, min(image_size)
    if max(image_size) > MAX_ASPECT_RATIO * shorter:
        raise UsageError(f"{name} is {width}×{height}, above the extractors' limit of {MAX_ASPECT_RATIO}:1; crop it")
    return round(width * size / shorter), round(height * size / shorter)


def load_extractor(name: str, size: int, device: torch.device) -> Extractor:
    """Load the extractor `name`, downloading its weights on first use."""
    if name not in EXTRACTOR_CLASSES:
        raise UsageError(f"unknown extractor {name!r}; choose from {', '.join(EXTRACTOR_CLASSES)}")
    try:
        extractor_class = resolve_name(EXTRACTOR_CLASSES[name])
    except ImportError:
        require_extra("extract", f"the extractor {name}", ExtractorUnavailableError)
        raise
    try:
        with torch.random.fork_rng(devices=[]):  # constructing a network draws its initial weights
            return extractor_class(size, device)
    except MissingWeightsError as error:
        raise ExtractorUnavailableError(str(error)) from error
