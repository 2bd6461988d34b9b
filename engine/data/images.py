"""Image decoding with the orientation, color profile and transparency applied."""

import contextlib
import functools
import io
import os
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, PngImagePlugin, TiffImagePlugin

from allaprima.engine.data.color import convert_color_space
from allaprima.engine.data.files import FORMAT_NAMES, StrPath
from allaprima.engine.errors import UsageError, require_extra

ImageSource = StrPath | Image.Image

MAX_PIXELS = 150_000_000
# Pillow selects a decoder by a file's contents. This list excludes its other plugins, one of which runs Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
_HEIC_SIGNATURE = re.compile(rb".{4}ftyp(he[iv][cxms]|m[is]f1)", re.DOTALL)  # the first box and its major brand
# By EXIF orientation. `ImageOps.exif_transpose` also rewrites the metadata, and fails on cameras' malformed tags.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FLOAT_TOLERANCE = 0.25  # resizing and sharpening overshoot [0, 1]
_MAX_12_BIT = 4095


class _SampleFormat(NamedTuple):
    """Properties of a file's samples that Pillow does not apply when it decodes them."""

    bit_depth: int = 8
    is_signed: bool = False
    is_inverted: bool = False  # zero is white


def get_source_name(source: ImageSource) -> str:
    return "the image" if isinstance(source, Image.Image) else os.fspath(source)


@contextlib.contextmanager
def open_image(source: ImageSource) -> Iterator[Image.Image]:
    """Open a file lazily, or copy an image. Decoding errors, including those in the block, raise `UsageError`."""
    name = get_source_name(source)
    size_error = f"{name}: larger than the limit of {MAX_PIXELS:,} pixels"
    if not isinstance(source, Image.Image) and not os.path.isfile(name):
        raise UsageError(f"{name}: {'not a file, or a broken link' if os.path.lexists(name) else 'no such file'}")
    # Editors write XMP chunks above Pillow's default of 1 MiB. Its limit of 64 MiB for the whole file still applies.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
    try:
        with source.copy() if isinstance(source, Image.Image) else _open_file(name) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UsageError(size_error)
            image.info["sample_format"] = _get_sample_format(source if isinstance(source, Image.Image) else image)
            yield image
    except UsageError:
        raise
    except Image.DecompressionBombError:
        raise UsageError(size_error) from None
    except Image.UnidentifiedImageError:
        cause = f"corrupt, or not {FORMAT_NAMES}" if os.path.getsize(name) else "empty file"
        raise UsageError(f"{name}: {cause}") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError, struct.error) as error:
        raise UsageError(f"{name}: {getattr(error, 'strerror', None) or error}") from None


def _open_file(path: str) -> Image.Image:
    try:
        return Image.open(path, formats=_FORMATS)
    except Image.UnidentifiedImageError:
        with open(path, "rb") as file:
            if not _HEIC_SIGNATURE.match(file.read(12)):
                raise
    require_extra("heic", f"{path}: HEIC")
    import pillow_heif  # not registered as a plugin, which would change `Image.open` for the whole process

    image = pillow_heif.HeifImageFile(path)
    image.info["thumbnails"] = []  # otherwise `draft` decodes an embedded preview, and does not validate the image
    return image


def _get_sample_format(image: Image.Image) -> _SampleFormat:
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        tags, tag = image.tag_v2, ExifTags.Base
        bit_depth, data_type = tags.get(tag.BitsPerSample, (1,))[0], tags.get(tag.SampleFormat, (1,))[0]
        return _SampleFormat(bit_depth, data_type == 2, tags.get(tag.PhotometricInterpretation) == 0)
    if isinstance(image, PngImagePlugin.PngImageFile) and image.tile and str(image.tile[0].args).endswith(";16B"):
        return _SampleFormat(16)
    return _SampleFormat()


def read_image(source: ImageSource) -> Image.Image:
    """Read 8-bit sRGB, with the EXIF orientation applied and transparency composited over white."""
    with open_image(source) as image:
        return convert_to_srgb(image)


def read_square(source: ImageSource, size: int, position: float = 0.5) -> Image.Image:
    """Read the largest square crop at `position` in [0, 1] along the longer side, resized to `size`."""
    with open_image(source) as image:
        # JPEG decodes much faster at 1/2, 1/4 or 1/8 scale. Requesting 2 × `size` preserves the quality, and at least
        # 512 pixels keeps the rounding of the reduced size below 1/500 of the image.
        image.draft(None, (max(2 * size, 512),) * 2)
        rgb = convert_to_srgb(image)
    return rgb.resize((size, size), Image.Resampling.BICUBIC, get_square_box(*rgb.size, position))


def get_square_box(width: int, height: int, position: float = 0.5) -> tuple[int, int, int, int]:
    size = min(width, height)
    left, top = int((width - size) * position), int((height - size) * position)
    return left, top, left + size, top + size


def apply_orientation(image: Image.Image) -> Image.Image:
    """Decode an opened image and apply its EXIF orientation."""
    image.load()
    transpose = _TRANSPOSES.get(get_orientation(image))
    return image if transpose is None else image.transpose(transpose)


def get_orientation(image: Image.Image) -> int:
    try:
        return image.getexif().get(ExifTags.Base.Orientation, 1)
    except (SyntaxError, struct.error):  # ignore malformed metadata, as image viewers do
        return 1


def convert_to_srgb(image: Image.Image) -> Image.Image:
    profile, nclx_profile = image.info.get("icc_profile"), image.info.get("nclx_profile")
    image = convert_to_8_bit(apply_orientation(image))
    alpha = None
    if image.has_transparency_data:
        image = image.convert("LA" if image.mode in ("1", "L", "LA") else "RGBA")
        alpha = image.getchannel("A")
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if image.mode != mode:
        image = image.convert(mode)
    transform = get_srgb_transform(profile, mode)
    image = transform.apply(image) if transform else image.convert("RGB")  # always a copy, independent of the file
    if nclx_profile and not profile:
        image = convert_color_space(image, nclx_profile["color_primaries"], nclx_profile["transfer_characteristics"])
    if alpha is not None:
        image = Image.composite(image, Image.new("RGB", image.size, "white"), alpha)
    image.info = {}  # otherwise saving would write the applied profile, orientation or transparency again
    return image


def convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Scale high-bit-depth gray, which Pillow would clip. Raises `ValueError` if the white level is ambiguous."""
    bit_depth, is_signed, is_inverted = image.info["sample_format"]
    is_high_bit_depth = image.mode.startswith(("I", "F"))
    if not (is_high_bit_depth or is_signed):
        # Pillow keeps the high byte of 16-bit color.
        if bit_depth == 16 and (high_byte := int(np.asarray(image)[..., :3].max())) <= _MAX_12_BIT >> 8:
            raise ValueError(f"16-bit color values are all below {high_byte + 1 << 8}; scale them to [0, 65535]")
        return image
    values = np.asarray(image) if is_high_bit_depth else np.asarray(image).view(np.int8)
    minimum, maximum = values.min(), values.max()
    found = f"values range from {minimum:g} to {maximum:g}"
    white_level = 1 if image.mode == "F" else _MAX_12_BIT if bit_depth == 12 else 65535
    if image.mode == "F":
        if not (minimum >= -_FLOAT_TOLERANCE and maximum <= 1 + _FLOAT_TOLERANCE):
            raise ValueError(f"floating-point {found}; scale them to [0, 1]")
    elif (is_signed and bit_depth <= 16) or minimum < 0 or maximum > white_level:
        raise ValueError(f"signed or 32-bit {found}; save them as unsigned 16-bit, scaled to [0, 65535]")
    elif bit_depth != 12 and maximum <= _MAX_12_BIT and (values % 257).any():  # 257 × 8-bit data is merely dark
        raise ValueError(f"integer {found}, which suggests 12 bits or fewer; scale them to [0, 65535]")
    scaled = values.astype(np.float32) * (255 / white_level)
    gray = Image.fromarray((255 - scaled if is_inverted else scaled).round().clip(0, 255).astype(np.uint8))
    if "transparency" in image.info:
        gray.putalpha(Image.fromarray(values != image.info["transparency"]))
    return gray


@functools.lru_cache(maxsize=32)
def get_srgb_transform(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from an embedded ICC profile to sRGB, or None if the values need no conversion."""
    if not profile:
        return None
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, TypeError, ImageCms.PyCMSError):  # ignore a corrupt or mismatched profile, as viewers do
        return None
    if mode == "RGB":
        # Most profiles are equivalent to sRGB. Such files need no conversion, so DALI can decode them.
        probe = np.moveaxis(np.mgrid[:256:51, :256:51, :256:51], 0, -1).reshape(6, 36, 3)
        if np.abs(np.asarray(transform.apply(Image.fromarray(probe.astype(np.uint8)))) - probe).max() <= 2:
            return None
    return transform
