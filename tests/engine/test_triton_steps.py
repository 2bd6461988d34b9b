"""A whole iteration through the Triton kernels equals the textbook iteration, both in float32."""

import pytest
import torch

from allaprima.engine.runtime.device import Runtime
from allaprima.kernels import dispatch
from allaprima.kernels.conv import plans
from bench import steps
from bench.baselines.config import BaselineConfig
from tests.kernels.helpers import DEVICE


def list_single_plan(candidates, x, mac_count):
    """VGG's wide layers, which would take the interpreter minutes, run PyTorch's convolution between Triton passes."""
    return [candidates[0]._replace(stage_count=2) if mac_count < 2**23 else None]


def get_second_moments(trainer):
    optimizers = trainer.optimizers.values() if isinstance(trainer.optimizers, dict) else trainer.optimizers
    return [state["exp_avg_sq"] for optimizer in optimizers for state in optimizer.state.values()]


@pytest.mark.parametrize("device", [pytest.param(DEVICE, marks=[pytest.mark.gpu] * (DEVICE == "cuda"))])
@pytest.mark.parametrize(
    ("model", "size"),
    [("bottleneck", 32), pytest.param("cfft", 64, marks=pytest.mark.slow)],
)
def test_triton_iteration_equals_the_textbook(monkeypatch, large_map_paths, model, size, device):
    monkeypatch.setattr(dispatch, "get_triton_unsupported_reason", lambda *_: "")
    monkeypatch.setattr(plans, "add_library_plan", list_single_plan)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(steps, "_create_step", lambda trainer, batch, _: (trainer, batch))
    runtime = Runtime(torch.device(device))
    (engine, batch), (baseline, _) = steps.STEP_BUILDERS[model](
        size, 1 / 16, 1, runtime, {"plain": BaselineConfig()}
    ).values()

    actual, expected = engine.step(batch, 1), baseline.step(batch, 1)
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-3)
    # Adam's first step is a sign, so the gradients are compared through the second moments. Their order differs, and
    # the textbook has biases that a norm cancels, so the largest magnitudes are compared.
    actual, expected = (
        torch.cat([x.flatten() for x in get_second_moments(each)]).sqrt() for each in (engine, baseline)
    )
    actual, expected = (x.topk(len(actual) // 2).values for x in (actual, expected))
    assert (actual - expected).norm() <= 1e-2 * expected.norm()
