"""AdaIN, instance norm, group norm and SPADE, as functions and as modules."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from allaprima import kernels
from bench.baselines import cfft, stargan
from bench.harness import DEVICE
from bench.machine import DTYPE
from bench.operators import BATCH_SIZE, MODES, create_calls, format_shape, randn

# The smallest and largest feature maps of the networks, and two shapes that were not used for tuning.
SHAPES = [
    (8, 512, 16, 16),
    (BATCH_SIZE, 32, 512, 512),
    pytest.param((3, 96, 100, 75), marks=pytest.mark.slow),
    pytest.param((1, 24, 7, 7), marks=pytest.mark.slow),
]
LAYOUTS = ["last", pytest.param("first", marks=pytest.mark.slow)]
# In 16 bits, an activation's input rounds to either side of zero, and that element's gradient differs fivefold.
TOLERANCE = 0.1

parametrize_contenders = pytest.mark.parametrize("contender", ["engine", "torch"])
parametrize_modes = pytest.mark.parametrize("mode", MODES)


def compute_traffic_bytes(shape, mode, forward, backward):
    """Return the bytes of `forward` (and in a backward mode `backward`) passes over a feature map."""
    return math.prod(shape) * DTYPE.itemsize * (forward + backward * mode.endswith("both"))


def torch_adain(x, gamma, beta):
    return F.leaky_relu(F.instance_norm(x) * (1 + gamma[..., None, None]) + beta[..., None, None], 0.2)


def torch_instance_norm(x, weight, bias):
    return F.leaky_relu(F.instance_norm(x, weight=weight, bias=bias), 0.2)


def torch_spade(x, gamma, beta, norm):
    if norm == "positional":
        x = (x - x.mean(1, keepdim=True)) * (x.var(1, keepdim=True) + 1e-5).rsqrt()
    else:
        x = F.instance_norm(x) if norm == "instance" else F.batch_norm(x, None, None, training=True)
    return F.leaky_relu(x * (1 + gamma) + beta, 0.2)


@parametrize_contenders
@parametrize_modes
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES, ids=format_shape)
@pytest.mark.parametrize("name", ["adain", pytest.param("instance_norm", marks=pytest.mark.slow)])
def test_instance_norm(run_benchmark, name, shape, layout, mode, contender):
    def build_calls():
        baseline, parameter_shape = (torch_adain, shape[:2]) if name == "adain" else (torch_instance_norm, shape[1:2])
        functions = {"engine": partial(getattr(kernels, name), negative_slope=0.2), "torch": baseline}
        return create_calls(
            mode,
            functions,
            [randn(*shape, channels_last=layout == "last"), randn(*parameter_shape), randn(*parameter_shape)],
        )

    run_benchmark(
        f"{name}-{format_shape(shape)}-{layout}-{mode}",
        contender,
        build_calls,
        tolerance=TOLERANCE,
        bytes=compute_traffic_bytes(shape, mode, 3, 5),
    )


@parametrize_contenders
@parametrize_modes
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES, ids=format_shape)
@pytest.mark.parametrize(
    "norm", ["positional", *(pytest.param(norm, marks=pytest.mark.slow) for norm in ("instance", "batch"))]
)
def test_spade(run_benchmark, norm, shape, layout, mode, contender):
    def build_calls():
        engine = partial(kernels.spade, norm=norm, negative_slope=0.2)
        inputs = [randn(*shape, channels_last=layout == "last") for _ in range(3)]
        return create_calls(mode, {"engine": engine, "torch": partial(torch_spade, norm=norm)}, inputs)

    traffic = compute_traffic_bytes(shape, mode, *((4, 7) if norm == "positional" else (5, 12)))
    run_benchmark(
        f"spade-{norm}-{format_shape(shape)}-{layout}-{mode}",
        contender,
        build_calls,
        tolerance=TOLERANCE,
        bytes=traffic,
    )


def torch_group_norm(x, weight, bias, gamma=None, beta=None):
    y = F.group_norm(x, 32, weight, bias)
    return F.silu(y if gamma is None else y * (1 + gamma[..., None, None]) + beta[..., None, None])


def fused_group_norm(x, weight, bias, gamma=None, beta=None):
    return kernels.group_norm(x, 32, weight, bias, gamma=gamma, beta=beta, silu=True)


@parametrize_contenders
@parametrize_modes
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("name", "shape"),  # an autoencoder's map, and a U-Net's, which its time embedding modulates
    [("silu", (BATCH_SIZE, 128, 256, 256)), ("modulated", (8, 640, 32, 32))],
    ids=["silu", "modulated"],
)
def test_group_norm(run_benchmark, name, shape, layout, mode, contender):
    def build_calls():
        parameter_shapes = [shape[1:2]] * 2 + [shape[:2]] * (2 if name == "modulated" else 0)
        inputs = [randn(*shape, channels_last=layout == "last"), *(randn(*size) for size in parameter_shapes)]
        return create_calls(mode, {"engine": fused_group_norm, "torch": torch_group_norm}, inputs)

    group = f"group_norm-{name}-{format_shape(shape)}-{layout}-{mode}"
    run_benchmark(group, contender, build_calls, tolerance=TOLERANCE, bytes=compute_traffic_bytes(shape, mode, 3, 5))


def prepare_modules(engine, baseline):
    engine.load_state_dict(dict(zip(engine.state_dict(), baseline.state_dict().values(), strict=True)))
    modules = {"engine": engine, "torch": baseline}
    return {name: module.to(DEVICE, DTYPE, memory_format=torch.channels_last) for name, module in modules.items()}


@parametrize_contenders
@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.parametrize("shape", SHAPES, ids=format_shape)
@pytest.mark.parametrize("name", ["AdaIN", "InstanceNorm2d"])
def test_norm_module(run_benchmark, name, shape, mode, contender):
    shape = (max(2, shape[0]), *shape[1:])  # at batch 1 PyTorch's instance norm misreads a channels-last gradient

    def build_calls():
        if name == "AdaIN":
            modules = prepare_modules(kernels.nn.AdaIN(64, shape[1]), stargan.AdaIN(shape[1]))
            return create_calls(mode, modules, [randn(*shape), randn(shape[0], 64)])
        modules = prepare_modules(
            *(namespace.InstanceNorm2d(shape[1], affine=True) for namespace in (kernels.nn, torch.nn))
        )
        return create_calls(mode, modules, [randn(*shape)])

    run_benchmark(f"{name}-{format_shape(shape)}-{mode}", contender, build_calls, tolerance=TOLERANCE)


@parametrize_contenders
@parametrize_modes
@pytest.mark.parametrize(
    "shape",
    [
        (BATCH_SIZE, 64, 512, 512),
        *(
            pytest.param(shape, marks=pytest.mark.slow)
            for shape in [
                (BATCH_SIZE, 128, 256, 256),
                (BATCH_SIZE, 256, 128, 128),
                (BATCH_SIZE, 512, 64, 64),
                (2, 512, 16, 16),
            ]
        ),
    ],
    ids=format_shape,
)
def test_spade_module(run_benchmark, shape, mode, contender):
    """On a 64×64 condition, against the tuned baseline's module, whose γ and β convolutions are merged."""

    def build_calls():
        engine = kernels.nn.SPADE("spadeinstance3x3", shape[1], 67, PONO=True)
        modules = prepare_modules(engine, cfft.Spade(shape[1], 67, cfft.ModelConfig(rewrites=True)))
        return create_calls(mode, modules, [randn(*shape), randn(shape[0], 67, 64, 64)])

    run_benchmark(f"SPADE-{format_shape(shape)}-{mode}", contender, build_calls, tolerance=TOLERANCE)
