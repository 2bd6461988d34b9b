"""The norms as operators: compilation, export, checkpointing, the meta device, and GPU-only behavior."""

from functools import partial

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

from allaprima.kernels import adain, instance_norm, spade, which_backend
from allaprima.kernels.norm import ops, reference
from allaprima.kernels.self_check import compute_output_and_gradients
from tests.kernels.helpers import DEVICE, assert_compiles, assert_matches, randn

BACKENDS = pytest.mark.parametrize("backend", ["torch", "triton"])
CHANNELS_LAST = torch.channels_last


class Chain(torch.nn.Module):
    """Every norm once, with the further arguments of `spade`."""

    def __init__(self, backend):
        super().__init__()
        self.backend = backend

    def forward(self, x, style, modulation):
        options = {"negative_slope": 0.2, "backend": self.backend}
        x = adain(x, *style.chunk(2, 1), **options)
        x = instance_norm(x, *style[0].chunk(2), **options)
        x = spade(x, x, x, norm="batch", **options)
        return spade(x, *modulation.chunk(2, 1), factor=8, upsample=2, **options)


def make_chain_inputs(device=DEVICE, batch=2):
    tensors = [
        randn(*s, device=device, seed=i) for i, s in enumerate([(batch, 4, 4, 8), (batch, 8), (batch, 8, 5, 10)])
    ]
    return [x.contiguous(memory_format=CHANNELS_LAST) if x.ndim == 4 else x for x in tensors]


def assert_same(function, tensors):
    actual, expected = (
        compute_output_and_gradients(function, tensors),
        compute_output_and_gradients(Chain("torch"), tensors),
    )
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)
    assert actual[0].is_contiguous(memory_format=CHANNELS_LAST)


@BACKENDS
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_whole_graph_compilation(backend, compiler):
    assert_same(torch.compile(Chain(backend), fullgraph=True, backend=compiler, dynamic=False), make_chain_inputs())


@pytest.mark.slow
@BACKENDS
def test_dynamic_shapes(backend):
    compiled = torch.compile(Chain(backend), fullgraph=True, backend="aot_eager", dynamic=True)
    for batch in (2, 3):
        assert_same(compiled, make_chain_inputs(batch=batch))


@BACKENDS
def test_export(backend):
    assert_same(torch.export.export(Chain(backend), tuple(make_chain_inputs())).module(), make_chain_inputs())


@BACKENDS
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(backend, reentrant):
    actual, expected = ([x.requires_grad_() for x in make_chain_inputs()] for _ in range(2))
    checkpoint(Chain(backend), *actual, use_reentrant=reentrant).square().sum().backward()
    Chain(backend)(*expected).square().sum().backward()
    assert all(torch.equal(a.grad, b.grad) for a, b in zip(actual, expected, strict=True))


@BACKENDS
def test_meta_device(backend):
    tensors = make_chain_inputs("meta")
    y, *gradients = compute_output_and_gradients(Chain(backend), tensors)
    assert y.shape == (2, 4, 8, 16)
    assert [g.shape for g in gradients] == [x.shape for x in tensors]


def test_opcheck():
    x, style, modulation = (x.requires_grad_() for x in make_chain_inputs(batch=1))
    gamma = modulation[:, :4].detach().requires_grad_()
    torch.library.opcheck(
        torch.ops.allaprima.plane_norm, (x, style[:, :4].detach().requires_grad_(), None, 1.0, 1e-5, 0.2)
    )
    torch.library.opcheck(
        torch.ops.allaprima.pixel_norm, (x, x.detach().clone(), x.detach().clone(), "batch", 1e-5, 0.2, 1, 1)
    )
    with torch.no_grad():
        y, stats = ops.spade_norm(x, gamma, None, "positional", 1e-5, 0.2, 8, 2)
    arguments = y, x.detach(), gamma.detach(), None, stats, "positional", 1e-5, 0.2, 8, 2
    torch.library.opcheck(torch.ops.allaprima.pixel_norm_backward, arguments, test_utils="test_faketensor")


@BACKENDS
def test_only_the_output_is_saved_at_full_size(backend):
    x, modulation = randn(1, 4, 8, 8, dtype=torch.float16), randn(1, 8, 10, 10, dtype=torch.float16)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = spade(
            x, *modulation.requires_grad_().chunk(2, 1), factor=8, upsample=2, negative_slope=0.2, backend=backend
        )
    assert saved
    assert all(t.numel() < y.numel() or t.data_ptr() == y.data_ptr() for t in saved)


@pytest.mark.slow
@pytest.mark.parametrize("training", [False, True])
def test_inductor_neither_transposes_nor_saves_upsampled_maps(training):
    def block(x, modulation, weight):
        y = spade(x, *modulation.chunk(2, 1), factor=8, upsample=2, negative_slope=0.2)
        return torch.nn.functional.conv2d(y, weight, padding=1)

    shapes, saved = [(1, 32, 32, 32), (1, 64, 40, 40), (32, 32, 3, 3)], []
    tensors = [randn(*s, device="cpu").contiguous(memory_format=CHANNELS_LAST).requires_grad_(training) for s in shapes]
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y, (code, *_) = run_and_get_code(torch.compile(block, fullgraph=True, dynamic=False), *tensors)
    torch.testing.assert_close(y, block(*tensors), atol=2e-4, rtol=1e-4)
    assert "transpose_mxn" not in code
    assert sum(t.numel() >= y.numel() for t in saved) == training  # the convolution's input


def test_too_many_channels_for_the_positional_kernel():
    x = randn(1, 4097, 1, 1)
    assert which_backend(spade, x, x, x).backend == "torch"
    with pytest.raises(RuntimeError, match="at most 4096 channels"):
        spade(x, x, x, backend="triton")


def launch(function, shapes, dtype, layout, **options):
    tensors = [torch.empty(s, dtype=dtype, memory_format=layout if len(s) == 4 else None) for s in shapes]
    y = function(*(x.requires_grad_() for x in tensors), backend="triton", **options)
    torch.autograd.grad(y, tensors, torch.empty_like(y))


def launch_model_shapes():
    half = torch.float16
    launch(adain, [(1, 32, 512, 512), (1, 32), (1, 32)], half, CHANNELS_LAST)
    launch(instance_norm, [(8, 512, 16, 16)], torch.float32, torch.contiguous_format)
    launch(spade, [(1, 128, 256, 256), *[(1, 128, 320, 320)] * 2], half, CHANNELS_LAST, factor=8, upsample=2)


def launch_all_shapes():
    from allaprima.kernels import dispatch

    for dtype in (torch.float32, torch.bfloat16 if dispatch.get_compute_capability(None) >= 80 else torch.float16):
        for layout in (torch.contiguous_format, CHANNELS_LAST):
            for shape in [(1, 64, 512, 512), (8, 512, 16, 16), (3, 67, 45, 37), (1, 1, 1, 1)]:
                launch(adain, [shape, shape[:2], shape[:2]], dtype, layout)
            for shape in [(2, 1024, 16, 16), (2, 4096, 8, 8), (3, 67, 45, 37), (1, 2, 1, 1)]:
                launch(spade, [shape] * 3, dtype, layout)
            for norm in ("positional", "batch", None):
                launch(spade, [(2, 128, 256, 256), *[(2, 128, 160, 160)] * 2], dtype, layout, norm=norm, factor=8)
            launch(spade, [(2, 600, 8, 8), *[(2, 600, 5, 5)] * 2], dtype, layout, factor=16, upsample=2)


@pytest.mark.parametrize("launches", [launch_model_shapes, pytest.param(launch_all_shapes, marks=pytest.mark.slow)])
def test_kernels_compile_without_spills(launches):
    stems = {"moments", "merge", "instance_forward", "instance_backward", "spade_forward", "spade_backward"}
    assert assert_compiles(launches) == {f"{stem}_kernel" for stem in stems}


def get_half_dtype():
    return torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, CHANNELS_LAST], ids=["nchw", "nhwc"])
@pytest.mark.parametrize("shape", [(1, 32, 512, 512), (8, 512, 16, 16), (70_000, 2, 4, 4)], ids=str)
def test_model_sizes(shape, layout):
    x, gamma, beta = (randn(*shape, dtype=get_half_dtype(), seed=i).contiguous(memory_format=layout) for i in range(3))
    formula = partial(reference.instance_norm_affine, offset=1.0, eps=1e-5, slope=1.0)
    assert_matches(partial(adain, backend="triton"), formula, x, gamma[..., 0, 0], beta[..., 0, 0])
    for norm in ("positional", "instance", "batch"):
        formula = partial(reference.spade_norm, norm=norm, eps=1e-5, slope=1.0, factor=1, upsample=1)
        assert_matches(partial(spade, norm=norm, backend="triton"), formula, x, gamma, beta)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [torch.contiguous_format, CHANNELS_LAST], ids=["nchw", "nhwc"])
def test_more_than_two_billion_elements(layout):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 30 * 2**30:
        pytest.skip("needs 30 GiB of free memory")
    x = torch.empty((130, 64, 512, 512), dtype=torch.float16, device="cuda", memory_format=layout).normal_()
    for run in (partial(instance_norm, backend="triton"), lambda x: spade(x, x.detach(), None, backend="triton")):
        results = []
        for part in (x, x[-1:]):
            leaf = part.detach().requires_grad_()
            y = run(leaf)
            results.append([y.detach()[-1].clone(), torch.autograd.grad(y, leaf, part.flip(3))[0][-1].clone()])
        torch.testing.assert_close(*results, atol=1e-2, rtol=1e-2)


@pytest.mark.gpu
@BACKENDS
def test_cuda_graph(backend):
    graphed = torch.cuda.make_graphed_callables(Chain(backend), tuple(x.requires_grad_() for x in make_chain_inputs()))
    assert_same(graphed, [x * 0.5 + 0.1 for x in make_chain_inputs()])


@pytest.mark.gpu
def test_non_current_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    assert_same(Chain("triton"), make_chain_inputs("cuda:1"))
