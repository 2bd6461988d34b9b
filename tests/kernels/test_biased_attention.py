"""Window attention with a bias and with shifted windows."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torchvision.models.swin_transformer import shifted_window_attention

from allaprima.kernels import dispatch, self_check, window_attention
from allaprima.kernels.attention import kernels, reference
from allaprima.kernels.self_check import compute_output_and_gradients
from bench.counts import count_call
from tests.kernels.helpers import DEVICE, assert_compiles, assert_matches, randn

BACKENDS = pytest.mark.parametrize("backend", ["torch", "triton"])


def make_inputs(shape, window, dtype=torch.float32):
    """Return packed q, k and v, and a float32 bias."""
    token_count = window[0] * window[1]
    return [randn(*shape[:3], 3, *shape[3:], dtype=dtype), randn(shape[3], token_count, token_count, seed=1)]


def bind_options(attention, window, shift, **options):
    return lambda qkv, bias=None: attention(*qkv.unbind(3), window, bias=bias, shift=shift, **options)


def assert_matches_reference(backend, inputs, window, shift):
    function = bind_options(window_attention, window, shift, backend=backend)
    assert_matches(function, bind_options(reference.window_attention, window, shift), *inputs)


@pytest.mark.parametrize("shift", [(0, 0), (1, 2), (0, 1)])
def test_reference_equals_torchvision(shift):
    qkv, bias = (
        x.double() * 8 for x in make_inputs((2, 4, 6, 2, 3), (2, 3))
    )  # large enough to expose the mask's value
    x, weight = qkv[:, :, :, 0].flatten(3), randn(18, 6, dtype=torch.float64)
    expected = shifted_window_attention(x, weight, torch.eye(6).to(x), bias, [2, 3], 2, list(shift))
    actual = bind_options(reference.window_attention, (2, 3), shift)((x @ weight.T).view(qkv.shape), bias)
    torch.testing.assert_close(actual.flatten(3), expected)


@BACKENDS
@pytest.mark.parametrize(
    ("shape", "window", "shift", "dtype"),
    [
        ((1, 14, 14, 1, 32), (7, 7), (3, 3), torch.float16),  # one tile per window
        ((1, 14, 7, 1, 32), (7, 7), (3, 0), torch.float32),  # several key tiles
        ((1, 9, 9, 2, 8), (9, 9), (4, 5), torch.float16),  # several query tiles
        ((5, 2, 3, 2, 4), (2, 3), (0, 0), torch.float32),  # several splits of windows
        pytest.param((5, 5, 4, 1, 40), (5, 4), (0, 3), torch.float32, marks=pytest.mark.slow),  # splits and tiles
    ],
)
def test_values_and_gradients(shape, window, shift, dtype, backend):
    inputs = make_inputs(shape, window, dtype)
    assert_matches_reference(backend, inputs, window, shift)
    with torch.no_grad():  # the PyTorch backend then uses SDPA
        output = bind_options(window_attention, window, shift, backend=backend)(*inputs)
    expected = bind_options(reference.window_attention, window, shift)(*(x.double() for x in inputs))
    assert output.is_contiguous() and (output - expected).norm() <= 16 * torch.finfo(dtype).eps * expected.norm()


@BACKENDS
def test_shift_without_bias_and_mask_value(backend):
    qkv, _ = make_inputs((1, 4, 6, 1, 4), (2, 3))
    assert_matches_reference(backend, [qkv * 8], (2, 3), (1, 1))


@BACKENDS
@pytest.mark.parametrize("index", [0, 1])
def test_one_input_requires_gradient(index, backend):
    inputs = make_inputs((1, 4, 3, 2, 4), (2, 3))
    inputs[1] = inputs[1].mT  # a strided bias

    def call(attention, leaf):
        return attention(*(leaf if i == index else x.to(leaf.dtype) for i, x in enumerate(inputs)))

    functions = partial(window_attention, backend=backend), reference.window_attention
    assert_matches(*(partial(call, bind_options(f, (2, 3), (1, 1))) for f in functions), inputs[index])


@BACKENDS
@pytest.mark.parametrize("value", [-torch.inf, -1e9, torch.finfo(torch.float32).min])
def test_bias_that_masks_a_whole_tile(value, backend):
    qkv, bias = make_inputs((1, 9, 9, 1, 8), (9, 9), torch.float16)
    bias[:, :, :70] = value
    assert_matches_reference(backend, [qkv, bias], (9, 9), (0, 0))


@BACKENDS
@pytest.mark.parametrize("shift", [0, 1])
def test_empty_batch(shift, backend):
    inputs = make_inputs((0, 4, 4, 2, 8), (2, 2))
    output, _, grad_bias = compute_output_and_gradients(
        bind_options(window_attention, 2, shift, backend=backend), inputs
    )
    assert output.shape == (0, 4, 4, 2, 8) and torch.equal(grad_bias, torch.zeros_like(inputs[1]))


def test_wrapped_offsets_beyond_32_bits():
    """The storage is 6 GiB of address space, of which a few pages are touched."""
    storage = torch.empty(3 * 2**30, dtype=torch.float16, device=DEVICE)
    q = storage.as_strided((1, 12, 2, 1, 8), (0, 2**28, 8, 8, 1)).copy_(randn(1, 12, 2, 1, 8))
    attention = partial(window_attention, window=2, shift=1, backend="triton")
    assert torch.equal(attention(q, q, q), attention(*[q.contiguous()] * 3))


@BACKENDS
def test_gradient_penalty(backend):
    def compute_penalty(attention, qkv, bias):
        output = bind_options(attention, (2, 2), (1, 1))(qkv, bias)
        return torch.autograd.grad(output.sin().sum(), qkv, create_graph=True)[0].square()

    functions = partial(window_attention, backend=backend), reference.window_attention
    assert_matches(*(partial(compute_penalty, f) for f in functions), *make_inputs((1, 2, 4, 1, 4), (2, 2)))


@pytest.mark.slow
@BACKENDS
def test_compilation_export_checkpointing_autocast_and_meta_device(backend):
    function, inputs = bind_options(window_attention, 2, 1, backend=backend), make_inputs((1, 2, 4, 1, 4), (2, 2))

    class Module(torch.nn.Module):
        def forward(self, qkv, bias):
            return function(qkv, bias)

    expected = compute_output_and_gradients(function, inputs)
    for wrapped in (
        torch.compile(Module(), fullgraph=True, backend="aot_eager"),
        torch.export.export(Module(), tuple(inputs)).module(),
        partial(checkpoint, function, use_reentrant=False),
    ):
        torch.testing.assert_close(compute_output_and_gradients(wrapped, inputs), expected)
    with torch.autocast(DEVICE, torch.float16):
        results = compute_output_and_gradients(function, inputs)
    assert [x.dtype for x in results] == [torch.float16, torch.float32, torch.float32]
    meta = compute_output_and_gradients(function, [x.to("meta") for x in inputs])
    assert [x.shape for x in meta] == [x.shape for x in expected]


def test_faulty_bias_gradient_disables_only_the_biased_operator(monkeypatch):
    def launch_and_corrupt(*arguments, launch=kernels.launch_backward):
        launch(*arguments)
        arguments[6][3].mul_(1.1)

    monkeypatch.setattr(kernels, "launch_backward", launch_and_corrupt)
    monkeypatch.setattr(dispatch, "disabled_kernels", {})
    monkeypatch.setitem(self_check.__globals__, "disabled_kernels", dispatch.disabled_kernels)
    (result,) = self_check(DEVICE, dtypes=[torch.float16], operators=["biased_window_attention"])
    assert result.failed and "the gradient of bias" in result.detail
    assert [operator for operator, _ in dispatch.disabled_kernels] == ["biased_window_attention"]


def test_opcheck():
    qkv, bias = (x.requires_grad_() for x in make_inputs((1, 2, 2, 1, 4), (2, 2)))
    torch.library.opcheck(torch.ops.allaprima.biased_window_attention, (*qkv.unbind(3), bias, 1, 0, 2, 2))


def test_traffic_at_swin_shape():
    def count(attention):
        def call():
            qkv = torch.empty(64, 56, 56, 3, 3, 32, dtype=torch.float16, requires_grad=True)
            bias = torch.empty(3, 49, 49, requires_grad=True)
            output = bind_options(attention, (7, 7), (3, 3))(qkv, bias)
            torch.autograd.grad(output, (qkv, bias), output.detach())

        return count_call(call)

    fused, eager = count(partial(window_attention, backend="triton")), count(reference.window_attention)
    assert eager.traffic_bytes > 5 * fused.traffic_bytes and eager.peak_bytes > 1.5 * fused.peak_bytes


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"bias": torch.zeros(4, 4)}, ValueError, r"bias must have shape \(1, 4, 4\)"),
        ({"bias": torch.zeros(1, 4, 4).bool()}, TypeError, "bias must be a floating-point"),
        ({"shift": 2}, ValueError, "shift must be .* smaller than the 2×2 window"),
        ({"shift": (0, -1)}, ValueError, "shift must be"),
        ({"shift": 0.5}, ValueError, "shift must be"),
        ({"shift": 1, "backend": "xformers"}, RuntimeError, "neither bias nor shift"),
    ],
)
def test_invalid_argument_is_named_in_error(change, error, message):
    with pytest.raises(error, match=message):
        window_attention(*[torch.zeros(1, 4, 4, 1, 8)] * 3, 2, **change)


def launch_shape(dtype, window, dim=32, shift=1):
    qkv = torch.empty(2, 4 * window, 4 * window, 3, 3, dim, dtype=dtype)
    function = bind_options(window_attention, window, shift * (window // 2), backend="triton")
    compute_output_and_gradients(function, [qkv, torch.empty(3, window**2, window**2)])


def launch_swin_shape():
    launch_shape(torch.float16, 7)


def launch_other_shapes():
    for window, dim, shift in ((7, 32, 0), (8, 32, 1), (12, 32, 1), (16, 32, 1), (7, 64, 1), (4, 16, 1)):
        launch_shape(torch.float16, window, dim, shift)
    for window in (7, 12):
        launch_shape(torch.float32, window)


@pytest.mark.parametrize("architecture", [80, pytest.param(90, marks=pytest.mark.slow)])
def test_kernels_compile_without_spills(architecture):
    names = assert_compiles(launch_swin_shape, (architecture,))
    assert names == {"attention_forward", "attention_backward_single_tile"}


@pytest.mark.slow
@pytest.mark.parametrize(("launches", "architectures"), [(launch_swin_shape, (70,)), (launch_other_shapes, (80, 90))])
def test_other_variants_compile_without_spills(launches, architectures):
    names = {f"attention_{name}" for name in ("forward", "backward_queries", "backward_keys", "backward_bias")}
    assert assert_compiles(launches, architectures) >= names


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(("shape", "window"), [((8, 56, 56, 3, 32), 7), ((2, 24, 24, 16, 32), 12)], ids=str)
def test_swin_shapes_on_gpu(shape, window, dtype, backend):
    inputs = make_inputs(shape, (window, window), dtype)
    assert_matches_reference(backend, inputs, (window, window), (window // 2, window // 2))
