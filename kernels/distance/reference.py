"""The formula of `mean_distance`."""

import torch
from torch import Tensor


def mean_distance(a: Tensor, b: Tensor, squared: bool) -> Tensor:
    difference = a - b
    dtype = torch.promote_types(difference.dtype, torch.float32)
    return (difference.to(dtype).square() if squared else difference.abs()).mean((1, 2, 3), dtype=dtype)
