"""Converts files, PIL images and tensors to network inputs."""

from collections.abc import Sequence
from os import PathLike

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from allaprima.engine.data import ContentSpec, read_content, read_image
from allaprima.engine.data.augment import normalize_pixels
from allaprima.engine.data.edges import detect_edges
from allaprima.engine.data.files import StrPath
from allaprima.engine.data.images import get_square_box
from allaprima.engine.errors import UsageError

ImageInput = StrPath | Image.Image | Tensor
ImageInputs = ImageInput | Sequence[ImageInput]

PHOTO = ContentSpec(kind="picture")
MAX_ASPECT_RATIO = 8
RANGE_TOLERANCE = 0.5  # bicubic resizing overshoots [-1, 1] by up to this much at a sharp corner


def to_list(images: ImageInputs) -> list[ImageInput]:
    """Flatten an image, a sequence of images or a batch tensor to a list."""
    if isinstance(images, Tensor):
        return list(images) if images.ndim == 4 else [images]
    if isinstance(images, str | PathLike | Image.Image):
        return [images]
    if not isinstance(images, Sequence):
        raise UsageError(f"expected a path, a PIL image, a tensor or a list of them, not {type(images).__name__}")
    return [image for each in images for image in to_list(each)]


def read_inputs(
    specs: Sequence[ContentSpec], images: Sequence[ImageInput], size: int, device: torch.device, square: bool = False
) -> list[Tensor]:
    """Read a source and its conditions as (1, C, H, W), with the shorter side at `size`. `square` crops the center."""
    if square:
        return [read_input(spec, image, size, device) for spec, image in zip(specs, images, strict=True)]
    tensors: list[Tensor] = []
    for spec, image in zip(specs, images, strict=True):
        decoded = image if isinstance(image, Tensor) else read_image(image)
        shape = _get_resized_shape(decoded, size, describe_input(image))
        if tensors:
            source_shape = (tensors[0].shape[2], tensors[0].shape[3])
            if not np.allclose(shape, source_shape, rtol=0.01, atol=1):
                name, source = describe_input(image), describe_input(images[0])
                raise UsageError(f"condition {name} resizes to {shape}; expected {source_shape} to match {source}")
            shape = source_shape
        # A mask's classes are its stored values, which the decoded image no longer has.
        tensors.append(read_input(spec, image if spec.kind == "mask" else decoded, shape, device))
    return tensors


def read_input(spec: ContentSpec, image: ImageInput, size: int | tuple[int, int], device: torch.device) -> Tensor:
    """Like `read_content`, but also accepts a tensor."""
    if not isinstance(image, Tensor):
        return read_content(spec, image, size, device)
    channels = {spec.channel_count, 3} if spec.kind == "edges" else {spec.channel_count}
    if image.ndim != 3 or len(image) not in channels:
        raise UsageError(f"expected a tensor of ([N,] {max(channels)}, H, W), got {tuple(image.shape)}")
    is_photo = spec.kind != "mask" and len(image) == 3
    x = image.detach()[None].to(device)
    if is_photo and x.dtype == torch.uint8:
        x = normalize_pixels(x)
    else:
        x = x.float()
        _check_value_range(x, -1 if is_photo else 0, image.dtype)
    if isinstance(size, int):
        left, top, right, bottom = get_square_box(x.shape[3], x.shape[2])
        x, size = x[:, :, top:bottom, left:right], (size, size)
    if x.shape[2:] != size:
        x = F.interpolate(x, size, mode="bicubic" if is_photo else "nearest-exact", antialias=is_photo)
    return detect_edges(x) if is_photo and spec.kind == "edges" else x


def _check_value_range(x: Tensor, lower_bound: int, dtype: torch.dtype) -> None:
    """Raise `UsageError` unless `x` is in [`lower_bound`, 1], up to `RANGE_TOLERANCE`. Synchronizes with the device."""
    minimum, maximum = torch.stack(x.aminmax()).tolist()
    if not (lower_bound - RANGE_TOLERANCE <= minimum and maximum <= 1 + RANGE_TOLERANCE):
        expected = "[-1, 1], or uint8 in [0, 255]" if lower_bound else "[0, 1] for a mask or edges"
        raise UsageError(f"a {dtype} tensor has values from {minimum:g} to {maximum:g}; expected {expected}")


def _get_resized_shape(image: Image.Image | Tensor, size: int, name: str) -> tuple[int, int]:
    if isinstance(image, Tensor) and (image.ndim != 3 or not image.numel()):
        raise UsageError(f"expected a tensor of ([N,] C, H, W), got {tuple(image.shape)}")
    height, width = image.shape[1:] if isinstance(image, Tensor) else image.size[::-1]
    shorter = min(height, width)
    if max(height, width) > MAX_ASPECT_RATIO * shorter:
        raise UsageError(f"{name} is {width}×{height}, above the limit of {MAX_ASPECT_RATIO}:1; split it into tiles")
    return round(height * size / shorter), round(width * size / shorter)


def describe_input(image: ImageInput) -> str:
    return "an image" if isinstance(image, Image.Image | Tensor) else str(image)
