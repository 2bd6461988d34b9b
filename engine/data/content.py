"""Descriptions of content inputs, and reading of single files with the preprocessing that training uses."""

from typing import Literal

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel, Field
from torch import Tensor

from allaprima.engine.data.augment import normalize_pixels
from allaprima.engine.data.edges import detect_edges
from allaprima.engine.data.images import ImageSource, read_image, read_square
from allaprima.engine.data.masks import MaskClass, read_mask


class ContentSpec(BaseModel, frozen=True):
    """One content input: a class mask, an RGB image or a photo's edges. Runs store its `model_dump()`.

    `extractor` names the extractor that derives a picture from a photo. An ignored class is last, and has no channel.
    """

    kind: Literal["mask", "picture", "edges"]
    classes: list[MaskClass] = Field(default=[], exclude_if=lambda classes: not classes)  # in channel order
    extractor: str | None = Field(default=None, exclude_if=lambda extractor: extractor is None)

    @property
    def channel_count(self) -> int:
        return {"mask": sum(not each.ignored for each in self.classes), "picture": 3, "edges": 1}[self.kind]


def read_tensor(source: ImageSource, size: int | tuple[int, int], device: torch.device | str = "cpu") -> Tensor:
    """Read (1, 3, H, W) in [−1, 1]: the center crop if `size` is an integer, or the whole image at (height, width)."""
    if isinstance(size, int):
        image = read_square(source, size)
    else:
        image = read_image(source).resize(size[::-1], Image.Resampling.BICUBIC)
    return normalize_pixels(torch.from_numpy(np.array(image)).to(device).permute(2, 0, 1)[None])


def read_content(
    spec: ContentSpec, source: ImageSource, size: int | tuple[int, int], device: torch.device | str = "cpu"
) -> Tensor:
    """Read a content input as (1, C, H, W), with `size` as in `read_tensor`. An unknown class raises `UsageError`."""
    if spec.kind == "mask":
        labels = torch.from_numpy(read_mask(spec.classes, source, size)).to(device)
        return encode_one_hot(labels[None], spec.channel_count)
    image = read_tensor(source, size, device)
    return detect_edges(image) if spec.kind == "edges" else image


def encode_one_hot(labels: Tensor, class_count: int) -> Tensor:
    """Encode (N, H, W) class indices as channels-last float32, without the int64 tensor that `F.one_hot` allocates.

    The index `class_count`, which is the ignored class's, is zero in every channel.
    """
    one_hot = torch.zeros((*labels.shape, class_count), dtype=torch.float32, device=labels.device)
    indices = labels[..., None].long()
    return one_hot.scatter_(3, indices.clamp(max=class_count - 1), (indices < class_count).float()).permute(0, 3, 1, 2)
