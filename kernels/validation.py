"""Argument checks shared by the public functions. Each error names the `operator` and the parameter."""

from collections.abc import Collection, Sequence

from torch import Tensor


def check_floating_point(operator: str, name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor) or not value.is_floating_point():
        found = getattr(value, "dtype", type(value))
        raise TypeError(f"{operator}: {name} must be a floating-point tensor, not {found}")
    return value


def check_feature_map(operator: str, name: str, x: Tensor, channels: int | None = None) -> None:
    check_floating_point(operator, name, x)
    if x.ndim != 4 or (channels is not None and x.shape[1] != channels):
        raise ValueError(f"{operator}: {name} must have shape (N, {channels or 'C'}, H, W), not {tuple(x.shape)}")


def check_tensor(operator: str, name: str, value: Tensor | None, shape: Sequence[int], x: Tensor) -> None:
    """Check that `value` is a floating-point tensor of this `shape` on the device of the input `x`."""
    value = check_floating_point(operator, name, value)
    if value.shape != tuple(shape):
        raise ValueError(f"{operator}: {name} must have shape {tuple(shape)}, not {tuple(value.shape)}")
    if value.device != x.device:
        raise ValueError(f"{operator}: {name} must be on the input's device, {x.device}, not on {value.device}")


def check_positive_integer(operator: str, name: str, value: int) -> None:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{operator}: {name} must be a positive integer, not {value!r}")


def check_choice(operator: str, name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{operator}: {name} must be one of {list(choices)}, not {value!r}")
