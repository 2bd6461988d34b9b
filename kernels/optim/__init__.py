"""Adam, the EMA of the weights and the convolutions' 16-bit filters, updated by one kernel."""

from .functional import FusedAdam

__all__ = ["FusedAdam"]
