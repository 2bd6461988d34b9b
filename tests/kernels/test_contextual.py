import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from allaprima.kernels import contextual_loss
from allaprima.kernels.contextual import fallback, ops, reference
from allaprima.kernels.nn import ContextualLoss
from allaprima.kernels.self_check import compute_output_and_gradients
from tests.kernels.helpers import DEVICE, ROOT, assert_matches, randn, run_python
from tests.seeded import create_normal

backends = pytest.mark.parametrize("backend", ["torch", "triton"])
variants = pytest.mark.parametrize("variant", ["cocosnet", "mechrez"])


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(ops, "BLOCK_NUMEL", {"cpu": (1,), "gpu": (1,)})
    monkeypatch.setattr(ops, "MIN_BLOCK_ROWS", 24)


def assert_matches_reference(x, y, backend, atol=0.0, **options):
    fused_function = partial(contextual_loss, backend=backend, **options)
    assert_matches(fused_function, partial(reference.contextual_loss, **options), x, y, atol=atol)


@pytest.mark.parametrize(
    ("loss", "dtype", "tolerance"),
    [
        (reference.contextual_loss, torch.float64, 1e-9),
        (contextual_loss, torch.float64, 1e-9),
        (partial(contextual_loss, backend="triton"), torch.float32, 1e-6),
    ],
)
def test_values_match_cocosnet(loss, dtype, tolerance):
    expected = json.loads((ROOT / "tests/parity/cocosnet.json").read_text())["contextual"]
    x, y = (create_normal(name, expected["shape"]).to(DEVICE, dtype) for name in ("generated", "exemplar"))
    value = loss(x.requires_grad_(), y)
    assert value.item() == pytest.approx(expected["loss"], abs=tolerance)
    gradient = torch.autograd.grad(value, x)[0].flatten()[::97]
    assert gradient.tolist() == pytest.approx(expected["gradient_every_97"], abs=tolerance / 10)


def test_mechrez_matches_published_formula():
    x, y = randn(2, 5, 3, 2, dtype=torch.float64), randn(2, 5, 2, 4, dtype=torch.float64, seed=1)
    mean = y.mean((0, 2, 3), keepdim=True)
    d = (1 - torch.cosine_similarity((x - mean).flatten(2)[..., None], (y - mean).flatten(2)[..., None, :])) / 2
    w = ((1 - d / (d.amin(2, keepdim=True) + 1e-5)) / 0.5).exp()
    expected = -(w / w.sum(2, keepdim=True)).amax(1).mean(1).log()
    torch.testing.assert_close(contextual_loss(x, y, variant="mechrez", bandwidth=0.5, reduction="none"), expected)


@backends
@variants
@pytest.mark.parametrize(
    ("x", "y"),
    [((2, 16, 9, 7), (2, 16, 5, 6)), ((3, 8, 2, 5), (3, 8, 2, 5)), ((1, 32, 2, 2), (1, 32, 42, 50))],
    ids=["rows of an image", "several images", "long rows"],
)
def test_values_and_gradients_block_by_block(x, y, variant, backend, small_blocks):
    assert_matches_reference(randn(*x), randn(*y, seed=1), backend, variant=variant)


@variants
@pytest.mark.parametrize("batch", [1, 2])
def test_onednn_products(variant, batch, monkeypatch):
    monkeypatch.setattr(fallback, "USE_ONEDNN", True)
    assert_matches_reference(randn(batch, 64, 23, 24), randn(batch, 64, 25, 22, seed=1), "torch", variant=variant)


@variants
def test_float64_is_exact(variant, small_blocks):
    inputs = [randn(2, 8, 7, 7, dtype=torch.float64, seed=seed) for seed in range(2)]
    fused_function, expected = (
        compute_output_and_gradients(partial(f, variant=variant), inputs)
        for f in (contextual_loss, reference.contextual_loss)
    )
    torch.testing.assert_close(fused_function, expected, atol=1e-13, rtol=0)


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    batch=st.integers(1, 3),
    channels=st.integers(8, 40),
    sizes=st.tuples(*[st.integers(2, 6)] * 4),
    orders=st.tuples(*[st.permutations(range(4))] * 2),
    variant=st.sampled_from(["cocosnet", "mechrez"]),
    bandwidth=st.sampled_from([0.1, 0.5, 2]),
    requires_grad=st.sampled_from([0, 1]),
)
def test_any_shape_strides_and_subset_of_gradients(batch, channels, sizes, orders, variant, bandwidth, requires_grad):
    shapes = (batch, channels, *sizes[:2]), (batch, channels, *sizes[2:])
    x, y = (
        torch.empty_permuted(shape, order, device=DEVICE).copy_(randn(*shape, seed=seed))
        for seed, (shape, order) in enumerate(zip(shapes, orders, strict=True))
    )

    def call_with_one_leaf(loss, z):
        return loss(*((x.to(z), z) if requires_grad else (z, y.to(z))), variant=variant, bandwidth=bandwidth)

    for backend in ("torch", "triton"):
        fused_function = partial(call_with_one_leaf, partial(contextual_loss, backend=backend))
        assert_matches(
            fused_function, partial(call_with_one_leaf, reference.contextual_loss), (x, y)[requires_grad], atol=1e-6
        )


@backends
@variants
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_sixteen_bit_features_give_a_float32_loss(autocast, dtype, variant, backend):
    x, y = (randn(1, 64, 5, 6, dtype=dtype, seed=seed).to(memory_format=torch.channels_last) for seed in range(2))
    with torch.autocast(DEVICE, torch.float16, enabled=autocast):
        loss, *gradients = compute_output_and_gradients(
            partial(contextual_loss, variant=variant, backend=backend), [x, y]
        )
    expected = compute_output_and_gradients(
        partial(reference.contextual_loss, variant=variant), [x.double(), y.double()]
    )
    assert loss.dtype == torch.float32 and loss.item() == pytest.approx(expected[0].item(), rel=2**-10)
    for gradient, target in zip(gradients, expected[1:], strict=True):
        assert gradient.dtype == dtype and gradient.is_contiguous(memory_format=torch.channels_last)
        assert (gradient - target).norm() <= 4 * torch.finfo(dtype).eps * target.norm()


@backends
@variants
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_degenerate_features_give_finite_results(dtype, variant, backend):
    noise = randn(1, 24, 3, 5, dtype=dtype)
    zero, flat, one_color = torch.zeros_like(noise), torch.full_like(noise, 0.3), noise[..., :1, :1].expand_as(noise)
    pairs = [(zero, zero), (flat, flat), (noise, noise), (zero, noise), (noise, zero), (one_color, one_color)]
    pairs += [(noise[:, :1], noise[:, :1]), (noise[..., :1, :1], -noise[..., :1, :1]), (noise + 1000, noise + 1000)]
    for pair in pairs:
        results = compute_output_and_gradients(partial(contextual_loss, variant=variant, backend=backend), pair)
        assert all(x.isfinite().all() for x in results)
    identical = compute_output_and_gradients(partial(contextual_loss, variant=variant, backend=backend), (noise, noise))
    assert all(x.abs().max() < 1e-6 for x in identical)


@backends
@variants
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("which", [0, 1])
def test_nan_propagates_to_loss(which, variant, backend):
    inputs = [randn(1, 8, 3, 3, seed=seed) for seed in range(2)]
    inputs[which][0, 0, 1, 1] = torch.nan
    assert contextual_loss(*inputs, variant=variant, backend=backend).isnan()


@backends
@variants
def test_empty_batch(variant, backend):
    x = torch.empty(0, 4, 2, 2, device=DEVICE, requires_grad=True)
    losses = contextual_loss(x, x, variant=variant, reduction="none", backend=backend)
    assert losses.shape == (0,) and torch.autograd.grad(losses.sum(), x)[0].shape == x.shape


@variants
def test_flops_match_dense_formula_and_memory_is_linear(variant, small_blocks, monkeypatch):
    sizes, reduce_block = [], fallback.reduce_block

    class RecordSizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.extend(
                x.numel() for x in (result if isinstance(result, tuple) else [result]) if isinstance(x, torch.Tensor)
            )
            return result

    x, y = randn(2, 4, 16, 16).requires_grad_(), randn(2, 4, 16, 16, seed=1)
    monkeypatch.setattr(fallback, "reduce_block", lambda *args: call_in_mode(RecordSizes(), reduce_block, *args))
    flops = []
    for loss in (partial(contextual_loss, backend="torch"), reference.contextual_loss):
        with FlopCounterMode(display=False) as counter:
            loss(x, y, variant=variant).backward()
        flops.append(counter.get_total_flops())
    assert flops[0] == flops[1] > 0
    assert max(sizes) == 24 * 256


def call_in_mode(mode, function, *args):
    with mode:
        return function(*args)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(4, 2, 2)}, ValueError, "x must be .N, C, H, W"),
        ({"y": torch.zeros(1, 4, 0, 2)}, ValueError, "y must be .N, C, H, W"),
        ({"y": torch.zeros(1, 3, 2, 2)}, ValueError, "y must have x's batch and channels"),
        ({"x": torch.zeros(1, 4, 2, 2).long()}, TypeError, "x must be a floating-point"),
        ({"y": torch.zeros(1, 4, 2, 2, device="meta")}, ValueError, "y must be on x's device"),
        ({"variant": "cx"}, ValueError, "variant must be"),
        ({"bandwidth": 0}, ValueError, "bandwidth must be"),
        ({"reduction": "sum"}, ValueError, "reduction must be"),
        ({"backend": "xformers"}, ValueError, "backend must be"),
        ({"y": torch.zeros(1, 4, 2, 2).double(), "backend": "triton"}, RuntimeError, "not torch.float64"),
    ],
)
def test_invalid_argument_is_named_in_error(change, error, message):
    with pytest.raises(error, match=message):
        contextual_loss(**dict.fromkeys("xy", torch.zeros(1, 4, 2, 2)) | change)


def test_module_accepts_cocosnet_arguments():
    x, y = randn(2, 8, 3, 3), randn(2, 8, 3, 3, seed=1)
    torch.testing.assert_close(
        ContextualLoss(variant="mechrez")(x, y), reference.contextual_loss(x, y, variant="mechrez")
    )
    each = torch.stack([reference.contextual_loss(x[i, None], y[i, None], bandwidth=0.3) for i in range(2)])
    torch.testing.assert_close(ContextualLoss(SimpleNamespace(PONO=True))(x, y, h=0.3), each)
    with pytest.raises(ValueError, match="PONO"):
        ContextualLoss(SimpleNamespace(PONO=False))


PEAK_MEMORY = """
import re, sys, torch
from allaprima.kernels import contextual_loss

def read_megabytes(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6

x, y = (torch.randn(1, 256, 128, 128) for _ in range(2))
before = read_megabytes("VmRSS")
contextual_loss(x.requires_grad_(), y, variant=sys.argv[1]).backward()
print(read_megabytes("VmHWM") - before)
"""


@pytest.mark.slow
@variants
def test_large_maps_add_under_600_mb(variant):
    added = float(run_python("-c", PEAK_MEMORY, variant))
    print(f"{variant}: {added:.0f} MB")
    assert added < 600


@pytest.mark.gpu
@variants
def test_large_maps_on_a_gpu(variant):
    # Each position of x is a noisy copy of one of y, so that rounding cannot change which is nearest.
    y = randn(1, 256, 128, 128, dtype=torch.float16)
    x = y.flip(3) + randn(*y.shape, dtype=torch.float16, seed=1)
    results = {}
    for backend in ("triton", "torch"):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        leaf = x.clone().requires_grad_()
        loss = contextual_loss(leaf, y, variant=variant, bandwidth=0.5, backend=backend)
        results[backend] = loss.item(), torch.autograd.grad(loss * 2**14, leaf)[0].float()
        assert torch.cuda.max_memory_allocated() - before < 600e6
    (loss, gradient), (expected_loss, expected) = results.values()
    assert loss == pytest.approx(expected_loss, rel=1e-3)
    assert (gradient - expected).norm() <= 4e-3 * expected.norm()
