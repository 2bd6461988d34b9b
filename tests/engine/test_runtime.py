"""Device, precision and optimizer selection, with mocks for CUDA and apex."""

import sys
from types import SimpleNamespace

import pytest
import torch

from allaprima.engine.errors import UsageError
from allaprima.engine.runtime.device import Runtime, select_device, select_precision
from allaprima.engine.runtime.graphs import CudaGraphRunner
from allaprima.engine.settings import resolve_settings
from allaprima.engine.training import setup
from allaprima.engine.training.optimizers import AdamConfig, create_adam, get_adam_state, set_adam_state
from allaprima.kernels.self_check import SelfCheckResult

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


def mock_gpu(monkeypatch, capability, built_for=("sm_80", "sm_90")):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: built_for)


@pytest.mark.parametrize(("capability", "dtype"), [((7, 0), torch.float16), ((8, 0), torch.bfloat16)])
def test_gpu_precision_follows_compute_capability(monkeypatch, capability, dtype):
    mock_gpu(monkeypatch, capability)
    assert select_precision(GPU) == dtype


@pytest.mark.parametrize(("features", "dtype"), [({"avx2": True}, torch.float32), ({"amx_bf16": True}, torch.bfloat16)])
def test_cpu_precision_follows_instruction_set(monkeypatch, features, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    assert select_precision(CPU) == dtype


def test_v100_without_sm70_build_reports_install_command(monkeypatch):
    mock_gpu(monkeypatch, (7, 0))
    with pytest.raises(UsageError, match=r"pip install .*cu126"):
        select_device("cuda")
    mock_gpu(monkeypatch, (7, 0), ("sm_70",))
    assert select_device("cuda") == GPU


@pytest.mark.parametrize("name", ["auto", "cuda"])
def test_old_driver_is_rejected_with_required_version(monkeypatch, name):
    mock_gpu(monkeypatch, (8, 0))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    with pytest.raises(UsageError, match="driver 580 or newer"):
        select_device(name)
    assert select_device("cpu") == CPU


def test_disabled_cuda_graphs_call_function_every_time():
    graphs, calls = CudaGraphRunner(GPU, enabled=False), []
    for _ in range(3):
        graphs.set_inputs({"x": torch.ones(1)})
        graphs.run("update", lambda: calls.append(1))
    assert len(calls) == 3


def test_auto_compile_requires_long_run_and_compiler(monkeypatch):
    def compiles(**flags):
        return setup.create_runtime(resolve_settings(**flags), CPU).compiles

    monkeypatch.setenv("CXX", sys.executable)
    assert compiles(data="photos") and not compiles(data="photos", steps=2) and not compiles()
    monkeypatch.setenv("CXX", "absent-compiler")
    assert not compiles(data="photos")


def test_self_check_failures_are_reported(monkeypatch):
    results = [SelfCheckResult("adain", "failed", "differs"), SelfCheckResult("spade", "passed", "agrees")]
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(setup.kernels, "self_check", lambda *_, **__: results)
    (notice,) = setup.prepare_device(Runtime(GPU, torch.bfloat16), resolve_settings())
    assert notice.startswith("adain: failed (differs)") and "PyTorch" in notice


class MockFusedAdam(torch.optim.Optimizer):
    """apex's conventions: AdamW unless told otherwise, and the step counted per group."""

    def __init__(self, parameters, adam_w_mode=True, capturable=False, **options):
        assert capturable and not adam_w_mode
        super().__init__(parameters, options)

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        assert group["step"].dtype == torch.int32
        group["step"] += 1
        for parameter in group["params"]:
            grad, beta = parameter.grad + group["weight_decay"] * parameter, group["betas"][1]
            moment = self.state[parameter]["exp_avg_sq"].lerp_(grad**2, 1 - beta)
            parameter -= group["lr"] * grad / ((moment / (1 - beta ** int(group["step"]))).sqrt() + group["eps"])


def run_adam_steps(implementations, device):
    """Run one step with each implementation in turn, passing the checkpoint state between them."""
    parameter, stored = torch.nn.Parameter(torch.linspace(-1, 1, 7, device=device)), {}
    for step, implementation in enumerate(implementations):
        optimizer = create_adam(AdamConfig([parameter], 0.1, (0.0, 0.99), weight_decay=0.5), implementation)
        if stored:
            set_adam_state(optimizer, {parameter: "w"}, stored)
        parameter.grad = (parameter.detach() + step).sin()
        optimizer.step()
        stored = get_adam_state(optimizer, {parameter: "w"})
    return parameter, stored


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_apex_and_torch_exchange_checkpoints(monkeypatch, real):
    if real:
        pytest.importorskip("apex.optimizers")
    else:
        monkeypatch.setitem(sys.modules, "apex.optimizers", SimpleNamespace(FusedAdam=MockFusedAdam))
    device = GPU if real else CPU
    torch.testing.assert_close(run_adam_steps(["apex", "torch", "apex"], device), run_adam_steps(["torch"] * 3, device))


def test_missing_apex_raises_usage_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "apex.optimizers", None)
    with pytest.raises(UsageError, match="PyPI's apex is another project"):
        run_adam_steps(["apex"], CPU)
