"""Sums an update's gradients over micro-batches and ranks."""

from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from allaprima.engine.runtime.distributed import DistributedContext

BUCKET_BYTES = 2**25


def match_strides(gradient: Tensor, parameter: Tensor) -> Tensor:
    """Return `gradient` with the strides of `parameter`, which fused Adam requires and autograd does not guarantee."""
    strides = zip(parameter.shape, gradient.stride(), parameter.stride(), strict=True)
    if all(size == 1 or actual == expected for size, actual, expected in strides):
        return gradient.as_strided(parameter.shape, parameter.stride())
    return torch.empty_like(parameter).copy_(gradient)


class GradientAccumulator:
    """Computes the gradients of `parameters` in one process."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters

    def accumulate(self, loss: Tensor, totals: list[Tensor] | None) -> list[Tensor]:
        """Return the gradients of `loss`, added in place to the `totals` of earlier micro-batches."""
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        if totals is None:
            return list(map(match_strides, gradients, self.parameters))
        torch._foreach_add_(totals, gradients)
        return totals

    def all_reduce(self, terms: Tensor) -> None:
        """Sum the accumulated gradients and `terms` over the ranks, in place."""


class Bucket:
    """The gradients of some parameters, as views of one buffer that is reduced by one collective."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters, sizes = parameters, [parameter.numel() for parameter in parameters]
        self.buffer = parameters[0].new_empty(sum(sizes))
        parts = zip(self.buffer.split(sizes), parameters, strict=True)
        self.views = [part.as_strided(parameter.shape, parameter.stride()) for part, parameter in parts]
        # An external event that is recorded during a capture is recorded again by every replay of the graph.
        self.ready_event = torch.cuda.Event(external=True) if self.buffer.is_cuda else None
        self.received: dict[int, Tensor] = {}

    def receive(self, index: int, accumulates: bool, gradient: Tensor) -> None:
        self.received[index] = gradient
        if len(self.received) == len(self.views):
            gradients = [match_strides(self.received[index], view) for index, view in enumerate(self.views)]
            (torch._foreach_add_ if accumulates else torch._foreach_copy_)(self.views, gradients)
            if self.ready_event is not None:
                self.ready_event.record()


class DistributedGradientAccumulator(GradientAccumulator):
    """On a GPU, each bucket's all-reduce runs while the backward pass continues.

    The host enqueues or replays the whole backward pass first, and then the collectives on another stream, each behind
    its bucket's event. So no collective is captured in a CUDA graph, and none starts unless every rank reaches it.
    """

    def __init__(self, parameters: Sequence[Tensor], context: DistributedContext) -> None:
        super().__init__(parameters)
        groups: list[list[Tensor]] = [[]]
        for parameter in reversed(parameters):  # approximately the order in which gradients become ready
            if sum(each.nbytes for each in groups[-1]) >= BUCKET_BYTES:
                groups.append([])
            groups[-1].append(parameter)
        self.context, self.buckets = context, [Bucket(group) for group in groups]
        self.stream = torch.cuda.Stream(parameters[0].device, priority=-1) if parameters[0].is_cuda else None

    def accumulate(self, loss: Tensor, totals: list[Tensor] | None) -> list[Tensor]:
        receivers = [
            (bucket, index, partial(bucket.receive, index, totals is not None))
            for bucket in self.buckets
            for index in range(len(bucket.views))
        ]
        with ExitStack() as stack:
            for bucket, index, receive in receivers:
                stack.callback(bucket.received.clear)
                stack.callback(bucket.parameters[index].register_hook(receive).remove)
            gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
            for (bucket, index, receive), gradient in zip(receivers, reversed(gradients), strict=True):
                if index not in bucket.received:  # the loss does not depend on this parameter
                    receive(gradient)
        return [bucket.views[index] for bucket, index, _ in reversed(receivers)]

    def all_reduce(self, terms: Tensor) -> None:
        self.context.barrier()  # a failed rank would never join the collectives
        for bucket in self.buckets:
            with nullcontext() if self.stream is None else torch.cuda.stream(self.stream):
                if bucket.ready_event is not None:
                    bucket.ready_event.wait()
                dist.all_reduce(bucket.buffer)
        if self.stream is not None:
            torch.cuda.current_stream().wait_stream(self.stream)
        dist.all_reduce(terms)
