"""MUNIT's layers. Norms and activations are prologues of the convolutions that follow them.

An instance norm removes a constant from each channel, so the convolutions that precede one have no bias.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from allaprima.kernels import fused_conv2d, residual_instance_norm
from allaprima.models.layers import create_he_normal_parameter, upcast_to_fp32
from allaprima.models.munit.upsampling import upsample_conv5x5

RELU: dict[str, Any] = {"negative_slope": 0.0}
LAYER_NORM_EPS = 1e-5


class Conv(nn.Module):
    """A reflection-padded convolution. `options` are those of `fused_conv2d`."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, *, bias: bool = True
    ) -> None:
        super().__init__()
        shape = out_channels, in_channels, kernel_size, kernel_size
        self.weight = create_he_normal_parameter(*shape, fan_in=in_channels * kernel_size**2)
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None
        self.stride = stride

    def forward(self, x: Tensor, **options: Any) -> Any:
        return fused_conv2d(x, self.weight, self.bias, stride=self.stride, padding_mode="reflect", **options)


class UpsamplingConv(Conv):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 5)

    def forward(self, x: Tensor, **options: Any) -> Tensor:
        assert self.bias is not None
        return upsample_conv5x5(x, self.weight, self.bias, **options)


class ResidualBlock(nn.Module):
    """Convolution, norm, ReLU, convolution, norm, plus the input. `modulations` turn the instance norms into AdaIN."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = (Conv(channels, channels, 3, bias=False) for _ in range(2))

    def forward(self, x: Tensor, modulations: tuple[Tensor | None, ...] = (None,) * 4) -> Tensor:
        shift1, scale1, shift2, scale2 = modulations
        hidden, statistics, skip = self.conv1(x, return_statistics=True, return_skip=True)
        hidden, statistics, _ = self.conv2(
            hidden, norm="instance", scale=scale1, shift=shift1, statistics=statistics, **RELU, return_statistics=True
        )
        return residual_instance_norm(hidden, skip, scale=scale2, shift=shift2, statistics=statistics)


class LayerNorm(nn.Module):
    """`relu((x - mean) / (std + eps) * gamma + beta)`, with the mean and the unbiased deviation of a whole sample."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gamma, self.beta = nn.Parameter(torch.rand(channels)), nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """Return the input and the options for the one convolution that applies this norm."""
        x, mean, std = _ComputeMoments.apply(x)
        scale = self.gamma / (std + LAYER_NORM_EPS)
        return x, {"scale": scale, "shift": torch.addcmul(self.beta, mean, scale, value=-1), **RELU}


class _ComputeMoments(torch.autograd.Function):
    """Returns `x`, and its mean and deviation as (N, 1), whose gradients are added in place to that of `x`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        std, mean = map(upcast_to_fp32, torch.std_mean(x.movedim(1, 3).flatten(1), 1, keepdim=True))
        ctx.save_for_backward(x, mean, std)
        return x.view_as(x), mean, std

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, mean_grad: Tensor, std_grad: Tensor) -> Tensor:
        x, mean, std = ctx.saved_tensors
        count = x[0].numel()
        slope = torch.where(std > 0, std_grad / (std * (count - 1)), 0)
        offset = torch.addcmul(mean_grad / count, slope, mean, value=-1)
        return grad.addcmul_(x, slope[:, :, None, None]).add_(offset[:, :, None, None])
