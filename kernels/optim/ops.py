"""The registered operator of the Triton backend. It passes its tensors to the kernel as a table of addresses."""

import math
from functools import lru_cache

import torch
from torch import Tensor

from ..conv.filters import get_cached_filter
from ..launch import cdiv, launch_kernel

BLOCK_SIZE = 512
FLAT_TAP_COUNT = 8  # blocks per program for a tensor without a filter


@torch.library.custom_op("allaprima::adam_step", mutates_args=("parameters", "exp_avgs", "exp_avg_sqs", "averages"))
def adam_step(
    parameters: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    averages: list[Tensor],
    sources: list[Tensor],
    step: Tensor,
    grad_scale: Tensor | None,
    overflow: Tensor | None,
    hyperparameters: list[float],
) -> None:
    from .kernels import adam_kernel

    average_by_source = {
        source.data_ptr(): (source, average) for source, average in zip(sources, averages, strict=True)
    }
    rows = []
    for index, parameter in enumerate(parameters):
        average = average_by_source.pop(parameter.data_ptr(), (None, None))[1]
        state = grads[index], exp_avgs[index] if exp_avgs else None, exp_avg_sqs[index]
        rows.append(_describe_tensor(parameter, *state, average))
    rows += [_describe_tensor(source, None, None, None, average) for source, average in average_by_source.values()]
    programs = _map_programs(tuple(row[-1] for row in rows), step.device)
    lr, beta1, beta2, eps, weight_decay, ema_weight = hyperparameters
    log_betas = (math.log(beta) if beta else -1e30 for beta in (beta1, beta2))
    launch_kernel(
        adam_kernel,
        (len(programs),),
        *(_upload_table(tuple(rows), step.device), programs, step, grad_scale, overflow),
        *(lr, 1 - beta1, 1 - beta2, *log_betas, eps, weight_decay, ema_weight),
        HAS_MOMENTUM=bool(exp_avgs),
        BLOCK=BLOCK_SIZE,
    )


def _describe_tensor(parameter: Tensor, grad: Tensor | None, *others: Tensor | None) -> tuple[int, ...]:
    """Return the kernel's row: six addresses, the shape `(rows, taps, columns)`, the filter's format, and programs."""
    cached = None if grad is None else get_cached_filter(parameter)
    if cached is None:
        shape = cdiv(parameter.numel(), FLAT_TAP_COUNT * BLOCK_SIZE), FLAT_TAP_COUNT, BLOCK_SIZE
        filter_, filter_format = None, (0, 0, 0, 0)
    else:
        shape, filter_ = (len(parameter), parameter.shape[-1] ** 2, parameter.shape[1]), cached.filter
        filter_format = (
            parameter.shape[-1],
            filter_.shape[-1],
            int(cached.flipped),
            int(filter_.dtype == torch.bfloat16),
        )
    addresses = (0 if tensor is None else tensor.data_ptr() for tensor in (parameter, grad, *others, filter_))
    return *addresses, parameter.numel(), *shape, *filter_format, cdiv(shape[0] * shape[2], BLOCK_SIZE)


@lru_cache(maxsize=32)
def _upload_table(rows: tuple[tuple[int, ...], ...], device: torch.device) -> Tensor:
    """Under CUDA graphs the gradients keep their addresses, so each table is uploaded once."""
    return torch.tensor(rows, dtype=torch.int64, pin_memory=device.type == "cuda").to(device, non_blocking=True)


@lru_cache(maxsize=32)
def _map_programs(program_counts: tuple[int, ...], device: torch.device) -> Tensor:
    """Return each program's table row and its block index within that row."""
    pairs = [(row, block) for row, count in enumerate(program_counts) for block in range(count)]
    return torch.tensor(pairs, dtype=torch.int32, device=device)
