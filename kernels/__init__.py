"""Fused operators for image-to-image GANs."""

from allaprima._short_names import alias_module
from allaprima.kernels import nn
from allaprima.kernels.attention import window_attention
from allaprima.kernels.capture import lock_graph_capture
from allaprima.kernels.compilation import compile_regions, mark_region
from allaprima.kernels.contextual import contextual_loss
from allaprima.kernels.conv import (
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
from allaprima.kernels.dispatch import get_autocast_dtype, which_backend
from allaprima.kernels.distance import mean_distance
from allaprima.kernels.mlp import residual_mlp
from allaprima.kernels.modulation import SpadeBranch, spade_modulation
from allaprima.kernels.norm import adain, group_norm, instance_norm, spade
from allaprima.kernels.optim import FusedAdam
from allaprima.kernels.pooling import max_pool2x2
from allaprima.kernels.precompilation import precompile
from allaprima.kernels.self_check import self_check

__all__ = [
    "ConvResult",
    "FusedAdam",
    "SpadeBranch",
    "adain",
    "compile_regions",
    "contextual_loss",
    "conv2d_avgpool",
    "fused_conv2d",
    "fused_conv2d_input",
    "fused_conv2d_weight",
    "get_autocast_dtype",
    "group_norm",
    "instance_norm",
    "leaky_relu_tangent",
    "lock_graph_capture",
    "mark_region",
    "max_pool2x2",
    "mean_distance",
    "nn",
    "precompile",
    "reflect_conv2d",
    "residual_instance_norm",
    "residual_mlp",
    "self_check",
    "spade",
    "spade_modulation",
    "upsample_conv2d",
    "which_backend",
    "window_attention",
]

alias_module(__name__)
