"""Maps the weights of one image size to another. A block's channel counts depend only on its resolution."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

# These blocks are numbered from the image down. The decoder's are numbered from the code up, so they keep their names.
DOWNSAMPLING_BLOCK = re.compile(r"(.+\.(?:encoder|trunk)\.blocks\.)(\d+)(\..+)")
RGB_LAYER = re.compile(r".+\.(encoder\.stem|trunk\.stem|decoder\.norm|decoder\.to_rgb)\..+")


def resize_weights(
    weights: Mapping[str, Tensor], initial_weights: Mapping[str, Tensor], source_size: int, size: int
) -> dict[str, Tensor]:
    """Return `weights` under the names of the layers at the same resolutions in the networks of `initial_weights`."""
    index_offset = size.bit_length() - source_size.bit_length()
    resized = {}
    for name, value in weights.items():
        if block := DOWNSAMPLING_BLOCK.fullmatch(name):
            if (index := int(block[2]) + index_offset) >= 0:
                resized[f"{block[1]}{index}{block[3]}"] = value
        elif name.startswith("model.decoder.modulation."):  # the rows of all blocks' γ and β, in the blocks' order
            initial = initial_weights[name]
            resized[name] = torch.cat([value[: len(initial)].to(initial), initial[len(value) :]])
        elif not RGB_LAYER.fullmatch(name):
            resized[name] = value
    return resized
