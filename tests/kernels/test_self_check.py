"""The self-check launches every kernel, and disables an operator whose kernels are wrong."""

import os
import subprocess
import sys
from functools import partial
from importlib import import_module

import pytest
import torch
import triton
from triton.runtime.jit import KernelInterface

from allaprima.kernels import __main__ as command
from allaprima.kernels import dispatch, self_check
from allaprima.kernels.attention import kernels as attention_kernels
from allaprima.kernels.contextual.reference import normalize_features
from allaprima.kernels.self_check import CASES, SelfCheckResult
from tests.kernels.helpers import DEVICE, ROOT, randn


@pytest.fixture(autouse=True)
def reset_disabled_kernels():
    yield
    dispatch.disabled_kernels.clear()


def list_package_kernels():
    """Return the Triton functions that no other Triton function calls."""
    paths = sorted((ROOT / "kernels").rglob("*kernels.py"))
    modules = [import_module(".".join(["allaprima", *x.relative_to(ROOT).with_suffix("").parts])) for x in paths]
    functions = {x.fn for module in modules for x in vars(module).values() if isinstance(x, KernelInterface)}
    called = {
        f.__globals__[name]
        for f in functions
        for name in f.__code__.co_names
        if isinstance(f.__globals__.get(name), KernelInterface)
    }
    assert len(functions) == sum(x.read_text().count("@triton.jit") for x in (ROOT / "kernels").rglob("*.py"))
    return functions - {x.fn for x in called}


def test_self_check_passes_and_launches_every_kernel(monkeypatch):
    launched, bind_grid, state = set(), KernelInterface.__getitem__, torch.get_rng_state()
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda x, grid: launched.add(x.fn) or bind_grid(x, grid))
    with torch.no_grad():
        results = self_check(DEVICE, dtypes=[torch.bfloat16 if DEVICE == "cuda" else torch.float16])
    assert {result.status for result in results} == {"passed"}, results
    assert launched == list_package_kernels()
    assert torch.equal(state, torch.get_rng_state()) and not dispatch.disabled_kernels


@pytest.mark.parametrize(
    ("module", "name", "get_output", "operator"),
    [
        ("conv.row_kernels", "row_conv_kernel", lambda *_, Out, **__: Out.y, "fused_conv2d"),
        ("conv.gemm_kernels", "gemm_conv_kernel", lambda *_, Out, **__: Out.y, "fused_conv2d"),
        ("conv.row_kernels", "row_weight_gradient_kernel", lambda *args, **_: args[2], "fused_conv2d"),
        ("conv.pass_kernels", "tangent_kernel", lambda *args, **_: args[3], "fused_conv2d"),
        ("optim.kernels", "adam_kernel", None, "FusedAdam"),
    ],
)
def test_planted_fault_disables_the_operator(monkeypatch, module, name, get_output, operator):
    """The fault scales the kernel's output by 0.9, or skips a kernel that has no output argument."""
    module = import_module(f"allaprima.kernels.{module}")
    kernel = getattr(module, name)

    def launch(grid, *args, **kwargs):
        if get_output is not None:
            kernel[grid](*args, **kwargs)
            get_output(*args, **kwargs).mul_(0.9)

    monkeypatch.setattr(
        module, name, type("FaultyKernel", (), {"__getitem__": lambda _, grid: partial(launch, grid)})()
    )
    monkeypatch.setattr(import_module(self_check.__module__), "precompile", lambda *_: None)
    (result,) = self_check(DEVICE, dtypes=[torch.float16], operators=[operator])
    assert result.failed and "has an error of" in result.detail
    assert list(dispatch.disabled_kernels) == [(operator, str(randn(1).device))]


@pytest.mark.slow
def test_self_check_passes_in_every_dtype():
    assert {result.status for result in self_check(DEVICE, dtypes=dispatch.TRITON_DTYPES)} == {"passed"}


@pytest.mark.parametrize(
    ("statuses", "gpu_count", "expected"),
    [(["passed", "skipped"], 1, 0), (["passed", "failed"], 0, 1), (["skipped"] * 2, 1, 1), (["skipped"] * 2, 0, 0)],
)
def test_command_exit_status(statuses, gpu_count, expected, monkeypatch, capsys):
    monkeypatch.setattr(command, "self_check", lambda _: [SelfCheckResult("adain", status, "") for status in statuses])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    assert command.main(["--device", "cpu"]) == expected
    assert ("No kernel was checked" in capsys.readouterr().out) == ("passed" not in statuses)


@pytest.mark.parametrize("dtype", dispatch.TRITON_DTYPES)
def test_contextual_self_check_inputs_have_no_near_ties(dtype):
    """The gradient is discontinuous where two matches tie, which would fail a correct kernel."""
    for case in CASES["contextual_loss"]:
        u, v = normalize_features(*case.make_inputs(torch.device("cpu"), dtype), case.options["variant"])
        cosines = u @ v.mT
        first, second = cosines.topk(2).values.unbind(2)
        assert (first - second).min() > 1e-3
        if case.options["variant"] == "mechrez":
            logits = (cosines - first[..., None]) / (case.options["bandwidth"] * (1 - first[..., None]))
            assert -logits.log_softmax(2).topk(2, 1).values.diff(dim=1).max() > 1e-3


def scale_key_gradient(backward, *args):
    backward(*args)
    args[6][1].mul_(1.01)


def raise_compiler_error(*args):
    raise triton.TritonError("at 3:4\nptxas fatal")


@pytest.mark.parametrize(
    ("name", "replacement", "message"),
    [
        ("launch_forward", lambda q, k, v, out, *rest: out.fill_(torch.nan), "the output has an error of nan"),
        (
            "launch_backward",
            partial(scale_key_gradient, attention_kernels.launch_backward),
            "the gradient of k has an error",
        ),
        ("launch_forward", raise_compiler_error, "ptxas fatal"),
    ],
)
def test_faulty_kernel_is_reported_and_disabled(name, replacement, message, monkeypatch):
    monkeypatch.setattr(attention_kernels, name, replacement)
    (result,) = self_check(DEVICE, operators=["window_attention"])
    assert result.failed and message in str(result) and "using the PyTorch formula" in str(result)
    assert list(dispatch.disabled_kernels) == [("window_attention", str(randn(1).device))]


@pytest.mark.gpu
def test_two_processes_share_a_cold_cache(tmp_path):
    script = "import torch, allaprima.kernels as k; r = k.self_check('cuda', dtypes=[torch.half]); "
    script += "assert {x.status for x in r} == {'passed'}, r"
    env = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    processes = [subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, env=env) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
