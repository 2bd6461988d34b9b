"""The bucketed all-reduce, with a collective that doubles its tensor as two equal ranks would."""

import pytest
import torch

from allaprima.engine.runtime.distributed import DistributedContext
from allaprima.engine.runtime.graphs import CudaGraphRunner
from allaprima.engine.training import gradients


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_bucket_is_reduced_after_its_gradients_are_complete(monkeypatch, device):
    monkeypatch.setattr(gradients, "BUCKET_BYTES", 1)
    monkeypatch.setattr(gradients.dist, "all_reduce", lambda tensor: tensor.mul_(2))
    size = (
        2048 if device == "cuda" else 8
    )  # the GPU is still in the backward pass when the host enqueues the collectives
    weights = [(torch.randn(size, size, device=device) / size**0.5).requires_grad_() for _ in range(6)]
    accumulator, graphs = (
        gradients.DistributedGradientAccumulator(weights, DistributedContext()),
        CudaGraphRunner(torch.device(device)),
    )

    def compute_loss(x):
        for weight in weights[:-1]:  # the last weight is unused
            x = (x @ weight).tanh()
        return x.square().sum()

    def accumulate(inputs):
        return accumulator.accumulate(compute_loss(inputs[1]), accumulator.accumulate(compute_loss(inputs[0]), None))

    for _ in range(4):  # eager, captured, and replayed twice
        inputs, terms = graphs.set_inputs(torch.randn(2, size, size, device=device)), torch.ones(1, device=device)
        totals = graphs.run("update", lambda inputs=inputs: accumulate(inputs))
        accumulator.all_reduce(terms)
        expected = torch.autograd.grad(2 * sum(map(compute_loss, inputs)), weights, materialize_grads=True)
        torch.testing.assert_close((*totals, terms), (*expected, 2 * torch.ones_like(terms)), rtol=1e-3, atol=1e-2)
