"""The options of a fused convolution, and the stages into which its passes decompose."""

from typing import NamedTuple

import torch
from torch import Tensor

# Resampling by two is a stride and a 2×2 box filter, which commutes with the convolution. Applied to the weight, the
# box saves a factor of 2.25 in products and needs no pass over memory. Applied to the feature map, it saves a factor
# of 4 and needs one pass. Layers with at least this many channels on the large side are bound by arithmetic.
MIN_CHANNELS_FOR_BOX_PASS = 128


class ConvInputs(NamedTuple):
    """The differentiable arguments. `slope` is a learned negative slope, and `addend` precedes the activation."""

    x: Tensor
    weight: Tensor | None = None  # None applies only the activation
    bias: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    slope: Tensor | None = None
    addend: Tensor | None = None
    residual: Tensor | None = None
    residual_weight: Tensor | None = None


class ConvOptions(NamedTuple):
    """The arguments of `fused_conv2d` that are not tensors."""

    negative_slope: float | None = None
    output_scale: float = 1.0
    padding_mode: str = "zeros"
    norm: str | None = None
    eps: float = 1e-5
    stride: int = 1
    resample: str | None = None
    residual_scale: float = 1.0
    output_slope: float | None = None


class Geometry(NamedTuple):
    """A convolution or its transpose. `flipped` marks the filter of an upsampling, whose channel axes are exchanged."""

    kernel_size: int = 1
    stride: int = 1
    padding: int = 0
    reflect: bool = False
    transposed: bool = False
    flipped: bool = False


class Activation(NamedTuple):
    """`leaky_relu(normalize(x) * (scale_offset + scale) + shift + addend, slope)`. Any stage may be absent."""

    statistics: Tensor | None = None  # (N, 2, C): mean and reciprocal standard deviation
    scale: Tensor | None = None
    shift: Tensor | None = None
    addend: Tensor | None = None
    slope_tensor: Tensor | None = None
    slope: float | None = None
    scale_offset: float = 0.0
    scale_stride: int = 0  # this and `shift_stride`: between samples, which the launch sets
    shift_stride: int = 0

    def is_identity(self) -> bool:
        return all(
            x is None for x in (self.statistics, self.scale, self.shift, self.addend, self.slope_tensor, self.slope)
        )


class Epilogue(NamedTuple):
    """`leaky_relu((y + bias) * output_scale + residual * residual_scale, output_slope)`.

    With `activation_input`, the stage's activation is not applied to its input. The scaled `y` is instead
    backpropagated through the activation at `activation_input`.
    """

    bias: Tensor | None = None
    activation_input: Tensor | None = None
    residual: Tensor | None = None
    output_scale: float = 1.0
    residual_scale: float = 1.0
    output_slope: float | None = None

    def is_identity(self) -> bool:
        operands = self.bias, self.activation_input, self.residual, self.output_slope
        return self.output_scale == 1 and all(x is None for x in operands)


IDENTITY = Activation()


class Stage(NamedTuple):
    """A convolution, or a window average if `filter` is None, between a prologue and an epilogue.

    Its results are the output, the `reduction` and, if `pool`, the 2×2 average of `x`. The reduction is "statistics"
    of the output, "statistics_only", or "sums": the gradients of the activation's scale, shift and learned slope.
    The 1×1 convolution of `shortcut`, which has the shape of `x`, is added before the epilogue.
    """

    x: Tensor
    size: list[int]  # of the output
    filter: Tensor | None = None
    geometry: Geometry = Geometry()
    activation: Activation = IDENTITY
    epilogue: Epilogue = Epilogue()
    reduction: str = ""
    eps: float = 0.0
    pool: bool = False
    shortcut: Tensor | None = None
    shortcut_filter: Tensor | None = None

    def get_out_channels(self) -> int:
        return self.x.shape[1] if self.filter is None else self.filter.shape[int(self.geometry.transposed)]

    def count_reduced_rows(self) -> int:
        return 3 if self.reduction == "sums" and self.activation.slope_tensor is not None else 2

    def split_activation(self) -> tuple[Activation, Activation]:
        """Return the activation of the prologue, and the one that the epilogue backpropagates through."""
        return (self.activation, IDENTITY) if self.epilogue.activation_input is None else (IDENTITY, self.activation)


class WeightGradient(NamedTuple):
    """The gradients of `weight` and, if `needs_bias`, of the bias, to whose samples `sample_weights` applies."""

    x: Tensor
    grad: Tensor
    weight: Tensor
    geometry: Geometry
    activation: Activation
    output_scale: float
    needs_bias: bool
    sample_weights: Tensor | None

    def get_sides(self) -> tuple[Tensor, Tensor]:
        """Return the maps on the filter's input side and on its output side."""
        return (self.grad, self.x) if self.geometry.flipped else (self.x, self.grad)


class NormGradient(NamedTuple):
    """The end of an instance norm's backward pass, from a stage's output `grad` and its `sums`, plus a residual."""

    grad: Tensor
    x: Tensor
    sums: Tensor
    activation: Activation
    epilogue: Epilogue


def get_geometry(weight: Tensor, options: ConvOptions) -> Geometry:
    """Return the geometry of the forward pass. A resampling with `kernel_size` 3 needs a box pass on its large side."""
    if options.resample is None:
        size = weight.shape[-1]
        return Geometry(size, options.stride, (size - 1) // 2, reflect=options.padding_mode == "reflect" and size > 2)
    upsamples = options.resample == "up"
    size, padding = (3, 0) if weight.shape[0 if upsamples else 1] >= MIN_CHANNELS_FOR_BOX_PASS else (4, 1)
    return Geometry(size, 2, padding, transposed=upsamples, flipped=upsamples)


def get_output_size(x: Tensor, weight: Tensor, options: ConvOptions) -> list[int]:
    if options.resample is not None:
        return [size * 2 if options.resample == "up" else size // 2 for size in x.shape[2:]]
    return [(size - 2 + weight.shape[-1] % 2) // options.stride + 1 for size in x.shape[2:]]


def allocate_channels_last(like: Tensor, channels: int, size: list[int]) -> Tensor:
    """Return an uninitialized channels-last feature map with the batch size, dtype and device of `like`."""
    shape = like.shape[0], channels, *size
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)
