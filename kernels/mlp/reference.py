"""The formula of `residual_mlp`."""

import torch.nn.functional as F
from torch import Tensor


def residual_mlp(
    x: Tensor, norm_weight: Tensor, norm_bias: Tensor, hidden_weight: Tensor, hidden_bias: Tensor,
    output_weight: Tensor, output_bias: Tensor, eps: float = 1e-5,
) -> Tensor:  # fmt: skip
    normalized = F.layer_norm(x, norm_weight.shape, norm_weight, norm_bias, eps)
    return x + F.linear(F.gelu(F.linear(normalized, hidden_weight, hidden_bias)), output_weight, output_bias)
