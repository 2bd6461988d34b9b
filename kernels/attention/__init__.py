"""Softmax attention inside the windows of a grid of tokens."""

from .functional import window_attention

__all__ = ["window_attention"]
