"""The parts of a source image that the network does not read: its alpha channel, further frames and their timing."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from PIL import Image
from torch import Tensor

from allaprima.engine.data.frames import ANIMATED_FORMATS, count_pages
from allaprima.engine.data.images import ImageSource, apply_orientation, convert_to_8_bit, get_source_name, open_image
from allaprima.engine.errors import UsageError
from allaprima.engine.inference.inputs import PHOTO, ImageInput
from allaprima.engine.inference.translator import Translator

MAX_BATCH_PIXELS = 2**25  # of the decoded frames in one batch
# Browsers show a frame of at most 10 ms for 100 ms.
_MAX_IGNORED_MILLISECONDS, _DEFAULT_MILLISECONDS = 10, 100


class ImageHeader(NamedTuple):
    size: tuple[int, int]  # before the EXIF orientation is applied
    frame_indices: Sequence[int]  # of the frames that a viewer shows
    play_count: int  # 0 means an endless loop


def read_header(source: ImageSource) -> ImageHeader:
    """Raise `UsageError` if the file is unreadable or has several pages."""
    with _open_frames(source) as image:
        frame_count = getattr(image, "n_frames", 1)
        if (page_count := count_pages(image)) > 1:
            raise UsageError(f"{get_source_name(source)}: has {page_count} pages; save each as its own file")
        first_index = int(image.info.get("default_image", False))  # APNG's substitute for viewers without animation
        indices = range(first_index, frame_count) if image.format in ANIMATED_FORMATS else range(1)
        play_count = image.info.get("loop", 0)
        if image.format == "GIF":  # it stores the number of repetitions, and nothing if there is none
            play_count = (play_count and play_count + 1) if "loop" in image.info else 1
        return ImageHeader(image.size, indices, play_count)


@contextmanager
def _open_frames(source: ImageSource) -> Iterator[Image.Image]:
    """Like `open_image`, but also for the errors that Pillow raises after a file's first frame."""
    with open_image(source) as image:
        try:
            yield image
        except (LookupError, TypeError, ArithmeticError):
            raise UsageError(f"{get_source_name(source)}: a frame or page is truncated or corrupt") from None


def check_still_image(source: ImageInput) -> None:
    if not isinstance(source, Tensor | Image.Image) and (frame_count := len(read_header(source).frame_indices)) > 1:
        raise UsageError(f"{source}: has {frame_count:,} frames, but figures and interpolations take still images")


def read_frames(source: ImageSource, indices: Sequence[int]) -> Iterator[tuple[Image.Image, float]]:
    """Yield each frame with the milliseconds for which a browser shows it."""
    with _open_frames(source) as image:
        size = image.size
        for index in indices:
            image.seek(index)
            if image.size != size:
                raise UsageError(f"{get_source_name(source)}: frame {index + 1} exceeds the size in the file's header")
            frame = image.copy()
            milliseconds = frame.info.get("duration", 0)
            yield frame, milliseconds if milliseconds > _MAX_IGNORED_MILLISECONDS else _DEFAULT_MILLISECONDS


def get_batch_size(model: Translator, width: int, height: int) -> int:
    """Return the number of frames of this size to decode and translate at a time."""
    return min(model.batch, max(1, MAX_BATCH_PIXELS // (width * height)))


def read_alpha(model: Translator, source: ImageInput) -> Image.Image | None:
    """Return the alpha channel for the translations of `source`, or None if they are opaque.

    If the source is content, such as a mask or a drawing, its transparent pixels are part of that content.
    """
    if isinstance(source, Tensor) or model.specs[0] is not PHOTO:
        return None
    with open_image(source) as image:
        if not image.has_transparency_data:
            return None
        alpha = convert_to_8_bit(apply_orientation(image)).convert("RGBA").getchannel("A")
    return None if alpha.getextrema() == (255, 255) else alpha


def apply_alpha(image: Image.Image, alpha: Image.Image | None) -> Image.Image:
    """Add `alpha`, resized, to `image` in place."""
    if alpha is not None:
        image.putalpha(alpha.resize(image.size, Image.Resampling.BILINEAR))
    return image
