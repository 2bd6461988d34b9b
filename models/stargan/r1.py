"""The discriminator's loss and its exact gradient, in four passes over a real image instead of autograd's six.

The discriminator D is piecewise linear. Let δ be the gradient of a logit at a layer's output, a the layer's activated
input, and c the loss's derivative by that logit. The adversarial term gives the layer's weight the gradient
δ ⊗ ca. R1 is ½‖g‖² with g = ∇ₓD, and gives it δ ⊗ t, where t is g propagated forward through the same linear pieces.
So a forward pass, an input gradient, a tangent pass and one weight gradient δ ⊗ (ca + t) per layer give both.
Fakes share the batch, with t = 0.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from allaprima.kernels import ConvResult, leaky_relu_tangent
from allaprima.models.layers import upcast_to_fp32
from allaprima.models.stargan.blocks import RESIDUAL_SCALE, ResidualBlock
from allaprima.models.stargan.layers import Conv
from allaprima.models.stargan.networks import Discriminator

# δ shrinks to about 1e-5 at a 512 px input, below fp16's normal range, so the input gradient is scaled by this.
GRAD_SCALE = 256.0

type PerLayer = dict[Conv, Tensor]


def compute_discriminator_loss(
    discriminator: Discriminator, r1_weight: float, images: Tensor, domains: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return softplus(−D(real)) + softplus(D(fake)) + `r1_weight` · R1, and its unweighted terms.

    `images` holds N real images and then N fakes. Only the total has a gradient, and only for D's parameters.
    """
    real_count, inputs = len(images) // 2, cast(PerLayer, {})

    def record_input(layer: Conv, x: Tensor, **options: Any) -> Any:
        inputs[layer] = x
        if options.get("shortcut"):
            inputs[options["shortcut"]] = options["residual"]
        return layer(x, **options)

    with torch.no_grad():
        real, fake = upcast_to_fp32(discriminator(images, domains, record_input)).split(real_count)
        terms = {"real": F.softplus(-real).mean(), "fake": F.softplus(fake).mean()}
        total, logit_grads = terms["real"] + terms["fake"], torch.cat([-torch.sigmoid(-real), torch.sigmoid(fake)])
        deltas, stem, tangent = _backpropagate_logits(discriminator, domains, inputs), discriminator.trunk.stem, None
        if r1_weight:
            tangent = stem.compute_input_gradient(deltas[stem][:real_count], images[:real_count])
            terms["r1"] = upcast_to_fp32(tangent).square().sum() / (2 * real_count * GRAD_SCALE**2)
            total = total + r1_weight * terms["r1"]

    def compute_gradients(grad: Tensor) -> list[Tensor]:
        scale, gradients = grad / (real_count * GRAD_SCALE), cast(dict[Tensor, Tensor], {})
        sample_weights, tangent_weight = logit_grads * scale, scale * r1_weight / GRAD_SCALE
        store_gradients = partial(_store_gradients, inputs, deltas, sample_weights, tangent_weight, gradients)
        if tangent is None:
            for layer in list(inputs):
                store_gradients(layer, inputs[layer][:0])
        else:
            discriminator(tangent, domains[:real_count], partial(_propagate_tangent, store_gradients))
        return [gradients[parameter] for parameter in discriminator.parameters()]

    return _PrecomputedGradient.apply(total, compute_gradients, *discriminator.parameters()), terms


def _backpropagate_logits(discriminator: Discriminator, domains: Tensor, inputs: PerLayer) -> PerLayer:
    """Return `GRAD_SCALE` times the gradient of each sample's logit at every layer's output."""
    deltas: PerLayer = {}

    def backpropagate(layer: Conv, delta: Tensor, skip_grad: Tensor | None = None) -> Tensor:
        deltas[layer] = delta
        return layer.compute_input_gradient(delta, inputs[layer], skip_grad)

    head, trunk = discriminator.head, discriminator.trunk
    is_selected = domains[:, None] == torch.arange(len(head.weight), device=domains.device)
    delta = is_selected[:, :, None, None].to(inputs[head].dtype) * GRAD_SCALE
    delta = backpropagate(trunk.top, backpropagate(head, delta))
    for block in cast(list[ResidualBlock], list(trunk.blocks)[::-1]):
        skip_grad = delta * RESIDUAL_SCALE if block.conv1x1 is None else backpropagate(block.conv1x1, delta)
        delta = backpropagate(block.conv1, backpropagate(block.conv2, delta), skip_grad)
    return deltas | {trunk.stem: delta}


def _store_gradients(
    inputs: PerLayer,
    deltas: PerLayer,
    sample_weights: Tensor,
    tangent_weight: Tensor,
    gradients: dict[Tensor, Tensor],
    layer: Conv,
    tangent: Tensor,
) -> Tensor:
    """Store the gradients of `layer`'s parameters, release its recorded tensors, and return the activated tangent."""
    x, delta = inputs.pop(layer), deltas.pop(layer)
    activated, combined = leaky_relu_tangent(x, tangent, sample_weights, tangent_weight, layer.negative_slope or 1.0)
    gradients.update(zip(layer.parameters(), layer.compute_gradients(delta, combined, sample_weights), strict=False))
    return activated


def _propagate_tangent(
    store_gradients: Callable[[Conv, Tensor], Tensor],
    layer: Conv,
    tangent: Tensor,
    return_skip: bool = False,
    **options: Any,
) -> Any:
    if options.get("shortcut"):
        store_gradients(options["shortcut"], options["residual"])
    output = layer.apply_weight(store_gradients(layer, tangent), **options)
    return ConvResult(output, None, F.avg_pool2d(tangent, 2)) if return_skip else output


class _PrecomputedGradient(torch.autograd.Function):
    """Makes `value` a function of `parameters`, whose gradients `compute_gradients` returns."""

    @staticmethod
    def forward(
        ctx: Any, value: Tensor, compute_gradients: Callable[[Tensor], list[Tensor]], *parameters: Tensor
    ) -> Tensor:
        ctx.compute_gradients = compute_gradients
        return value.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        compute_gradients, ctx.compute_gradients = ctx.compute_gradients, None  # releases the tensors that it holds
        return None, None, *compute_gradients(grad)
