"""The public optimizer. Its reference and its PyTorch backend are `torch.optim.Adam` and `torch.lerp`."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..conv.filters import enable_filter_cache, mark_filter_current
from ..dispatch import select_backend
from . import ops


class FusedAdam(torch.optim.Adam):
    """Adam with coupled weight decay, for one group of parameters on one device. It works with `torch.GradScaler`.

    On the Triton backend, one launch updates the parameters, the EMA that `step` is given, and the filters that
    `fused_conv2d` would otherwise convert from these parameters at every call. With `betas[0] == 0` it neither reads
    nor writes `exp_avg`. A filter becomes stale if other code changes its parameter through `.data`, or between the
    replays of a CUDA graph.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        backend: str = "auto",
    ) -> None:
        parameters, self.backend = list(params), backend
        if not all(isinstance(parameter, Tensor) for parameter in parameters):
            raise TypeError("FusedAdam: params must be tensors; create one optimizer for each parameter group")
        # The meta device, on which FLOPs are counted, has no fused kernel.
        super().__init__(parameters, lr, betas, eps, weight_decay, fused=not any(p.is_meta for p in parameters))
        for parameter in parameters:
            step = torch.zeros((), dtype=torch.float32, device="cpu" if parameter.is_meta else parameter.device)
            self.state[parameter] = {"step": step} | {
                key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")
            }
            enable_filter_cache(parameter)

    @torch.no_grad()
    def step(self, *, ema: Sequence[tuple[Tensor, Tensor]] = (), ema_weight: float = 0.0) -> None:  # type: ignore[override]
        """Update the parameters. Then move each `(average, source)` in `ema` toward `source` by `ema_weight`.

        A source may be any tensor. The averages also move when a gradient overflow makes the scaler skip the update.
        """
        group = self.param_groups[0]
        parameters, averages, sources = group["params"], [pair[0] for pair in ema], [pair[1] for pair in ema]
        states = [self.state[parameter] for parameter in parameters]
        reason = self._get_unsupported_reason(ema)
        choice = select_backend(
            "FusedAdam", self.backend, parameters[0].device, parameters[0].dtype, unsupported_reason=reason
        )
        if choice.backend == "torch":
            super().step()
            if ema:
                torch._foreach_lerp_(averages, sources, ema_weight)
            return
        overflow, steps = getattr(self, "found_inf", None), [state["step"] for state in states]
        if overflow is None:
            torch._foreach_add_(steps, 1)
        else:
            overflow = overflow.reshape(())
            torch._foreach_add_(steps, (overflow == 0).float(), alpha=1)
        ops.adam_step(
            parameters,
            [parameter.grad for parameter in parameters],
            [state["exp_avg"] for state in states if group["betas"][0]],
            [state["exp_avg_sq"] for state in states],
            averages,
            sources,
            steps[0],
            getattr(self, "grad_scale", None),
            overflow,
            [float(value) for value in (group["lr"], *group["betas"], group["eps"], group["weight_decay"], ema_weight)],
        )
        for parameter in parameters:
            mark_filter_current(parameter)

    def _get_unsupported_reason(self, ema: Sequence[tuple[Tensor, Tensor]]) -> str:
        """The kernel pairs the elements of dense float32 tensors by address."""
        parameters = self.param_groups[0]["params"]
        pairs: list[Any] = [(other, p) for p in parameters for other in (p.grad, self.state[p]["exp_avg_sq"])]
        for other, tensor in [*pairs, *ema]:
            if other is None or not (
                other.dtype == tensor.dtype == torch.float32 and tensor.device == parameters[0].device
            ):
                return "the kernel needs a gradient for every parameter, and float32 tensors on one device"
            is_dense = tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
            if not is_dense or other.shape != tensor.shape or other.stride() != tensor.stride():
                return "the kernel needs dense tensors, and gradients and averages with their parameters' strides"
        return ""
