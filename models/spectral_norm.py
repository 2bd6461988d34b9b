"""Spectral normalization with one power iteration per step, evaluated for all layers of a network at once."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class SpectralConv2d(nn.Conv2d):
    """A Xavier-normal convolution whose weight, if `spectral`, is divided by an estimate of its spectral norm.

    Forward passes do not change the estimate, so every micro-batch and rank uses the same weight.
    """

    u: Tensor | None  # estimate of the first left singular vector
    normalized_weight: Tensor | None = None  # set inside `share_normalized_weights`

    def __init__(self, *args: Any, spectral: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.register_buffer("u", F.normalize(torch.randn(self.out_channels), dim=0) if spectral else None)

    def reset_parameters(self) -> None:
        nn.init.xavier_normal_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def get_normalized_weight(self) -> Tensor:
        if self.u is None:
            return self.weight
        if self.normalized_weight is not None:
            return self.normalized_weight
        # uᵀWv with v ∝ Wᵀu is ‖Wᵀu‖, with the same gradient. Autocast would round a matrix product.
        return self.weight / torch.linalg.vector_norm((self.weight * self.u.view(-1, 1, 1, 1)).sum(0))


@contextmanager
def share_normalized_weights(*networks: nn.Module) -> Iterator[None]:
    """Normalize the weights of `networks` once, in a few batched operators, for all passes inside this context."""
    layers = [layer for network in networks for layer in _list_spectral_layers(network)]
    vectors, weights = [layer.u for layer in layers], [layer.weight for layer in layers]
    for layer, weight in zip(layers, _NormalizeWeights.apply(vectors, *weights), strict=True):
        layer.normalized_weight = weight
    try:
        yield
    finally:
        for layer in layers:
            del layer.normalized_weight


class _NormalizeWeights(torch.autograd.Function):
    """W / σ with σ = ‖v‖ and v = Wᵀu. The gradient of σ is uvᵀ / σ."""

    @staticmethod
    def forward(ctx: Any, left: list[Tensor], *weights: Tensor) -> tuple[Tensor, ...]:
        with torch.autocast("cuda" if weights[0].is_cuda else "cpu", enabled=False):
            right = [torch.mv(_flatten_weight(weight).T, u) for weight, u in zip(weights, left, strict=True)]
        ctx.left, ctx.right, ctx.norms = left, right, torch._foreach_norm(right)
        normalized = torch._foreach_div(weights, ctx.norms)
        ctx.save_for_backward(*normalized)
        ctx.mark_non_differentiable(
            *(x for x, weight in zip(normalized, weights, strict=True) if not weight.requires_grad)
        )
        ctx.set_materialize_grads(False)
        return tuple(normalized)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        matrices = {index: _flatten_weight(grad) for index, grad in enumerate(grads) if grad is not None}
        norms, weights = [ctx.norms[index] for index in matrices], ctx.saved_tensors
        products = [matrix.flatten() @ _flatten_weight(weights[index]).flatten() for index, matrix in matrices.items()]
        left = torch._foreach_mul([ctx.left[index] for index in matrices], torch._foreach_div(products, norms))
        results = [
            torch.addr(m, u, ctx.right[index], alpha=-1) for (index, m), u in zip(matrices.items(), left, strict=True)
        ]
        torch._foreach_div_(results, norms)
        gradients: list[Tensor | None] = [None] * len(grads)
        for index, result in zip(matrices, results, strict=True):
            gradients[index] = result.view(weights[index].movedim(1, -1).shape).movedim(-1, 1)
        return None, *gradients


@torch.no_grad()
def run_power_iteration(network: nn.Module) -> None:
    """Advance the estimate of every spectral norm in `network` by one step."""
    layers: list[Any] = _list_spectral_layers(network)
    matrices = [_flatten_weight(layer.weight) for layer in layers]
    vectors = [torch.mv(matrix, torch.mv(matrix.T, layer.u)) for matrix, layer in zip(matrices, layers, strict=True)]
    torch._foreach_copy_([layer.u for layer in layers], torch._foreach_div(vectors, torch._foreach_norm(vectors)))


def compute_top_singular_pair(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the exact spectral norm of `weight`, and the vector that `SpectralConv2d.u` estimates."""
    matrix = _flatten_weight(weight).double()
    values, vectors = torch.linalg.eigh(matrix @ matrix.T)
    return values[-1].sqrt().to(weight.dtype), vectors[:, -1].to(weight.dtype)


def fold_spectral_norm(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Convert a state dict for the network built without `spectral`, by dividing each weight by its exact norm.

    EMA weights have singular vectors of their own, which the estimates of the trained weights do not follow.
    """
    state = dict(weights)
    for prefix in [key.removesuffix("u") for key in state if key.rpartition(".")[2] == "u"]:
        weight = state[f"{prefix}weight"]
        state[f"{prefix}weight"] = weight / compute_top_singular_pair(weight)[0]
        del state[f"{prefix}u"]
    return state


def _list_spectral_layers(network: nn.Module) -> list[SpectralConv2d]:
    return [layer for layer in network.modules() if isinstance(layer, SpectralConv2d) and layer.u is not None]


def _flatten_weight(weight: Tensor) -> Tensor:
    """Return one row for each output channel, which is a view if `weight` is channels-last."""
    return weight.movedim(1, -1).flatten(1)
