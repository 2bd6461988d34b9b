"""Convolutions on PyTorch's operators, with faster algorithms for large channels-last maps."""

from .functional import conv2d, conv2d_weight, conv_transpose2d
from .reflection import reflect_conv2d, reflection_pad

__all__ = ["conv2d", "conv2d_weight", "conv_transpose2d", "reflect_conv2d", "reflection_pad"]
