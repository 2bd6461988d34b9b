"""`fused_conv2d` and its companions against the float64 formula, through every launch configuration."""

import pytest
import torch
import torch.nn.functional as F

from allaprima import kernels
from allaprima.kernels import autotune, dispatch
from allaprima.kernels.conv import launch, specs
from tests.kernels.helpers import DEVICE, assert_compiles, assert_matches, randn

PRODUCT_KERNELS = {"row_conv_kernel", "row_weight_gradient_kernel", "gemm_conv_kernel"}
ROUTES = {"library": 0, "fused": 1}  # the indices of the autotuner's candidates


@pytest.fixture(params=["torch", *ROUTES])
def backend(request, monkeypatch):
    """Forces one route, also for the functions that have no `backend` parameter."""
    monkeypatch.setattr(launch, "MIN_STRIP_HEIGHT", 3)
    monkeypatch.setattr(specs, "MIN_CHANNELS_FOR_BOX_PASS", 12)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    if request.param == "torch":
        monkeypatch.setattr(dispatch, "get_triton_unsupported_reason", lambda *_: "disabled")
        yield "torch"
        return
    monkeypatch.setattr(dispatch, "get_triton_unsupported_reason", lambda *_: "")
    with autotune.force_candidate(ROUTES[request.param]):
        yield "triton"


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


def evaluate_formula(
    x, weight, bias=None, scale=None, shift=None, residual=None, negative_slope=1.0, norm=None, resample=None, stride=1,
    padding_mode="zeros", output_scale=1.0, residual_scale=None, output_slope=1.0, residual_weight=None,
):  # fmt: skip
    if norm:
        variance, mean = torch.var_mean(x, (2, 3), correction=0, keepdim=True)
        x = (x - mean) / (variance + 1e-5).sqrt()
    if scale is not None:
        x = x * (scale + (norm == "adain"))[..., None, None]
    if shift is not None:
        x = x + shift[..., None, None]
    x = torch.where(x > 0, x, x * negative_slope)
    x = F.interpolate(x, scale_factor=2) if resample == "up" else x
    padding = [(weight.shape[-1] - 1) // 2] * 4
    y = F.conv2d(F.pad(x, padding, mode=padding_mode.replace("zeros", "constant")), weight, bias, stride)
    y = (F.avg_pool2d(y, 2) if resample == "down" else y) * output_scale
    if residual is not None:
        residual = residual if residual_weight is None else F.conv2d(residual, residual_weight)
        y = y + F.interpolate(residual, y.shape[2:]) * (output_scale if residual_scale is None else residual_scale)
    return F.leaky_relu(y, output_slope)


AFFINE = {"scale": "nc", "shift": "nc"}
SHORTCUT = {"residual": "x", "residual_weight": "kc"}
CASES = {
    "plain": ((2, 5, 7, 9), 6, 3, {}, {}),
    "stem": ((1, 3, 13, 11), 16, 3, {"bias": "k"}, {"output_slope": 0.0}),
    "all": ((2, 20, 9, 17), 18, 3, AFFINE | {"bias": "k", "residual": 1}, {"negative_slope": 0.2, "output_scale": 0.7}),
    "wide": ((1, 72, 4, 5), 136, 3, AFFINE, {"negative_slope": 0.2, "norm": "adain"}),
    "64-channels": ((1, 40, 5, 4), 64, 3, AFFINE | {"bias": "k"}, {"negative_slope": 0.2}),
    "wide-reflect": ((1, 80, 4, 5), 16, 3, {"residual": 1}, {"padding_mode": "reflect", "negative_slope": 0.2}),
    "wide-stride": ((1, 80, 5, 6), 80, 3, {"bias": "k"}, {"stride": 2, "negative_slope": 0.2}),
    "wide-down": ((1, 80, 6, 4), 80, 3, AFFINE, {"resample": "down", "norm": "adain"}),
    "strips": ((1, 4, 7, 70), 4, 3, AFFINE | {"bias": "k"}, {"padding_mode": "reflect", "norm": "instance"}),
    "reflect-3x3": ((1, 16, 3, 3), 16, 3, {}, {"padding_mode": "reflect"}),
    "128-channels": ((1, 128, 3, 4), 128, 3, {"bias": "k"}, {"negative_slope": 0.2}),
    "reflect": ((2, 8, 6, 5), 4, 3, AFFINE | {"negative_slope": 0}, {"padding_mode": "reflect", "norm": "instance"}),
    "reflect-2x3": ((1, 4, 2, 3), 4, 3, {"residual": 1}, {"padding_mode": "reflect", "residual_scale": 0.3}),
    "reflect-7": ((1, 3, 6, 19), 4, 7, {"shift": "c"}, {"padding_mode": "reflect", "negative_slope": 0.0}),
    "reflect-stride": ((1, 4, 7, 8), 5, 4, {}, {"padding_mode": "reflect", "stride": 2}),
    "stride": ((2, 4, 9, 8), 5, 3, {"scale": "c"}, {"stride": 2, "norm": "instance"}),
    "even": ((1, 8, 6, 5), 1, 4, {"bias": "k"}, {"negative_slope": 0.2}),
    "pointwise": ((2, 9, 5, 3), 3, 1, {"scale": "c", "shift": "c"}, {"norm": "instance", "negative_slope": 0.2}),
    "pointwise-stride": ((1, 4, 5, 4), 3, 1, {}, {"stride": 2}),
    "shortcut": ((2, 20, 7, 9), 70, 3, AFFINE | SHORTCUT | {"bias": "k"}, {"negative_slope": 0.2, "output_scale": 0.7}),
    "shortcut-reflect": ((1, 3, 5, 4), 6, 3, SHORTCUT, {"padding_mode": "reflect", "output_slope": 0.5}),
    "shortcut-up": ((1, 4, 3, 2), 5, 3, SHORTCUT, {"resample": "up", "residual_scale": 0.3}),
    "down": ((2, 8, 7, 10), 6, 3, AFFINE | {"bias": "k"}, {"resample": "down", "negative_slope": 0.2}),
    "down-box": ((2, 12, 8, 7), 6, 3, AFFINE, {"resample": "down", "norm": "adain", "negative_slope": 0.2}),
    "up": ((2, 6, 5, 3), 8, 3, AFFINE | {"residual": 2}, {"resample": "up", "norm": "adain", "negative_slope": 0.2}),
    "up-box": ((1, 6, 3, 4), 12, 3, AFFINE | {"bias": "k"}, {"resample": "up", "output_scale": 2.0}),
}


def make_case(name, dtype=torch.float32):
    shape, out_channels, size, tensor_shapes, options = CASES[name]
    x, weight = randn(*shape) + 0.3, randn(out_channels, shape[1], size, size, seed=1) / size / shape[1] ** 0.5
    n, k, height, width = evaluate_formula(x, weight, **options).shape
    shapes = {"nc": shape[:2], "c": shape[1:2], "k": (k,), 0: (1,), "x": shape, "kc": (k, shape[1], 1, 1)}
    shapes |= {factor: (n, k, height // factor, width // factor) for factor in (1, 2)}
    tensors = {name: randn(*shapes[key], seed=2 + index) for index, (name, key) in enumerate(tensor_shapes.items())}
    return {
        name: value.to(dtype) for name, value in ({"x": channels_last(x), "weight": weight} | tensors).items()
    }, options


def bind(function, tensors, **options):
    return lambda *values: function(**dict(zip(tensors, values, strict=True)), **options)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_equal_the_formula(name, backend):
    tensors, options = make_case(name)
    actual = bind(kernels.fused_conv2d, tensors, **options, backend=backend)
    assert_matches(actual, bind(evaluate_formula, tensors, **options), *tensors.values())
    assert actual(*tensors.values()).is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CASES if DEVICE == "cuda" else ["all", "up", "down-box", "shortcut"])
def test_16_bit_inputs_are_as_accurate_as_the_formula(name, dtype, backend):
    """A GPU runs the matrix-product kernels only in 16 bits, and the interpreter in float32 too."""
    tensors, options = make_case(name, dtype)
    if "negative_slope" not in tensors:  # a rounding that flips the activation's branch then changes little
        options = options | {"negative_slope": 0.9}
    actual = bind(kernels.fused_conv2d, tensors, **options, backend=backend)
    assert_matches(actual, bind(evaluate_formula, tensors, **options), *tensors.values())


@pytest.mark.parametrize("resample", [None, "down", "up"])
@pytest.mark.parametrize(("channels", "norm"), [(4, None), (4, "instance"), (12, "instance")])
def test_statistics_and_skip_connect_a_residual_block(resample, channels, norm, backend):
    options = {"norm": norm, "negative_slope": 0.2, "resample": resample}

    def evaluate_fused(x, first, second):
        hidden, statistics, skip = kernels.fused_conv2d(
            x, first, **options, return_statistics=True, return_skip=True, backend=backend
        )
        assert (statistics is None) == (backend == "torch")
        return kernels.fused_conv2d(
            hidden, second, norm="instance", statistics=statistics, residual=skip, backend=backend
        )

    def evaluate_block(x, first, second):
        skip = F.avg_pool2d(x, 2) if resample == "down" else x
        return evaluate_formula(evaluate_formula(x, first, **options), second, norm="instance", residual=skip)

    weights = [randn(channels, channels, 3, 3, seed=seed) / 6 for seed in (1, 2)]
    assert_matches(evaluate_fused, evaluate_block, channels_last(randn(2, channels, 11, 14)), *weights)


def test_statistics_of_a_large_mean_keep_their_precision(backend):
    x, weight, bias = (
        channels_last(randn(1, 4, 20, 15)),
        randn(4, 4, 1, 1, seed=1),
        torch.full((4,), 1e4, device=DEVICE),
    )
    output, statistics, _ = kernels.fused_conv2d(x, weight, bias, return_statistics=True, backend=backend)
    normalized = kernels.residual_instance_norm(output, torch.zeros_like(x), statistics=statistics, backend=backend)
    torch.testing.assert_close(normalized.double(), F.instance_norm(output.double()), rtol=0, atol=5e-3)


@pytest.mark.parametrize("slope", [0.25, -0.5])
def test_residual_instance_norm_equals_the_formula(slope, backend):
    assert_matches(
        lambda x, residual, slope: kernels.residual_instance_norm(x, residual, negative_slope=slope, backend=backend),
        lambda x, residual, slope: F.prelu(F.instance_norm(x) + residual, slope),
        channels_last(randn(2, 6, 13, 11)),
        randn(2, 6, 13, 11, seed=1),
        torch.tensor([slope], device=DEVICE),
    )


def test_residual_instance_norm_applies_scale_and_shift(backend):
    assert_matches(
        lambda x, residual, a, b: kernels.residual_instance_norm(x, residual, scale=a, shift=b, backend=backend),
        lambda x, residual, a, b: F.instance_norm(x) * a[..., None, None] + b[..., None, None] + residual,
        channels_last(randn(2, 6, 7, 5)),
        randn(2, 6, 7, 5, seed=1),
        *randn(2, 12, seed=2).chunk(2, 1),
    )


def test_any_subset_of_gradients_in_any_layout(backend):
    tensors, options = make_case("down")
    tensors["x"] = randn(2, 8, 10, 14).transpose(2, 3)[:, :, ::2]
    tensors["scale"], tensors["shift"] = randn(8, 4).T.chunk(2)
    for name in tensors:
        leaf = tensors[name].detach().requires_grad_()
        actual = kernels.fused_conv2d(**tensors | {name: leaf}, **options, backend=backend)
        expected = evaluate_formula(**tensors | {name: leaf}, **options)
        gradients = (torch.autograd.grad(output.sum(), leaf) for output in (actual, expected))
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["all", "up", "stem", "reflect", "shortcut-reflect"])
def test_gradient_penalty_equals_the_formula(name, backend):
    tensors, options = make_case(name)

    def differentiate_twice(function):
        leaves = [x.detach().requires_grad_() for x in tensors.values()]
        gradients = torch.autograd.grad(function(*leaves).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().mean() for gradient in gradients), leaves)

    actual = differentiate_twice(bind(kernels.fused_conv2d, tensors, **options, backend=backend))
    for a, b in zip(actual, differentiate_twice(bind(evaluate_formula, tensors, **options)), strict=True):
        assert (a - b).norm() <= 1e-4 * b.norm()


@pytest.mark.parametrize(("channels", "resample"), [(4, None), (4, "down"), (12, "down")])
def test_explicit_gradients_equal_autograd(channels, resample, backend):
    x, weight = channels_last(randn(2, channels, 6, 8)).requires_grad_(), randn(5, channels, 3, 3).requires_grad_()
    options = {"resample": resample, "output_scale": 0.5}
    outputs = evaluate_formula(x, weight, negative_slope=0.2, **options), F.avg_pool2d(x, 2 if resample else 1)
    grad, skip_grad = (randn(*output.shape, seed=3) for output in outputs)
    bias_weights = randn(2, seed=4)
    expected = *torch.autograd.grad(outputs, (x, weight), (grad, skip_grad)), bias_weights @ grad.sum((2, 3)) / 2
    actual = (
        kernels.fused_conv2d_input(grad, x, weight, negative_slope=0.2, skip_grad=skip_grad, **options),
        *kernels.fused_conv2d_weight(grad, F.leaky_relu(x, 0.2), weight, bias_weights=bias_weights, **options),
    )
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("slope", [0.2, 1.0])
def test_leaky_relu_tangent_equals_forward_mode(slope, backend):
    x, tangent, weights = randn(3, 5, 30, 15), randn(2, 5, 30, 15, seed=1), randn(3, seed=2)
    padded = torch.cat([tangent, torch.zeros_like(x[:1])])
    activated, expected = torch.func.jvp(lambda x: F.leaky_relu(x, slope), (x,), (padded,))
    actual = kernels.leaky_relu_tangent(x, tangent, weights, torch.tensor(3.0, device=DEVICE), slope)
    torch.testing.assert_close(actual, (expected[:2], weights[:, None, None, None] * activated + 3 * expected))


def test_autocast_keeps_float32_parameter_gradients(backend):
    tensors, options = make_case("all")
    with torch.autocast(DEVICE, torch.float16):
        output = kernels.fused_conv2d(**{n: x.requires_grad_() for n, x in tensors.items()}, **options, backend=backend)
    assert output.dtype == torch.float16
    assert {gradient.dtype for gradient in torch.autograd.grad(output.sum(), list(tensors.values()))} == {torch.float32}


def test_empty_batch_gives_an_empty_output(backend):
    assert kernels.fused_conv2d(randn(0, 4, 5, 6), randn(3, 4, 3, 3), backend=backend).shape == (0, 3, 5, 6)


@pytest.mark.parametrize("backend", ["torch", "fused"], indirect=True)
def test_compiles_as_one_graph_and_exports(backend):
    tensors, options = make_case("up")

    class Block(torch.nn.Module):
        def forward(self, *values):
            function = bind(
                kernels.fused_conv2d, tensors, **options, return_statistics=True, return_skip=True, backend=backend
            )
            output, _, skip = function(*values)
            return output + skip.mean()

    assert_matches(
        torch.compile(Block(), fullgraph=True, backend="aot_eager"),
        lambda *values: bind(evaluate_formula, tensors, **options)(*values) + values[0].mean(),
        *tensors.values(),
    )
    exported = torch.export.export(Block(), tuple(tensors.values())).module()
    torch.testing.assert_close(exported(*tensors.values()), Block()(*tensors.values()), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": randn(4, 3, 3, 3)}, "weight must have shape"),
        ({"scale": randn(3, 4)}, "scale must have shape"),
        ({"residual": randn(2, 4, 5, 5)}, "residual must have shape"),
        ({"residual": randn(2, 3, 6, 6), "residual_weight": randn(4, 4, 1, 1)}, "residual_weight must have shape"),
        ({"padding_mode": "circular"}, "padding_mode must be one of"),
        ({"resample": "up", "stride": 2}, "resample requires stride=1"),
        ({"x": randn(2, 4, 1, 6), "padding_mode": "reflect"}, "at least 2×2"),
        ({"output_slope": -1}, "output_slope must be zero or more"),
    ],
)
def test_invalid_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        kernels.fused_conv2d(**{"x": randn(2, 4, 6, 6), "weight": randn(4, 4, 3, 3)} | change)


def launch_model_layers(dtype=torch.bfloat16):
    layers = [(3, 32, None, None), (32, 32, "down", "instance"), (32, 64, None, None), (64, 32, "up", "adain")]
    layers += [(64, 64, None, "adain"), (64, 64, "down", None), (64, 128, None, "instance"), (128, 128, None, "adain")]
    for in_channels, out_channels, resample, norm in layers:
        x = channels_last(torch.empty(1, in_channels, 64, 64, dtype=dtype)).requires_grad_()
        weight = torch.empty(out_channels, in_channels, 3, 3, requires_grad=True)
        options = {"norm": norm, "resample": resample, "negative_slope": 0.2 if in_channels > 3 else None}
        options |= {"bias": torch.empty(out_channels, requires_grad=True)} if norm is None else {}
        options |= {"padding_mode": "reflect"} if out_channels == 64 and not resample else {}
        if out_channels == 2 * in_channels:
            options |= {"residual": x, "residual_weight": torch.empty(out_channels, in_channels, 1, 1)}
        result = kernels.fused_conv2d(x, weight, **options, return_statistics=True, return_skip=True, backend="triton")
        torch.autograd.backward(result[::2], [torch.empty_like(each) for each in result[::2]])


def launch_every_route():
    def run_all(name, key, candidates, run, device, is_small):
        for candidate in candidates:
            run(candidate)
        return candidates[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(autotune, "select_config", run_all)
        launch_model_layers()


def test_kernels_compile_without_spills():
    assert PRODUCT_KERNELS | {"window_kernel"} <= assert_compiles(launch_every_route, (80, 90))


def launch_library_route():
    with pytest.MonkeyPatch.context() as patch, autotune.force_candidate(1):
        patch.setattr(dispatch, "get_compute_capability", lambda _: 70)
        launch_model_layers(torch.float16)


def test_sm_70_runs_only_the_passes_around_cudnn():
    names = assert_compiles(launch_library_route, (70,))
    assert "window_kernel" in names and not names & PRODUCT_KERNELS
