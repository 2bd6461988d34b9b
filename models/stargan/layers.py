"""The linear layers. Convolutions expose their gradients, from which `r1` builds the discriminator's update."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from allaprima.kernels import fused_conv2d, fused_conv2d_input, fused_conv2d_weight
from allaprima.models.layers import NEGATIVE_SLOPE, create_he_normal_parameter, disable_autocast

type LayerEvaluator = Callable[..., Any]  # called with a `Conv`, its input and its options


class Conv(nn.Module):
    """A leaky ReLU if `activates`, then a zero-padded convolution.

    `options` are those of `fused_conv2d`. A `shortcut` is a 1×1 layer that the same call applies to the `residual`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 3,
        *,
        bias: bool = True,
        activates: bool = True,
        resample: str | None = None,
        output_scale: float = 1.0,
    ) -> None:
        super().__init__()
        shape = out_channels, in_channels, kernel_size, kernel_size
        self.weight = create_he_normal_parameter(*shape, fan_in=in_channels * kernel_size**2)
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None
        self.negative_slope = NEGATIVE_SLOPE if activates else None
        self.options: dict[str, Any] = {"resample": resample, "output_scale": output_scale}

    def forward(self, x: Tensor, **options: Any) -> Any:
        return self.apply_weight(x, self.bias, negative_slope=self.negative_slope, **options)

    def apply_weight(self, x: Tensor, bias: Tensor | None = None, shortcut: Any = None, **options: Any) -> Tensor:
        """The layer without its activation, and with `bias` instead of its own."""
        residual_weight = None if shortcut is None else shortcut.weight
        return fused_conv2d(x, self.weight, bias, residual_weight=residual_weight, **self.options, **options)

    def compute_input_gradient(self, grad: Tensor, x: Tensor, skip_grad: Tensor | None = None) -> Tensor:
        options: dict[str, Any] = {"negative_slope": self.negative_slope, "skip_grad": skip_grad}
        return fused_conv2d_input(grad, x, self.weight, **self.options, **options)

    def compute_gradients(self, grad: Tensor, activated: Tensor, bias_weights: Tensor) -> tuple[Tensor, Any]:
        """Return the gradients of the weight and of the bias, which weights the samples by `bias_weights`."""
        sample_weights = None if self.bias is None else bias_weights
        return fused_conv2d_weight(grad, activated, self.weight, **self.options, bias_weights=sample_weights)


class FullSizeConv(Conv):
    """A leaky ReLU, then an unpadded convolution as large as its input, which is one matrix product."""

    def forward(self, x: Tensor, **options: Any) -> Tensor:
        return self.apply_weight(F.leaky_relu(x, NEGATIVE_SLOPE), bias=self.bias)

    def apply_weight(self, x: Tensor, bias: Tensor | None = None, shortcut: Any = None, **options: Any) -> Tensor:
        weight, bias = _flatten_map(self.weight.to(x.dtype)), None if bias is None else bias.to(x.dtype)
        return F.linear(_flatten_map(x), weight, bias)[:, :, None, None]

    def compute_input_gradient(self, grad: Tensor, x: Tensor, skip_grad: Tensor | None = None) -> Tensor:
        grad = self._unflatten_map(grad.flatten(1) @ _flatten_map(self.weight.to(grad.dtype)))
        return torch.ops.aten.leaky_relu_backward(grad, x, NEGATIVE_SLOPE, False)

    def compute_gradients(self, grad: Tensor, activated: Tensor, bias_weights: Tensor) -> tuple[Tensor, Any]:
        weight_grad = self._unflatten_map(grad.flatten(1).T @ _flatten_map(activated)).to(self.weight.dtype)
        return weight_grad, torch.mv(grad.flatten(1).T.to(bias_weights.dtype), bias_weights)

    def _unflatten_map(self, rows: Tensor) -> Tensor:
        _, channels, height, width = self.weight.shape
        return rows.unflatten(1, (height, width, channels)).permute(0, 3, 1, 2)


class DomainLinear(nn.Module):
    """One linear layer per domain, all evaluated in one product: (N, I) or (domains, N, I) → (domains, N, O)."""

    def __init__(self, domain_count: int, in_features: int, out_features: int) -> None:
        super().__init__()
        self.weight = create_he_normal_parameter(domain_count, out_features, in_features, fan_in=in_features)
        self.bias = nn.Parameter(torch.zeros(domain_count, out_features))

    def forward(self, x: Tensor) -> Tensor:
        with disable_autocast(x):
            return torch.baddbmm(
                self.bias[:, None], x.to(self.weight.dtype).expand(len(self.weight), -1, -1), self.weight.mT
            )


def select_domain(per_domain: Tensor, domain: Tensor) -> Tensor:
    """Return each sample's row for its own domain: (domains, N, O) → (N, O)."""
    return per_domain.gather(0, domain[None, :, None].expand(1, -1, per_domain.shape[2]))[0]


def _flatten_map(x: Tensor) -> Tensor:
    """Flatten in channels-last order, which makes no copy."""
    return x.permute(0, 2, 3, 1).flatten(1)
