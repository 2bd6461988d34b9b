"""Replacements for the Swin attention of timm and torchvision, V1 and V2. They use the original's attributes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..attention import window_attention
from ..attention.fallback import TokenPermutation
from ..attention.functional import BIASED_OPERATOR
from .subclassing import Replacement, is_intercepted, is_plain_layer, selects_triton

MAX_LOG_SCALE = math.log(100)  # Swin V2's bound on the factor of its cosines
TIMM_ATTENTION_CLASSES = (
    "timm.models.swin_transformer.WindowAttention",
    "timm.models.swin_transformer_v2.WindowAttention",
)


def _should_fuse(backend: str, x: Tensor) -> bool:
    """Without the kernels the original code is as fast, because it shifts the tokens before it triples their size."""
    return backend != "auto" or selects_triton(BIASED_OPERATOR, "auto", x, uses_dot=True)


def _pad_to_windows(x: Tensor, window: Sequence[int]) -> Tensor:
    rows, columns = -x.shape[1] % window[0], -x.shape[2] % window[1]
    return F.pad(x, (0, 0, 0, columns, 0, rows)) if rows or columns else x


def _attend(module: Any, qkv: Tensor, bias: Tensor, shift: Sequence[int], backend: str) -> Tensor:
    """Return the attention's output before its projection. `module` has a `logit_scale` in Swin V2."""
    q, k, v = qkv.unflatten(3, (3, module.num_heads, -1)).unbind(3)
    if hasattr(module, "logit_scale"):
        factor = module.logit_scale.view(-1, 1).clamp(max=MAX_LOG_SCALE).exp() * q.shape[-1] ** 0.5
        q, k = F.normalize(q, dim=-1) * factor, F.normalize(k, dim=-1)
    return window_attention(q, k, v, module.window_size, bias=bias, shift=shift, backend=backend).flatten(3)


class TorchvisionSwinAttention(Replacement):
    """Replaces `ShiftedWindowAttention` and `ShiftedWindowAttentionV2`, which pad the grid before they shift it."""

    library_classes = (
        "torchvision.models.swin_transformer.ShiftedWindowAttention",
        "torchvision.models.swin_transformer.ShiftedWindowAttentionV2",
    )

    def supports_call(self: Any, x: Tensor) -> bool:
        return _should_fuse(self.backend, x) and not (self.training and (self.attention_dropout or self.dropout))

    def forward(self: Any, x: Tensor) -> Tensor:
        padded, qkv_bias = _pad_to_windows(x, self.window_size), self.qkv.bias
        shift = [self.shift_size[axis] if padded.shape[1 + axis] > self.window_size[axis] else 0 for axis in (0, 1)]
        if hasattr(self, "logit_scale") and qkv_bias is not None:
            q_bias, k_bias, v_bias = qkv_bias.chunk(3)
            qkv_bias = torch.cat([q_bias, torch.zeros_like(k_bias), v_bias])
        qkv = F.linear(padded, self.qkv.weight, qkv_bias)
        out = _attend(self, qkv, self.get_relative_position_bias().squeeze(0), shift, self.backend)
        return F.linear(out[:, : x.shape[1], : x.shape[2]], self.proj.weight, self.proj.bias)


class TimmSwinAttention(Replacement):
    """Replaces `_attn` of a Swin block, which shifts, pads and partitions the grid around its child `attn`."""

    replaced_method = "_attn"
    bypassed_methods = ("get_attn_mask",)
    library_classes = (
        "timm.models.swin_transformer.SwinTransformerBlock",
        "timm.models.swin_transformer_v2.SwinTransformerV2Block",
    )

    def supports_layers(self: Any) -> bool:
        attn = self.attn
        if type(attn).forward is not self.bypassed_function or is_intercepted(attn):
            return False
        return (
            all(is_plain_layer(layer, nn.Linear) for layer in (attn.qkv, attn.proj))
            and all(is_plain_layer(layer, nn.Dropout) for layer in (attn.attn_drop, attn.proj_drop))
            and is_plain_layer(attn.softmax, nn.Softmax)
            and (hasattr(attn, "logit_scale") or attn.scale == (attn.qkv.out_features // 3 // attn.num_heads) ** -0.5)
            and (getattr(self, "dynamic_mask", False) or (self.attn_mask is not None) == any(self.shift_size))
        )

    def supports_call(self: Any, x: Tensor) -> bool:
        attn = self.attn
        has_dropout = any((attn.training or layer.training) and layer.p for layer in (attn.attn_drop, attn.proj_drop))
        has_stale_mask = self.attn_mask is not None and tuple(x.shape[1:3]) != tuple(self.input_resolution)
        return not (has_dropout or has_stale_mask) and _should_fuse(self.backend, x)

    def _attn(self: Any, x: Tensor) -> Tensor:
        attn, (height, width), (row_shift, column_shift) = self.attn, x.shape[1:3], self.shift_size
        padded, permutation = _pad_to_windows(x, self.window_size), None
        if padded.shape != x.shape and any(self.shift_size):
            # timm pads after it has shifted. This order gives the same grid once the operator has applied the shift.
            order = torch.arange(padded.shape[1] * padded.shape[2], device=x.device).view(padded.shape[1:3])
            order[:height, :width] = order[:height, :width].roll((-row_shift, -column_shift), (0, 1))
            permutation = TokenPermutation(order.roll((row_shift, column_shift), (0, 1)), x.shape[0])
            padded = permutation.apply(padded)
        qkv = attn.qkv(padded)
        if hasattr(attn, "logit_scale"):
            table = 16 * attn.cpb_mlp(attn.relative_coords_table).flatten(0, -2).sigmoid()
            bias = table.T[:, attn.relative_position_index]
            if attn.q_bias is not None:
                qkv = qkv + torch.cat([attn.q_bias, attn.k_bias, attn.v_bias]).to(qkv.dtype)
        else:
            bias = attn._get_rel_pos_bias().squeeze(0)
        out = _attend(attn, qkv, bias, self.shift_size, self.backend)
        out = out if permutation is None else permutation.invert(out)
        return attn.proj(out[:, :height, :width])
