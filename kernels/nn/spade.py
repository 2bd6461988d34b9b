"""SPADE as a module, in the layouts of NVlabs/SPADE and of CoCosNet."""

import re
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from ..modulation import SpadeBranch, spade_modulation
from ..norm import spade
from ..validation import check_feature_map
from .norms import broadcast_batch
from .subclassing import Replacement

HIDDEN_CHANNELS = 128
BATCH_NORMS = {"batch": nn.BatchNorm2d, "syncbatch": nn.SyncBatchNorm}


class SPADE(Replacement):
    """Normalizes `x`, and modulates it by convolutions of `segmap` at `x`'s size.

    `config_text` is `spade<norm><k>x<k>`, where the norm is `instance`, `batch` or `syncbatch`. Without `PONO` this is
    NVlabs' module, padded with zeros. With it, true or false, it is CoCosNet's, padded by reflection, and true selects
    the positional norm. `use_apex` is accepted and has no effect: `syncbatch` is `torch.nn.SyncBatchNorm`.
    """

    param_free_norm: Any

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

    def forward(self, x: Tensor, segmap: Tensor, similarity_map: Tensor | None = None) -> Tensor:
        """`similarity_map`, CoCosNet's (N, 1, ·, ·) confidence, scales gamma and beta."""
        convs: list[Any] = [self.mlp_shared[-2], self.mlp_gamma, self.mlp_beta]
        check_feature_map("SPADE", "x", x, self.mlp_gamma.out_channels)
        check_feature_map("SPADE", "segmap", segmap, convs[0].in_channels)
        branch = SpadeBranch(*(tensor for conv in convs for tensor in (conv.weight, conv.bias)))
        height, width = x.shape[2:]
        factor = height // segmap.shape[2]
        is_coarse = (segmap.shape[2] * factor, segmap.shape[3] * factor) == (height, width)
        if not is_coarse or similarity_map is not None or self.mlp_gamma.kernel_size != (3, 3):
            segmap, factor = F.interpolate(segmap, (height, width)), 1
        backend = (
            "torch" if self.backend == "torch" else "auto"
        )  # at factor 1, the modulation has no kernels to request
        ((gamma_beta, _),) = spade_modulation(
            segmap, [branch], factor=factor, padding_mode=self.padding_mode, packed=True, backend=backend
        )
        if similarity_map is not None:
            gamma_beta = gamma_beta * F.interpolate(similarity_map, (height, width))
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
