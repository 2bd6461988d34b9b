"""`swap` on other libraries' models, its fusion of activations, its report, and PyTorch's tools on the result."""

import copy
import io
import pickle
from collections import Counter
from functools import partial

import onnxruntime
import pytest
import torch
from diffusers import AutoencoderKL
from diffusers.models.resnet import ResnetBlock2D
from timm.models import swin_transformer as timm_swin
from timm.models import swin_transformer_v2 as timm_swin_v2
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models import swin_transformer as torchvision_swin
from torchvision.models.feature_extraction import get_graph_node_names

from allaprima.kernels.nn import swap
from tests.kernels import third_party_modules
from tests.kernels.helpers import DEVICE, randn

BACKENDS = pytest.mark.parametrize("backend", ["torch", "triton"])


class OperatorLog(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(function.name())
        return function(*args, **(kwargs or {}))


def list_operators(model, *inputs):
    with OperatorLog() as log:
        model(*inputs)
    return log.names


def swap_copy(original, backend="torch"):
    """Randomize the parameters of `original`, and return a swapped copy and the report."""
    for seed, parameter in enumerate(original.to(DEVICE).parameters()):
        parameter.data += 0.2 * randn(*parameter.shape, seed=seed)
    model = copy.deepcopy(original)
    return model, swap(model, backend=backend)


def assert_unchanged(model, original, *inputs, select=lambda output: output):
    """Compare float32 outputs and gradients, outputs without autograd, and the state dicts."""
    results = []
    for module in (model, original):
        leaves = [x.clone().requires_grad_() for x in inputs]
        torch.manual_seed(0)
        with torch.backends.cudnn.flags(enabled=False):  # which would use TF32
            output = select(module(*leaves))
            grad_output = randn(*output.shape, seed=9)
            gradients = torch.autograd.grad(
                output, [*leaves, *module.parameters()], grad_output, materialize_grads=True
            )
            with torch.no_grad():
                results.append([output, select(module(*inputs)), *gradients])
    floor = 1e-6 * max(x.norm() for x in results[1])  # for gradients that are zero in exact arithmetic
    for actual, expected in zip(*results, strict=True):
        assert actual.shape == expected.shape and (actual - expected).norm() <= 1e-4 * expected.norm() + floor
    assert list(model.state_dict()) == list(original.state_dict())


@BACKENDS
def test_diffusers_autoencoder(backend):
    original = AutoencoderKL(block_out_channels=(8,), norm_num_groups=2, layers_per_block=1)
    model, report = swap_copy(original, backend)
    norms = [name for name, module in original.named_modules() if isinstance(module, nn.GroupNorm)]
    assert report.swapped == dict.fromkeys(norms, "GroupNorm")
    assert report.fused == {name: "SiLU" for name in norms if ".resnets." in name}
    assert set(report.left) == {"encoder.mid_block.attentions.0", "decoder.mid_block.attentions.0"}
    x = randn(1, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    assert_unchanged(model, original, x, select=lambda output: output.sample)


@BACKENDS
@pytest.mark.parametrize("time_embedding_norm", ["default", "scale_shift"])
def test_diffusers_unet_block(time_embedding_norm, backend):
    options = {"temb_channels": 3, "groups": 2, "dropout": 0.1, "output_scale_factor": 2.0}
    original = ResnetBlock2D(in_channels=4, out_channels=6, time_embedding_norm=time_embedding_norm, **options)
    model, report = swap_copy(original, backend)
    assert report.fused == {"norm1": "SiLU", "norm2": "SiLU"}
    inputs = randn(2, 4, 3, 3), randn(2, 3)
    assert_unchanged(model, original, *inputs)
    assert list_operators(model, *inputs).count("aten::silu") == (1 if backend == "triton" else 3)


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_default_backend_adds_no_operator_on_a_cpu(needs_gradient):
    x = randn(1, 3, 8, 8, device="cpu").contiguous(memory_format=torch.channels_last)
    for original in (AutoencoderKL(block_out_channels=(8,), norm_num_groups=2), create_timm_swin()):
        model = copy.deepcopy(original)
        assert swap(model).swapped
        with torch.set_grad_enabled(needs_gradient):
            before, after = (Counter(name.rstrip("_") for name in list_operators(m, x)) for m in (original, model))
        assert after <= before


def test_resampling_diffusers_block_is_reported():
    report = swap(ResnetBlock2D(in_channels=4, temb_channels=3, groups=2, down=True))
    assert len(report.swapped) == 2 and not report.fused and "resamples" in report.left[""]


def create_timm_swin(model_class=timm_swin.SwinTransformer, img_size=8, **options):
    sizes = {"patch_size": 2, "embed_dim": 8, "depths": (2, 1), "num_heads": (2, 2), "num_classes": 3}
    return model_class(img_size=img_size, window_size=2, drop_path_rate=0.0, **sizes | options)


def create_torchvision_swin(block=torchvision_swin.SwinTransformerBlock):
    return torchvision_swin.SwinTransformer([2, 2], 8, [2], [2], [2, 2], num_classes=3, block=block)


@BACKENDS
@pytest.mark.parametrize(
    ("create_model", "size"),
    [
        (create_timm_swin, (8, 8)),
        (partial(create_timm_swin, img_size=(6, 10), depths=(2,), num_heads=(1,)), (6, 10)),  # padded
        (partial(create_timm_swin, timm_swin_v2.SwinTransformerV2, depths=(2,), num_heads=(2,)), (8, 8)),
        (create_torchvision_swin, (4, 6)),  # padded, and shifted along one axis
        (partial(create_torchvision_swin, torchvision_swin.SwinTransformerBlockV2), (6, 4)),
    ],
    ids=["timm", "timm-padded", "timm-v2", "torchvision", "torchvision-v2"],
)
def test_swin(create_model, size, backend):
    original, x = create_model(), randn(1, 3, *size)
    model, report = swap_copy(original, backend)
    attention_count = sum(name.endswith(".attn") for name, _ in original.named_modules())
    assert len(report.swapped) == attention_count, report
    assert list(report.left) == [name for name, module in original.named_modules() if isinstance(module, nn.LayerNorm)]
    assert_unchanged(model, original, x)
    fused_count = list_operators(model, x).count("allaprima::biased_window_attention")
    assert fused_count == (attention_count if backend == "triton" else 0)


def test_timm_swin_can_be_resized_and_inspected_after_swap():
    original, x, weights = create_timm_swin(), randn(1, 3, 12, 12), []
    model, _ = swap_copy(original)
    for module in (model, original):
        module.set_input_size((12, 12), window_size=3)
    assert_unchanged(model, original, x)
    model.layers[0].blocks[1].attn.softmax.register_forward_hook(lambda *arguments: weights.append(arguments[2]))
    model(x)
    assert [w.shape for w in weights] == [(4, 2, 9, 9)]


@pytest.mark.parametrize(
    "create_layer",
    [
        partial(timm_swin.SwinTransformerBlock, 8, (4, 4), 2, window_size=2, shift_size=1, attn_drop=0.5),
        partial(torchvision_swin.ShiftedWindowAttention, 8, [2, 2], [1, 1], 2, attention_dropout=0.5),
    ],
)
def test_attention_dropout_is_preserved(create_layer):
    original = create_layer()
    model, report = swap_copy(original)
    assert list(report.swapped) == [""]
    assert_unchanged(model, original, randn(1, 4, 4, 8))


@BACKENDS
def test_munit_decoder(backend):
    original, inputs = third_party_modules.MunitDecoder(4), (randn(2, 3, 4, 3), randn(2, 3))
    model, report = swap_copy(original, backend)
    assert (report.swapped, report.fused) == ({"model.1": "AdaptiveInstanceNorm2d"}, {"model.1": "ReLU"})
    with pytest.raises(AssertionError, match="assign weight and bias"):
        model.model(inputs[0])
    assert_unchanged(model, original, *inputs)
    assert swap(original).swapped  # now with assigned tensors that are part of a graph


def create_sequential():
    shared = nn.SiLU()
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 1), third_party_modules.GroupNorm32(2, 4), shared),
        *(nn.InstanceNorm2d(4, affine=True), nn.LeakyReLU(0.2), nn.Hardtanh(inplace=True)),
        *(
            nn.InstanceNorm2d(4),
            shared,
            nn.GroupNorm(1, 4),
            nn.ReLU(inplace=True),
            nn.GroupNorm(2, 4),
            nn.GELU(),
            shared,
        ),
    )


@BACKENDS
def test_activations_are_fused_in_a_sequential(backend):
    original, x = create_sequential(), randn(2, 3, 4, 3)
    model, report = swap_copy(original, backend)
    assert report.fused == {"1": "SiLU", "3": "LeakyReLU", "6": "SiLU", "8": "ReLU"}
    assert str(report).endswith("5 swapped, 0 left, 4 fused")
    assert_unchanged(model, original, x)
    if backend == "triton":
        activations = [name for name in list_operators(model, x) if "lu" in name[-5:]]
        assert activations == ["aten::gelu", "aten::silu"]


def test_fused_layers_still_work_in_slices_and_with_hooks():
    original, x, outputs = create_sequential(), randn(2, 3, 4, 3), []
    model, _ = swap_copy(original)
    with torch.no_grad():
        torch.testing.assert_close(model[2:](model[:2](x)), original(x))
        model[1].register_forward_hook(lambda *arguments: outputs.append(arguments[2]))
        torch.testing.assert_close(model(x), original(x))
        torch.testing.assert_close(outputs, [original[:2](x)])


def test_report_names_every_norm_and_attention_layer_that_is_left():
    class PixelNorm(nn.Module):
        pass

    class AttnBlock(nn.ModuleDict):
        pass

    layers = {
        "batch": nn.BatchNorm2d(4),
        "instance": nn.InstanceNorm1d(4),
        "rms": nn.RMSNorm(4),
        "pixel": PixelNorm(),
        "block": AttnBlock({"attention": nn.MultiheadAttention(4, 2)}),
        "conv": nn.utils.parametrizations.spectral_norm(nn.Conv2d(4, 4, 1)),
        "parametrized": nn.utils.parametrizations.weight_norm(nn.GroupNorm(2, 4)),
        "adain": third_party_modules.AdaIN(3, 4),
    }
    model = nn.ModuleDict(layers)
    report = swap(model)
    assert list(report.left) == ["batch", "instance", "rms", "pixel", "block.attention", "parametrized"]
    assert report.left["batch"] == "there is no fused kernel for BatchNorm2d"
    assert "left block.attention: MultiheadAttention is not" in str(report)
    repeated = swap(model)
    assert repeated.left == report.left and not repeated.swapped


def test_callers_keywords_and_options_still_work():
    original, x, y = third_party_modules.ContextualLoss_forward(), randn(2, 8, 3, 3), randn(2, 8, 3, 3, seed=1)
    loss, report = swap_copy(original)
    assert report.swapped == {"": "ContextualLoss"}
    assert "allaprima::contextual_affinity" in list_operators(partial(loss, Y_features=y, X_features=x))
    for options in ({}, {"h": 0.5}, {"feature_centering": False}):
        torch.testing.assert_close(loss(Y_features=y, X_features=x, **options), original(x, y, **options))
    norm, _ = swap_copy(third_party_modules.GroupNorm32(2, 8))
    torch.testing.assert_close(norm(x=x), norm(x))


def test_invalid_backend_is_rejected_before_any_change():
    module = nn.GroupNorm(2, 4)
    with pytest.raises(ValueError, match="swap: backend must"):
        swap(module, backend="cuda")
    assert type(module) is nn.GroupNorm


class MixedModel(nn.Module):
    """One layer of every kind that `swap` replaces and that PyTorch's tracers support."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 4, 1), nn.GroupNorm(2, 4), nn.SiLU(), nn.InstanceNorm2d(4), nn.ReLU())
        self.adain = third_party_modules.AdaIN(4, 4)
        self.spade = third_party_modules.NvlabsSpade("instance", 4, 3, size=1)
        self.attention = torchvision_swin.ShiftedWindowAttention(4, [2, 2], [1, 1], 1)
        self.block = timm_swin.SwinTransformerBlock(4, (4, 4), 1, window_size=2, shift_size=1)

    def forward(self, image):
        x = self.layers(image)
        x = self.spade(self.adain(x, s=x.mean((2, 3))), segmap=image)
        return self.block(self.attention(x.permute(0, 2, 3, 1)))


@pytest.fixture(scope="module")
def mixed_models():
    """The original, a copy that is swapped to the Triton backend, an input, and the expected output."""
    torch.manual_seed(0)
    original, x = MixedModel().eval(), randn(2, 3, 4, 4)
    model, report = swap_copy(original, "triton")
    assert len(report.swapped) == 6 and len(report.fused) == 2
    return original, model, x, original(x).detach()


assert_close = partial(torch.testing.assert_close, atol=1e-2 if DEVICE == "cuda" else 1e-4, rtol=1e-4)  # TF32 on a GPU


def test_fx_graphs_are_unchanged(mixed_models):
    original, model, x, expected = mixed_models
    assert get_graph_node_names(model) == get_graph_node_names(original)
    traceable = nn.Sequential(model.layers, torchvision_swin.Permute([0, 2, 3, 1]), model.attention)
    assert_close(torch.fx.symbolic_trace(traceable)(x), traceable(x))
    assert_close(torch.fx.symbolic_trace(model.adain)(expected, x[:, 0, 0]), original.adain(expected, x[:, 0, 0]))


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export(mixed_models, dynamo):
    _, model, x, expected = mixed_models
    file = io.BytesIO()
    program = torch.onnx.export(model, (x,), None if dynamo else file, dynamo=dynamo, input_names=["x"], verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString() if dynamo else file.getvalue())
    assert_close(torch.from_numpy(session.run(None, {"x": x.cpu().numpy()})[0]), expected.cpu())


def test_pickle_and_torch_func(mixed_models):
    original, model, x, expected = mixed_models
    restored = pickle.loads(pickle.dumps(model))
    assert [type(module) for module in restored.modules()] == [type(module) for module in model.modules()]
    assert_close(restored(x), expected)
    assert_close(*(torch.func.grad(lambda x, m=m: m(x).sin().sum())(x) for m in (model, original)))


def test_whole_graph_compilation_keeps_the_fused_operators(mixed_models):
    _, model, x, expected = mixed_models
    targets = []

    def record_graph(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    assert_close(torch.compile(model, fullgraph=True, backend=record_graph)(x), expected)
    assert targets.count("allaprima.group_norm.default") == 1
    assert targets.count("allaprima.biased_window_attention.default") == 2


@pytest.mark.gpu
def test_swin_tiny_under_autocast_on_gpu():
    original, x = timm_swin.SwinTransformer(drop_path_rate=0.0).cuda(), randn(4, 3, 224, 224)
    model = copy.deepcopy(original)
    assert len(swap(model).swapped) == 12
    expected = original(x)
    with torch.autocast("cuda", torch.float16):
        fused_error, eager_error = ((module(x) - expected).norm() for module in (model, original))
    assert fused_error <= 4 * eager_error
