"""The contextual loss as a module."""

from typing import Any

from torch import Tensor

from ..contextual import contextual_loss
from . import known_forwards
from .subclassing import Replacement


class ContextualLoss(Replacement):
    """`contextual_loss` with fixed settings.

    Given CoCosNet's options as `opt`, it replaces that project's `ContextualLoss_forward`: it returns one loss per
    image, and a call may pass the bandwidth as `h`.
    """

    known_forwards = known_forwards.compute_cocosnet_loss, known_forwards.compute_cocosnet_v2_loss

    def __init__(
        self,
        opt: Any = None,
        *,
        variant: str = "cocosnet",
        bandwidth: float = 0.1,
        reduction: str | None = None,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        if opt is not None and not getattr(opt, "PONO", False):
            raise ValueError(
                "ContextualLoss: opt must be CoCosNet's options with PONO set; pass other settings by name"
            )
        self.variant, self.bandwidth, self.backend = variant, bandwidth, backend
        self.reduction = reduction or ("mean" if opt is None else "none")

    def supports_layers(self: Any) -> bool:
        return bool(self.opt.PONO)

    def supports_call(self, x: Tensor, y: Tensor, h: float | None = None, feature_centering: bool = True) -> bool:
        return feature_centering and x.ndim == y.ndim == 4 and x.shape == y.shape and not isinstance(h, Tensor)

    def forward(self, x: Tensor, y: Tensor, h: float | None = None, feature_centering: bool = True) -> Tensor:
        if not feature_centering:
            raise ValueError("ContextualLoss: feature_centering must be true, as in both variants")
        bandwidth = self.bandwidth if h is None else h
        return contextual_loss(
            x, y, variant=self.variant, bandwidth=bandwidth, reduction=self.reduction, backend=self.backend
        )

    def extra_repr(self) -> str:
        return f"variant={self.variant!r}, bandwidth={self.bandwidth}, reduction={self.reduction!r}"
