"""`swap` leaves code that it does not know, and a swapped module follows later changes to its layers."""

import copy
import pickle
from functools import partial, wraps

import pytest
import timm.layers
import torch
import torch.nn.functional as F
from diffusers.models.resnet import ResnetBlock2D
from timm.models import swin_transformer as timm_swin
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations
from torchvision.models import swin_transformer as torchvision_swin
from torchvision.models.video.swin_transformer import SwinTransformer3d

from allaprima.kernels.nn import swap, swapping
from allaprima.kernels.nn.fingerprints import has_same_operations
from tests.kernels.helpers import DEVICE, randn
from tests.kernels.test_swap import assert_unchanged, list_operators, swap_copy
from tests.kernels.third_party_modules import (
    AdaIN,
    CocosnetSpade,
    ContextualLoss_forward,
    GroupNorm32,
    NvlabsSpade,
    apply_positional_norm,
)

create_spade = partial(NvlabsSpade, "instance", 4, 3)
create_timm_block = partial(timm_swin.SwinTransformerBlock, 8, (4, 4), 2, window_size=2, shift_size=1)
create_resnet_block = partial(ResnetBlock2D, in_channels=4, temb_channels=3, groups=2)


def create_sequential():
    return nn.Sequential(nn.InstanceNorm2d(4), nn.ReLU())


def scale_large_batch(x):
    """A branch that comparing two modules on small random inputs does not take."""
    return 2 * x if x.shape[0] > 100 else x


def add_branch(base, method="forward"):
    """Return a subclass of `base` whose `method` differs only for large batches."""

    @wraps(getattr(base, method))
    def call(self, *args, **kwargs):
        return scale_large_batch(getattr(base, method)(self, *args, **kwargs))

    return type(base.__name__, (base,), {method: call})


def modify(module, change):
    change(module)
    return module


class FrameGroupNorm(nn.GroupNorm):
    def forward(self, x):
        if x.ndim == 5:
            return super().forward(x.transpose(1, 2).flatten(0, 1)).unflatten(0, (len(x), -1)).transpose(1, 2)
        return super().forward(x)


class GuardedInstanceNorm(nn.InstanceNorm2d):
    def forward(self, x):
        return x if x.shape[2:] == (1, 1) else super().forward(x)


class ClampedAdaIN(AdaIN):
    def forward(self, x, s):
        return super().forward(x, s).clamp(-1e4, 1e4)


class RecordingAdaIN(AdaIN):
    def forward(self, x, s):
        self.last_style = s
        return super().forward(x, s)


class AdaINWithAnOption(AdaIN):
    def forward(self, x, s, strength=1):
        return super().forward(x, s) * strength


class AdaINWithABackend(AdaIN):
    backend = "cudnn"


class ContextualLossWithOtherDefault(ContextualLoss_forward):
    def forward(self, x, y, h=0.5, feature_centering=True):
        return super().forward(x, y, h, feature_centering)


UNKNOWN = "is not code that"
UNSUPPORTED = "its layers or options are not"
LEFT_MODULES = {
    "video branch": (lambda: FrameGroupNorm(2, 4), UNKNOWN),
    "1x1 branch": (lambda: GuardedInstanceNorm(4), UNKNOWN),
    "clamp": (lambda: ClampedAdaIN(6, 4), UNKNOWN),
    "side effect": (lambda: RecordingAdaIN(6, 4), UNKNOWN),
    "argument": (lambda: AdaINWithAnOption(6, 4), UNKNOWN),
    "default": (ContextualLossWithOtherDefault, UNKNOWN),
    "helper method": (lambda: add_branch(nn.InstanceNorm2d, "_apply_instance_norm")(4), "_apply_instance_norm"),
    "spade": (lambda: add_branch(NvlabsSpade)("batch", 4, 3), UNKNOWN),
    "contextual": (add_branch(ContextualLoss_forward), UNKNOWN),
    "diffusers": (lambda: add_branch(ResnetBlock2D)(in_channels=4, groups=2), UNKNOWN),
    "torchvision": (lambda: add_branch(torchvision_swin.ShiftedWindowAttention)(8, [2, 2], [1, 1], 2), UNKNOWN),
    "timm block": (lambda: add_branch(timm_swin.SwinTransformerBlock, "_attn")(8, (4, 4), 2), UNKNOWN),
    "timm attention": (
        lambda: modify(create_timm_block(), lambda m: m.add_module("attn", add_branch(type(m.attn))(8, 2, None, 2))),
        "forward of its attn",
    ),
    "edited mask": (lambda: modify(create_timm_block(), lambda m: m.attn_mask.zero_()), "differ from the replacement"),
    "attribute": (lambda: AdaINWithABackend(6, 4), "attribute 'backend'"),
    "hook": (lambda: modify(create_spade(), lambda m: nn.utils.spectral_norm(m.mlp_gamma)), "hook"),
    "activation": (lambda: modify(create_spade(), lambda m: m.mlp_shared.add_module("1", nn.ReLU6())), UNSUPPORTED),
    "running statistics": (lambda: nn.InstanceNorm2d(4, track_running_stats=True), "running statistics"),
    "exception": (lambda: modify(AdaIN(6, 4), lambda m: delattr(m, "norm")), "compared (AttributeError"),
}


@pytest.mark.parametrize(("create_module", "reason"), LEFT_MODULES.values(), ids=LEFT_MODULES)
def test_module_is_left(create_module, reason):
    module = create_module()
    original_class = type(module)
    report = swap(nn.ModuleDict({"layer": module}))
    assert reason in report.left["layer"] and type(module) is original_class


def test_forward_without_source_is_left():
    namespace = {"nn": nn}
    exec("def forward(self, x):\n    return nn.GroupNorm.forward(self, x)", namespace)
    assert UNKNOWN in swap(type("Norm", (nn.GroupNorm,), {"forward": namespace["forward"]})(2, 4)).left[""]


class TypeCastGroupNorm(nn.GroupNorm):
    def forward(self, x):
        return super(TypeCastGroupNorm, self).forward(x.float()).type(x.dtype)  # noqa: UP008


class InitializedInstanceNorm(nn.InstanceNorm2d):
    def reset_parameters(self):
        nn.init.zeros_(self.weight)


@pytest.mark.parametrize(
    "original",
    [TypeCastGroupNorm(2, 4), timm.layers.GroupNorm(4, 2), InitializedInstanceNorm(4, affine=True)],
    ids=lambda module: type(module).__name__,
)
def test_subclass_with_known_code_is_swapped(original):
    model, report = swap_copy(original)
    assert list(report.swapped) == [""]
    assert_unchanged(model, original, randn(2, 4, 3, 3))


def test_unknown_norm_of_spade_is_still_called():
    original = CocosnetSpade(4, 3, lambda x: scale_large_batch(apply_positional_norm(x)))
    model, report = swap_copy(original)
    assert report.swapped == {"": "SPADE"}
    assert_unchanged(model, original, randn(101, 4, 2, 2), randn(101, 3, 2, 2))


SCALE = 2


def compute_expected(x, y):
    return F.softmax(x * 2 + y, 1)


def compute_with_temporaries(a, b):
    """A docstring."""
    doubled, unused = 2 * a, b.size(0)  # noqa: F841
    return F.softmax(dim=1, input=b + doubled)


def compute_with_swapped_arguments(y, x):
    return F.softmax(x * 2 + y, 1)


def compute_with_unused_call(x, y):
    _ = x.add_(1)
    return compute_expected(x, y)


def compute_in_place(x, y):
    x *= 2
    return F.softmax(x + y, 1)


def compute_with_branch(x, y):
    if x.ndim == 5:
        y = -y
    return compute_expected(x, y)


def compute_with_assertion(x, y):
    assert x.ndim == 4
    return compute_expected(x, y)


def compute_with_global_variable(x, y):
    return F.softmax(x * SCALE + y, 1)


def compute_recursively(x, y):
    return compute_recursively(x, y)


@pytest.mark.parametrize(
    "function",
    [
        compute_with_temporaries,
        compute_with_swapped_arguments,
        compute_with_unused_call,
        compute_in_place,
        compute_with_branch,
        compute_with_assertion,
        compute_with_global_variable,
        compute_recursively,
        torch.no_grad()(compute_expected),
    ],
)
def test_only_spelling_is_ignored_when_functions_are_compared(function):
    assert has_same_operations(function, compute_expected) == (function is compute_with_temporaries)


def test_video_swin_is_left():
    original = SwinTransformer3d([2, 4, 4], 16, [2], [2], [2, 4, 4], num_classes=3).eval()
    model, report = swap_copy(original)
    assert not report.swapped and all(UNKNOWN in report.left[f"features.0.{index}.attn"] for index in (0, 1))
    assert_unchanged(model, original, randn(1, 3, 4, 16, 16))


def test_interrupt_restores_every_module(monkeypatch):
    def raise_interrupt(module, backend):
        raise KeyboardInterrupt

    def get_state():
        return [(type(module), set(vars(module))) for module in model.modules()]

    model = nn.Sequential(create_sequential(), create_spade())
    expected = get_state()
    monkeypatch.setattr(swapping, "_fuse_activations", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        swap(model)
    assert get_state() == expected


def add_hook(layer):
    layer.register_forward_hook(lambda module, inputs, output: output.square())


def replace_forward(layer):
    forward = layer.forward
    layer.forward = lambda *args, **kwargs: forward(*args, **kwargs).square()


def add_gradient_hook(layer):
    layer.register_full_backward_pre_hook(lambda module, gradients: (2 * gradients[0],))


SPADE_SHAPES = [(2, 4, 6, 6), (2, 3, 3, 3)]
MODELS = {
    "nvlabs": (create_spade, SPADE_SHAPES),
    "cocosnet": (partial(CocosnetSpade, 4, 3), SPADE_SHAPES),
    "adain": (partial(AdaIN, 3, 4), [(2, 4, 3, 3), (2, 3)]),
    "sequential": (create_sequential, [(2, 4, 3, 3)]),
    "diffusers": (create_resnet_block, [(2, 4, 3, 3), (2, 3)]),
    "timm": (create_timm_block, [(1, 4, 4, 8)]),
    "torchvision": (partial(torchvision_swin.ShiftedWindowAttention, 8, [2, 2], [1, 1], 2), [(1, 4, 4, 8)]),
    "contextual": (ContextualLoss_forward, [(2, 8, 3, 3)] * 2),
}


def create_pair(name, backend="torch"):
    """Return a swapped model, its original, and inputs."""
    create_model, shapes = MODELS[name]
    torch.manual_seed(0)
    original = create_model()
    model, report = swap_copy(original, backend)
    assert report.swapped
    return model, original, [randn(*shape, seed=seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize(
    "change", [add_hook, add_gradient_hook, replace_forward, nn.utils.spectral_norm, parametrizations.spectral_norm]
)
@pytest.mark.parametrize("name", [name for name in MODELS if name != "contextual"])
def test_later_change_to_any_layer_takes_effect(name, change):
    model, original, inputs = create_pair(name)
    for path, layer in original.named_modules():
        if change.__name__ != "spectral_norm" or isinstance(layer, nn.Conv2d | nn.Linear):
            pair = copy.deepcopy(model), copy.deepcopy(original)
            for module in pair:
                torch.manual_seed(0)
                change(module.get_submodule(path))
            assert_unchanged(*pair, *inputs)


@pytest.mark.parametrize(
    ("name", "path", "value"),
    [
        ("nvlabs", "param_free_norm", nn.Identity()),
        ("nvlabs", "param_free_norm.eps", 0.5),
        ("nvlabs", "mlp_shared.1", nn.GELU()),
        ("nvlabs", "mlp_gamma.padding_mode", "circular"),
        ("nvlabs", "mlp_beta", nn.Conv2d(128, 4, 3, padding=2, dilation=2)),
        ("cocosnet", "pad", nn.ZeroPad2d(1)),
        ("cocosnet", "param_free_norm", torch.tanh),
        ("adain", "norm", nn.InstanceNorm2d(4, affine=True)),
        ("adain", "fc", nn.Sequential(nn.Linear(3, 8))),
        ("sequential", "0._apply_instance_norm", torch.tanh),
        ("timm", "attn.softmax", nn.Sigmoid()),
        ("timm", "attn.proj_drop", nn.Tanh()),
        ("timm", "attn.scale", 3.0),
        ("timm", "attn_mask", None),
        ("contextual", "opt.PONO", False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_later_assignment_takes_effect(name, path, value):
    model, original, inputs = create_pair(name)
    parent, _, attribute = path.rpartition(".")
    for module in (model, original):
        setattr(module.opt if parent == "opt" else module.get_submodule(parent), attribute, copy.deepcopy(value))
        module.to(DEVICE)
    assert_unchanged(model, original, *inputs)


@pytest.mark.parametrize(
    ("name", "patched_class"),
    [
        ("nvlabs", NvlabsSpade),
        ("nvlabs", nn.Conv2d),
        ("sequential", nn.InstanceNorm2d),
        ("timm", timm_swin.WindowAttention),
    ],
)
def test_later_patch_of_a_class_takes_effect(name, patched_class, monkeypatch):
    model, original, inputs = create_pair(name)
    forward = patched_class.forward
    monkeypatch.setattr(
        patched_class, "forward", wraps(forward)(lambda *args, **kwargs: forward(*args, **kwargs).sin())
    )
    assert_unchanged(model, original, *inputs)


def test_global_hook_sees_every_layer():
    model, original, inputs = create_pair("nvlabs")
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, output: output.sin()):
        assert_unchanged(model, original, *inputs)


def test_operator_runs_again_after_a_hook_is_removed():
    model, _, inputs = create_pair("nvlabs", "triton")
    fused_operators = list_operators(model, *inputs)
    assert any(name.startswith("allaprima::") for name in fused_operators)
    with model.mlp_gamma.register_forward_hook(lambda *_: None):
        assert not any(name.startswith("allaprima::") for name in list_operators(model, *inputs))
    assert list_operators(model, *inputs) == fused_operators


@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("adain", [(4, 3, 3), (2, 3)]),
        ("cocosnet", [*SPADE_SHAPES, (2, 4, 3, 3)]),
        ("contextual", [(2, 8, 3, 3), (2, 8, 3, 3), ()]),
    ],
    ids=["unbatched", "similarity per channel", "tensor bandwidth"],
)
def test_call_that_the_operator_rejects_runs_the_original_code(name, shapes):
    model, original, _ = create_pair(name)
    assert_unchanged(model, original, *(randn(*shape, 1, seed=seed)[..., 0].exp() for seed, shape in enumerate(shapes)))


def test_forward_mode_derivative_is_unchanged():
    model, original, (x,) = create_pair("sequential", "triton")
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, randn(*x.shape, seed=5))
        torch.testing.assert_close(*(forward_ad.unpack_dual(module(dual)).tangent for module in (model, original)))


def test_module_whose_class_was_edited_is_unpickled_unswapped(monkeypatch):
    serialized = pickle.dumps(swap_copy(GroupNorm32(2, 4))[0])
    monkeypatch.setattr(GroupNorm32, "forward", add_branch(nn.GroupNorm).forward)
    assert type(pickle.loads(serialized)) is GroupNorm32
