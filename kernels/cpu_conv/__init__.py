"""PyTorch's convolution functions, with faster algorithms for large channels-last maps on a CPU."""

from .functional import compute_gradients, conv2d, conv2d_weight, conv_transpose2d

__all__ = ["compute_gradients", "conv2d", "conv2d_weight", "conv_transpose2d"]
