"""Backend selection, launch options and the self-check."""

import os
import subprocess
import sys
from functools import partial
from unittest.mock import MagicMock

import pytest
import torch
import triton
from torch.utils.flop_counter import FlopCounterMode

from allaprima import kernels
from allaprima.kernels import __main__ as command
from allaprima.kernels import dispatch, self_check, which_backend, window_attention
from allaprima.kernels.attention import kernels as attention_kernels
from allaprima.kernels.contextual.reference import normalize_features
from allaprima.kernels.launch import launch_kernel
from allaprima.kernels.self_check import CASES, SelfCheckResult
from tests.kernels.helpers import DEVICE, ROOT, randn, run_python

OPERATORS = {"adain", "instance_norm", "spade", "spade_modulation", "window_attention", "contextual_loss"}
OPERATORS |= {"group_norm", "biased_window_attention"}


@pytest.fixture(autouse=True)
def reset_disabled_kernels():
    yield
    dispatch.disabled_kernels.clear()


@pytest.fixture
def select_on_mock_gpu(monkeypatch):
    def select(capability, dtype, backend="auto", **options):
        monkeypatch.delenv("TRITON_INTERPRET", raising=False)
        monkeypatch.setattr(dispatch, "get_compute_capability", lambda device: capability)
        return dispatch.select_backend("adain", backend, torch.device("cuda:0"), dtype, **options).backend

    return select


@pytest.mark.parametrize(
    ("capability", "dtype", "options", "expected"),
    [
        (80, torch.bfloat16, {"uses_dot": True}, "triton"),
        (70, torch.float16, {}, "triton"),
        (70, torch.float16, {"uses_dot": True}, "torch"),
        (70, torch.bfloat16, {}, "torch"),
        (61, torch.float32, {}, "torch"),
        (90, torch.float64, {}, "torch"),
        (90, torch.float32, {"unsupported_reason": "too many channels"}, "torch"),
    ],
)
def test_auto_backend_depends_on_capability_and_dtype(select_on_mock_gpu, capability, dtype, options, expected):
    assert select_on_mock_gpu(capability, dtype, **options) == expected


def test_disabled_kernels_apply_to_one_device_and_only_to_auto(select_on_mock_gpu):
    dispatch.disabled_kernels["adain", "cuda:1"] = "failed"
    assert select_on_mock_gpu(80, torch.float16) == "triton"
    dispatch.disabled_kernels["adain", "cuda:0"] = "failed"
    assert select_on_mock_gpu(80, torch.float16) == "torch"
    assert select_on_mock_gpu(80, torch.float16, "triton") == "triton"


def test_auto_never_selects_the_interpreter_and_reports_reasons(monkeypatch):
    q = torch.zeros(1, 2, 2, 1, 4)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert which_backend(window_attention, q, q, q) == ("torch", "the tensors are on cpu, not on a CUDA device")
    assert "interpreter" in dispatch.get_triton_unsupported_reason(torch.device("cuda:0"), torch.float32, False, True)
    assert which_backend(window_attention, q, q, q, backend="triton") == ("triton", "requested")
    with pytest.raises(RuntimeError, match="bfloat16 matrix products are wrong"):
        window_attention(*[q.bfloat16()] * 3, backend="triton")
    with pytest.raises(RuntimeError, match="up to 128 channels"):
        window_attention(*[torch.zeros(1, 2, 2, 1, 129)] * 3, backend="triton")
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(RuntimeError, match=r"backend='triton' cannot run: .* TRITON_INTERPRET=1 is not set"):
        window_attention(q, q, q, backend="triton")


def test_which_backend_validates_arguments_and_computes_nothing():
    q = randn(1, 4, 4, 1, 8)
    with FlopCounterMode(display=False) as counter:
        which_backend(window_attention, q, q, q, backend="triton")
    assert counter.get_total_flops() == 0
    with pytest.raises(ValueError, match="window 3×3 must divide"):
        which_backend(window_attention, q, q, q, 3)
    with pytest.raises(TypeError, match="one of this package's operators"):
        which_backend(lambda x, backend: x, q)
    assert which_backend(kernels.conv2d_avgpool, randn(1, 2, 4, 4).cpu(), randn(2, 2, 3, 3).cpu()).backend == "torch"


def test_launches_request_fused_multiply_add():
    kernel = MagicMock()
    launch_kernel(kernel, (1,), randn(1), BLOCK_M=1)
    assert kernel[(1,)].call_args.kwargs == {"BLOCK_M": 1, "enable_fp_fusion": True}


def test_self_check_passes_and_preserves_rng_state():
    state = torch.get_rng_state()
    with torch.no_grad():
        results = self_check(DEVICE, dtypes=None if DEVICE == "cuda" else [torch.float16])
    assert {result.operator for result in results} >= OPERATORS
    assert {result.status for result in results} == {"passed"}, results
    assert torch.equal(state, torch.get_rng_state()) and not dispatch.disabled_kernels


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


RUN_WITHOUT_TRITON = """
import runpy, sys
sys.modules["triton"] = None
import torch, kernels
assert not torch.cuda.is_initialized() and "torch._dynamo" not in sys.modules
x = torch.randn(2, 1, 8, 3, 3, requires_grad=True)
assert torch.autograd.grad(kernels.contextual_loss(*x), x)[0].isfinite().all()
sys.argv[1:] = ["--device", "cpu"]
runpy.run_module("kernels", run_name="__main__")
"""


def test_package_and_command_work_without_triton():
    output = run_python("-c", RUN_WITHOUT_TRITON, env={"CUDA_VISIBLE_DEVICES": ""})
    assert f"torch {torch.__version__.partition('+')[0]}" in output and "device cpu" in output
    for name in OPERATORS:
        assert f"{name}: skipped (Triton is not installed)" in output
        assert f"{name}: torch (the tensors are on cpu" in output


@pytest.mark.gpu
def test_two_processes_share_a_cold_cache(tmp_path):
    script = "import torch, allaprima.kernels as k; r = k.self_check('cuda', dtypes=[torch.half]); "
    script += "assert {x.status for x in r} == {'passed'}, r"
    env = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    processes = [subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, env=env) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
