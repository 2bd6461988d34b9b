"""Source × reference sample grids, and conversion of tensors to images."""

import io
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor


class SampleGrid(NamedTuple):
    """Images in [−1, 1]."""

    sources: Tensor  # (S, 3, H, W)
    references: Tensor  # (R, 3, H, W)
    outputs: Tensor  # (S, R, 3, H, W)

    def to_image(self) -> Image.Image:
        """Return the grid with sources in the left column and references in the top row."""
        top = torch.cat([torch.ones_like(self.references[:1]), self.references])
        cells = torch.cat([top[None], torch.cat([self.sources[:, None], self.outputs], dim=1)])
        return to_pil_image(cells.permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2))


def to_uint8(images: Tensor) -> Tensor:
    """Quantize images in [−1, 1]."""
    return (images.float() * 127.5 + 127.5).nan_to_num_().round_().clamp_(0, 255).byte()


def to_pil_image(image: Tensor) -> Image.Image:
    """Convert a (3, H, W) tensor, which is uint8 or in [−1, 1]."""
    pixels = image if image.dtype == torch.uint8 else to_uint8(image)
    return Image.fromarray(pixels.permute(1, 2, 0).contiguous().cpu().numpy())


def encode_png(image: Image.Image, **options: Any) -> bytes:
    image.save(buffer := io.BytesIO(), "png", compress_level=1, **options)
    return buffer.getvalue()
