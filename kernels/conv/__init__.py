"""Convolutions with a fused prologue and epilogue. Resampling and reflection padding are their options."""

from .functional import (
    ConvResult,
    conv2d_avgpool,
    fused_conv2d,
    fused_conv2d_input,
    fused_conv2d_weight,
    leaky_relu_tangent,
    reflect_conv2d,
    residual_instance_norm,
    upsample_conv2d,
)

__all__ = [
    "ConvResult",
    "conv2d_avgpool",
    "fused_conv2d",
    "fused_conv2d_input",
    "fused_conv2d_weight",
    "leaky_relu_tangent",
    "reflect_conv2d",
    "residual_instance_norm",
    "upsample_conv2d",
]
