"""The architecture of CFFT-GAN's networks."""

from dataclasses import dataclass
from typing import Literal

from allaprima.models.layers import scale_channels

# (windows, layers) of each stage. The paper gives only the module's size; these fifteen layers meet it.
HIFORMER = ((1, 2), (4, 2), (16, 2), (64, 2), (16, 2), (4, 2), (1, 2), (1, 1))


@dataclass(frozen=True)
class Layout:
    size: int = 512
    width: float = 1.0
    content_channels: tuple[int, ...] = (1,)  # one entry for each stage of the cascade
    fusion: Literal["cfft", "correlation", "adain"] = "cfft"
    features: int = 64  # the maximum size of the token grid
    hiformer: tuple[tuple[int, int], ...] = HIFORMER
    color_input: bool = False  # add the exemplar's mean color to its feature
    color_skip: bool = False  # add the exemplar's mean color to the output, before its tanh

    @property
    def grid(self) -> int:
        """The height and width of the token grid."""
        return min(self.features, self.size // 4)

    @property
    def stride(self) -> int:
        """The size of a token in pixels."""
        return self.size // self.grid

    def scale_channels(self, channels: int) -> int:
        return scale_channels(channels, self.width)
