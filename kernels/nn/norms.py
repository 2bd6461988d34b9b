"""AdaIN, instance norm and group norm as modules."""

from typing import Any, ClassVar

from torch import Tensor, nn

from ..norm import adain, group_norm, instance_norm
from ..validation import check_feature_map
from . import known_forwards
from .subclassing import Replacement, is_plain_layer, selects_triton

INSTANCE_NORM_METHODS = "_apply_instance_norm", "_handle_no_batch_input", "_check_input_dim", "_get_no_batch_dim"


def broadcast_batch(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Expand each batch of size one to the other tensors' batch size, as broadcasting in the original modules does."""
    batch_size = next((x.shape[0] for x in tensors if x.shape[0] != 1), 1)
    return tuple(x.expand(batch_size, *x.shape[1:]) if x.shape[0] == 1 != batch_size else x for x in tensors)


def is_plain_instance_norm(module: Any, eps: float) -> bool:
    """Return whether `module` is PyTorch's instance norm with `eps`, and without parameters or running statistics."""
    if not is_plain_layer(module, nn.InstanceNorm2d) or any(name in module.__dict__ for name in INSTANCE_NORM_METHODS):
        return False
    return module.eps == eps and module.weight is None and module.bias is None and module.running_mean is None


class AdaIN(Replacement):
    """StarGAN v2's `AdaIN`: one linear layer turns the (N, style_dim) style `s` into gamma, then beta."""

    known_forwards = known_forwards.apply_stargan_adain, known_forwards.apply_indexed_adain

    def __init__(
        self,
        style_dim: int,
        num_features: int,
        *,
        eps: float = 1e-5,
        negative_slope: float = 1.0,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.eps, self.negative_slope, self.backend = eps, negative_slope, backend
        self.fc = nn.Linear(style_dim, 2 * num_features)

    def supports_layers(self) -> bool:
        return isinstance(self.fc, nn.Linear) and is_plain_instance_norm(self.norm, self.eps)

    def supports_call(self, x: Tensor, s: Tensor) -> bool:
        return x.ndim == 4 and s.ndim == 2 and 2 * x.shape[1] == self.fc.out_features

    def forward(self, x: Tensor, s: Tensor) -> Tensor:
        check_feature_map("AdaIN", "x", x, self.fc.out_features // 2)
        if s.ndim != 2 or s.shape[1] != self.fc.in_features:
            raise ValueError(f"AdaIN: s must have shape (N, {self.fc.in_features}), not {tuple(s.shape)}")
        x, gamma_beta = broadcast_batch(x, self.fc(s))
        return adain(x, *gamma_beta.chunk(2, 1), eps=self.eps, negative_slope=self.negative_slope, backend=self.backend)


class FusableNorm(Replacement):
    """Base class of the norms with one input, to which a container can pass the activation that follows them."""

    operator: ClassVar[str] = "instance_norm"
    eps: float
    negative_slope: float
    backend: str

    def accepts_activation(self) -> bool:
        return self.negative_slope == 1

    def get_affine_parameters(self: Any, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return self.weight, self.bias

    def apply_fused(self, x: Tensor, negative_slope: float = 1.0, silu: bool = False) -> Tensor:
        """Return the norm of `x` with this activation instead of the module's own."""
        if x.ndim == 3:
            return self.apply_fused(x[None], negative_slope, silu)[0]
        weight, bias = self.get_affine_parameters(x)
        if silu:
            return group_norm(x, x.shape[1], weight, bias, eps=self.eps, silu=True, backend=self.backend)
        return instance_norm(x, weight, bias, eps=self.eps, negative_slope=negative_slope, backend=self.backend)


class InstanceNorm2d(FusableNorm, nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d` that preserves channels-last. With `track_running_stats` it runs PyTorch's code."""

    bypassed_methods = INSTANCE_NORM_METHODS
    library_classes = "torch.nn.modules.instancenorm._InstanceNorm", "torch.nn.modules.instancenorm.InstanceNorm2d"

    def __init__(self, *args: Any, negative_slope: float = 1.0, backend: str = "auto", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.negative_slope, self.backend = negative_slope, backend

    def accepts_activation(self) -> bool:
        return super().accepts_activation() and not self.track_running_stats

    def supports_call(self, input: Tensor) -> bool:
        return input.ndim in (3, 4) and self.running_mean is None

    def forward(self, input: Tensor) -> Tensor:
        if self.track_running_stats:
            return nn.functional.leaky_relu(nn.InstanceNorm2d.forward(self, input), self.negative_slope)
        return self.apply_fused(input, self.negative_slope)


class AdaptiveInstanceNorm2d(FusableNorm):
    """Replaces MUNIT's module, whose caller assigns the flat (N × C) `weight` and `bias` before each call."""

    known_forwards = (known_forwards.apply_munit_adain,)

    def supports_call(self: Any, x: Tensor) -> bool:
        return x.ndim == 4 and self.weight is not None and self.bias is not None

    def get_affine_parameters(self: Any, x: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return self.weight.reshape(x.shape[:2]), self.bias.reshape(x.shape[:2])

    def forward(self, x: Tensor) -> Tensor:
        return self.apply_fused(x)


class GroupNorm(FusableNorm, nn.GroupNorm):
    """`torch.nn.GroupNorm` with `group_norm`'s activations, and its (N, C) `gamma` and `beta` as optional inputs."""

    operator = "group_norm"
    library_classes = (
        "torch.nn.modules.normalization.GroupNorm",
        "timm.layers.norm.GroupNorm",
        "timm.layers.norm.GroupNorm1",
    )
    known_forwards = (
        known_forwards.apply_group_norm,
        known_forwards.upcast_group_norm_with_type,
        known_forwards.upcast_group_norm_with_to,
        known_forwards.upcast_group_norm_with_type_as,
    )

    def __init__(
        self, *args: Any, negative_slope: float = 1.0, silu: bool = False, backend: str = "auto", **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.negative_slope, self.silu, self.backend = negative_slope, silu, backend

    def accepts_activation(self) -> bool:
        return super().accepts_activation() and not self.silu

    def supports_call(self, input: Tensor, gamma: Tensor | None = None, beta: Tensor | None = None) -> bool:
        # The PyTorch backend would run the same ATen kernel as the original, after validating its arguments.
        is_plain = gamma is None and beta is None and self.accepts_activation()
        return not is_plain or self.backend != "auto" or selects_triton(self.operator, "auto", input)

    def apply_fused(self, x: Tensor, negative_slope: float = 1.0, silu: bool = False, **modulation: Any) -> Tensor:
        options: dict[str, Any] = {
            "eps": self.eps,
            "negative_slope": negative_slope,
            "silu": silu,
            "backend": self.backend,
        }
        return group_norm(x, self.num_groups, self.weight, self.bias, **modulation | options)

    def forward(self, input: Tensor, gamma: Tensor | None = None, beta: Tensor | None = None) -> Tensor:
        return self.apply_fused(input, self.negative_slope, self.silu, gamma=gamma, beta=beta)
