"""SPADE's gamma and beta from a coarse condition."""

from .functional import SpadeBranch, spade_modulation

__all__ = ["SpadeBranch", "spade_modulation"]
