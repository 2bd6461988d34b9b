import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from allaprima.models.cfft import Layout, Translator, losses
from allaprima.models.cfft.fusion import CFFT, AdainFusion
from allaprima.models.cfft.generator import Generator
from allaprima.models.cfft.layers import Conv, concat_and_pad_channels
from allaprima.models.cfft.spade import SpadeBlock
from allaprima.models.cfft.vgg import VGG
from allaprima.models.spectral_norm import fold_spectral_norm, run_power_iteration
from bench.baselines import cfft as baseline_cfft
from tests.seeded import create_image, create_normal, create_weight

TINY = {"size": 64, "width": 1 / 16}


def seed_weights(network):
    """Set seeded weights that are large enough for every branch to affect the output, unlike the initial ones."""
    for name, parameter in network.double().named_parameters():
        parameter.data.copy_(create_weight(name, parameter.shape))
    return network


def build_with_baseline(**shape):
    layout = Layout(**shape, color_input=shape.get("color_skip", False))
    model = seed_weights(Translator(layout)).to(memory_format=torch.channels_last)
    baseline = baseline_cfft.Translator(baseline_cfft.ModelConfig(**shape)).double()
    baseline.load_state_dict(model.state_dict())
    return model, baseline


def create_contents(layout, height, width, count=1):
    return [create_image(f"content{i}", (count, c, height, width)) for i, c in enumerate(layout.content_channels)]


def assert_same_with_gradients(model, model_output, baseline, baseline_output):
    torch.testing.assert_close(model_output, baseline_output, rtol=1e-9, atol=1e-9)
    for output in (model_output, baseline_output):
        output.backward(create_normal("gradient", output.shape))
    for name, parameter in model.named_parameters():
        expected = baseline.get_parameter(name).grad
        assert (parameter.grad - expected).norm() <= 1e-8 * expected.norm() + 1e-10, name


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda: CFFT(Layout()), 2_616_896),
        (lambda: CFFT(Layout(hiformer=())), 1_374_656),
        (lambda: CFFT(Layout(features=32)), 2_223_680),
        (lambda: AdainFusion(Layout()), 24_832),
    ],
    ids=["2.62M", "1.37M", "2.22M", "0.02M"],
)
def test_parameter_counts_match_table_4(build, count):
    with torch.device("meta"):
        assert sum(parameter.numel() for parameter in build().parameters()) == count


@pytest.mark.parametrize(
    "shape",
    [
        TINY | {"content_channels": (5, 3)},
        TINY | {"fusion": "adain", "color_skip": True},
        TINY | {"fusion": "correlation", "width": 0.1},
        {"size": 256, "width": 1 / 16, "features": 32, "hiformer": ((4, 1),)},
    ],
    ids=["cascade", "adain", "correlation", "stride-8"],
)
def test_translator_matches_baseline(shape, large_map_paths):
    model, baseline = build_with_baseline(**shape)
    size = shape["size"]
    contents, exemplar = create_contents(model.layout, size, size), create_image("exemplar", (1, 3, size, size))
    assert_same_with_gradients(model, model(contents, exemplar), baseline, baseline(contents, exemplar)[0])


@pytest.mark.parametrize("factor", [1, 2, 4, 8, 16, 32])
@pytest.mark.parametrize("out_channels", [8, 4])
def test_spade_block_matches_baseline(factor, out_channels, large_map_paths):
    model = seed_weights(SpadeBlock(8, out_channels, 5, 8, spectral=True, upsample=2))
    baseline = baseline_cfft.SpadeBlock(8, out_channels, 5, baseline_cfft.ModelConfig(width=1 / 16)).double()
    baseline.load_state_dict(model.state_dict())
    x, condition = create_normal("x", (2, 8, factor, 2 * factor)), create_normal("condition", (2, 5, 2, 4))
    expected = baseline(torch.nn.functional.interpolate(x, scale_factor=2), condition)
    assert_same_with_gradients(model, model(x, concat_and_pad_channels([condition]), factor), baseline, expected)


def test_generator_flops_at_512():
    def count_gflop(generator, channels):
        with FlopCounterMode(display=False) as counter:
            generator(torch.empty(1, channels, 64, 64))
        return counter.get_total_flops() / 1e9

    with torch.device("meta"):
        baseline = count_gflop(baseline_cfft.Generator(baseline_cfft.ModelConfig(content_channels=(3,))), 67)
        model = count_gflop(Generator(Layout(content_channels=(3,)), spectral=True), 72)
    assert round(baseline) == 1116
    assert model <= 0.45 * baseline


@torch.no_grad()
def test_non_square_contents_with_broadcast_exemplar():
    model = seed_weights(Translator(Layout(**TINY)))
    contents, exemplar = create_contents(model.layout, 64, 96, count=2), create_image("exemplar", (1, 3, 64, 64))
    batched = model(contents, exemplar)
    assert batched.shape == (2, 3, 64, 96)
    torch.testing.assert_close(batched[1:], model([contents[0][1:]], exemplar))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(1, 1, 64, 80)], "multiples of 32"),
        ([(1, 1, 32, 64)], "at least 64"),
        ([(1, 3, 64, 64)], r"C = \(1,\)"),
        ([(1, 1, 64, 64)] * 2, r"C = \(1,\)"),
    ],
)
def test_invalid_content_shapes_raise_value_error(shapes, message):
    with torch.device("meta"), pytest.raises(ValueError, match=message):
        Translator(Layout(**TINY)).encode([torch.empty(shape) for shape in shapes])


def test_power_iteration_converges_and_forward_does_not_update_it():
    conv = seed_weights(Conv(3, 4, spectral=True))
    for _ in range(200):
        run_power_iteration(conv)
    before = conv.u.clone()
    conv(create_normal("x", (1, 3, 4, 4)))
    assert torch.equal(conv.u, before)
    assert torch.linalg.matrix_norm(conv.get_normalized_weight().flatten(1), 2).item() == pytest.approx(1, abs=1e-6)
    torch.testing.assert_close(
        fold_spectral_norm(conv.state_dict())["weight"], conv.get_normalized_weight(), rtol=1e-5, atol=0
    )


def test_folded_weights_load_into_inference_network_with_unit_norm():
    trained, stored = seed_weights(Translator(Layout(**TINY))), Translator(Layout(**TINY), spectral=False)
    stored.load_state_dict(fold_spectral_norm(trained.state_dict()))
    for name, conv in trained.named_modules():
        if isinstance(conv, Conv):
            norm = 1 if conv.u is None else torch.linalg.matrix_norm(conv.weight.flatten(1), 2)
            torch.testing.assert_close(stored.get_submodule(name).weight, (conv.weight / norm).float())


@pytest.mark.parametrize(("name", "layer_indices"), [("vgg16", (3, 8, 13, 20, 27)), ("vgg19", (3, 8, 13, 22, 31))])
def test_vgg_equals_torchvision(name, layer_indices):
    from torchvision.models import vgg
    from torchvision.transforms.functional import normalize

    features = vgg.make_layers(vgg.cfgs[{"vgg16": "D", "vgg19": "E"}[name]]).requires_grad_(False)
    model, photo = VGG(features.state_dict(prefix="features.")), create_image("photo", (1, 3, 32, 32)).float()
    x = normalize((photo + 1) / 2, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    torch.testing.assert_close(model(photo), [features[: index + 1](x) for index in layer_indices])
    assert not any(parameter.requires_grad for parameter in model.parameters())


def test_color_loss_depends_only_on_mean_colors():
    x = torch.randn(2, 3, 8, 8, dtype=torch.float64)
    shift = x.new_tensor([[0.3, 0, 0], [-0.3, 0, 0]])[..., None, None]
    assert float(losses.compute_color_loss(x.flip(2) + shift, x)) == pytest.approx(0.1)


@torch.no_grad()
def test_color_input_adds_mean_color_to_style():
    baseline, colored = (
        seed_weights(Translator(Layout(**TINY, color_input=color_input))) for color_input in (False, True)
    )
    colored.load_state_dict(baseline.state_dict())
    exemplar = create_image("exemplar", [2, 3, 64, 64])
    added = colored.style(exemplar) - baseline.style(exemplar)
    torch.testing.assert_close(added[:, :3].mean((2, 3)), 2 * exemplar.mean((2, 3)))
    assert not added[:, 3:].any() and baseline.style(exemplar).equal(baseline.photo_encoder(exemplar))
