"""The sequences of operations that `swap` recognizes in code that users copy into their projects, and may edit.

These functions are never called. `has_same_operations` compares them with a module's `forward`, so each must keep the
exact operations and keyword arguments of the project that it describes.
"""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def apply_group_norm(self: Any, x: Tensor) -> Tensor:
    return nn.GroupNorm.forward(self, x)


def upcast_group_norm_with_type(self: Any, x: Tensor) -> Tensor:
    """Diffusion models' `GroupNorm32`. The next two functions are its other spellings."""
    return apply_group_norm(self, x.float()).type(x.dtype)


def upcast_group_norm_with_to(self: Any, x: Tensor) -> Tensor:
    return apply_group_norm(self, x.float()).to(x.dtype)


def upcast_group_norm_with_type_as(self: Any, x: Tensor) -> Tensor:
    return apply_group_norm(self, x.float()).type_as(x)


def apply_stargan_adain(self: Any, x: Tensor, style: Tensor) -> Tensor:
    packed = self.fc(style)
    gamma, beta = torch.chunk(packed.view(packed.shape[0], packed.shape[1], 1, 1), chunks=2, dim=1)
    return self.norm(x) * (1 + gamma) + beta


def apply_indexed_adain(self: Any, x: Tensor, style: Tensor) -> Tensor:
    gamma, beta = self.fc(style)[..., None, None].chunk(2, 1)
    return self.norm(x) * (1 + gamma) + beta


def apply_munit_adain(self: Any, x: Tensor) -> Tensor:
    assert self.weight is not None and self.bias is not None
    n, c, size = x.shape[0], x.shape[1], x.shape[2:]
    planes = x.contiguous().view(1, n * c, *size)
    mean, variance = self.running_mean.repeat(n), self.running_var.repeat(n)
    return F.batch_norm(planes, mean, variance, self.weight, self.bias, True, self.momentum, self.eps).view(n, c, *size)


def apply_nvlabs_spade(self: Any, x: Tensor, segmap: Tensor) -> Tensor:
    hidden = self.mlp_shared(F.interpolate(segmap, x.shape[2:]))
    return self.param_free_norm(x) * (1 + self.mlp_gamma(hidden)) + self.mlp_beta(hidden)


def _apply_output_conv(self: Any, conv: nn.Module, x: Tensor, segmap: Tensor) -> Tensor:
    hidden = self.mlp_shared(F.interpolate(segmap, x.shape[2:]))
    return conv(self.pad(hidden)) if self.pad_type != "zero" else conv(hidden)


def apply_cocosnet_spade(self: Any, x: Tensor, segmap: Tensor, similarity: Tensor | None = None) -> Tensor:
    gamma = _apply_output_conv(self, self.mlp_gamma, x, segmap)
    beta = _apply_output_conv(self, self.mlp_beta, x, segmap)
    if similarity is not None:
        confidence = F.interpolate(similarity, gamma.shape[2:])
        gamma, beta = gamma * confidence, beta * confidence
    return self.param_free_norm(x) * (1 + gamma) + beta


def apply_cocosnet_v2_spade(self: Any, x: Tensor, segmap: Tensor) -> Tensor:
    gamma = _apply_output_conv(self, self.mlp_gamma, x, segmap)
    return self.param_free_norm(x) * (1 + gamma) + _apply_output_conv(self, self.mlp_beta, x, segmap)


def apply_positional_norm(x: Tensor, eps: float) -> Tensor:
    return (x - x.mean(dim=1, keepdim=True)) / x.var(dim=1, keepdim=True).add(eps).sqrt()


def _normalize_features(self: Any, features: Tensor, x: Tensor, y: Tensor, is_centered: bool, eps: float) -> Tensor:
    n, c = x.shape[0], x.shape[1]
    if is_centered:
        position_mean = y.view(n, c, -1).mean(dim=-1).unsqueeze(dim=-1).unsqueeze(dim=-1)
        features = features - y.mean(dim=1).unsqueeze(dim=1) if self.opt.PONO else features - position_mean
    return torch.div(features, torch.norm(features, 2, 1, keepdim=True) + eps).view(n, c, -1)


def _compute_contextual_loss(self: Any, x: Tensor, y: Tensor, h: float, is_centered: bool, eps: float) -> Tensor:
    queries = _normalize_features(self, x, x, y, is_centered, eps).permute(0, 2, 1)
    distance = 1 - torch.matmul(queries, _normalize_features(self, y, x, y, is_centered, eps))
    weights = torch.exp((1 - distance / (torch.min(distance, dim=-1, keepdim=True)[0] + 1e-3)) / h)
    affinity = weights / torch.sum(weights, dim=-1, keepdim=True)
    return -torch.log(torch.mean(torch.max(affinity, dim=-1)[0], dim=1))


def compute_cocosnet_loss(self: Any, x: Tensor, y: Tensor, h: float = 0.1, is_centered: bool = True) -> Tensor:
    return _compute_contextual_loss(self, x, y, h, is_centered, sys.float_info.epsilon)


def compute_cocosnet_v2_loss(self: Any, x: Tensor, y: Tensor, h: float = 0.1, is_centered: bool = True) -> Tensor:
    return _compute_contextual_loss(self, x, y, h, is_centered, 1e-10)
