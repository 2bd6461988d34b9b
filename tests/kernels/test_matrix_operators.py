"""Attention and the contextual loss among PyTorch's other tools, and their kernels in Triton's compiler."""

from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from allaprima.kernels import contextual_loss, window_attention
from allaprima.kernels.contextual.reference import normalize_features
from allaprima.kernels.self_check import compute_output_and_gradients
from tests.kernels.helpers import DEVICE, assert_compiles, randn

CALLS = {
    "attention": (partial(window_attention, window=(2, 4)), [(2, 4, 4, 1, 8)] * 3),
    "cocosnet": (contextual_loss, [(2, 8, 3, 4)] * 2),
    "mechrez": (partial(contextual_loss, variant="mechrez"), [(2, 8, 3, 4), (2, 8, 2, 5)]),
}


@pytest.fixture(params=[(name, backend) for name in CALLS for backend in ("torch", "triton")], ids="-".join)
def call(request):
    name, backend = request.param
    function, shapes = CALLS[name]
    return partial(function, backend=backend), [randn(*shape, seed=seed) for seed, shape in enumerate(shapes)]


def assert_same(wrapped, function, inputs):
    torch.testing.assert_close(
        compute_output_and_gradients(wrapped, inputs), compute_output_and_gradients(function, inputs)
    )


def test_compiles_as_one_graph(call):
    function, inputs = call
    torch.compiler.reset()
    assert_same(torch.compile(lambda *x: function(*x), fullgraph=True, backend="aot_eager"), function, inputs)


@pytest.mark.slow
def test_inductor_with_dynamic_shapes(call):
    function, inputs = call
    torch.compiler.reset()
    compiled = torch.compile(lambda *x: function(*x), fullgraph=True, dynamic=True)
    assert_same(compiled, function, inputs)
    assert_same(compiled, function, [torch.cat([x, x[:1] + 1]) for x in inputs])


def test_export_with_dynamic_batch_is_differentiable(call):
    function, inputs = call

    class Module(torch.nn.Module):
        def forward(self, inputs):
            return function(*inputs)

    batch = {0: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(Module(), (inputs,), dynamic_shapes=([batch] * len(inputs),)).module()
    assert_same(lambda *x: exported(list(x)), function, [torch.cat([x, x[:1] + 1]) for x in inputs])


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(call, reentrant):
    function, inputs = call
    leaves = [x.requires_grad_() for x in inputs]
    checkpoint(function, *leaves, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close([x.grad for x in leaves], torch.autograd.grad(function(*leaves).sum(), leaves))


def test_meta_device(call):
    function, inputs = call
    real, meta = (compute_output_and_gradients(function, x) for x in (inputs, [x.to("meta") for x in inputs]))
    assert [(x.shape, x.dtype) for x in meta] == [(x.shape, x.dtype) for x in real]


def test_backward_is_repeatable_and_preserves_grad_output(call):
    function, inputs = call
    out = function(*(x.requires_grad_() for x in inputs))
    grad_output = torch.ones_like(out)
    first, second = (torch.autograd.grad(out, inputs, grad_output, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)
    assert (grad_output == 1).all()


def test_gradient_penalty_raises(call):
    function, inputs = call
    out = function(*(x.requires_grad_() for x in inputs))
    (gradient,) = torch.autograd.grad(out.sum(), inputs[0], create_graph=True)
    with pytest.raises(RuntimeError, match=r"cannot be differentiated|derivative for .* is not implemented"):
        (out.sum() + gradient.square().sum()).backward()


def test_opcheck_of_attention():
    q, k, v = randn(1, 2, 4, 3, 1, 8).requires_grad_().unbind(3)
    torch.library.opcheck(torch.ops.allaprima.window_attention, (q, k, v, 2, 2))
    with torch.no_grad():
        q, k, v = q.detach(), k.detach(), v.detach()
        arguments = (torch.ones_like(q), q, k, v, *torch.ops.allaprima.window_attention(q, k, v, 2, 2), 2, 2)
    torch.library.opcheck(torch.ops.allaprima.window_attention_backward, arguments)


@pytest.mark.parametrize(("by_column", "triton"), [(False, False), (True, True)])
def test_opcheck_of_the_contextual_loss(by_column, triton):
    u, v = normalize_features(randn(2, 8, 2, 3), randn(2, 8, 2, 2, seed=1), "mechrez")
    settings = (0.1, 1e-3, by_column, triton, False, True)
    saved = torch.ops.allaprima.contextual_affinity(u, v, *settings)
    arguments = (torch.ones_like(saved[0]), u, v, saved, 0.1, triton, False, True)
    torch.library.opcheck(torch.ops.allaprima.contextual_affinity_backward, arguments)
    torch.library.opcheck(torch.ops.allaprima.contextual_affinity, (u.requires_grad_(), v.requires_grad_(), *settings))


def launch_attention(dtype, dim, window, size=64):
    inputs = torch.empty(1, size, size, 3, 4, dim, dtype=dtype).unbind(3)
    compute_output_and_gradients(partial(window_attention, window=window, backend="triton"), inputs)


def launch_model_shapes():
    from allaprima.kernels.dispatch import get_compute_capability

    is_volta = get_compute_capability("cpu") < 80
    for dim, window in ((16, 4 if is_volta else 8), (32, None)):
        launch_attention(torch.float16 if is_volta else torch.bfloat16, dim, window)
    features = [torch.ones(1, 256, *sizes, dtype=torch.float16) for sizes in ((8, 8), (64, 64))]
    compute_output_and_gradients(partial(contextual_loss, variant="mechrez", backend="triton"), features)


def launch_other_shapes():
    for dtype in (torch.float16, torch.float32):
        for dim, window in ((16, 8), (32, 8), (16, None), (32, None)):
            launch_attention(dtype, dim, window)
        for dim, window in ((4, 7), (32, 14), (64, 14), (128, 14), (128, 2)):
            launch_attention(dtype, dim, window, size=28)
        for size in (5, 32):
            features = [torch.ones(2, 512, size, size, dtype=dtype)] * 2
            compute_output_and_gradients(partial(contextual_loss, variant="mechrez", backend="triton"), features)
            contextual_loss(*features, backend="triton")


@pytest.mark.parametrize("launches", [launch_model_shapes, pytest.param(launch_other_shapes, marks=pytest.mark.slow)])
def test_every_kernel_compiles_without_spills(launches):
    attention = {
        f"attention_{name}" for name in ("forward", "backward_single_tile", "backward_queries", "backward_keys")
    }
    contextual = {f"contextual_{name}" for name in ("rows", "columns", "cosine_gradient", "row_gradient")}
    assert assert_compiles(launches) == attention | contextual


@pytest.mark.gpu
def test_cuda_graphs(call):
    function, inputs = call
    leaves = [x.clone().requires_grad_() for x in inputs]

    def step():
        out = function(*leaves)
        return [out.detach(), *torch.autograd.grad(out.square().sum(), leaves)]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        captured = step()
    for seed, leaf in enumerate(leaves, 10):
        leaf.detach().copy_(randn(*leaf.shape, seed=seed))
    graph.replay()
    torch.testing.assert_close(captured, step())


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_tensors_on_another_device(call):
    function, inputs = call
    results = compute_output_and_gradients(function, [x.to("cuda:1") for x in inputs])
    assert {x.device.index for x in results} == {1}
    torch.testing.assert_close([x.to(DEVICE) for x in results], compute_output_and_gradients(function, inputs))
