"""Replacements for containers, which fuse a norm with the activation that follows it.

The decision is made at each call and changes neither layer, so both still work alone, in a slice or in another parent.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from .norms import FusableNorm, GroupNorm, InstanceNorm2d
from .subclassing import Replacement, SwappedModule, is_intercepted, is_plain_layer, selects_triton

ACTIVATIONS = (nn.ReLU, nn.LeakyReLU, nn.SiLU)


def _is_plain_norm(norm: Any) -> bool:
    """Return whether calling `norm` runs only a `forward` that its `apply_fused` reproduces."""
    if not isinstance(norm, SwappedModule):
        return is_plain_layer(norm, GroupNorm, InstanceNorm2d)  # a subclass may have its own forward
    cls: Any = type(norm)
    return cls.forward is cls.swapped_method and norm.has_original_methods() and not is_intercepted(norm)


def get_activation_options(norm: nn.Module, activation: Any) -> dict[str, Any] | None:
    """Return the arguments with which `norm.apply_fused` also applies `activation`, or None if it cannot."""
    if not isinstance(norm, FusableNorm) or not norm.accepts_activation():
        return None
    if not _is_plain_norm(norm) or not is_plain_layer(activation, *ACTIVATIONS):
        return None
    if type(activation) is nn.SiLU:
        return {"silu": True}
    return {"negative_slope": activation.negative_slope if type(activation) is nn.LeakyReLU else 0.0}


def _normalize_and_activate(norm: Any, activation: nn.Module, x: Tensor, **modulation: Tensor) -> Tensor:
    options = get_activation_options(norm, activation)
    if options is not None and norm.supports_call(x) and selects_triton(norm.operator, norm.backend, x):
        return norm.apply_fused(x, **options, **modulation)
    y = norm(x)
    if modulation:
        y = y * (1 + modulation["gamma"][..., None, None]) + modulation["beta"][..., None, None]
    if options is None or y.requires_grad:
        return activation(y)
    # Without the kernels, only the activation's allocation can be saved.
    return F.silu(y, inplace=True) if "silu" in options else F.leaky_relu(y, **options, inplace=True)


class FusedSequential(Replacement):
    """Replaces `nn.Sequential`."""

    bypassed_methods = ("__iter__",)
    library_classes = ("torch.nn.modules.container.Sequential",)

    def forward(self, input: Any) -> Any:
        layers: list[Any] = list(self._modules.values())
        index = 0
        while index < len(layers):
            if (
                isinstance(layers[index], FusableNorm)
                and index + 1 < len(layers)
                and type(layers[index + 1]) in ACTIVATIONS
            ):
                input, index = _normalize_and_activate(layers[index], layers[index + 1], input), index + 2
            else:
                input, index = layers[index](input), index + 1
        return input


class FusedResnetBlock(Replacement):
    """Replaces diffusers' `ResnetBlock2D`, whose norms and time embedding share one activation module."""

    library_classes = ("diffusers.models.resnet.ResnetBlock2D",)

    def supports_call(self: Any, input_tensor: Tensor, temb: Tensor | None, *args: Any, **kwargs: Any) -> bool:
        if args or kwargs or self.upsample is not None or self.downsample is not None:
            return False
        if self.time_emb_proj is None:
            return self.time_embedding_norm != "scale_shift"
        is_per_sample = temb is not None and temb.ndim == 2 and temb.shape[0] in (1, input_tensor.shape[0])
        return is_per_sample and input_tensor.ndim == 4 and isinstance(self.norm2, GroupNorm)

    def forward(self: Any, input_tensor: Tensor, temb: Any, *args: Any, **kwargs: Any) -> Tensor:
        x = input_tensor
        modulation: dict[str, Tensor] = {}
        hidden = self.conv1(_normalize_and_activate(self.norm1, self.nonlinearity, x))
        if self.time_emb_proj is not None:
            temb = self.time_emb_proj(temb if self.skip_time_act else self.nonlinearity(temb))[..., None, None]
        if self.time_embedding_norm == "scale_shift":
            gamma, beta = temb.flatten(1).expand(x.shape[0], -1).chunk(2, 1)
            modulation = {"gamma": gamma, "beta": beta}
        elif self.time_embedding_norm == "default" and temb is not None:
            hidden = hidden + temb
        hidden = _normalize_and_activate(self.norm2, self.nonlinearity, hidden, **modulation)
        hidden = self.conv2(self.dropout(hidden))
        y = (x if self.conv_shortcut is None else self.conv_shortcut(x)) + hidden
        return y if self.output_scale_factor == 1 else y / self.output_scale_factor
