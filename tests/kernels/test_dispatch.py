"""Backend selection and launch options."""

from unittest.mock import MagicMock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from allaprima import kernels
from allaprima.kernels import dispatch, which_backend, window_attention
from allaprima.kernels.launch import launch_kernel
from tests.kernels.helpers import randn, run_python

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
