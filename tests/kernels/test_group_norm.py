"""Values and gradients of group_norm on both backends, against PyTorch's own layer in float64."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from allaprima.kernels import group_norm, instance_norm
from allaprima.kernels.norm import group_kernels
from allaprima.kernels.self_check import compute_output_and_gradients
from bench.counts import count_call
from tests.kernels.helpers import DEVICE, assert_compiles, assert_matches, randn

BACKENDS = pytest.mark.parametrize("backend", ["torch", "triton"])
LAYOUTS = pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
PARAMETERS = ("weight", "bias", "gamma", "beta")


def compute_reference(x, num_groups, weight=None, bias=None, gamma=None, beta=None, negative_slope=1.0, silu=False):
    def expand(parameter, default):
        return default if parameter is None else parameter.reshape(*parameter.shape, *[1] * (x.ndim - 2))

    y = F.group_norm(x.contiguous(), num_groups) * expand(weight, 1) + expand(bias, 0)
    y = y * (1 + expand(gamma, 0)) + expand(beta, 0)
    return (F.silu(y) if silu else F.leaky_relu(y, negative_slope)).to(x.dtype)


def bind_parameters(function, names=PARAMETERS, **options):
    return lambda x, *parameters: function(x, **dict(zip(names, parameters, strict=True)), **options)


def make_inputs(shape, names=PARAMETERS, dtype=torch.float32, layout=torch.contiguous_format):
    shapes = [shape[:2] if name in ("gamma", "beta") else shape[1:2] for name in names]
    parameters = [randn(*size, dtype=dtype, seed=seed) for seed, size in enumerate(shapes, 1)]
    return [randn(*shape, dtype=dtype).contiguous(memory_format=layout), *parameters]


def assert_matches_reference(backend, inputs, names=PARAMETERS, atol=0.0, **options):
    function = bind_parameters(group_norm, names, backend=backend, **options)
    assert_matches(function, bind_parameters(compute_reference, names, **options), *inputs, atol=atol)


@BACKENDS
@LAYOUTS
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_values_gradients_and_layout(dtype, layout, backend):
    inputs = make_inputs((2, 6, 5, 7), dtype=dtype, layout=layout)
    assert_matches_reference(backend, inputs, num_groups=2, silu=True)
    y, grad_x, *_ = compute_output_and_gradients(bind_parameters(group_norm, num_groups=3, backend=backend), inputs)
    assert y.dtype == dtype
    assert y.is_contiguous(memory_format=layout) and grad_x.is_contiguous(memory_format=layout)


@BACKENDS
@pytest.mark.parametrize("names", [(), ("weight",), ("bias",), ("gamma",), ("weight", "beta"), ("bias", "gamma")])
def test_optional_parameters(names, backend):
    inputs = make_inputs((2, 4, 3, 5), names, layout=torch.channels_last)
    assert_matches_reference(backend, inputs, names, num_groups=2, negative_slope=0.2)


@BACKENDS
@LAYOUTS
def test_input_without_gradient(layout, backend):
    x, *parameters = make_inputs((2, 4, 3, 5), PARAMETERS[:2], layout=layout)
    function = partial(group_norm, x, 2, silu=True, backend=backend)
    assert_matches(function, lambda w, b: compute_reference(x.to(w.dtype), 2, w, b, silu=True), *parameters)


@BACKENDS
@pytest.mark.parametrize(
    ("shape", "num_groups"), [((3, 6), 2), ((2, 6, 5), 6), ((1, 4, 2, 3, 2), 1), ((1, 140, 1, 1), 2), ((2, 1, 3, 3), 1)]
)
def test_ranks_and_group_sizes(shape, num_groups, backend):
    assert_matches_reference(backend, make_inputs(shape), num_groups=num_groups, silu=True, atol=1e-5)


@BACKENDS
def test_strided_inputs_and_output_formats(backend):
    def call(function, x, modulation):
        gamma, beta = modulation.chunk(2, 1)
        return function(x[:, 2:, ::2], 2, gamma=gamma, beta=beta, silu=True).sum((2, 3))

    inputs = randn(2, 6, 6, 3).contiguous(memory_format=torch.channels_last), randn(2, 8, seed=1)
    assert_matches(partial(call, partial(group_norm, backend=backend)), partial(call, compute_reference), *inputs)
    assert group_norm(randn(2, 5, 4).mT, 2, backend=backend).is_contiguous()
    volume = randn(2, 4, 2, 3, 2).contiguous(memory_format=torch.channels_last_3d)
    assert group_norm(volume, 2, backend=backend).is_contiguous(memory_format=torch.channels_last_3d)


@pytest.mark.parametrize(
    ("shape", "layout"), [((1, 2, 131, 137), torch.contiguous_format), ((2, 20, 33, 35), torch.channels_last)]
)
def test_planes_split_across_programs(shape, layout, monkeypatch):
    monkeypatch.setattr(group_kernels, "TILE_NUMEL", 4)  # so that the merge loops over splits and channels
    monkeypatch.setattr(group_kernels, "MAX_BLOCK_C", 4)
    inputs = make_inputs(shape, layout=layout)
    inputs[0] += torch.linspace(0, 9, shape[2], device=DEVICE)[:, None]  # so that the splits' means differ
    assert_matches_reference("triton", inputs, num_groups=shape[0], silu=True)


@BACKENDS
@LAYOUTS
@pytest.mark.parametrize(("dtype", "mean"), [(torch.float32, 1000), (torch.float16, 100)])
def test_large_mean_with_small_spread(dtype, mean, layout, backend):
    x = (randn(1, 8, 24, 24) + mean).to(dtype).contiguous(memory_format=layout)
    assert_matches_reference(backend, [x], (), num_groups=2, silu=True)


@BACKENDS
def test_constant_input_saturated_silu_and_empty_batch(backend):
    x, bias = torch.full((1, 4, 3, 3), 7.0, device=DEVICE), torch.tensor([-1e4, -100, 1, 1e4], device=DEVICE)
    y, *gradients = compute_output_and_gradients(
        lambda x, bias: group_norm(x, 2, None, bias, silu=True, backend=backend), [x, bias]
    )
    torch.testing.assert_close(y, F.silu(bias)[:, None, None].expand_as(x), atol=1e-3, rtol=0)
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert group_norm(x[:0], 2, backend=backend).shape == (0, 4, 3, 3)


@BACKENDS
@pytest.mark.parametrize("autocast", [False, True])
def test_half_input_with_float32_parameters(autocast, backend):
    x, *parameters = make_inputs((2, 4, 3, 5), layout=torch.channels_last)
    with torch.autocast(DEVICE, torch.float16, enabled=autocast):
        assert group_norm(x.half(), 2, *parameters[:2], backend=backend).dtype == torch.float16
        assert_matches_reference(backend, [x.half(), *parameters], num_groups=2, silu=True)


@BACKENDS
@LAYOUTS
def test_gradient_penalty(layout, backend):
    def compute_penalty(function, *inputs):
        y = bind_parameters(function, num_groups=2, silu=True)(*inputs)
        return torch.autograd.grad(y.sin().sum(), inputs[0], create_graph=True)[0].square()

    functions = partial(group_norm, backend=backend), compute_reference
    assert_matches(*(partial(compute_penalty, f) for f in functions), *make_inputs((2, 4, 3, 2), layout=layout))


@pytest.mark.slow
@BACKENDS
def test_compilation_export_checkpointing_and_meta_device(backend):
    function = bind_parameters(group_norm, num_groups=2, silu=True, backend=backend)

    class Module(torch.nn.Module):
        def forward(self, x, weight, bias, gamma, beta):
            return function(x, weight, bias, gamma, beta)

    inputs = make_inputs((2, 4, 3, 2), layout=torch.channels_last)
    expected = compute_output_and_gradients(function, inputs)
    for wrapped in (
        torch.compile(Module(), fullgraph=True, backend="aot_eager"),
        torch.export.export(Module(), tuple(inputs)).module(),
        partial(checkpoint, function, use_reentrant=False),
    ):
        torch.testing.assert_close(compute_output_and_gradients(wrapped, inputs), expected)
    meta = compute_output_and_gradients(function, [x.to("meta") for x in inputs])
    assert [x.shape for x in meta] == [x.shape for x in expected]


def test_opcheck():
    inputs = [x.requires_grad_() for x in make_inputs((1, 4, 3, 2), PARAMETERS[:2], layout=torch.channels_last)]
    torch.library.opcheck(torch.ops.allaprima.group_norm, (*inputs, 2, 1e-5, 1.0, True))


@BACKENDS
def test_instance_norm_with_per_sample_parameters(backend):
    inputs = make_inputs((2, 4, 3, 5), ("gamma", "beta"))
    assert_matches(partial(instance_norm, backend=backend), lambda x, w, b: compute_reference(x, 4, w, b), *inputs)


def test_traffic_and_saved_tensors():
    """The counter charges each operator once per tensor, although the kernels read their inputs twice."""

    def count(function, **options):
        def call():
            shapes = [(8, 128, 256, 256), (128,), (128,), (8, 128), (8, 128)]
            inputs = [torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
            y = bind_parameters(function, num_groups=32, silu=True, **options)(*inputs)
            torch.autograd.grad(y, inputs, y.detach())

        return count_call(call)

    map_bytes, fused = 8 * 128 * 256 * 256 * 2, count(group_norm, backend="triton")
    assert fused.traffic_bytes < 6.01 * map_bytes  # includes the allocation of x
    assert fused.peak_bytes < 3.01 * map_bytes  # x, y and the gradient of x
    assert count(compute_reference).traffic_bytes > 3 * fused.traffic_bytes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(4)}, r"x must have shape \(N, C, ...\)"),
        ({"x": torch.zeros(2, 4).long()}, "x must be a floating-point"),
        ({"num_groups": 3}, "num_groups must divide the 4 channels"),
        ({"num_groups": 0}, "num_groups must be a positive integer"),
        ({"weight": torch.zeros(2)}, r"weight must have shape \(4,\)"),
        ({"gamma": torch.zeros(4)}, r"gamma must have shape \(2, 4\)"),
        ({"beta": torch.zeros(2, 4, device="meta")}, "beta must be on the input's device"),
        ({"silu": True, "negative_slope": 0.2}, "negative_slope must be 1 if silu"),
        ({"eps": -1.0}, "eps must be zero or more"),
    ],
)
def test_invalid_argument_is_named_in_error(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        group_norm(**{"x": torch.zeros(2, 4, 3, 3), "num_groups": 2} | change)


def launch_shape(shape, num_groups, dtype, layout):
    x, weight = torch.empty(shape, dtype=dtype, memory_format=layout), torch.empty(shape[1])
    inputs = [x.requires_grad_(), weight.requires_grad_()]
    y = group_norm(x, num_groups, weight, weight, silu=True, backend="triton")
    torch.autograd.grad(y, inputs, torch.empty_like(y))


def launch_model_shape():
    launch_shape((1, 128, 256, 256), 32, torch.float16, torch.channels_last)


def launch_other_shapes():
    launch_shape((2, 320, 32, 32), 32, torch.float32, torch.contiguous_format)
    launch_shape((2, 1280, 8, 8), 32, torch.float16, torch.channels_last)
    launch_shape((1, 134, 1, 1), 1, torch.float32, torch.contiguous_format)
    launch_shape((1, 1, 45, 37), 1, torch.float16, torch.contiguous_format)


@pytest.mark.parametrize("launches", [launch_model_shape, pytest.param(launch_other_shapes, marks=pytest.mark.slow)])
def test_kernels_compile_without_spills(launches):
    stems = {"moments", "group_moments", "instance_forward", "instance_backward", "group_sums"}
    assert assert_compiles(launches) == {f"{stem}_kernel" for stem in stems}


@pytest.mark.gpu
@BACKENDS
@LAYOUTS
@pytest.mark.parametrize("shape", [(1, 128, 512, 512), (8, 320, 64, 64), (8, 1280, 8, 8), (3000, 64, 4, 4)], ids=str)
def test_model_sizes_on_gpu(shape, layout, backend):
    dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    assert_matches_reference(backend, make_inputs(shape, dtype=dtype, layout=layout), num_groups=32, silu=True)
