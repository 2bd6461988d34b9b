"""Detection of files with several frames or pages, of which a reader of still images would drop all but the first."""

import struct

from PIL import ExifTags, Image, TiffImagePlugin

FRAMES_ERROR = "has several frames or pages; save each one as its own file, or keep only the first"
_AUXILIARY_PAGE = 0b101  # the bits of TIFF's NewSubfileType for a reduced copy and a transparency mask


def has_several_frames(image: Image.Image) -> bool:
    """Previews and gain maps, which cameras store after the photo, are not frames. It may seek in `image`."""
    try:
        if not isinstance(image, TiffImagePlugin.TiffImageFile):
            return image.format in ("GIF", "PNG", "WEBP", "AVIF") and getattr(image, "is_animated", False)
        for index in range(1, image.n_frames):
            image.seek(index)
            if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _AUXILIARY_PAGE:
                return True
    except (OSError, SyntaxError, ValueError, EOFError, LookupError, TypeError, struct.error):
        return True  # a further frame that Pillow cannot decode
    return False
