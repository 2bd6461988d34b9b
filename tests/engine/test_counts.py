"""Performance regression tests that use counts. The steps run on fake tensors, which fail on any host read."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from allaprima.engine.runtime.device import Runtime
from bench.counts import count_call, count_step, simulate_gpu
from bench.steps import STEP_BUILDERS

BATCHES = {"bottleneck": 8, "cfft": 4}


@pytest.mark.parametrize(("model", "plain_gflop", "gflop"), [("bottleneck", 3650, 1650), ("cfft", 5816, 3900)])
def test_512_px_step_counts_are_within_bounds(model, plain_gflop, gflop):
    engine, plain = (count_step(model, 512, 1, BATCHES[model], contender) for contender in ("engine", "plain"))
    assert plain.flops / BATCHES[model] == pytest.approx(plain_gflop * 1e9, rel=0.005)
    assert engine.flops / BATCHES[model] <= gflop * 1e9
    assert engine.peak_bytes <= plain.peak_bytes / 4 and engine.peak_bytes <= 14.5e9
    assert engine.traffic_bytes <= plain.traffic_bytes / 3


@pytest.mark.parametrize(("model", "gigabytes"), [("bottleneck", 98), ("cfft", 90)])
def test_512_px_step_meets_traffic_targets(model, gigabytes):
    assert count_step(model, 512, 1, BATCHES[model], "engine").traffic_bytes <= gigabytes * 1e9


def test_munit_step_counts_are_within_bounds():
    counts = count_step("munit", 512, 1, 1)
    assert counts.flops <= 6550e9 and counts.traffic_bytes <= 22e9


def test_counter_counts_flops_and_rejects_host_reads():
    x = torch.ones(100, 100)
    counts = count_call(lambda: (x @ x).relu().T)
    assert (counts.flops, counts.peak_bytes, counts.traffic_bytes, counts.operator_calls) == (
        2 * 100**3,
        2 * x.nbytes,
        5 * x.nbytes,
        2,
    )
    with simulate_gpu(), pytest.raises(RuntimeError, match="_local_scalar_dense"):
        (x @ x).sum().item()


@pytest.mark.parametrize(("model", "size", "graphs"), [("bottleneck", 32, 0), ("cfft", 64, 24)])
def test_every_region_is_one_graph_and_compiles_once(monkeypatch, gpu_regions, model, size, graphs):
    """The engine compiles with `fullgraph`, under which a graph break is an error."""
    counter, compile = CompileCounter(), torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=counter, **options))
    torch.compiler.reset()
    step = STEP_BUILDERS[model](size, 1 / 16, 2, Runtime(torch.device("cpu"), torch.float32, compiles=True), {})[
        "engine"
    ]
    step()
    first = counter.frame_count
    step()
    assert first == counter.frame_count <= graphs and bool(first) == bool(graphs)
