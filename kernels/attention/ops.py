"""The Triton kernels of window attention as registered operators, without and with a bias and a shift."""

import math
from typing import Any

import torch
from torch import Tensor

from ..launch import run_tuned
from ..library import differentiate_reference, register_operator
from . import reference


def _allocate_outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Allocate the output, and the base-2 logarithm of each query's softmax denominator, in window order."""
    return q.new_empty(q.shape), q.new_empty(math.prod(q.shape[:-1]), dtype=torch.float32)


def _allocate_gradients(grad: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (grad, grad, grad, bias) if x is not None]


def _make_flop_formula(product_count: int) -> Any:
    """Count as PyTorch does for its fused attention: two matrix products in forward and five in backward."""
    return lambda shape, *rest, out_shape: product_count * 2 * math.prod(shape) * rest[-2] * rest[-1]


def _run_forward(
    q: Tensor, k: Tensor, v: Tensor, h: int, w: int, bias: Tensor | None = None, shift: tuple[int, int] = (0, 0)
) -> tuple[Tensor, Tensor]:
    from . import kernels

    def run(config: dict[str, int]) -> tuple[Tensor, Tensor]:
        out, lse = _allocate_outputs(q)
        if q.numel():
            kernels.launch_forward(q, k, v, out, lse, h, w, config, bias, shift)
        return out, lse

    candidates = kernels.get_candidate_configs(q, h * w, False, bias is not None or any(shift))
    return run_tuned("window_attention", (q, h, w, bias, shift), candidates, run, h * w)


def _run_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, h: int, w: int,
    bias: Tensor | None = None, shift: tuple[int, int] = (0, 0), needs_bias_grad: bool = False,
) -> list[Tensor]:  # fmt: skip
    from . import kernels

    def run(config: dict[str, int]) -> list[Tensor]:
        grads = _allocate_gradients(grad, bias if needs_bias_grad else None)
        if not q.numel():
            return [x.zero_() for x in grads]
        kernels.launch_backward(grad, q, k, v, out, lse, grads, h, w, config, bias, shift)
        return grads

    candidates = kernels.get_candidate_configs(q, h * w, True, bias is not None or any(shift))
    return run_tuned("window_attention_backward", (q, h, w, bias, shift, needs_bias_grad), candidates, run, h * w)


@register_operator(
    "window_attention_backward", fake=lambda grad, *_: _allocate_gradients(grad), flops=_make_flop_formula(5)
)
def _backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, h: int, w: int) -> list[Tensor]:
    return _run_backward(grad, q, k, v, out, lse, h, w)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    """Save the tensors, which precede the other arguments."""
    tensor_count = sum(x is None or isinstance(x, Tensor) for x in inputs)
    ctx.save_for_backward(*inputs[:tensor_count], *output)
    ctx.options = inputs[tensor_count:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _compute_gradients(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 5
    return *_backward(grad, *ctx.saved_tensors, *ctx.options), None, None


@register_operator(
    "window_attention",
    fake=_allocate_outputs,
    backward=_compute_gradients,
    setup_context=_setup_context,
    flops=_make_flop_formula(2),
)
def window_attention(q: Tensor, k: Tensor, v: Tensor, h: int, w: int) -> tuple[Tensor, Tensor]:
    return _run_forward(q, k, v, h, w)


@register_operator(
    "biased_window_attention_backward",
    fake=lambda grad, bias, needs_bias_grad, *_: _allocate_gradients(grad, bias if needs_bias_grad else None),
    flops=_make_flop_formula(5),
)
def _biased_backward(
    grad: Tensor, bias: Tensor | None, needs_bias_grad: bool, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor,
    shift_h: int, shift_w: int, h: int, w: int,
) -> list[Tensor]:  # fmt: skip
    return _run_backward(grad, q, k, v, out, lse, h, w, bias, (shift_h, shift_w), needs_bias_grad)


def _compute_biased_gradients(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    (q, k, v, bias, out, lse), (shift_h, shift_w, h, w) = ctx.saved_tensors, ctx.options

    def formula(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        return reference.window_attention(q, k, v, (h, w), bias, (shift_h, shift_w))

    gradients = []
    if grad is not None and torch.is_grad_enabled():
        gradients = differentiate_reference(formula, (q, k, v, bias), grad)
    elif grad is not None:
        gradients = _biased_backward(grad, bias, ctx.needs_input_grad[3], q, k, v, out, lse, *ctx.options)
    return *gradients, *[None] * (8 - len(gradients))


@register_operator(
    "biased_window_attention",
    fake=_allocate_outputs,
    backward=_compute_biased_gradients,
    setup_context=_setup_context,
    flops=_make_flop_formula(2),
)
def biased_window_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, shift_h: int, shift_w: int, h: int, w: int
) -> tuple[Tensor, Tensor]:
    return _run_forward(q, k, v, h, w, bias, (shift_h, shift_w))
