"""The Cross-domain Feature Fusion Transformer, and its alternatives in Table 4.

Each takes a content feature and a style feature of shape (N, C, H, W), and returns one of that shape.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from allaprima.kernels import adain, get_autocast_dtype, residual_mlp, window_attention
from allaprima.models.cfft.encoder import ResidualBlock
from allaprima.models.cfft.layers import l2_normalize
from allaprima.models.cfft.layout import Layout


def _create_linear(in_features: int, out_features: int, gain: float = 1.0, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(in_features, out_features, bias)
    nn.init.xavier_normal_(layer.weight, gain)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


class TransformerBlock(nn.Module):
    """A pre-norm transformer layer on (N, H, W, C), attending inside `windows_per_axis` × `windows_per_axis` windows.

    Tokens are never partitioned in memory, because the attention operator indexes the windows itself.
    """

    def __init__(self, dim: int, hidden: int, windows_per_axis: int) -> None:
        super().__init__()
        self.windows_per_axis = windows_per_axis
        self.head_count = next((count for count in (4, 2) if dim % count == 0 and dim >= 4 * count), 1)
        self.norm_0, self.norm_1 = nn.LayerNorm(dim), nn.LayerNorm(dim)
        # Blocks start near the identity, since the sum of 21 random ones would dominate the unit-length features.
        self.qkv, self.project = _create_linear(dim, 3 * dim, bias=False), _create_linear(dim, dim, 0.02)
        self.expand, self.contract = _create_linear(dim, hidden), _create_linear(hidden, dim, 0.02)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm_0(x)).unflatten(3, (3, self.head_count, -1)).unbind(3)
        window = x.shape[1] // self.windows_per_axis, x.shape[2] // self.windows_per_axis
        x = x + self.project(window_attention(q, k, v, window if self.windows_per_axis > 1 else None).flatten(3))
        layers = self.norm_1, self.expand, self.contract
        return residual_mlp(x, *(p for layer in layers for p in (layer.weight, layer.bias)), eps=self.norm_1.eps)


class CFFT(nn.Module):
    """The feature fusion network (`wide`, `compress`, `narrow`), then the Hiformer."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        dim, hidden, self.grid = layout.scale_channels(64), layout.scale_channels(512), layout.grid

        def build_encoder(dim: int, layers: int, windows: int = 1) -> nn.Sequential:
            return nn.Sequential(*(TransformerBlock(dim, hidden, math.isqrt(windows)) for _ in range(layers)))

        self.position = nn.Parameter(0.02 * torch.randn(self.grid**2, 2 * dim))
        self.wide = build_encoder(2 * dim, 3)
        self.compress = _create_linear(2 * dim, dim)
        self.narrow = build_encoder(dim, 3)
        self.hiformer = nn.Sequential(*(build_encoder(dim, layers, windows) for windows, layers in layout.hiformer))

    def forward(self, content: Tensor, style: Tensor) -> Tensor:
        position = resize_like(self.position.view(1, self.grid, self.grid, -1).movedim(3, 1), content)
        x = torch.cat([content.movedim(1, 3), style.movedim(1, 3)], 3) + position.movedim(1, 3)
        # The residual stream is small, and stays in float32 so that 36 additions do not each round it.
        x = self.compress(self.wide(x)).to(x.dtype)
        return self.hiformer(self.narrow(x)).movedim(3, 1)


class AdainFusion(nn.Module):
    """The content, modulated by the style's mean."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        dim, hidden = layout.scale_channels(64), layout.scale_channels(128)
        self.mlp = nn.Sequential(nn.Linear(dim, hidden), nn.ReLU(), nn.Linear(hidden, 2 * dim))

    def forward(self, content: Tensor, style: Tensor) -> Tensor:
        gamma, beta = self.mlp(style.mean((2, 3))).to(content.dtype).chunk(2, dim=1)
        return adain(content, gamma, beta)


class CorrelationFusion(nn.Module):
    """Each position averages the style under a softmax of cosine similarity, which is attention with one head."""

    TEMPERATURE = 0.01

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.residuals = nn.Sequential(*(ResidualBlock(layout.scale_channels(64)) for _ in range(4)))

    def forward(self, content: Tensor, style: Tensor) -> Tensor:
        both = torch.cat([content, style])
        # `chunk` would fix the batch of an exported model.
        q, k = l2_normalize(self.residuals(both.to(get_autocast_dtype(both)))).unflatten(0, (2, -1)).unbind()
        q = q * (math.sqrt(q.shape[1]) / self.TEMPERATURE)  # attention divides by that root
        q, k, v = (x.to(get_autocast_dtype(x)).movedim(1, 3).unsqueeze(3) for x in (q, k, style))
        return window_attention(q, k, v).squeeze(3).movedim(3, 1).to(style.dtype)


def resize_like(x: Tensor, like: Tensor) -> Tensor:
    """Interpolate `x` to the size of `like`, which differs only when a rectangle is translated."""
    return x if x.shape[2:] == like.shape[2:] else F.interpolate(x, like.shape[2:], mode="bilinear")


FUSIONS = {"cfft": CFFT, "adain": AdainFusion, "correlation": CorrelationFusion}
