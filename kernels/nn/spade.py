"""SPADE as a module, in the layouts of NVlabs/SPADE and of CoCosNet."""

import re
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..modulation import SpadeBranch, spade_modulation
from ..norm import spade
from ..validation import check_feature_map
from . import known_forwards
from .norms import broadcast_batch, is_plain_instance_norm
from .subclassing import Replacement, is_plain_layer

HIDDEN_CHANNELS = 128
BATCH_NORMS = {"batch": nn.BatchNorm2d, "syncbatch": nn.SyncBatchNorm}


def _is_plain_conv(conv: Any, size: int, padding: int, padding_mode: str) -> bool:
    if not is_plain_layer(conv, nn.Conv2d) or conv.bias is None or "_conv_forward" in conv.__dict__:
        return False
    geometry = conv.kernel_size, conv.padding, conv.stride, conv.dilation, conv.groups
    is_same_padding = padding > 0 and conv.padding == "same"
    expected = (size, size), conv.padding if is_same_padding else (padding, padding), (1, 1), (1, 1), 1
    return geometry == expected and (padding == 0 or conv.padding_mode == padding_mode)


def _is_plain_padding(layer: Any, size: int) -> bool:
    return is_plain_layer(layer, nn.ReflectionPad2d) and layer.padding == (size // 2,) * 4


class SPADE(Replacement):
    """Normalizes `x`, and modulates it by convolutions of `segmap` at `x`'s size.

    `config_text` is `spade<norm><k>x<k>`, where the norm is `instance`, `batch` or `syncbatch`. Without `PONO` this is
    NVlabs' module, padded with zeros. With it, true or false, it is CoCosNet's, padded by reflection, and true selects
    the positional norm. `use_apex` is accepted and has no effect: `syncbatch` is `torch.nn.SyncBatchNorm`.
    """

    param_free_norm: Any
    known_forwards = (
        known_forwards.apply_nvlabs_spade,
        known_forwards.apply_cocosnet_spade,
        known_forwards.apply_cocosnet_v2_spade,
    )

    def __init__(
        self,
        config_text: str,
        norm_nc: int,
        label_nc: int,
        PONO: bool | None = None,
        use_apex: bool = False,
        *,
        eps: float = 1e-5,
        negative_slope: float = 1.0,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        parsed = re.fullmatch(r"spade(instance|batch|syncbatch)([13579])x\2", config_text)
        if not parsed:
            raise ValueError(
                f"SPADE: config_text must be spade<instance|batch|syncbatch><k>x<k> with an odd k, not {config_text!r}"
            )
        norm_type, kernel_size = parsed[1], int(parsed[2])
        self.eps, self.negative_slope, self.backend = eps, negative_slope, backend
        self.padding_mode = "zeros" if PONO is None else "reflect"
        # A batch norm remains a separate module, which tracks the running statistics and synchronizes across ranks.
        self.fused_norm = "positional" if PONO else None if norm_type in BATCH_NORMS else norm_type
        if self.fused_norm is None:
            self.param_free_norm = BATCH_NORMS[norm_type](norm_nc, eps, affine=False)
        padding_layers = [] if PONO is None else [nn.ReflectionPad2d(kernel_size // 2)]
        padding = 0 if padding_layers else kernel_size // 2
        self.mlp_shared = nn.Sequential(
            *padding_layers, nn.Conv2d(label_nc, HIDDEN_CHANNELS, kernel_size, padding=padding), nn.ReLU()
        )
        self.mlp_gamma = nn.Conv2d(HIDDEN_CHANNELS, norm_nc, kernel_size, padding=padding)
        self.mlp_beta = nn.Conv2d(HIDDEN_CHANNELS, norm_nc, kernel_size, padding=padding)

    def _has_plain_branch(self) -> bool:
        """Return whether `spade_modulation` of the convolutions' weights is equivalent to calling the layers."""
        if not is_plain_layer(self.mlp_shared, nn.Sequential) or not is_plain_layer(self.mlp_gamma, nn.Conv2d):
            return False
        layers, size = list(self.mlp_shared), self.mlp_gamma.kernel_size[0]
        has_padding_layer = len(layers) == 3 and self.padding_mode == "reflect" and _is_plain_padding(layers[0], size)
        if size % 2 == 0 or not (has_padding_layer or len(layers) == 2) or not is_plain_layer(layers[-1], nn.ReLU):
            return False
        convs, padding = (layers[-2], self.mlp_gamma, self.mlp_beta), 0 if has_padding_layer else size // 2
        return all(_is_plain_conv(conv, size, padding, self.padding_mode) for conv in convs)

    def supports_layers(self) -> bool:
        if not self._has_plain_branch():
            return False
        if len(self.mlp_shared) == 3 and not _is_plain_padding(self.pad, self.mlp_gamma.kernel_size[0]):
            return False
        if self.fused_norm == "instance":
            return is_plain_instance_norm(self.param_free_norm, self.eps)
        return self.fused_norm is None or self.param_free_norm is self.bypassed_function

    def supports_call(self, x: Tensor, segmap: Tensor, similarity_map: Tensor | None = None) -> bool:
        is_scalar_map = similarity_map is None or similarity_map.shape[1] == 1
        return is_scalar_map and x.ndim == segmap.ndim == 4 and x.shape[1] == self.mlp_gamma.out_channels

    def _compute_modulation(self, x: Tensor, segmap: Tensor, allows_reduced_grid: bool) -> tuple[Tensor, int]:
        """Return `cat([gamma, beta], 1)`, and the `factor` of its grid."""
        height, width = x.shape[2:]
        if not self._has_plain_branch():  # for example, a spectral norm computes its weight in a hook
            hidden = self.mlp_shared(F.interpolate(segmap, (height, width)))
            if self.padding_mode == "reflect":
                padding: Any = self.mlp_shared[0].padding
                hidden = F.pad(hidden, padding, "reflect")
            return torch.cat([self.mlp_gamma(hidden), self.mlp_beta(hidden)], 1), 1
        convs: list[Any] = [self.mlp_shared[-2], self.mlp_gamma, self.mlp_beta]
        check_feature_map("SPADE", "x", x, self.mlp_gamma.out_channels)
        check_feature_map("SPADE", "segmap", segmap, convs[0].in_channels)
        branch = SpadeBranch(*(tensor for conv in convs for tensor in (conv.weight, conv.bias)))
        factor = height // segmap.shape[2]
        is_coarse = (segmap.shape[2] * factor, segmap.shape[3] * factor) == (height, width)
        if not (is_coarse and allows_reduced_grid and self.mlp_gamma.kernel_size == (3, 3)):
            segmap, factor = F.interpolate(segmap, (height, width)), 1
        # At factor 1, the modulation has no kernels to request.
        backend = "torch" if self.backend == "torch" else "auto"
        ((gamma_beta, _),) = spade_modulation(
            segmap, [branch], factor=factor, padding_mode=self.padding_mode, packed=True, backend=backend
        )
        return gamma_beta, factor

    def forward(self, x: Tensor, segmap: Tensor, similarity_map: Tensor | None = None) -> Tensor:
        """`similarity_map`, CoCosNet's (N, 1, ·, ·) confidence, scales gamma and beta."""
        check_feature_map("SPADE", "x", x)
        gamma_beta, factor = self._compute_modulation(x, segmap, similarity_map is None)
        if similarity_map is not None:
            gamma_beta = gamma_beta * F.interpolate(similarity_map, x.shape[2:])
        x, gamma_beta = broadcast_batch(x if self.fused_norm else self.param_free_norm(x), gamma_beta)
        return spade(
            x,
            gamma_beta,
            None,
            packed=True,
            norm=self.fused_norm,
            eps=self.eps,
            negative_slope=self.negative_slope,
            factor=factor,
            backend=self.backend,
        )
