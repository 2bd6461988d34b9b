"""The contextual loss, in memory linear in the number of positions."""

from .functional import contextual_loss

__all__ = ["contextual_loss"]
