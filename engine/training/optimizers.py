"""The project's fused Adam or apex's, with one checkpoint format for both."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from allaprima.engine.errors import UsageError
from allaprima.kernels import FusedAdam


class AdamConfig(NamedTuple):
    parameters: Sequence[nn.Parameter]
    lr: float
    betas: tuple[float, float]
    weight_decay: float = 0.0  # coupled, unlike AdamW's
    eps: float = 1e-8


def create_adam(config: AdamConfig, implementation: str) -> torch.optim.Optimizer:
    """Return an optimizer with its state allocated, so that `get_adam_state` works before the first step."""
    options: dict[str, Any] = config._asdict()
    parameters = options.pop("parameters")
    optimizer = (
        FusedAdam(parameters, **options) if implementation == "torch" else _create_apex_adam(parameters, options)
    )
    for parameter in parameters:
        # Fused kernels pair elements by address, so the moments must have their parameter's memory format.
        optimizer.state[parameter] = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
        if implementation == "torch":
            device = "cpu" if parameter.is_meta else parameter.device
            optimizer.state[parameter]["step"] = torch.zeros((), dtype=torch.float32, device=device)
    if implementation != "torch":
        optimizer.param_groups[0]["step"] = torch.zeros(1, dtype=torch.int32, device=parameters[0].device)
    return optimizer


def set_learning_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    group = optimizer.param_groups[0]
    if isinstance(group["lr"], Tensor):  # apex keeps it on the device
        group["lr"].fill_(lr)
    else:
        group["lr"] = lr


@torch.no_grad()
def step_optimizer(
    optimizer: torch.optim.Optimizer, scaler: torch.GradScaler, ema: Sequence[tuple[Tensor, Tensor]], ema_weight: float
) -> None:
    """Step `optimizer`, and then move each `(average, source)` in `ema` toward `source` by `ema_weight`."""
    if isinstance(optimizer, FusedAdam):
        scaler.step(optimizer, ema=ema, ema_weight=ema_weight)
        return
    scaler.step(optimizer)
    if ema:
        torch._foreach_lerp_([average for average, _ in ema], [source for _, source in ema], ema_weight)


def _create_apex_adam(parameters: Sequence[nn.Parameter], options: dict[str, Any]) -> torch.optim.Optimizer:
    try:
        from apex.optimizers import FusedAdam as ApexAdam

        # With `capturable`, the overflow flag of fp16 and the step count stay on the device.
        return ApexAdam(parameters, adam_w_mode=False, capturable=True, **options)
    except (ImportError, RuntimeError) as error:
        raise UsageError(
            "optimizer = apex needs a GPU and NVIDIA's apex with its CUDA extensions, built from "
            f"github.com/NVIDIA/apex; PyPI's apex is another project ({error})"
        ) from None


def get_moments(optimizer: torch.optim.Optimizer, names: Mapping[Tensor, str]) -> dict[str, Tensor]:
    """Return the live moments by checkpoint key. With β₁ = 0, first moments do not affect later steps."""
    prefixes = {"exp_avg_sq": ""} | ({"exp_avg": "exp_avg."} if optimizer.param_groups[0]["betas"][0] else {})
    states = optimizer.state.items()
    return {prefix + names[parameter]: state[key] for parameter, state in states for key, prefix in prefixes.items()}


def get_step_counters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [state["step"] for state in (*optimizer.param_groups, *optimizer.state.values()) if "step" in state]


def get_adam_state(optimizer: torch.optim.Optimizer, names: Mapping[Tensor, str]) -> dict[str, Tensor]:
    return get_moments(optimizer, names) | {"step": torch.tensor(int(get_step_counters(optimizer)[0]))}


def set_adam_state(optimizer: torch.optim.Optimizer, names: Mapping[Tensor, str], state: Mapping[str, Tensor]) -> None:
    for key, moment in get_moments(optimizer, names).items():
        moment.copy_(state[key])
    for counter in get_step_counters(optimizer):
        counter.fill_(int(state["step"]))
