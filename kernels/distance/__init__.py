"""The mean absolute or squared difference of each sample."""

from .functional import mean_distance

__all__ = ["mean_distance"]
