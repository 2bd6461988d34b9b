"""`contextual_loss`: argument validation and backend selection."""

import math

import torch
from torch import Tensor

from ..dispatch import BackendChoice, get_autocast_dtype, register_selector, select_backend
from ..self_check import SelfCheckCase, register_cases
from ..validation import check_choice, check_floating_point
from .ops import compute_max_affinity
from .reference import EPSILON, normalize_features


def _select_backend(
    x: Tensor, y: Tensor, variant: str, bandwidth: float, reduction: str, backend: str
) -> BackendChoice:
    operator = "contextual_loss"
    for name, z in (("x", x), ("y", y)):
        check_floating_point(operator, name, z)
        if z.ndim != 4 or min(z.shape[1:]) == 0:
            raise ValueError(f"{operator}: {name} must be (N, C, H, W), where only N may be 0, not {tuple(z.shape)}")
    if y.shape[:2] != x.shape[:2]:
        raise ValueError(
            f"{operator}: y must have x's batch and channels {tuple(x.shape[:2])}, not {tuple(y.shape[:2])}"
        )
    if y.device != x.device:
        raise ValueError(f"{operator}: y must be on x's device {x.device}, not {y.device}")
    if not isinstance(bandwidth, int | float) or not 0 < bandwidth < math.inf:
        raise ValueError(f"{operator}: bandwidth must be a positive number, not {bandwidth!r}")
    check_choice(operator, "variant", variant, EPSILON)
    check_choice(operator, "reduction", reduction, ("mean", "none"))
    # The kernels read float32 cosines for every input dtype, so only float64 excludes them.
    dtype = torch.float64 if torch.float64 in (x.dtype, y.dtype) else torch.float32
    return select_backend(operator, backend, x.device, dtype)


@register_selector(_select_backend)
def contextual_loss(
    x: Tensor,
    y: Tensor,
    *,
    variant: str = "cocosnet",
    bandwidth: float = 0.1,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """Return −log CX of the features `x` against the target `y`, in memory linear in their positions.

    With d the cosine distance between centered features at position i of `x` and j of `y`, the affinity is
    A = softmax_j((1 − d / (min_j d + ε)) / bandwidth). CX is mean_i max_j A for "cocosnet" and mean_j max_i A for
    "mechrez". The first centers by `y`'s mean over channels, the second by its mean over batch and positions.

    `x` and `y` are (N, C, H, W) in any layout and floating dtype, and may differ in H and W. The result is the batch's
    mean, or with `reduction="none"` one loss per image, in float32 (float64 if an input is). Both inputs may require
    gradients; second derivatives raise an error.
    """
    triton = _select_backend(x, y, variant, bandwidth, reduction, backend).backend == "triton"
    half = triton and get_autocast_dtype(x).itemsize == get_autocast_dtype(y).itemsize == 2
    u, v = normalize_features(x, y, variant)
    outputs = compute_max_affinity(
        u, v, bandwidth, EPSILON[variant], variant == "mechrez", triton, half, u.requires_grad
    )
    losses = -outputs[0].mean(1).log()
    return losses.mean() if reduction == "mean" else losses


def _correlate_inputs(x: Tensor, y: Tensor) -> None:
    """Make `y` resemble a mirrored `x`. The gradient is discontinuous where two matches tie, so none may be close."""
    y += x.flip(3)


for _variant in EPSILON:
    _shapes, _options = dict.fromkeys("xy", (2, 64, 12, 12)), {"variant": _variant, "bandwidth": 0.5}
    register_cases(SelfCheckCase(contextual_loss, _shapes, _options, initialize=_correlate_inputs))
