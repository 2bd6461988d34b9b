"""Modules laid out as other projects' are, with their keys and their sequences of operations."""

import sys
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn


class AdaIN(nn.Module):
    def __init__(self, style_dim, channels):
        super().__init__()
        self.norm, self.fc = nn.InstanceNorm2d(channels), nn.Linear(style_dim, 2 * channels)

    def forward(self, x, s):
        gamma, beta = self.fc(s)[..., None, None].chunk(2, 1)
        return self.norm(x) * (gamma + 1) + beta


class StarganAdaIN(AdaIN):
    def forward(self, x, s):
        style = self.fc(s)
        columns = style.view(style.size(0), style.size(1), 1, 1)
        scale, shift = torch.chunk(columns, chunks=2, dim=1)
        return shift + (scale + 1) * self.norm(x)


class AdaptiveInstanceNorm2d(nn.Module):
    """MUNIT's layout: the caller assigns `weight` and `bias`, and the buffers are never updated."""

    def __init__(self, num_features):
        super().__init__()
        self.num_features, self.momentum, self.eps, self.weight, self.bias = num_features, 0.1, 1e-5, None, None
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))

    def forward(self, x):
        assert self.weight is not None and self.bias is not None, "assign weight and bias first"
        planes = x.contiguous().view(1, x.size(0) * x.size(1), *x.size()[2:])
        mean, variance = self.running_mean.repeat(x.size(0)), self.running_var.repeat(x.size(0))
        planes = F.batch_norm(
            planes, mean, variance, self.weight, self.bias, True, eps=self.eps, momentum=self.momentum
        )
        return planes.view(x.size(0), x.size(1), *x.size()[2:])


class MunitDecoder(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.mlp = nn.Linear(3, 2 * channels)
        self.model = nn.Sequential(nn.Conv2d(3, channels, 1, bias=False), AdaptiveInstanceNorm2d(channels), nn.ReLU())

    def forward(self, x, style):
        for module in self.model.modules():
            if module.__class__.__name__ == "AdaptiveInstanceNorm2d":
                module.bias, module.weight = (part.flatten() for part in self.mlp(style).chunk(2, 1))
        return self.model(x)


class GroupNorm32(nn.GroupNorm):
    def forward(self, x):
        return super().forward(x.float()).to(x.dtype)


class NvlabsSpade(nn.Module):
    def __init__(self, norm, channels, labels, size=3):
        super().__init__()
        conv = partial(nn.Conv2d, kernel_size=size, padding=size // 2)
        kinds = {"instance": nn.InstanceNorm2d, "batch": nn.BatchNorm2d, "syncbatch": nn.SyncBatchNorm}
        self.param_free_norm = kinds[norm](channels, affine=False)
        self.mlp_shared = nn.Sequential(conv(labels, 128), nn.ReLU())
        self.mlp_gamma, self.mlp_beta = conv(128, channels), conv(128, channels)

    def forward(self, x, segmap):
        hidden = self.mlp_shared(F.interpolate(segmap, x.shape[2:]))
        return self.param_free_norm(x) * (self.mlp_gamma(hidden) + 1) + self.mlp_beta(hidden)


def apply_positional_norm(x, eps=1e-5):
    centered, variance = x - x.mean(dim=1, keepdim=True), x.var(dim=1, keepdim=True)
    return centered / variance.add(eps).sqrt()


def apply_positional_norm_v2(x, eps=1e-8):
    return apply_positional_norm(x, eps)


class CocosnetSpade(nn.Module):
    def __init__(self, channels, labels, norm=apply_positional_norm):
        super().__init__()
        self.param_free_norm = norm
        self.pad, self.pad_type = nn.ReflectionPad2d(1), "reflect"
        self.mlp_shared = nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(labels, 128, 3), nn.ReLU())
        self.mlp_gamma, self.mlp_beta = nn.Conv2d(128, channels, 3), nn.Conv2d(128, channels, 3)

    def forward(self, x, segmap, similarity_map=None):
        hidden = self.mlp_shared(F.interpolate(segmap, size=x.size()[2:], mode="nearest"))
        if self.pad_type != "zero":
            scale, shift = self.mlp_gamma(self.pad(hidden)), self.mlp_beta(self.pad(hidden))
        else:
            scale, shift = self.mlp_gamma(hidden), self.mlp_beta(hidden)
        if similarity_map is not None:
            confidence = F.interpolate(similarity_map, scale.shape[2:])
            scale, shift = confidence * scale, confidence * shift
        return self.param_free_norm(x) * (scale + 1) + shift


class CocosnetV2Spade(CocosnetSpade):
    def __init__(self, channels, labels):
        super().__init__(channels, labels, apply_positional_norm_v2)

    def forward(self, x, segmap):
        hidden = self.mlp_shared(F.interpolate(segmap, x.shape[2:]))
        scale = self.mlp_gamma(self.pad(hidden)) if self.pad_type != "zero" else self.mlp_gamma(hidden)
        shift = self.mlp_beta(self.pad(hidden)) if self.pad_type != "zero" else self.mlp_beta(hidden)
        return self.param_free_norm(x) * (scale + 1) + shift


class SpadeBlock(nn.Module):
    def __init__(self, a, b, make_norm):
        super().__init__()
        middle = min(a, b)
        self.conv_0 = nn.utils.spectral_norm(nn.Conv2d(a, middle, 3, padding=1))
        self.conv_1 = nn.utils.spectral_norm(nn.Conv2d(middle, b, 3, padding=1))
        self.conv_s = nn.utils.spectral_norm(nn.Conv2d(a, b, 1, bias=False))
        self.norm_0, self.norm_1, self.norm_s = make_norm(a), make_norm(middle), make_norm(a)

    def forward(self, x, segmap):
        main = self.conv_0(F.leaky_relu(self.norm_0(x, segmap), 0.2))
        return self.conv_s(self.norm_s(x, segmap)) + self.conv_1(F.leaky_relu(self.norm_1(main, segmap), 0.2))


class SpadeGenerator(nn.Module):
    """Its blocks use the condition downsampled, at its own size, and upsampled by 2, 4 and 8."""

    def __init__(self, labels, make_norm):
        super().__init__()
        self.fc = nn.Conv2d(labels, 8, 3, padding=1)
        self.blocks = nn.ModuleList(SpadeBlock(8 - i, 7 - i, make_norm) for i in range(5))

    def forward(self, segmap):
        x = self.fc(segmap[:, :, ::2, ::2])
        for index, block in enumerate(self.blocks):
            x = block(F.interpolate(x, scale_factor=2) if index else x, segmap)
        return x.tanh()


class ContextualLoss_forward(nn.Module):
    def __init__(self):
        super().__init__()
        self.opt = SimpleNamespace(PONO=True)

    def forward(self, X_features, Y_features, h=0.1, feature_centering=True):
        return compute_contextual_loss(self, X_features, Y_features, h, feature_centering, sys.float_info.epsilon)


class ContextualLossV2(ContextualLoss_forward):
    def forward(self, X_features, Y_features, h=0.1, feature_centering=True):
        return compute_contextual_loss(self, X_features, Y_features, h, feature_centering, eps=1e-10)


def compute_contextual_loss(loss, a, b, bandwidth, is_centered, eps):
    batch_size, channels = a.shape[0], a.shape[1]
    if is_centered:
        if loss.opt.PONO:
            center = b.mean(dim=1).unsqueeze(dim=1)
            a, b = a - center, b - center
        else:
            center = b.view(batch_size, channels, -1).mean(dim=-1).unsqueeze(dim=-1).unsqueeze(dim=-1)
            a, b = a - center, b - center
    a = torch.div(a, eps + torch.norm(a, p=2, dim=1, keepdim=True)).view(batch_size, channels, -1)
    b = torch.div(b, eps + torch.norm(b, p=2, dim=1, keepdim=True)).view(batch_size, channels, -1)
    distance = 1 - torch.matmul(a.permute(0, 2, 1), b)
    logits = (1 - distance / (1e-3 + torch.min(distance, dim=-1, keepdim=True)[0])) / bandwidth
    affinity = torch.exp(logits) / torch.sum(torch.exp(logits), dim=-1, keepdim=True)
    return -torch.log(torch.mean(torch.max(affinity, dim=-1)[0], dim=1))
