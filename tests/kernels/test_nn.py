import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from allaprima.kernels import nn as fused
from bench.baselines import stargan
from tests.kernels import third_party_modules
from tests.kernels.helpers import DEVICE, randn

double = partial(randn, dtype=torch.float64)


def assert_same(module_under_test, original, *inputs):
    """Outputs, gradients and state dicts, over two training calls and one in evaluation."""
    for training in (True, True, False):
        results = []
        for module in (module_under_test, original):
            leaves = [x.clone().requires_grad_() for x in inputs]
            output = module.to(DEVICE, torch.float64).train(training)(*leaves)
            gradients = torch.autograd.grad(output, [*leaves, *module.parameters()], double(*output.shape, seed=9))
            results.append((output, gradients, module.state_dict()))
        assert list(results[0][2]) == list(results[1][2])
        torch.testing.assert_close(*results, rtol=1e-8, atol=1e-9)


def copy_state(module_under_test, original):
    module_under_test.load_state_dict(original.state_dict())
    return module_under_test, original


@pytest.mark.parametrize(("images", "styles"), [(2, 2), (2, 1), (1, 3)])
def test_adain(images, styles):
    pair = copy_state(fused.AdaIN(6, 4), third_party_modules.AdaIN(6, 4))
    assert_same(*pair, double(images, 4, 5, 3), double(styles, 6, seed=1))


@pytest.mark.parametrize("shape", [(2, 4, 5, 3), (4, 5, 3)])
@pytest.mark.parametrize("options", [{}, {"affine": True, "eps": 1e-3}, {"affine": True, "track_running_stats": True}])
def test_instance_norm(options, shape):
    assert_same(*copy_state(fused.InstanceNorm2d(4, **options), nn.InstanceNorm2d(4, **options)), double(*shape))


@pytest.mark.parametrize("options", [{}, {"affine": False, "eps": 1e-3}])
def test_group_norm(options):
    assert_same(*copy_state(fused.GroupNorm(2, 4, **options), nn.GroupNorm(2, 4, **options)), double(2, 4, 5))


@pytest.mark.parametrize("condition", [(2, 2), (4, 4), (16, 16), (5, 7), (32, 32), (2, 4)])
@pytest.mark.parametrize(("norm", "size"), [("instance", 3), ("batch", 3), ("syncbatch", 3), ("batch", 5)])
def test_nvlabs_spade(norm, size, condition):
    pair = copy_state(fused.SPADE(f"spade{norm}{size}x{size}", 4, 3), third_party_modules.NvlabsSpade(norm, 4, 3, size))
    assert_same(*pair, double(2, 4, 16, 16) + 2, double(2, 3, *condition, seed=1))


@pytest.mark.parametrize("similarity", [[], [(2, 1, 4, 4)]])
def test_cocosnet_spade(similarity):
    pair = copy_state(fused.SPADE("spadesyncbatch3x3", 4, 3, PONO=True), third_party_modules.CocosnetSpade(4, 3))
    assert_same(*pair, *(double(*shape) for shape in [(2, 4, 16, 16), (2, 3, 2, 2), *similarity]))


@pytest.mark.parametrize("layer", ["mlp_shared.{}", "mlp_gamma", "mlp_beta"])
@pytest.mark.parametrize("is_cocosnet", [False, True])
def test_spade_module_runs_the_spectral_norm_of_its_layers(is_cocosnet, layer):
    pair = (
        (fused.SPADE("spadebatch3x3", 4, 3, PONO=True), third_party_modules.CocosnetSpade(4, 3))
        if is_cocosnet
        else (fused.SPADE("spadebatch3x3", 4, 3), third_party_modules.NvlabsSpade("batch", 4, 3))
    )
    for module in pair:
        nn.utils.spectral_norm(module.get_submodule(layer.format(int(is_cocosnet))))
    assert_same(*copy_state(*pair), double(2, 4, 8, 8), double(2, 3, 2, 2, seed=1))


def test_contextual_loss_accepts_cocosnet_options():
    original = third_party_modules.ContextualLoss_forward()
    assert_same(fused.ContextualLoss(original.opt), original, double(2, 8, 4, 5), double(2, 8, 4, 5, seed=1))


def test_window_attention_equals_multi_head_attention_on_each_window():
    module_under_test = fused.WindowAttention(8, (2, 3), num_heads=2, qkv_bias=True).to(DEVICE, torch.float64)
    original = nn.MultiheadAttention(8, 2, batch_first=True).to(DEVICE, torch.float64)
    original.in_proj_weight, original.in_proj_bias, original.out_proj = (
        module_under_test.qkv.weight,
        module_under_test.qkv.bias,
        module_under_test.proj,
    )
    x = double(2, 4, 6, 8)
    window = x[:, 2:, 3:].flatten(1, 2)
    expected = original(window, window, window)[0]
    torch.testing.assert_close(module_under_test(x)[:, 2:, 3:].flatten(1, 2), expected)
    torch.testing.assert_close(module_under_test(window), expected)


@pytest.mark.parametrize(
    ("module", "shapes"),
    [
        (fused.AdaIN(6, 4, negative_slope=0.2), [(2, 4, 8, 8), (2, 6)]),
        (fused.InstanceNorm2d(4, affine=True), [(2, 4, 8, 8)]),
        (fused.GroupNorm(2, 4, silu=True), [(2, 4, 8, 8), (2, 4), (2, 4)]),
        (fused.SPADE("spadebatch3x3", 4, 3), [(2, 4, 8, 8), (2, 3, 2, 2)]),
        (fused.SPADE("spadebatch3x3", 4, 3, PONO=True), [(2, 4, 8, 8), (2, 3, 4, 4)]),
        (fused.WindowAttention(8, 2), [(2, 4, 4, 8)]),
        (fused.ContextualLoss(), [(2, 4, 3, 3), (2, 4, 2, 2)]),
    ],
)
def test_modules_compile_with_fullgraph(module, shapes):
    module, inputs = module.to(DEVICE), [randn(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    torch.testing.assert_close(torch.compile(module, fullgraph=True, backend="aot_eager")(*inputs), module(*inputs))


@pytest.mark.parametrize(
    ("call", "argument"),
    [
        (lambda: fused.AdaIN(6, 4)(torch.ones(1, 5, 2, 2), torch.ones(1, 6)), "x"),
        (lambda: fused.AdaIN(6, 4)(torch.ones(1, 4, 2, 2), torch.ones(1, 7)), "s"),
        (lambda: fused.SPADE("spadegroup3x3", 4, 3), "config_text"),
        (lambda: fused.SPADE("spadebatch3x3", 4, 3)(torch.ones(1, 4, 4, 4), torch.ones(1, 2, 4, 4)), "segmap"),
        (lambda: fused.WindowAttention(9), "num_heads"),
    ],
)
def test_invalid_argument_is_named_in_error(call, argument):
    with pytest.raises(ValueError, match=f": {argument} must"):
        call()


@pytest.mark.parametrize(
    ("make_module", "shapes"),
    [
        (partial(fused.AdaIN, 6, 4), [(2, 4, 4, 4), (2, 6)]),
        (partial(fused.InstanceNorm2d, 4), [(2, 4, 4, 4)]),
        (partial(fused.GroupNorm, 2, 4), [(2, 4, 4, 4)]),
        (partial(fused.SPADE, "spadeinstance3x3", 4, 3), [(2, 4, 4, 4), (2, 3, 2, 2)]),
    ],
    ids=["AdaIN", "InstanceNorm2d", "GroupNorm", "SPADE"],
)
def test_norm_modules_forward_their_keywords(make_module, shapes):
    def run_module(**keywords):
        torch.manual_seed(0)
        return make_module(**keywords).to(DEVICE)(*(randn(*shape) for shape in shapes))

    torch.testing.assert_close(run_module(negative_slope=0.2), F.leaky_relu(run_module(), 0.2))
    assert not torch.allclose(run_module(eps=1.0), run_module(), atol=0.01)
    with pytest.raises(ValueError, match="backend must"):
        run_module(backend="invalid")


def test_swap_sets_the_backend():
    module = nn.InstanceNorm2d(4)
    fused.swap(module, backend="triton")
    assert module.backend == "triton"


def test_swapping_a_stargan_generator():
    original = stargan.Generator(64, 1 / 16)
    for name, module in list(original.named_modules()):
        if isinstance(module, stargan.AdaIN):
            original.set_submodule(name, third_party_modules.StarganAdaIN(64, module.fc.out_features // 2))
    module_under_test = copy.deepcopy(original)
    parameters, state = list(module_under_test.parameters()), torch.get_rng_state()
    report = fused.swap(module_under_test)
    assert sorted(report.swapped.values()) == ["AdaIN"] * 8 + ["InstanceNorm2d"] * 9
    assert not report.left and "17 swapped, 0 left" in str(report)
    assert all(a is b for a, b in zip(parameters, module_under_test.parameters(), strict=True))
    assert torch.equal(state, torch.get_rng_state())
    assert_same(module_under_test, original, double(2, 3, 64, 64), double(2, 64))
    assert not fused.swap(module_under_test).swapped


@pytest.mark.parametrize(
    "make_norm",
    [
        partial(third_party_modules.NvlabsSpade, "syncbatch", labels=3),
        partial(third_party_modules.NvlabsSpade, "instance", labels=3),
        partial(third_party_modules.CocosnetSpade, labels=3),
        partial(third_party_modules.CocosnetV2Spade, labels=3),
    ],
)
def test_swapping_a_spade_generator(make_norm):
    original = third_party_modules.SpadeGenerator(3, make_norm)
    module_under_test = copy.deepcopy(original)
    report = fused.swap(module_under_test)
    assert list(report.swapped.values()) == ["SPADE"] * 15
    assert list(report.left) == [name for name, m in original.named_modules() if isinstance(m, nn.SyncBatchNorm)]
    assert_same(module_under_test, original, double(2, 3, 4, 4))


def test_swap_preserves_hooks_and_converts_the_root_module():
    module, calls = third_party_modules.AdaIN(6, 4), []
    module.register_forward_hook(lambda *_: calls.append(1))
    assert fused.swap(module).swapped == {"": "AdaIN"} and not calls
    module(torch.randn(1, 4, 3, 3), torch.randn(1, 6))
    assert isinstance(module, fused.AdaIN) and calls == [1]
    for loss in (third_party_modules.ContextualLoss_forward(), third_party_modules.ContextualLossV2()):
        assert fused.swap(loss).swapped == {"": "ContextualLoss"}
    with torch.device("meta"):
        assert fused.swap(third_party_modules.NvlabsSpade("batch", 4, 3)).swapped == {"": "SPADE"}
