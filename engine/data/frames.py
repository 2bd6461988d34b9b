"""Detection of files with several frames or pages, of which a reader of still images would drop all but the first."""

import struct

from PIL import ExifTags, Image, TiffImagePlugin

FRAMES_ERROR = "has several frames or pages; save each one as its own file, or keep only the first"
# The further images of a JPEG or HEIC file are previews, depth maps or alternatives to its primary image.
ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF")
_AUXILIARY_PAGE = 0b101  # the bits of TIFF's NewSubfileType for a reduced copy and a transparency mask


def count_pages(image: Image.Image) -> int:
    """Return the number of pages of a TIFF file, without previews and masks, and 1 for any other format."""
    if not isinstance(image, TiffImagePlugin.TiffImageFile):
        return 1
    page_count = 1
    for index in range(1, image.n_frames):
        image.seek(index)
        page_count += not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _AUXILIARY_PAGE
    image.seek(0)
    return page_count


def has_several_frames(image: Image.Image) -> bool:
    try:
        return count_pages(image) > 1 or (image.format in ANIMATED_FORMATS and getattr(image, "is_animated", False))
    except (OSError, SyntaxError, ValueError, EOFError, LookupError, TypeError, struct.error):
        return True  # a further frame that Pillow cannot decode
