"""The lower bounds from machine code. Triton compiles in another process, because the tests enable its interpreter."""

import json

import pytest

from tests.kernels.helpers import run_python

KERNEL_SOURCE = """
import torch, triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from allaprima.kernels.specialization import activate_offline_driver
from bench.machine_code import count_instructions
from bench.trip_counts import count_trips

@triton.jit(do_not_specialize=["count"])
def kernel(X, count):
    index, total = tl.arange(0, 128), tl.zeros([128], tl.float32)
    for row in range(tl.program_id(0), count, 2):
        total += tl.load(X + row * 128 + index)
    if tl.program_id(0) == 1:
        for row in range(count):
            total *= tl.load(X + row * 128 + index)
    tl.store(X + index, total)

activate_offline_driver(GPUTarget("cuda", 90, 32))
compiled = kernel.run(torch.empty(1), 0, grid=None, warmup=True)
loops = count_trips(compiled.asm["ttir"], (3,), {"count": 10}).values()
assert [(loop.trip_count, loop.byte_count) for loop in loops] == [(5 + 5 + 4, 512), (10, 512)]
first, second = (count_instructions(compiled, (3,), {"count": count})[0] for count in (1000, 2000))
assert 2 <= (second - first) / (4 * 2500) <= 12  # per warp and trip: a load, its arithmetic and the loop's overhead
"""


def test_every_loop_counts_its_trips(tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL_SOURCE)
    run_python(tmp_path / "kernel.py", env={"PYTHONPATH": "."})


def test_routes_command_bounds_each_route_above_its_floor():
    output = run_python("-m", "bench.routes", 32, 32, 512, env={"CUDA_VISIBLE_DEVICES": ""})
    rows = [line.rpartition("))")[2].split() for line in output.splitlines() if "name='row'" in line]
    assert len(rows) == 3  # the forward pass and both gradients
    for bound, floor, _, spilled_bytes, _ in rows:
        assert float(floor) <= float(bound) <= 1.25 * float(floor) and float(spilled_bytes) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "architecture", "limits"),
    [
        ("bottleneck", 90, {"bound_ms": 41, "launch_count": 3600, "compilation_count": 120}),
        ("bottleneck", 80, {"bound_ms": 81.5, "launch_count": 3700, "compilation_count": 120}),
        ("cfft", 90, {"bound_ms": 45, "launch_count": 3000, "compilation_count": 180}),
    ],
)
def test_step_stays_within_its_bounds(model, architecture, limits):
    totals = json.loads(run_python("-m", "bench.bounds", "--models", model, "--architectures", architecture))
    assert totals["floor_ms"] <= totals["bound_ms"]
    assert {name: totals[name] for name, limit in limits.items() if totals[name] > limit} == {}
