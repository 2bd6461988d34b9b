"""Adam and the EMA of the weights, updated by one kernel."""

from .functional import FusedAdam

__all__ = ["FusedAdam"]
