"""A transformer's pre-norm feed-forward sublayer, without a stored hidden activation."""

from .functional import residual_mlp

__all__ = ["residual_mlp"]
