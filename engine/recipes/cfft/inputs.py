"""Converts a translator's inputs, which are photos or drawings, to the content that its model was trained on."""

import threading

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from allaprima.engine.data import ContentSpec, read_image
from allaprima.engine.data.images import ImageSource, get_source_name
from allaprima.engine.errors import UsageError
from allaprima.engine.extractors.base import (
    DETECTION_SIZE,
    Extractor,
    ExtractorUnavailableError,
    get_resized_size,
    load_extractor,
)
from allaprima.engine.extractors.files import read_metadata
from allaprima.engine.inference.inputs import PHOTO, ImageInput, read_inputs
from allaprima.engine.storage.grids import to_pil_image

LINE_EXTRACTORS = ("sketches", "face-edges")  # those that draw white lines on black
LINE_THRESHOLD = 0.4  # as a fraction of the strongest line's contrast
MIN_LINE_CONTRAST = 4  # in gray levels; anything fainter is noise


class ContentConverter:
    """Loads each extractor at its first use. It may be called from several threads."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size, self.device = size, device
        self._extractors: dict[str, Extractor | ExtractorUnavailableError] = {}
        self._lock = threading.Lock()

    def convert_input(self, spec: ContentSpec, source: ImageInput, is_drawn: bool) -> ImageInput:
        """Return an input that `read_inputs` can read as `spec`, which is `source` if it needs no conversion."""
        if spec.kind == "edges" and is_drawn and not (isinstance(source, Tensor) and source.shape[:1] == (1,)):
            return self._binarize_drawing(self._convert_tensor(source))
        if not spec.extractor:
            return source
        image = self._convert_tensor(source)
        if stored_extractor := read_metadata(image)[0]:
            if stored_extractor != spec.extractor:
                name = get_source_name(image)
                raise UsageError(f"{name} was extracted as {stored_extractor}; expected a photo or {spec.extractor}")
            return image
        if not is_drawn:
            return self._extract_content(spec.extractor, image)
        return _invert_if_light(read_image(image)) if spec.extractor in LINE_EXTRACTORS else image

    def _convert_tensor(self, source: ImageInput) -> ImageSource:
        if not isinstance(source, Tensor):
            return source
        # `read_inputs` validates the tensor. The size is its own, unless that is larger than any extractor reads.
        size = min([*source.shape[1:], max(self.size, DETECTION_SIZE)])
        return to_pil_image(read_inputs([PHOTO], [source], size, torch.device("cpu"))[0][0])

    def _extract_content(self, name: str, source: ImageSource) -> Image.Image:
        with self._lock:
            if name not in self._extractors:
                try:
                    self._extractors[name] = load_extractor(name, self.size, self.device)
                except ExtractorUnavailableError as error:
                    self._extractors[name] = error  # so that the queued reads do not each retry a download
        if isinstance(extractor := self._extractors[name], ExtractorUnavailableError):
            raise extractor
        photo = extractor.read_photo(source)
        with self._lock:
            (content,) = extractor.extract([photo])
        if content is None:
            raise UsageError(
                f"{get_source_name(source)}: {name} detected no face or person; if it is a drawing, pass --drawn"
            )
        return content

    def _binarize_drawing(self, source: ImageSource) -> Tensor:
        """Return a line drawing as binary (1, H, W) edges, with the shorter side at the model's size."""
        image = _invert_if_light(read_image(source)).convert("L")
        resized = image.resize(get_resized_size(image.size, self.size, get_source_name(source)), Image.Resampling.BOX)
        gray = np.asarray(resized)
        contrast = gray - np.median(gray)
        # The threshold is relative, because downscaling makes thin lines faint.
        return torch.from_numpy(contrast > max(MIN_LINE_CONTRAST, LINE_THRESHOLD * contrast.max()))[None].float()


def _invert_if_light(drawing: Image.Image) -> Image.Image:
    """Return light lines on a dark background. The background is the median gray level."""
    return ImageOps.invert(drawing) if np.median(np.asarray(drawing.convert("L"))) > 127 else drawing
