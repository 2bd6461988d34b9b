"""The registered operator of the Triton backend. It passes its tensors to the kernel as a table of addresses."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from ..launch import cdiv, launch_kernel

BLOCK_SIZE = 1024


# fmt: off
@torch.library.custom_op(
    "allaprima::adam_step", mutates_args=("parameters", "grads", "exp_avgs", "exp_avg_sqs", "averages")
)
def adam_step(
    parameters: list[Tensor], grads: list[Tensor], exp_avgs: list[Tensor], exp_avg_sqs: list[Tensor],
    steps: list[Tensor], averages: list[Tensor], grad_scale: Tensor | None, overflow: Tensor | None,
    lr: float, beta1: float, beta2: float, eps: float, weight_decay: float, ema_weight: float,
) -> None:
    # fmt: on
    """Update `parameters`, and the `averages` of the first `len(averages)` of them. `steps` include this step."""
    from .kernels import adam_kernel

    addresses = [[x.data_ptr() for x in tensors] for tensors in (parameters, grads, exp_avgs, exp_avg_sqs, steps)]
    addresses.append([x.data_ptr() for x in averages] + [0] * (len(parameters) - len(averages)))
    numels, device = tuple(x.numel() for x in parameters), parameters[0].device
    table, programs = _upload_table(tuple(zip(*addresses, numels, strict=True)), device), _map_programs(numels, device)
    log_betas = (math.log(beta) if beta else -1e30 for beta in (beta1, beta2))
    launch_kernel(
        adam_kernel,
        (len(programs),),
        *(table, programs, grad_scale, overflow),
        *(lr, 1 - beta1, 1 - beta2, *log_betas, eps, weight_decay, ema_weight),
        BLOCK=BLOCK_SIZE,
    )


@lru_cache(maxsize=32)
def _upload_table(rows: tuple[tuple[int, ...], ...], device: torch.device) -> Tensor:
    """Under CUDA graphs the gradients keep their addresses, so each table is uploaded once."""
    table = torch.tensor(rows, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    return table.to(device, non_blocking=True)


@lru_cache(maxsize=32)
def _map_programs(numels: tuple[int, ...], device: torch.device) -> Tensor:
    """Return each program's table row and its block index within that row."""
    pairs = [(row, block) for row, numel in enumerate(numels) for block in range(cdiv(numel, BLOCK_SIZE))]
    return torch.tensor(pairs, dtype=torch.int32, device=device)
