"""2×2 max pooling without stored indices."""

from .functional import max_pool2x2

__all__ = ["max_pool2x2"]
