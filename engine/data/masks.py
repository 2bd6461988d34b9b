"""Class masks stored as gray ids, palette indices, RGB colors or binary images."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image
from pydantic import BaseModel, Field

from allaprima.engine.data import images
from allaprima.engine.data.files import raise_if_errors
from allaprima.engine.errors import UsageError

MAX_CLASSES = 256
_BLACK, _WHITE = 0, 0xFFFFFF
_GRAY_STEP = 0x010101  # gray level × _GRAY_STEP = 0xRRGGBB
_TRANSPARENT = -(2**31)  # the value and the color of transparent pixels, until they are assigned a class
# In `is_smoothed`. Chosen on ADE20K and CMP Facade masks, resized with and without interpolation.
_MAX_INTERIOR_FRACTION, _MIN_BLEND_COUNT, _MIN_BLENDED_FRACTION, _MIN_BLENDED_PIXELS = 0.02, 3, 0.05, 32
_SMOOTHING_HINT = "export masks without antialiasing or lossy compression, and resize them with nearest-neighbor"


class MaskClass(BaseModel, frozen=True, validate_by_name=True, serialize_by_alias=True):
    """One class of a mask input."""

    id: int | None  # None if the training masks identify the class only by its color
    color: str = Field(validation_alias="colour", serialization_alias="colour")  # "#rrggbb"
    transparent: bool = Field(default=False, exclude_if=lambda flag: not flag)  # transparent means black, not white
    ignored: bool = Field(default=False, exclude_if=lambda flag: not flag)  # its pixels are zero in every channel

    def describe(self) -> str:
        return f"color {self.color}" if self.id is None else f"class {self.id}"


class MaskInfo(NamedTuple):
    """The distinct stored values of one mask in ascending order, and the 0xRRGGBB display color of each."""

    encoding: str  # "gray" and "palette" store ids, and "rgb" stores colors
    values: Sequence[int]
    colors: Sequence[int]
    is_smoothed: bool = False  # set by the scan

    def fill_transparent(self, color: int) -> Self:
        """Return a copy with transparent pixels as black or white. Its values may then repeat."""
        if _TRANSPARENT not in self.values:
            return self
        value = color if self.encoding == "rgb" else color // _GRAY_STEP
        return self._replace(values=[value, *self.values[1:]], colors=[color, *self.colors[1:]])


def read_mask(
    classes: Sequence[MaskClass], source: images.ImageSource, size: int | tuple[int, int], position: float = 0.5
) -> np.ndarray:
    """Read uint8 indices into `classes`: a square crop if `size` is an integer, or else the whole mask."""
    path = images.get_source_name(source)
    with images.open_image(source) as image:
        mask, info = decode_mask(image, path)
    if isinstance(size, int):
        mask = mask.resize((size, size), Image.Resampling.NEAREST, images.get_square_box(*mask.size, position))
    else:
        mask = mask.resize(size[::-1], Image.Resampling.NEAREST)
    indices, values = np.array(match_classes(classes, info, path), np.uint8), np.asarray(mask)
    if values.dtype != np.uint8:
        return indices[np.searchsorted(info.values, values)]
    lookup_table = np.zeros(256, np.uint8)
    lookup_table[list(info.values)] = indices
    return lookup_table.take(values)


def decode_mask(image: Image.Image, path: str) -> tuple[Image.Image, MaskInfo]:
    """Decode an image from `open_image` to one integer per pixel."""
    if codec := _get_lossy_codec(image, path):
        raise UsageError(f"{path}: {codec} compression adds false classes; export the mask as PNG")
    encoding, mask = "palette" if image.mode == "P" else "gray", images.apply_orientation(image)
    if image.mode.startswith(("I", "F")):
        ids = np.asarray(mask)
        if image.mode == "F" and not (np.isfinite(ids).all() and (ids == ids.round()).all()):
            raise UsageError(f"{path}: values from {ids.min():g} to {ids.max():g} are not all integer class ids")
        mask = Image.fromarray(ids.astype(np.int32))
    elif image.mode not in ("P", "L"):
        image.info.pop("icc_profile", None)  # the colors are labels
        red, green, blue = np.moveaxis(np.asarray(images.convert_to_srgb(image)).astype(np.int32), -1, 0)
        rgb = red << 16 | green << 8 | blue
        encoding, ids = ("gray", red) if (red == green).all() and (red == blue).all() else ("rgb", rgb)
        if image.has_transparency_data:
            alpha = np.asarray(mask.convert("RGBA").getchannel("A"))
            if len(levels := np.unique(alpha[(rgb == _WHITE) & (alpha > 0)])) > 1:
                raise UsageError(f"{path}: white pixels have alpha from {levels[0]} to {levels[-1]}; {_SMOOTHING_HINT}")
            ids = np.where(alpha == 0, np.int32(_TRANSPARENT), ids)
        mask = Image.fromarray(ids)
    histogram: Any = mask.getcolors(MAX_CLASSES)
    if histogram is None:
        raise UsageError(f"{path}: more than {MAX_CLASSES} colors; {_SMOOTHING_HINT}")
    values = colors = sorted(value for _, value in histogram)
    if encoding == "palette":
        palette = bytes(mask.getpalette() or ()).ljust(768, b"\0")
        colors = [int.from_bytes(palette[3 * value : 3 * value + 3]) for value in values]
    elif encoding == "gray":
        colors = [
            value if value == _TRANSPARENT else value * (_GRAY_STEP if value < 256 else 2**24) for value in values
        ]
    return mask, MaskInfo(encoding, values, colors)


def _get_lossy_codec(image: Image.Image, path: str) -> str | None:
    if image.format in ("JPEG", "MPO") or image.info.get("compression") in ("jpeg", "tiff_jpeg"):
        return "JPEG"
    if image.format == "WEBP":  # Pillow does not report which of WebP's two codecs a file uses
        with open(path, "rb") as file:
            file.seek(12)
            while (header := file.read(8)) and header[:4] != b"VP8L":
                if header[:4] == b"VP8 ":
                    return "lossy WebP"
                size = 16 if header[:4] == b"ANMF" else int.from_bytes(header[4:], "little")  # frames nest chunks
                file.seek(size + size % 2, os.SEEK_CUR)
    return image.format if image.format in ("AVIF", "HEIF") else None


def is_smoothed(mask: Image.Image, info: MaskInfo) -> bool:
    """Whether class boundaries have blended values, as after antialiasing, interpolation or lossy compression.

    A pixel is blended if its value fills no area of the mask and lies between those of two opposite neighbors.
    """
    if len(info.values) < 2 + _MIN_BLEND_COUNT:
        return False
    labels: np.ndarray = np.searchsorted(info.values, np.asarray(mask)).astype(np.uint8)
    center, neighbors = labels[1:-1, 1:-1], [labels[:-2, 1:-1], labels[2:, 1:-1], labels[1:-1, :-2], labels[1:-1, 2:]]
    is_boundary = np.any([neighbor != center for neighbor in neighbors], 0)
    area, interior = (np.bincount(x, minlength=MAX_CLASSES) for x in (center.ravel(), center[~is_boundary]))
    is_thin = (interior <= _MAX_INTERIOR_FRACTION * area)[center]
    if is_thin.all():  # per-pixel labels have no boundaries
        return False
    rgb = np.array(info.colors)[:, None] >> [16, 8, 0] & 255
    table: np.ndarray = np.array(info.values)[:, None] if info.encoding == "gray" else rgb
    values: list[np.ndarray] = [table.take(x[is_thin], axis=0) for x in (center, *neighbors)]
    up, down, left, right = (np.sign(neighbor - values[0]) for neighbor in values[1:])
    is_blended = np.any([a.any(1) & b.any(1) & (a * b <= 0).all(1) for a, b in ((up, down), (left, right))], 0)
    blends = center[is_thin][is_blended]
    min_pixels = max(_MIN_BLENDED_PIXELS, _MIN_BLENDED_FRACTION * is_boundary.sum())
    return len(np.unique(blends)) >= _MIN_BLEND_COUNT and bool(len(blends) >= min_pixels)


def build_classes(infos: Mapping[str, MaskInfo]) -> list[MaskClass]:
    """Return the classes that occur in a set of masks, given by path, in ascending order."""
    _check_smoothing(infos)
    background = _select_background(infos)
    infos = {path: info.fill_transparent(background) for path, info in infos.items()}
    table = _list_classes_by_id(_convert_gray_palettes(list(infos.values()))) or _list_classes_by_color(infos)
    if len(table) > MAX_CLASSES:
        path = max(infos, key=lambda path: len(infos[path].values))
        raise UsageError(
            f"the masks contain {len(table):,} classes, more than the limit of {MAX_CLASSES}, "
            f"and {path} has {len(infos[path].values)}; {_SMOOTHING_HINT}"
        )
    return [MaskClass(id=id, color=f"#{color:06x}", transparent=color == background == _BLACK) for id, color in table]


def ignore_class(classes: Sequence[MaskClass], value: int | str) -> list[MaskClass]:
    """Mark the class with the id or the "#rrggbb" color `value` as ignored, and move it to the end."""
    color = "#ffffff" if value == 255 else str(value).lower()  # the white of 0/255 masks has the id 1
    matches = [each for each in classes if each.id == value] or [each for each in classes if each.color == color]
    if not matches:
        found = ", ".join(each.color if each.id is None else str(each.id) for each in classes)
        raise UsageError(f"mask_ignore is {value}, which occurs in no mask; their classes are {found}")
    if len(classes) == 1:
        raise UsageError(f"mask_ignore is {value}, and the masks have no other class")
    return [each for each in classes if each is not matches[0]] + [matches[0].model_copy(update={"ignored": True})]


def match_classes(classes: Sequence[MaskClass], info: MaskInfo, path: str) -> list[int]:
    """Return the index in `classes` of each of `info.values`."""
    class_colors = [int(each.color[1:], 16) for each in classes]
    index_by_id = {each.id: index for index, each in enumerate(classes)}
    index_by_color = {color: index for index, color in enumerate(class_colors)}
    if _TRANSPARENT in info.values:
        order = (_BLACK, _WHITE) if any(each.transparent for each in classes) else (_WHITE, _BLACK)
        if not (unused := [color for color in order if color in index_by_color and color not in info.colors]):
            raise UsageError(f"{path}: no class matches its transparent pixels; fill them with a class's color")
        info = info.fill_transparent(unused[0])
    by_id = [-1 if info.encoding == "rgb" else index_by_id.get(value, -1) for value in info.values]
    by_color = [index_by_color.get(color, -1) for color in info.colors]
    # Editors and optimizers reorder palettes. If a known color has another index, the indices are not ids.
    is_reordered = info.encoding == "palette" and any(
        color in index_by_color and (index < 0 or class_colors[index] != color)
        for index, color in zip(by_id, info.colors, strict=True)
    )
    if -1 not in by_id and not is_reordered:
        return by_id
    if -1 not in by_color:
        return by_color
    if info.encoding == "rgb" or is_reordered:
        unknown = f"color #{info.colors[by_color.index(-1)]:06x}"
    else:
        unknown = f"class {info.values[by_id.index(-1)]}"
    raise UsageError(f"{path}: {unknown} is not among the {len(classes)} classes of the training masks")


def _check_smoothing(infos: Mapping[str, MaskInfo]) -> None:
    """Raise `UsageError` for smoothed masks. A few with no new class pass, because thin regions can resemble blends."""
    smoothed = {path: info for path, info in infos.items() if info.is_smoothed}
    known_colors = {color for info in infos.values() if not info.is_smoothed for color in info.colors}
    errors = [
        f"{path}: {len(info.values)} distinct values, with blends along the class boundaries"
        for path, info in smoothed.items()
        if 3 * len(smoothed) > len(infos) or not known_colors.issuperset(info.colors)
    ]
    raise_if_errors(f"smoothed masks; {_SMOOTHING_HINT}", errors)


def _select_background(infos: Mapping[str, MaskInfo]) -> int:
    """Return the color of transparent pixels: white or black, whichever occurs in no mask that has transparency."""
    if not (paths := [path for path, info in infos.items() if _TRANSPARENT in info.values]):
        return _WHITE
    unused = [color for color in (_WHITE, _BLACK) if not any(color in infos[path].colors for path in paths)]
    opaque = [color for color in unused if any(color in info.colors for info in infos.values())]
    if not unused or len(opaque) > 1:
        raise UsageError(
            f"{paths[0]}: the class of transparent pixels is ambiguous, because the masks also have black and white; "
            f"fill them with a class's color"
        )
    return (opaque or unused)[0]


def _convert_gray_palettes(infos: Sequence[MaskInfo]) -> Sequence[MaskInfo]:
    """Use gray levels as ids if a PNG optimizer has converted some of a set's gray masks to palettes."""
    ids = {value for info in infos if info.encoding == "gray" for value in info.values}
    indices = {value for info in infos if info.encoding == "palette" for value in info.values}
    colors = {color for info in infos if info.encoding == "palette" for color in info.colors}
    levels = {color // _GRAY_STEP for color in colors}
    if not ids or any(color % _GRAY_STEP for color in colors) or len(ids & levels) < len(ids & indices):
        return infos
    converted = (MaskInfo("gray", [color // _GRAY_STEP for color in info.colors], info.colors) for info in infos)
    return [gray if info.encoding == "palette" else info for info, gray in zip(infos, converted, strict=True)]


def _list_classes_by_id(infos: Sequence[MaskInfo]) -> list[tuple[int | None, int]]:
    """Return (id, color) for each class, or an empty list if the masks have no consistent ids."""
    colors: dict[int, int] = {}
    for info in infos:
        if info.encoding == "palette":
            for value, color in zip(info.values, info.colors, strict=True):
                if colors.setdefault(value, color) != color:
                    return []
    palette_colors = set(colors.values())
    if any(info.encoding == "rgb" and not palette_colors.issuperset(info.colors) for info in infos):
        return []
    for info in infos:
        if info.encoding == "gray" and not palette_colors.issuperset(info.colors):
            colors = dict(zip(info.values, info.colors, strict=True)) | colors
    # 0/1 and 0/255 encode the same two classes, unless a mask contains both 1 and 255.
    is_binary = set(colors) <= {0, 1, 255} and not any({1, 255} <= set(info.values) for info in infos)
    if is_binary and not palette_colors:
        return [(0, _BLACK), (1, _WHITE)]
    return [(value, colors[value]) for value in sorted(colors)]


def _list_classes_by_color(infos: Mapping[str, MaskInfo]) -> list[tuple[int | None, int]]:
    colors = {color for info in infos.values() if info.encoding != "gray" for color in info.colors}
    if any(color % _GRAY_STEP for color in colors):
        for path, info in infos.items():
            if info.encoding == "gray" and len(set(info.colors) - colors) > 1:
                raise UsageError(f"{path} contains gray class ids, but other masks contain colors; use one encoding")
    colors.update(color for info in infos.values() for color in info.colors)
    return [(None if color % _GRAY_STEP else color // _GRAY_STEP, color) for color in sorted(colors)]
