"""Values and gradients of adain, instance_norm and spade on every path, against PyTorch's own layers in float64."""

import json
import math
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from allaprima.kernels import adain, instance_norm, spade
from allaprima.kernels.norm import fallback
from allaprima.kernels.self_check import compute_output_and_gradients
from tests.kernels.helpers import DEVICE, assert_matches, randn
from tests.seeded import create_normal

NORMS = ["positional", "instance", "batch", None]
KINDS = ["adain", "instance_norm", *NORMS]
LAYOUTS = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])


@pytest.fixture(params=["eager", "traced", "triton"])
def backend(request, monkeypatch):
    """The three paths. The path that torch.compile would trace runs eagerly here, to avoid compilation."""
    if request.param == "traced":
        monkeypatch.setattr(fallback, "is_compiling", lambda: True)
    return "triton" if request.param == "triton" else "torch"


def compute_reference(kind, x, gamma, beta, negative_slope=1.0, factor=1, upsample=1, eps=1e-5):
    x = x.repeat_interleave(upsample, 2).repeat_interleave(upsample, 3)
    if kind in ("adain", "instance_norm"):
        gamma, beta = gamma[..., None, None], beta[..., None, None]
    elif factor > 5:
        phases = torch.tensor([0, 1] + [2] * (factor - 4) + [3, 4])
        rows, columns = ((5 * torch.arange(size // factor)[:, None] + phases).flatten() for size in x.shape[2:])
        gamma, beta = gamma[:, :, rows][..., columns], beta[:, :, rows][..., columns]
    y = x
    if kind is not None:
        axes = {"positional": (1,), "batch": (0, 2, 3)}.get(kind, (2, 3))
        variance = x.var(axes, correction=int(kind == "positional"), keepdim=True)
        y = (x - x.mean(axes, keepdim=True)) / (variance + eps).sqrt()
    return F.leaky_relu(y * (gamma if kind == "instance_norm" else 1 + gamma) + beta, negative_slope).to(x.dtype)


def bind_operator(kind, backend, **options):
    public = {"adain": adain, "instance_norm": instance_norm}.get(kind) or partial(spade, norm=kind)
    return partial(public, backend=backend, **options)


def make_inputs(kind, shape, dtype=torch.float32, layout=torch.contiguous_format, grid=None):
    size = {"adain": shape[:2], "instance_norm": shape[1:2]}.get(kind, (*shape[:2], *(grid or shape[2:])))
    tensors = [randn(*s, dtype=dtype, seed=seed) for seed, s in enumerate([shape, size, size])]
    return [x.contiguous(memory_format=layout) if x.ndim == 4 else x for x in tensors]


def assert_matches_reference(kind, backend, tensors, atol=0.0, **options):
    assert_matches(
        bind_operator(kind, backend, **options), partial(compute_reference, kind, **options), *tensors, atol=atol
    )


@LAYOUTS
@pytest.mark.parametrize("kind", KINDS)
def test_values_gradients_and_layout(kind, layout, backend):
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        tensors = make_inputs(kind, (2, 5, 7, 9), dtype, layout)
        # In 16 bits, one rounding across the activation's kink would outweigh every other error.
        assert_matches_reference(kind, backend, tensors, negative_slope=0.2 if dtype == torch.float32 else 1.0)
        y, grad_x, *_ = compute_output_and_gradients(bind_operator(kind, backend, negative_slope=0.2), tensors)
        assert y.dtype == dtype
        assert y.is_contiguous(memory_format=layout) and grad_x.is_contiguous(memory_format=layout)


@LAYOUTS
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backend", ["eager", "traced"], indirect=True)
def test_float64(kind, layout, backend):
    assert_matches_reference(
        kind, backend, make_inputs(kind, (2, 5, 7, 9), torch.float64, layout), negative_slope=0.2, eps=1e-3
    )


@pytest.mark.parametrize(
    ("kind", "shape", "layout"),
    [
        ("adain", (2, 2, 131, 137), torch.contiguous_format),
        ("instance_norm", (2, 70, 33, 35), torch.channels_last),
        ("batch", (2, 2, 131, 137), torch.contiguous_format),
        ("batch", (130, 1, 1, 3), torch.contiguous_format),
    ],
)
def test_planes_split_across_programs(kind, shape, layout):
    x, gamma, beta = make_inputs(kind, shape, layout=layout)
    x += torch.linspace(0, 9, shape[2], device=DEVICE)[:, None]  # so that the splits' means differ
    assert_matches_reference(kind, "triton", [x, gamma, beta], negative_slope=0.2)


@pytest.mark.parametrize(
    ("kind", "factor", "upsample", "layout"),
    [
        ("positional", 8, 2, torch.channels_last),
        ("positional", 6, 1, torch.contiguous_format),
        ("positional", 2, 2, torch.contiguous_format),
        ("instance", 7, 1, torch.channels_last),
        ("batch", 6, 3, torch.contiguous_format),
        (None, 4, 2, torch.channels_last),
        ("positional", 6, 2, torch.contiguous_format),
        ("positional", 12, 4, torch.channels_last),
        ("instance", 10, 2, torch.channels_last),
    ],
)
def test_reduced_grid_and_small_input(kind, factor, upsample, layout, backend):
    shape, size = (2, 3, 2 * factor // upsample, 3 * factor // upsample), min(factor, 5)
    tensors = make_inputs(kind, shape, layout=layout, grid=(2 * size, 3 * size))
    assert_matches_reference(kind, backend, tensors, negative_slope=0.2, factor=factor, upsample=upsample)


@LAYOUTS
@pytest.mark.parametrize(("factor", "upsample"), [(8, 2), (6, 4), (7, 1), (1, 2)])
def test_cpu_strips(monkeypatch, factor, upsample, layout):
    cell = math.lcm(factor, upsample)
    monkeypatch.setattr(fallback, "STRIP_NUMEL", 2 * 3 * 2 * cell * cell)  # two of the five rows of cells
    grid = [size * cell // factor * min(factor, 5) for size in (5, 1)]
    tensors = make_inputs("positional", (2, 3, 5 * cell // upsample, cell // upsample), layout=layout, grid=grid)
    assert_matches_reference(
        "positional", "torch", [x.cpu() for x in tensors], negative_slope=0.2, factor=factor, upsample=upsample
    )


@LAYOUTS
@pytest.mark.parametrize(("factor", "upsample"), [(1, 1), (7, 2), (8, 2)])
def test_packed_gamma_and_beta(factor, upsample, layout, backend):
    options, size = {"negative_slope": 0.2, "factor": factor, "upsample": upsample}, min(factor, 5)
    x, gamma, beta = make_inputs(
        "positional", (2, 3, 2 * factor // upsample, 4 * factor // upsample), layout=layout, grid=(2 * size, 4 * size)
    )
    assert_matches(
        lambda x, packed: spade(x, packed, None, packed=True, backend=backend, **options),
        lambda x, packed: compute_reference("positional", x, *packed.chunk(2, 1), **options),
        x,
        torch.cat([gamma, beta], 1),
    )


@pytest.mark.parametrize("kind", ["adain", "positional", "instance", "batch"])
def test_triton_uses_eps(kind):
    assert_matches_reference(kind, "triton", make_inputs(kind, (2, 3, 4, 5)), eps=0.5)


def test_optional_parameters(backend):
    x, gamma, _ = make_inputs("positional", (2, 3, 4, 5), layout=torch.channels_last)
    weight = randn(3)
    run = partial(instance_norm, negative_slope=0.2, backend=backend)
    formula = lambda x, weight=None, bias=None: F.leaky_relu(F.instance_norm(x, None, None, weight, bias), 0.2)  # noqa: E731
    assert_matches(run, formula, x)
    assert_matches(run, formula, x, weight)
    assert_matches(lambda x, b: run(x, None, b), lambda x, b: formula(x, torch.ones_like(b), b), x, weight)
    assert_matches(
        lambda x, g: spade(x, g, None, backend=backend), lambda x, g: compute_reference("positional", x, g, 0), x, gamma
    )


def test_positional_norm_matches_cocosnet(backend):
    expected = json.loads((Path(__file__).parents[1] / "parity/cocosnet.json").read_text())["positional_norm"]
    x = create_normal("features", expected["shape"]).to(DEVICE, torch.float32 if backend == "triton" else torch.float64)
    y = spade(x, torch.zeros_like(x), torch.zeros_like(x), backend=backend)
    assert y.flatten().tolist() == pytest.approx(expected["output"], abs=1e-6 if backend == "triton" else 1e-9)


STRIDES = {
    "dense": lambda x: x,
    "channels-last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1) if x.ndim > 1 else x,
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "every other": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "cropped": lambda x: F.pad(x, (1, 2))[..., 1:-2],
    "chunk": lambda x: torch.cat([x, x], min(1, x.ndim - 1)).chunk(2, min(1, x.ndim - 1))[1],
    "expanded": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("path", ["eager", "traced", "triton"])
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    kind=st.sampled_from(KINDS),
    shape=st.tuples(st.integers(1, 3), st.integers(3, 9), st.integers(1, 6), st.integers(3, 6)),
    strides=st.tuples(*[st.sampled_from(list(STRIDES))] * 4),
    requires_grad=st.sets(st.integers(0, 2), min_size=1),
    dtype=st.sampled_from([torch.float32, torch.float16]),
    slope=st.sampled_from([1.0, 0.2, 0.0, -0.5, 2]),
)
def test_any_shape_strides_and_subset_of_gradients(path, kind, shape, strides, requires_grad, dtype, slope):
    slope = slope if dtype == torch.float32 else 1.0
    tensors = [*make_inputs(kind, shape, dtype), randn(*shape, dtype=dtype, seed=3)]
    *tensors, grad_output = (STRIDES[name](x) for name, x in zip(strides, tensors, strict=True))
    before = [x.clone() for x in (*tensors, grad_output)]

    def run_backward(run, tensors):
        leaves = [x.detach().requires_grad_(index in requires_grad) for index, x in enumerate(tensors)]
        y = run(*leaves) + leaves[0]  # a residual branch, so grad_output is shared
        return y, *torch.autograd.grad(y, [leaves[index] for index in requires_grad], grad_output.to(y.dtype))

    with pytest.MonkeyPatch.context() as patch:
        if path == "traced":
            patch.setattr(fallback, "is_compiling", lambda: True)
        actual = run_backward(
            bind_operator(kind, "triton" if path == "triton" else "torch", negative_slope=slope), tensors
        )
    expected = run_backward(partial(compute_reference, kind, negative_slope=slope), [x.double() for x in tensors])
    for a, b in zip(actual, expected, strict=True):
        assert (a - b).norm() <= (2e-5 if dtype == torch.float32 else 5e-3) * (b.norm() + 1)
    assert all(map(torch.equal, before, (*tensors, grad_output)))


@pytest.mark.parametrize("kind", KINDS)
def test_zero_stride_output_gradient(kind, backend):
    tensors = [x.requires_grad_() for x in make_inputs(kind, (2, 3, 4, 5), layout=torch.channels_last)]
    for slope in (1.0, 0.2):
        actual = torch.autograd.grad(bind_operator(kind, backend, negative_slope=slope)(*tensors).sum(), tensors)
        torch.testing.assert_close(actual, torch.autograd.grad(compute_reference(kind, *tensors, slope).sum(), tensors))


@LAYOUTS
@pytest.mark.parametrize("shape", [(2, 3, 1, 1), (2, 1, 3, 5), (1, 2, 5, 1), (1, 1, 1, 1)], ids=str)
def test_single_pixels_and_channels(shape, layout, backend):
    for kind in KINDS:
        if kind != "positional" or shape[1] > 1:
            assert_matches_reference(
                kind, backend, make_inputs(kind, shape, layout=layout), atol=1e-4, negative_slope=0.2
            )


@pytest.mark.parametrize("kind", KINDS)
def test_empty_batch(kind, backend):
    tensors = make_inputs(kind, (0, 3, 4, 4))
    y, *gradients = compute_output_and_gradients(bind_operator(kind, backend), tensors)
    assert y.shape == (0, 3, 4, 4)
    assert all(torch.equal(g, torch.zeros_like(x)) for g, x in zip(gradients, tensors, strict=True))


@LAYOUTS
@pytest.mark.parametrize("kind", ["adain", "positional", "instance", "batch"])
def test_large_mean_with_small_std(kind, layout, backend):
    x, gamma, beta = make_inputs(kind, (1, 12, 24, 23), layout=layout)
    tensors = [1000 + 0.1 * x, gamma, beta]  # raw squares would be off by several times the variance
    expected = compute_output_and_gradients(partial(compute_reference, kind), [x.double() for x in tensors])
    for a, b in zip(compute_output_and_gradients(bind_operator(kind, backend), tensors), expected, strict=True):
        assert (a - b).norm() < 1e-3 * b.norm()


@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["adain", "positional", "instance", "batch"])
def test_constant_input_returns_beta(kind, dtype, layout, backend):
    x, gamma, beta = make_inputs(kind, (2, 7, 5, 9), dtype, layout)
    y, *gradients = compute_output_and_gradients(bind_operator(kind, backend), [torch.full_like(x, 3.3), gamma, beta])
    expected = beta[..., None, None].expand_as(y) if kind == "adain" else beta
    torch.testing.assert_close(y, expected, atol=1e-3, rtol=torch.finfo(dtype).eps)
    assert all(g.isfinite().all() for g in gradients)


@LAYOUTS
def test_large_plane_in_float16(layout, backend):
    if backend == "triton" and DEVICE == "cpu" and layout == torch.channels_last:
        pytest.skip("the other layout covers the interpreter")
    x, gamma, beta = make_inputs(
        "adain", (1, 2 if layout == torch.channels_last else 1, 512, 512), torch.float16, layout
    )
    x = 300 * x + 2000  # neither a sum nor a square of these fits float16
    expected = compute_reference("adain", x.double(), gamma.double(), beta.double())
    assert (adain(x, gamma, beta, backend=backend) - expected).norm() < 1e-3 * expected.norm()


@LAYOUTS
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_16_bit_input_with_float32_parameters(kind, autocast, layout, backend):
    x, gamma, beta = make_inputs(kind, (2, 4, 5, 6), layout=layout)
    run = torch.autocast(DEVICE, torch.float16, enabled=autocast)(bind_operator(kind, backend))
    assert run(x.half(), gamma, beta).dtype == torch.float16
    assert run(x, gamma.half(), beta.half()).dtype == torch.float32
    assert_matches(run, partial(compute_reference, kind), x.half(), gamma, beta)


@LAYOUTS
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backend", ["eager", "triton"], indirect=True)
def test_gradient_penalty(kind, layout, backend):
    options = {"negative_slope": 0.2} | ({"factor": 6, "upsample": 2} if kind in NORMS else {})
    tensors = make_inputs(kind, (2, 4, 3, 3), layout=layout, grid=(5, 5))

    def differentiate_penalty(run, tensors):
        x, gamma, beta = leaves = [x.detach().requires_grad_() for x in tensors]
        y = run(x, gamma * x.mean(), beta)  # as in a network, the modulation depends on the input
        gradients = torch.autograd.grad(y.sin().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in gradients), leaves)

    expected = differentiate_penalty(partial(compute_reference, kind, **options), [x.double() for x in tensors])
    for a, b in zip(differentiate_penalty(bind_operator(kind, backend, **options), tensors), expected, strict=True):
        assert (a - b).norm() < 1e-4 * b.norm()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, p: adain(x[0], p, p), r"x must have shape \(N, C, H, W\)"),
        (lambda x, p: adain(x.long(), p, p), "x must be a floating-point tensor"),
        (lambda x, p: adain(x, p[0], p), r"gamma must have shape \(2, 3\)"),
        (lambda x, p: adain(x, p, None), "beta must be a floating-point tensor"),
        (lambda x, p: adain(x, p, p.to("meta")), "beta must be on the input's device"),
        (lambda x, p: adain(x, p, p, eps=-1), "eps must"),
        (lambda x, p: adain(x, p, p, backend="cuda"), "backend must"),
        (lambda x, p: instance_norm(x, p[:, 0]), r"weight must have shape \(3,\)"),
        (lambda x, p: instance_norm(x, None, p[0].int()), "bias must be a floating-point"),
        (lambda x, p: spade(x, x, x, norm="layer"), "norm must"),
        (lambda x, p: spade(x, x, x, factor=8), r"gamma must have shape \(2, 3, 5, 5\)"),
        (lambda x, p: spade(x, x, x, packed=True), "beta must be None"),
        (lambda x, p: spade(x, x, None, packed=True), r"gamma must have shape \(2, 6, 8, 8\)"),
        (lambda x, p: spade(x, x, x, factor=3), "factor must divide"),
        (lambda x, p: spade(x, x, x, upsample=0), "upsample must be a positive integer"),
        (lambda x, p: spade(x[:, :1], x[:, :1], None), "x needs two channels"),
    ],
)
def test_invalid_argument_is_named_in_error(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(randn(2, 3, 8, 8), randn(2, 3))


@pytest.mark.parametrize("norm", ["instance", "batch", "positional"])
@pytest.mark.parametrize("batch_stride", [8, 288])
def test_batch_of_one_with_mismatched_gradient_memory_format(norm, batch_stride):
    """PyTorch's own instance norm gets this wrong, through the batch norm that the eager path also calls."""

    def channels_last(x):
        return x.contiguous(memory_format=torch.channels_last).as_strided(x.shape, (batch_stride, 1, 48, 8))

    x, grad_output, zero = randn(1, 8, 6, 6), randn(1, 8, 6, 6, seed=1), torch.zeros(1, 8, 6, 6, device=DEVICE)
    pairs = [(x, grad_output), (x, channels_last(grad_output))]
    pairs += [(channels_last(x), grad_output), (channels_last(x), channels_last(grad_output))]
    for normalize in (partial(spade, gamma=zero, beta=zero, norm=norm), instance_norm):
        actual = []
        for leaf, grad in pairs:
            leaf = leaf.detach().requires_grad_()
            actual += torch.autograd.grad(normalize(leaf, backend="torch"), leaf, grad)
        torch.testing.assert_close(actual[1:], actual[:1] * 3)
