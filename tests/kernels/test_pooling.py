from functools import partial

import pytest
import torch
import torch.nn.functional as F

from allaprima.kernels import dispatch, max_pool2x2, which_backend
from allaprima.kernels.self_check import compute_output_and_gradients
from allaprima.models.cfft import vgg
from tests.kernels.helpers import DEVICE, assert_compiles, assert_matches, randn

pool = partial(max_pool2x2, backend="triton")


def create_map(*shape, dtype=torch.float32):
    """Return a channels-last map with many ties."""
    return randn(*shape, dtype=dtype).round().contiguous(memory_format=torch.channels_last)


def concat_outputs(outputs, indices=(0, 1)):
    return torch.cat([outputs[index].flatten() for index in indices])


@pytest.mark.parametrize("indices", [(0,), (1,), (0, 1)])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 5, 7, 9), torch.float32), ((1, 130, 6, 5), torch.bfloat16), ((3, 2, 2, 2), torch.float16)]
)
def test_matches_formula(shape, dtype, indices):
    assert_matches(
        lambda x: concat_outputs(pool(x), indices),
        lambda x: concat_outputs((F.max_pool2d(x, 2), x), indices),
        create_map(*shape, dtype=dtype),
    )


def test_compiled_strided_input_matches_formula():
    compiled = torch.compile(lambda x: concat_outputs(pool(x[:, 1:4])), fullgraph=True, backend="aot_eager")
    assert_matches(compiled, lambda x: concat_outputs((F.max_pool2d(x[:, 1:4], 2), x[:, 1:4])), create_map(2, 5, 4, 6))


def test_vgg_gradient_through_skip_tensors(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(vgg, "CHANNELS", (4,) * 5)
    weights = {}
    for seed, (_, key, shape) in enumerate(vgg.list_convolutions("vgg16")):
        weights |= {f"{key}.weight": randn(*shape, seed=seed) / 5, f"{key}.bias": randn(4, seed=seed).abs()}
    model, image = vgg.VGG(weights).to(DEVICE), randn(1, 3, 16, 18)

    def compute_maps(image):
        return concat_outputs(model(image), range(5))

    monkeypatch.setattr(dispatch, "get_triton_unsupported_reason", lambda *_: "")
    actual = compute_output_and_gradients(compute_maps, [image])
    monkeypatch.setattr(dispatch, "get_triton_unsupported_reason", lambda *_: "disabled by the test")
    model.double()
    expected = compute_output_and_gradients(compute_maps, [image.double()])
    torch.testing.assert_close(actual, expected, check_dtype=False, rtol=1e-4, atol=1e-4)


def test_nan_and_infinity_propagate():
    x = create_map(1, 5, 2, 2)
    x[0, 4] = -torch.inf
    for tap in range(4):
        x[0, tap, tap // 2, tap % 2] = torch.nan
    torch.testing.assert_close(pool(x)[0], F.max_pool2d(x, 2), equal_nan=True)


def test_empty_batch_and_errors():
    x = create_map(2, 3, 4, 4).requires_grad_()
    assert max_pool2x2(x[:0])[0].shape == (0, 3, 2, 2)
    with pytest.raises(ValueError, match="at least 2×2"):
        pool(x[:, :, :1])
    with pytest.raises(RuntimeError, match="channels-last"):
        which_backend(max_pool2x2, x.contiguous(), backend="triton")
    with pytest.raises(RuntimeError, match="second derivatives"):
        torch.autograd.grad(pool(x)[0].square().sum(), x, create_graph=True)[0].sum().backward()


def launch_shapes():
    for shape, dtype in [((4, 512, 512, 64), torch.float16), ((3, 5, 7, 131), torch.float32)]:
        x = torch.empty(shape, dtype=dtype, requires_grad=True).movedim(3, 1)
        outputs = pool(x)
        torch.autograd.grad(outputs, x, [torch.empty_like(y) for y in outputs])


@pytest.mark.slow
def test_kernel_compiles_without_spills():
    assert assert_compiles(launch_shapes) == {"max_pool_kernel"}
