"""A whole iteration through the Triton kernels has the textbook iteration's losses and gradients."""

from collections import defaultdict

import pytest
import torch

from allaprima.engine.runtime.device import Runtime
from allaprima.kernels import autotune, dispatch
from allaprima.models.stargan.official import convert_official_weights
from bench import steps
from bench.baselines.config import BaselineConfig
from tests.kernels.helpers import DEVICE


def run_iteration(trainer, batch):
    """Return the loss terms, and each update's gradients by the update's index and the engine's parameter name."""
    names, history = {parameter: name for name, parameter in trainer.networks.named_parameters()}, defaultdict(list)

    def record_gradients(optimizer, *_):
        for parameter in optimizer.param_groups[0]["params"]:
            history[names[parameter]].append(
                torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()
            )

    for optimizer in trainer.optimizers.values() if isinstance(trainer.optimizers, dict) else trainer.optimizers:
        optimizer.register_step_pre_hook(record_gradients)
    terms, gradients = trainer.step(batch, 1), {}
    for index in (0, -1):  # a network has at most two updates in an iteration
        update = {name: values[index] for name, values in history.items()}
        if "mapping_network" in trainer.networks:
            update = convert_official_weights({
                network: {name.partition(".")[2]: x for name, x in update.items() if name.startswith(f"{network}.")}
                for network in trainer.networks
            })  # fmt: skip
        gradients |= {(index, name): gradient for name, gradient in update.items()}
    return terms, gradients


def assert_gradients_match(actual, expected, rtol, errors=None):
    """Each gradient may also have 3× its rounding error in `errors`. A gradient that a norm cancels is only noise."""
    assert actual.keys() == expected.keys()
    noise = 1e-5 * torch.stack([gradient.norm() for gradient in expected.values()]).median()
    failures = {
        key: float((actual[key] - gradient).norm() / gradient.norm())
        for key, gradient in expected.items()
        if not (actual[key] - gradient).norm() <= rtol * gradient.norm() + noise + (3 * errors[key] if errors else 0)
    }
    assert not failures


@pytest.fixture
def create_trainers(monkeypatch, large_map_paths):
    monkeypatch.setattr(dispatch, "get_triton_unsupported_reason", lambda *_: "")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(steps, "_create_step", lambda trainer, batch, _: (trainer, batch))
    return lambda model, size, *args: steps.STEP_BUILDERS[model](size, 1 / 16, 1, *args).values()


@pytest.mark.parametrize("device", [pytest.param(DEVICE, marks=[pytest.mark.gpu] * (DEVICE == "cuda"))])
@pytest.mark.parametrize(("model", "size"), [("bottleneck", 32), pytest.param("cfft", 64, marks=pytest.mark.slow)])
def test_float32_iteration_equals_the_textbook(monkeypatch, create_trainers, model, size, device):
    def select_config(name, key, candidates, run, device, is_small):
        """VGG's wide layers, which would take the interpreter minutes, run PyTorch's convolution."""
        return candidates[1] if name.startswith("conv") and len(candidates) > 1 and is_small else candidates[0]

    monkeypatch.setattr("allaprima.kernels.conv.routes.MIN_MACS", 2**23)
    monkeypatch.setattr(autotune, "select_config", select_config)
    trainers = create_trainers(model, size, Runtime(torch.device(device)), {"plain": BaselineConfig()})
    (actual_terms, actual), (expected_terms, expected) = (run_iteration(*trainer) for trainer in trainers)
    torch.testing.assert_close(actual_terms, expected_terms, rtol=2e-3, atol=2e-3)
    assert_gradients_match(actual, expected, 1e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("candidate_index", [0, 1])
@pytest.mark.parametrize(("model", "size"), [("bottleneck", 32), ("cfft", 64)])
def test_bfloat16_gradients_are_as_accurate_as_the_textbook(create_trainers, model, size, candidate_index):
    baselines = {"float32": BaselineConfig(), "bfloat16": BaselineConfig(autocast=torch.bfloat16)}
    trainers = create_trainers(model, size, Runtime(torch.device(DEVICE), torch.bfloat16), baselines)
    with autotune.force_candidate(candidate_index):
        actual, expected, rounded = (run_iteration(*trainer)[1] for trainer in trainers)
    assert_gradients_match(actual, expected, 5e-2, {key: (rounded[key] - x).norm() for key, x in expected.items()})
