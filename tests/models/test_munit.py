import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from allaprima.engine.runtime.device import Runtime
from allaprima.engine.settings import validate_settings
from allaprima.engine.training.trainer import Trainer
from allaprima.kernels import dispatch
from allaprima.kernels.autotune import force_candidate
from allaprima.models.munit import networks as munit_networks
from allaprima.models.munit.layers import LayerNorm
from allaprima.models.munit.upsampling import upsample_conv5x5
from bench.baselines import munit as baseline
from bench.steps import convert_munit_weights
from tests.kernels.helpers import DEVICE
from tests.seeded import create_image, create_normal, create_weight

OFFICIAL = json.loads((Path(__file__).parents[1] / "parity/munit_64.json").read_text())


def create_trainer(networks, width, **values):
    settings = validate_settings({"model": "munit", "size": 64, "width": width, "batch": 2} | values)
    trainer = Trainer(settings, {"domains": ["edges", "shoes"]}, Runtime(torch.device("cpu"), torch.float64))
    trainer.networks.load_state_dict(convert_munit_weights(networks))
    return trainer


def create_baseline_networks(width):
    networks = baseline.build_networks(width).double()
    networks.load_state_dict({name: create_weight(name, value.shape) for name, value in networks.state_dict().items()})
    return networks


def create_images():
    return {name: create_image(name, [2, 3, 64, 64]) for name in ("image_a", "image_b")}


def test_baseline_has_official_parameters():
    with torch.device("meta"):
        quarter, full = baseline.build_networks(1 / 4), baseline.build_networks()
    assert {name: list(value.shape) for name, value in quarter.state_dict().items()} == OFFICIAL["shapes"]
    counts = [sum(parameter.numel() for parameter in full[name].parameters()) for name in ("gen_a", "dis_a")]
    assert counts == [15_026_187, 8_271_171]


def test_step_matches_official_implementation():
    trainer, batch = create_trainer(create_baseline_networks(1 / 4), 1 / 4), create_images()
    batch |= {name: create_normal(name, [2, 8]) for name in trainer.recipe.noise_specs}
    recipe, model = trainer.recipe, trainer.recipe.model

    @torch.no_grad()
    def assert_outputs(expected):
        style = model.b.style_encoder(batch["image_b"])
        actual = {
            "style": style,
            "image": model.b.decoder(model.a.encoder(batch["image_a"]), style)[:, :, ::21, ::21],
            "logits": torch.stack([scores.mean() for scores in recipe.discriminator["a"](batch["image_a"])]),
        }
        for name, values in expected.items():
            assert actual[name].flatten().tolist() == pytest.approx(values, abs=1e-8), name

    assert_outputs(OFFICIAL["before"])
    terms = {name: float(term) for name, term in trainer.step(batch, 1).items()}
    names = {"dis": "discriminator/adversarial", "gen_adv": "generator/adversarial"}
    names |= {f"gen_recon_{key}": f"generator/{name}" for key, name in {"s": "style", "c": "content"}.items()}
    names |= {"gen_recon_x": "generator/reconstruction"}
    expected = {f"{name}_{x}": OFFICIAL["losses"][f"loss_{key}_{x}"] for key, name in names.items() for x in "ab"}
    assert terms == pytest.approx(expected, abs=1e-8)
    assert_outputs(OFFICIAL["after"])


@pytest.mark.parametrize("micro_batch", [2, 1])
def test_steps_with_bottleneck_equal_baseline(micro_batch):
    networks = create_baseline_networks(1 / 16)
    trainer = create_trainer(networks, 1 / 16, noise=1, penalty_weight=8e-4, micro_batch=micro_batch)
    expected = baseline.Trainer(networks, penalty_weight=8e-4)
    for step in (1, 2):
        batch = create_images() | trainer.sample_noise(step)
        torch.testing.assert_close(trainer.step(batch, step), expected.step(batch, step), rtol=1e-8, atol=1e-9)
    torch.testing.assert_close(dict(trainer.networks.state_dict()), convert_munit_weights(networks), rtol=0, atol=1e-8)


@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("size", [(2, 2), (3, 7), (8, 5)])
def test_normalized_upsampling_equals_formula(size, memory_format):
    x = (create_normal("x", (2, 3, *size)) + 5).contiguous(memory_format=memory_format).requires_grad_()
    weight, bias = (create_weight("conv", shape).requires_grad_() for shape in ((4, 3, 5, 5), (4,)))
    norm, expected_norm = LayerNorm(3).double(), baseline.LayerNorm(3)
    expected_norm.gamma, expected_norm.beta = norm.gamma, norm.beta
    alias, options = norm(x)
    actual = upsample_conv5x5(alias, weight, bias, **options)
    upsampled = F.interpolate(expected_norm(x).relu(), scale_factor=2)
    expected = F.conv2d(F.pad(upsampled, (2,) * 4, mode="reflect"), weight, bias)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12)
    inputs, grad = (x, weight, bias, *norm.parameters()), create_normal("grad", expected.shape)
    gradients = (torch.autograd.grad(y, inputs, grad) for y in (actual, expected))
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-11)


def test_layer_norm_of_constant_sample_has_finite_gradient():
    x = torch.ones(1, 3, 4, 4, requires_grad=True)
    alias, options = LayerNorm(3)(x)
    upsample_conv5x5(alias, torch.ones(2, 3, 5, 5), torch.zeros(2), **options).sum().backward()
    assert x.grad.isfinite().all()


@pytest.mark.parametrize("device", [pytest.param(DEVICE, marks=[pytest.mark.gpu] * (DEVICE == "cuda"))])
@pytest.mark.parametrize("route", ["fused", pytest.param("library", marks=pytest.mark.slow)])
def test_triton_backend_equals_float64(monkeypatch, route, device):
    """Covers every kind of layer, with one residual block in the encoder and one in the decoder."""
    monkeypatch.setattr(munit_networks, "BLOCK_COUNT", 1)
    torch.manual_seed(0)
    layers = munit_networks.ContentEncoder(4), munit_networks.Decoder(4, 8, 16), munit_networks.PatchDiscriminator(2)
    networks = torch.nn.ModuleList(layers).to(device, memory_format=torch.channels_last)

    def compute_output_and_gradients(dtype):
        encoder, decoder, discriminator = networks.to(dtype)
        image, style = create_image("x", (1, 3, 16, 16)).to(device, dtype), create_normal("s", (1, 8)).to(device, dtype)
        output = decoder(encoder(image), style)
        gradients = torch.autograd.grad(discriminator(output).sum(), list(networks.parameters()))
        return [x.double() for x in (output, *gradients)]

    expected = compute_output_and_gradients(torch.float64)
    monkeypatch.setattr(dispatch, "get_triton_unsupported_reason", lambda *_: "")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with force_candidate(int(route == "fused")):
        results = compute_output_and_gradients(torch.float32)
    for actual, reference in zip(results, expected, strict=True):
        assert (actual - reference).norm() <= 1e-3 * reference.norm()
