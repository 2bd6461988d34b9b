"""Registration of operators as `torch.ops.allaprima.*`."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from .dispatch import is_forward_mode_enabled

Function = Callable[..., Any]


def register_operator(
    name: str,
    *,
    fake: Function,
    backward: Function | None = None,
    setup_context: Function | None = None,
    flops: Callable[..., int] | None = None,
) -> Callable[[Function], Function]:
    """Return a decorator that registers an annotated function, which mutates no input, as `allaprima::{name}`.

    `fake`, `backward` and `setup_context` are as in `torch.library`. Without `backward`, differentiating the operator
    raises an error that names it. `flops` receives the arguments, with shapes in place of tensors, and `out_shape`.
    """

    def raise_not_differentiable(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(
            f"allaprima::{name} cannot be differentiated, so second derivatives (for example a gradient penalty) "
            "are not available through this operator"
        )

    def register(function: Function) -> Function:
        @wraps(function)
        def call_without_tangents(*args: Any, **kwargs: Any) -> Any:
            if is_forward_mode_enabled():  # `custom_op` would drop the tangents silently
                raise NotImplementedError(f"allaprima::{name} has no forward-mode derivative")
            return function(*args, **kwargs)

        definition = torch.library.custom_op(f"allaprima::{name}", call_without_tangents, mutates_args=())
        definition.register_fake(fake)
        definition.register_autograd(backward or raise_not_differentiable, setup_context=setup_context)
        packet = getattr(torch.ops.allaprima, name)
        if flops is not None:
            register_flop_formula(packet)(flops)
        return packet.default

    return register


def differentiate_reference(reference: Function, inputs: Sequence[Tensor | None], grad: Tensor) -> list[Tensor | None]:
    """Return the gradients of `reference(*inputs)` with their graph, for a backward pass under `create_graph=True`."""
    # New aliases keep the derivatives partial where one input was computed from another, or is passed twice.
    aliases = [None if x is None else x.view_as(x) for x in inputs]
    differentiable = [x for x in aliases if x is not None and x.requires_grad]
    gradients = iter(torch.autograd.grad(reference(*aliases), differentiable, grad, create_graph=True))
    return [next(gradients) if x is not None and x.requires_grad else None for x in aliases]
