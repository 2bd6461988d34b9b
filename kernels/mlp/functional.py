"""`residual_mlp`: argument validation and backend selection."""

import torch
from torch import Tensor

from ..dispatch import BackendChoice, get_autocast_dtype, register_selector, select_backend
from ..self_check import SelfCheckCase, register_cases
from ..validation import check_floating_point, check_tensor
from . import reference
from .ops import ResidualMlp

MAX_CHANNELS = 128  # a program holds all channels of its tokens in registers


def _select_backend(
    x: Tensor, norm_weight: Tensor, norm_bias: Tensor, hidden_weight: Tensor, hidden_bias: Tensor,
    output_weight: Tensor, output_bias: Tensor, eps: float, backend: str,
) -> BackendChoice:  # fmt: skip
    operator = "residual_mlp"
    if check_floating_point(operator, "x", x).ndim == 0:
        raise ValueError(f"{operator}: x must have shape (..., C), not ()")
    channels, hidden = x.shape[-1], check_floating_point(operator, "hidden_bias", hidden_bias).numel()
    check_tensor(operator, "norm_weight", norm_weight, (channels,), x)
    check_tensor(operator, "norm_bias", norm_bias, (channels,), x)
    check_tensor(operator, "hidden_bias", hidden_bias, (hidden,), x)
    check_tensor(operator, "hidden_weight", hidden_weight, (hidden, channels), x)
    check_tensor(operator, "output_weight", output_weight, (channels, hidden), x)
    check_tensor(operator, "output_bias", output_bias, (channels,), x)
    if not eps >= 0:
        raise ValueError(f"{operator}: eps must be zero or more, not {eps}")
    dtype, reason = get_autocast_dtype(x), ""
    if dtype == torch.float32:
        reason = "the kernels require float16 or bfloat16 matrix products, as under autocast"
    elif channels > MAX_CHANNELS:
        reason = f"the kernels support at most {MAX_CHANNELS} channels, not {channels}"
    return select_backend(operator, backend, x.device, dtype, uses_dot=True, unsupported_reason=reason)


@register_selector(_select_backend)
def residual_mlp(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    hidden_weight: Tensor,
    hidden_bias: Tensor,
    output_weight: Tensor,
    output_bias: Tensor,
    *,
    eps: float = 1e-5,
    backend: str = "auto",
) -> Tensor:
    """`x + linear(gelu(linear(layer_norm(x))))`, a transformer's pre-norm feed-forward sublayer with the exact GELU.

    `x` is `(..., C)`, `hidden_weight` `(K, C)` and `output_weight` `(C, K)`. The matrix products follow autocast, and a
    float32 `x` gives a float32 result. The Triton backend requires 16-bit products and `C <= 128`, never stores the
    hidden activation and has no second derivatives.
    """
    parameters = norm_weight, norm_bias, hidden_weight, hidden_bias, output_weight, output_bias
    backend = _select_backend(x, *parameters, eps, backend).backend
    # An export keeps only standard operators. PyTorch 2.11 also reports an export under `torch.compile`.
    is_exporting = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
    if backend == "torch" or x.numel() == 0 or hidden_bias.numel() == 0 or is_exporting:
        return reference.residual_mlp(x, *parameters, eps)
    dtype = get_autocast_dtype(x)
    x = x.to(torch.promote_types(x.dtype, dtype))
    return ResidualMlp.apply(*(tensor.contiguous() for tensor in (x, *parameters)), float(eps), dtype)


_SHAPES = {"x": (2, 40, 64), "norm_weight": (64,), "norm_bias": (64,), "hidden_weight": (96, 64), "hidden_bias": (96,)}
register_cases(SelfCheckCase(residual_mlp, _SHAPES | {"output_weight": (64, 96), "output_bias": (64,)}))
