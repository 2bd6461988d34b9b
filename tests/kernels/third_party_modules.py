"""Modules laid out as other projects' are, written from the descriptions of their keys and formulas."""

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


class AdaptiveInstanceNorm2d(nn.Module):
    """MUNIT's layout: the caller assigns `weight` and `bias`, and the buffers are never updated."""

    def __init__(self, num_features):
        super().__init__()
        self.num_features, self.eps, self.weight, self.bias = num_features, 1e-5, None, None
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))

    def forward(self, x):
        assert self.weight is not None, "assign weight and bias first"
        planes = x.reshape(1, -1, x.shape[2], x.shape[3])
        return F.batch_norm(planes, None, None, self.weight, self.bias, True, eps=self.eps).view(x.shape)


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


def apply_positional_norm(x, eps):
    variance, mean = torch.var_mean(x, 1, keepdim=True)
    return (x - mean) / (variance + eps).sqrt()


class CocosnetSpade(nn.Module):
    def __init__(self, channels, labels, eps=1e-5):
        super().__init__()
        self.param_free_norm = partial(apply_positional_norm, eps=eps)
        self.pad = nn.ReflectionPad2d(1)
        self.mlp_shared = nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(labels, 128, 3), nn.ReLU())
        self.mlp_gamma, self.mlp_beta = nn.Conv2d(128, channels, 3), nn.Conv2d(128, channels, 3)

    def forward(self, x, segmap, similarity_map=None):
        hidden = self.pad(self.mlp_shared(F.interpolate(segmap, x.shape[2:])))
        confidence = 1 if similarity_map is None else F.interpolate(similarity_map, x.shape[2:])
        return self.param_free_norm(x) * (self.mlp_gamma(hidden) * confidence + 1) + self.mlp_beta(hidden) * confidence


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
        center = Y_features.mean(1, keepdim=True) if feature_centering else 0
        a, b = (F.normalize(z - center, dim=1).flatten(2) for z in (X_features, Y_features))
        distance = 1 - a.mT @ b
        affinity = ((1 - distance / (distance.amin(2, keepdim=True) + 1e-3)) / h).softmax(2)
        return -affinity.amax(2).mean(1).log()
