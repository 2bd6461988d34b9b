import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from allaprima import kernels
from allaprima.kernels.conv import reference, specs

parametrize_operator = pytest.mark.parametrize("name", ["upsample_conv2d", "conv2d_avgpool"])
parametrize_channels = pytest.mark.parametrize("channels", [3, specs.MIN_CHANNELS_FOR_BOX_PASS], ids=["narrow", "wide"])


def create_inputs(channels, height=4, width=6, batch=2, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    shapes = [(batch, channels, height, width), (channels, channels, 3, 3), (channels,)]
    return [torch.randn(shape, generator=generator, dtype=dtype).requires_grad_() for shape in shapes]


def differentiate_twice(function, *tensors):
    requires_grad = [tensor for tensor in tensors if tensor.requires_grad]
    y = function(*tensors)
    if not requires_grad:
        return y
    first = torch.autograd.grad(y.sin().sum(), requires_grad, create_graph=True)
    return (
        y,
        first,
        torch.autograd.grad(sum(grad.square().sum() for grad in first), requires_grad, materialize_grads=True),
    )


@parametrize_operator
@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(
    shape=st.tuples(
        st.sampled_from([1, 5, specs.MIN_CHANNELS_FOR_BOX_PASS]),
        st.integers(2, 7),
        st.integers(2, 7),
        st.integers(0, 2),
    ),
    view=st.sampled_from(
        [
            lambda x: x,
            lambda x: x.mT,
            lambda x: x[:1].expand_as(x) if len(x) else x,
            lambda x: x.contiguous(memory_format=torch.channels_last),
        ]
    ),
    requires_grad=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_values_and_two_derivatives_equal_the_formula(name, shape, view, requires_grad):
    x, weight, bias = (
        tensor.requires_grad_(flag) for tensor, flag in zip(create_inputs(*shape), requires_grad, strict=True)
    )
    actual, expected = (
        differentiate_twice(getattr(module, name), view(x), weight, bias) for module in (kernels, reference)
    )
    torch.testing.assert_close(actual, expected)


@parametrize_operator
@parametrize_channels
@pytest.mark.parametrize("autocast", [False, True])
def test_16_bit_keeps_layout_dtypes_and_accuracy(name, channels, autocast):
    x, weight, bias = create_inputs(channels, dtype=torch.float32)
    x = (
        x.detach()
        .contiguous(memory_format=torch.channels_last)
        .to(torch.float32 if autocast else torch.bfloat16)
        .requires_grad_()
    )
    with torch.autocast("cpu", enabled=autocast):
        y = getattr(kernels, name)(x, weight, bias)
    grads = torch.autograd.grad(y, (x, weight, bias), torch.ones_like(y))
    assert y.dtype == torch.bfloat16 and [grad.dtype for grad in grads] == [x.dtype, torch.float32, torch.float32]
    assert all(tensor.is_contiguous(memory_format=torch.channels_last) for tensor in (y, grads[0]))
    formula = getattr(reference, name)
    exact = formula(x.double(), weight.double(), bias.double())
    assert (y - exact).norm() <= 2 * (formula(x.bfloat16(), weight.bfloat16(), bias.bfloat16()) - exact).norm()


@parametrize_operator
@pytest.mark.parametrize(("channels", "flop_ratio"), [(8, 2.25), (specs.MIN_CHANNELS_FOR_BOX_PASS, 4)])
def test_flops_are_reduced(name, channels, flop_ratio):
    counts = []
    for module in (reference, kernels):
        with FlopCounterMode(display=False) as counter:
            getattr(module, name)(*(tensor.to("meta") for tensor in create_inputs(channels)))
        counts.append(counter.get_total_flops())
    assert counts[0] == flop_ratio * counts[1]


@parametrize_operator
@parametrize_channels
def test_compilation_export_and_checkpointing(name, channels):
    function, tensors = getattr(kernels, name), create_inputs(channels)

    class Layer(torch.nn.Module):
        def forward(self, x, weight, bias):
            return function(x, weight, bias)

    def compute_results(call):
        y = call(*tensors)
        return y, torch.autograd.grad(y.square().sum(), tensors)

    compiled = torch.compile(function, fullgraph=True, backend="aot_eager", dynamic=False)
    exported = torch.export.export(Layer(), tuple(tensors)).module()
    for call in (compiled, exported, lambda *args: checkpoint(function, *args, use_reentrant=False)):
        torch.testing.assert_close(compute_results(call), compute_results(getattr(reference, name)))


@pytest.mark.gpu
@parametrize_operator
@parametrize_channels
def test_cuda_graph_capture(name, channels):
    tensors = [tensor.detach().cuda() for tensor in create_inputs(channels)]
    getattr(kernels, name)(*tensors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = getattr(kernels, name)(*tensors)
    tensors[0].mul_(2)
    graph.replay()
    torch.testing.assert_close(y, getattr(reference, name)(*tensors))


@parametrize_operator
@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize("corrupt", [lambda t: t[None], lambda t: t.long(), lambda t: t.to("meta")])
def test_errors_name_the_argument(name, index, corrupt):
    tensors = create_inputs(3)
    tensors[index] = corrupt(tensors[index])
    name_pattern = ("(x must|the input's device, meta)", "weight must", "bias must")[index]
    with pytest.raises((ValueError, TypeError), match=name_pattern):
        getattr(kernels, name)(*tensors)
