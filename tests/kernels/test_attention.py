import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from allaprima.kernels import window_attention
from allaprima.kernels.attention import functional, reference
from tests.kernels.helpers import DEVICE, assert_matches, randn

BACKENDS = ["torch", "triton"]


def make_qkv(*shape, dtype=torch.float32):
    return [randn(*shape, dtype=dtype, seed=seed) for seed in range(3)]


def assert_matches_reference(inputs, window, backend, **options):
    fused_function = partial(window_attention, window=window, backend=backend)
    assert_matches(fused_function, partial(reference.window_attention, window=window), *inputs, **options)


def test_reference_equals_masked_attention():
    q, k, v = make_qkv(2, 4, 6, 2, 3, dtype=torch.float64)
    number = (torch.arange(4)[:, None] // 2 * 2 + torch.arange(6) // 3).flatten().to(DEVICE)
    scores = torch.einsum("nihd,njhd->nhij", q.flatten(1, 2), k.flatten(1, 2)) / 3**0.5
    weights = scores.masked_fill(number[:, None] != number, -torch.inf).softmax(-1)
    expected = torch.einsum("nhij,njhd->nihd", weights, v.flatten(1, 2)).reshape(q.shape)
    torch.testing.assert_close(reference.window_attention(q, k, v, (2, 3)), expected)
    torch.testing.assert_close(window_attention(q, k, v, (2, 3)), expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((1, 8, 16, 1, 16), (8, 8)),
        ((1, 12, 12, 1, 32), None),
        ((2, 4, 3, 2, 4), (2, 3)),
        ((1, 7, 5, 1, 40), None),
        ((1, 2, 1, 1, 1), (1, 1)),
    ],
)
def test_values_and_gradients(shape, window, dtype, backend):
    assert_matches_reference(make_qkv(*shape, dtype=dtype), window, backend, atol=1e-6)


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(
    window=st.tuples(st.integers(1, 6), st.integers(1, 7)),
    counts=st.tuples(*[st.integers(1, 2)] * 3),
    dim=st.integers(1, 36),
    orders=st.tuples(*[st.permutations(range(5))] * 3),
    dtype=st.sampled_from([torch.float32, torch.float16]),
    requires_grad=st.tuples(*[st.booleans()] * 3).filter(any),
)
def test_any_shape_strides_and_subset_of_gradients(window, counts, dim, orders, dtype, requires_grad):
    shape = (1, counts[0] * window[0], counts[1] * window[1], counts[2], dim)
    inputs = [
        torch.empty_permuted(shape, order, dtype=dtype, device=DEVICE).copy_(x)
        for x, order in zip(make_qkv(*shape), orders, strict=True)
    ]

    def call_with_constants(attention, *leaves):
        leaves, dtype = iter(leaves), leaves[0].dtype
        return attention(
            *(next(leaves) if w else x.to(dtype) for x, w in zip(inputs, requires_grad, strict=True)), window
        )

    for backend in BACKENDS:
        fused_function = partial(call_with_constants, partial(window_attention, backend=backend))
        leaves = [x for x, w in zip(inputs, requires_grad, strict=True) if w]
        assert_matches(fused_function, partial(call_with_constants, reference.window_attention), *leaves, atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_packed_qkv_expanded_key_residual_and_zero_stride_gradient(backend):
    def block(attention, x):
        q, k, v = x.unbind(3)
        return (q + attention(q, k[:1].expand_as(k), v, (6, 6))).sum() + attention(q, k, v, (6, 3)).sum()

    fused_function = partial(block, partial(window_attention, backend=backend))
    assert_matches(fused_function, partial(block, reference.window_attention), randn(2, 6, 6, 3, 1, 8))


@pytest.mark.parametrize("size", [3, 7])
def test_padding_is_masked_with_large_negative_scores(size):
    """Only the Triton kernels pad their tiles."""
    q, k, v = make_qkv(1, size, size, 1, 8)
    assert_matches_reference([q + 8, k - 8, v], None, "triton")


@pytest.mark.parametrize("backend", BACKENDS)
def test_empty_batch(backend):
    q = torch.empty(0, 4, 4, 2, 8, device=DEVICE, requires_grad=True)
    out = window_attention(q, q, q, 2, backend=backend)
    assert out.shape == torch.autograd.grad(out.sum(), q)[0].shape == q.shape


@pytest.mark.parametrize("strides", [(2**30, 64, 8, 8, 1), (8, 2**30, 32, 8, 1)])
def test_offsets_beyond_32_bits(strides):
    """The storage is 4 GiB of address space, of which a few pages are touched."""
    storage = torch.empty(2**31 + 256, dtype=torch.float16, device=DEVICE)
    q = storage.as_strided((3, 3, 2, 1, 8), strides).copy_(randn(3, 3, 2, 1, 8))
    dense = q.contiguous()
    assert torch.equal(window_attention(q, q, q, backend="triton"), window_attention(*[dense] * 3, backend="triton"))


@pytest.mark.parametrize("backend", BACKENDS)
def test_output_and_gradient_dtypes_under_autocast(backend):
    q, k, v = make_qkv(1, 2, 2, 1, 8)
    inputs = [q.requires_grad_(), k.half().requires_grad_(), v.requires_grad_()]
    with torch.autocast(DEVICE, torch.float16):
        out = window_attention(*inputs, backend=backend)
    assert out.dtype == torch.float16 and out.is_contiguous()
    assert [g.dtype for g in torch.autograd.grad(out.sum(), inputs)] == [x.dtype for x in inputs]
    torch.testing.assert_close(out.float(), reference.window_attention(q, k, v), atol=5e-3, rtol=0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_flops_are_counted(backend):
    q = torch.empty(2, 16, 16, 4, 16, device="meta")
    with FlopCounterMode(display=False) as counter:
        window_attention(q, q, q, 8, backend=backend)
    assert counter.get_total_flops() == 4 * q.numel() * 64


def test_backward_flops_are_counted():
    q = torch.empty(2, 16, 16, 4, 16, device="meta", requires_grad=True)
    loss = window_attention(q, q, q, 8, backend="triton").sum()
    with FlopCounterMode(display=False) as counter:
        loss.backward()
    assert counter.get_total_flops() == 10 * q.numel() * 64


def test_torch_backend_saves_no_scores():
    q = randn(1, 16, 16, 1, 16).requires_grad_()[..., ::2]  # spaced channels send plain SDPA to its dense path
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
        window_attention(q, q, q, backend="torch")
    assert max(sizes) <= q.numel()


def test_xformers_receives_its_layout(monkeypatch):
    def attention(q, k, v):
        return torch.einsum("bhij,bjhd->bihd", (torch.einsum("bihd,bjhd->bhij", q, k) / 8**0.5).softmax(-1), v)

    monkeypatch.setitem(sys.modules, "xformers.ops", SimpleNamespace(memory_efficient_attention=attention))
    monkeypatch.setattr(functional, "_get_xformers_unsupported_reason", lambda q: "")
    assert_matches_reference(make_qkv(2, 4, 6, 2, 8), (2, 3), "xformers")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.zeros(1, 4, 4, 8)}, ValueError, "q must be .N, H, W"),
        ({"k": torch.zeros(1, 4, 2, 1, 8)}, ValueError, "k must have shape"),
        ({"v": torch.zeros(1, 4, 4, 1, 8).half()}, TypeError, "v must have q's dtype"),
        ({"v": torch.zeros(1, 4, 4, 1, 8).long()}, TypeError, "v must be a floating-point"),
        ({"k": torch.zeros(1, 4, 4, 1, 8, device="meta")}, ValueError, "k must be on the input's device"),
        ({"window": (3, 2)}, ValueError, "window 3×2 must divide"),
        ({"window": 0}, ValueError, "window must be"),
        ({"window": (2, 2, 2)}, ValueError, "window must be"),
        ({"window": 2.0}, ValueError, "window must be"),
        ({"backend": "flash"}, ValueError, "backend must be one of"),
        ({"backend": "xformers"}, RuntimeError, "xformers has no attention for tensors on cpu"),
    ],
)
def test_invalid_argument_is_named_in_error(change, error, message):
    with pytest.raises(error, match=message):
        window_attention(**dict.fromkeys("qkv", torch.zeros(1, 4, 4, 1, 8)) | change)


@pytest.mark.slow
def test_global_64x64_window():
    assert_matches_reference(make_qkv(1, 64, 64, 1, 16, dtype=torch.float16), None, "triton")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "torch", "xformers"])
@pytest.mark.parametrize("dim", [16, 32])
@pytest.mark.parametrize("window", [(8, 8), (32, 32), None])
def test_model_shapes_on_gpu(window, dim, backend):
    if backend == "xformers" and (reason := functional._get_xformers_import_error()):
        pytest.skip(reason)
    dtype = torch.bfloat16 if torch.cuda.get_device_capability()[0] >= 8 else torch.float16
    assert_matches_reference(randn(1, 64, 64, 3, 4, dim, dtype=dtype).unbind(3), window, backend)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_more_than_65535_windows(backend):
    assert_matches_reference(make_qkv(1, 512, 520, 1, 16, dtype=torch.float16), (2, 2), backend)
