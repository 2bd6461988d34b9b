"""The public optimizer. Its reference and its PyTorch backend are `torch.optim.Adam` and `torch.lerp`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from ..dispatch import BackendChoice, register_selector, select_backend
from ..self_check import SelfCheckCase, register_cases
from . import ops

TORCH_ONLY_OPTIONS = ("amsgrad", "maximize", "decoupled_weight_decay", "capturable", "differentiable")

type Group = dict[str, Any]


class AdamTensors(NamedTuple):
    """The parameters that one step updates, with their gradients and state, in the order that `adam` takes them."""

    parameters: list[Tensor]
    grads: list[Tensor]
    exp_avgs: list[Tensor]
    exp_avg_sqs: list[Tensor]
    max_exp_avg_sqs: list[Tensor]
    steps: list[Tensor]


class FusedAdam(torch.optim.Adam):
    """`torch.optim.Adam`, whose `step` can also update an EMA. The arguments other than `backend` are the same.

    On the Triton backend, one launch for each parameter group updates its parameters and their averages. `foreach` and
    `fused` have no effect. Under `torch.GradScaler`, neither backend reads the overflow flag on the host for dense,
    real parameters.
    """

    _step_supports_amp_scaling = True  # `GradScaler` then sets `grad_scale` and `found_inf`, and always calls `step`

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[Group] | Iterable[tuple[str, Tensor]],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        backend: str = "auto",
        **options: Any,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, **options)
        self.backend = backend

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"backend": self.backend}

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        ema: Iterable[tuple[Tensor, Tensor]] = (),
        ema_weight: float = 0.0,
    ) -> Any:
        """Update the parameters. Then move each `(average, source)` in `ema` toward `source` by `ema_weight`.

        A source may be any tensor. The averages also move when a gradient overflow makes the scaler skip the update.
        Returns the result of `closure`.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        # Every group selects its backend first, so that an error leaves all parameters unchanged.
        groups = [(group, [p for p in group["params"] if p.grad is not None]) for group in self.param_groups]
        updates = [(group, used, _select_backend(group, used, self.backend).backend) for group, used in groups if used]
        scaling = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        pairs = list(ema)
        with torch.set_grad_enabled(self.defaults["differentiable"]):
            for group, parameters, backend in updates:
                if backend == "torch":
                    _update_with_torch(group, self._collect_tensors(group, parameters), *scaling)
                    continue
                averages, pairs = _split_averages(parameters, pairs)
                parameters = [*averages, *(p for p in parameters if p not in averages)]
                tensors = self._collect_tensors(group, parameters)
                _update_with_triton(group, tensors, list(averages.values()), ema_weight, *scaling)
        if pairs:
            with torch.no_grad():
                torch._foreach_lerp_([pair[0] for pair in pairs], [pair[1] for pair in pairs], ema_weight)
        return loss

    def _collect_tensors(self, group: Group, parameters: list[Tensor]) -> AdamTensors:
        """Allocate missing state, and give loaded state and gradients their parameter's dtype and strides."""
        tensors = AdamTensors(parameters, [], [], [], [], [])
        moments = {"exp_avg": tensors.exp_avgs, "exp_avg_sq": tensors.exp_avg_sqs}
        moments |= {"max_exp_avg_sq": tensors.max_exp_avg_sqs} if group["amsgrad"] else {}
        for parameter in parameters:
            assert parameter.grad is not None
            state = self.state[parameter]
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=_get_step_device(parameter))
                state |= {key: torch.zeros_like(parameter) for key in moments}
            if state["step"].device != parameter.device or state["step"].dtype != torch.float32:
                state["step"] = state["step"].to(_get_step_device(parameter), torch.float32)
            tensors.steps.append(state["step"])
            tensors.grads.append(_match_layout(parameter.grad, parameter))
            for key, column in moments.items():
                state[key] = _match_layout(state[key], parameter)
                column.append(state[key])
        return tensors


def _get_step_device(parameter: Tensor) -> torch.device:
    """The meta device has no fused kernel, and the other implementations read the step count on the host."""
    return torch.device("cpu") if parameter.is_meta else parameter.device


def _is_dense(x: Tensor) -> bool:
    return x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)


def _match_layout(x: Tensor, parameter: Tensor) -> Tensor:
    """Fused kernels pair elements by address."""
    is_matching = x.dtype == parameter.dtype and (x.stride() == parameter.stride() or not _is_dense(parameter))
    return x if is_matching else torch.empty_like(parameter).copy_(x)


def _select_backend(group: Group, parameters: Sequence[Tensor], backend: str) -> BackendChoice:
    if any(p.grad is not None and p.grad.is_sparse for p in parameters):
        raise RuntimeError("FusedAdam: gradients must be dense; torch.optim.SparseAdam supports sparse ones")
    device, reason = parameters[0].device, ""
    if options := [name for name in TORCH_ONLY_OPTIONS if group[name]]:
        reason = f"the kernel does not support {options[0]}=True"
    elif any(isinstance(value, Tensor) for value in (group["lr"], *group["betas"])):
        reason = "the kernel requires numbers for lr and betas, not tensors"
    elif not all(_is_kernel_operand(p) and p.device == device for p in parameters):
        reason = "the kernel requires dense float32 parameters on one device"
    return select_backend("FusedAdam", backend, device, torch.float32, unsupported_reason=reason)


def _is_kernel_operand(x: Tensor) -> bool:
    """A tensor subclass such as `DTensor` has no storage at its `data_ptr`."""
    return x.dtype == torch.float32 and not hasattr(x, "__tensor_flatten__") and _is_dense(x)


def _split_averages(
    parameters: list[Tensor], pairs: list[tuple[Tensor, Tensor]]
) -> tuple[dict[Tensor, Tensor], list[tuple[Tensor, Tensor]]]:
    """Return the average that the kernel can update with each parameter that has one, and the remaining pairs."""
    candidates, averages, remaining = set(parameters), {}, []
    for average, source in pairs:
        has_same_layout = (average.shape, average.stride()) == (source.shape, source.stride())
        if source in candidates and has_same_layout and average.device == source.device and _is_kernel_operand(average):
            candidates.remove(source)
            averages[source] = average
        else:
            remaining.append((average, source))
    return averages, remaining


def _update_with_triton(
    group: Group, tensors: AdamTensors, averages: list[Tensor], ema_weight: float,
    grad_scale: Tensor | None, overflow: Tensor | None,
) -> None:  # fmt: skip
    device = tensors.parameters[0].device
    grad_scale, overflow = (None if x is None else x.to(device).reshape(()) for x in (grad_scale, overflow))
    if overflow is None:
        torch._foreach_add_(tensors.steps, 1)
    else:
        torch._foreach_add_(tensors.steps, (overflow == 0).float(), alpha=1)
    state = tensors.parameters, tensors.grads, tensors.exp_avgs, tensors.exp_avg_sqs, tensors.steps
    values = group["lr"], *group["betas"], group["eps"], group["weight_decay"], ema_weight
    ops.adam_step(*state, averages, grad_scale, overflow, *map(float, values))


def _update_with_torch(group: Group, tensors: AdamTensors, grad_scale: Tensor | None, overflow: Tensor | None) -> None:
    options = {name: group[name] for name in ("lr", "eps", "weight_decay", *TORCH_ONLY_OPTIONS)}
    options |= dict(zip(("beta1", "beta2"), group["betas"], strict=True))
    is_fused = not group["differentiable"] and all(
        p.device.type in ("cpu", "cuda") and p.is_floating_point() and _is_dense(p) for p in tensors.parameters
    )
    if is_fused:
        adam(*tensors, fused=True, grad_scale=grad_scale, found_inf=overflow, **options)
        # The fused kernel does not report its writes to autograd.
        torch.autograd.graph.increment_version(tensors.parameters)
    elif overflow is None or not overflow:
        if grad_scale is not None:
            for grad in tensors.grads:
                grad /= grad_scale.to(grad.device)
        adam(*tensors, foreach=False, has_complex=any(p.is_complex() for p in tensors.parameters), **options)


def _select_self_check_backend(parameter: Tensor, backend: str) -> BackendChoice:
    return _select_backend(FusedAdam([parameter]).defaults, [parameter], backend)


@register_selector(_select_self_check_backend)
def _run_self_check_steps(
    parameter: Tensor, grads: Tensor, average: Tensor, beta1: float, is_scaled: bool, backend: str
) -> list[Tensor]:
    """Return the parameter, its average and its moments after a step with each row of `grads`."""
    parameter, average = parameter.clone(), average.clone()
    optimizer: Any = FusedAdam([parameter], 0.1, (beta1, 0.99), weight_decay=0.1, backend=backend)
    for index, grad in enumerate(grads):
        parameter.grad = grad.clone()
        if is_scaled:  # the second step overflows
            optimizer.grad_scale, optimizer.found_inf = (
                torch.full((), value, dtype=torch.float32, device=grad.device) for value in (2, index == 1)
            )
        optimizer.step(ema=[(average, parameter)], ema_weight=0.25)
    return [parameter, average, optimizer.state[parameter]["exp_avg"], optimizer.state[parameter]["exp_avg_sq"]]


for _options in ({"beta1": 0.0, "is_scaled": False}, {"beta1": 0.5, "is_scaled": True}):
    _shapes = {"parameter": (2500,), "grads": (3, 2500), "average": (2500,)}
    register_cases(
        SelfCheckCase(
            _run_self_check_steps, _shapes, _options, operator="FusedAdam", dtype=torch.float32, is_differentiable=False
        )
    )
