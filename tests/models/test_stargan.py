import json
from pathlib import Path

import pytest
import torch

from allaprima.engine.runtime.device import Runtime
from allaprima.engine.settings import resolve_settings
from allaprima.engine.training.trainer import Trainer
from allaprima.models.stargan import Discriminator, StarGAN
from allaprima.models.stargan.official import convert_official_weights
from allaprima.models.stargan.r1 import compute_discriminator_loss
from bench.baselines import stargan as baseline_stargan
from tests.seeded import create_image, create_normal, create_weight

CPU = torch.device("cpu")
DOMAINS = {"domains": ["a", "b", "c"]}
OFFICIAL = json.loads((Path(__file__).parents[1] / "parity/stargan2_64.json").read_text())


def create_trainer(dtype=torch.float64, **flags):
    return Trainer(resolve_settings(data="unused", batch=2, **flags), DOMAINS, Runtime(CPU, dtype))


def create_batch(size):
    images = {name: create_image(name, [2, 3, size, size]) for name in ("source", "reference", "reference2")}
    latents = {name: create_normal(name, [2, 16]) for name in ("latent", "latent2")}
    return images | latents | {"source_domain": torch.tensor([0, 2]), "target_domain": torch.tensor([1, 0])}


def create_baseline_networks(size, width):
    networks = baseline_stargan.build_networks(size, 3, width).double()
    networks.load_state_dict({name: create_weight(name, value.shape) for name, value in networks.state_dict().items()})
    return networks


def convert_networks(networks):
    return convert_official_weights({name: network.state_dict() for name, network in networks.items()})


def test_step_matches_official_implementation():
    trainer, batch = create_trainer(model="stargan2", size=64), create_batch(64)
    shapes = OFFICIAL["shapes"].items()
    official = {
        network: {key: create_weight(f"{network}.{key}", shape) for key, shape in keys.items()}
        for network, keys in shapes
    }
    trainer.networks.load_state_dict(convert_official_weights(official))
    del official
    model, target = trainer.recipe.model, batch["target_domain"]

    @torch.no_grad()
    def assert_outputs(expected):
        style = model.style_encoder(batch["reference"], target)
        actual = {
            "mapping": model.mapping(batch["latent"], target)[:, :8],
            "style": style[:, :8],
            "logit": trainer.recipe.discriminator(batch["source"], batch["source_domain"]),
            "image": model(batch["source"], style)[:, :, ::21, ::21],
        }
        for name, values in expected.items():
            assert actual[name].flatten().tolist() == pytest.approx(values, abs=1e-8), name

    assert_outputs(OFFICIAL["before"])
    terms = trainer.step(batch, 1)
    names = {"reg": "r1", "adv": "adversarial", "sty": "style", "ds": "diversity", "cyc": "cycle"}
    losses = OFFICIAL["losses"].items()
    expected = {f"{update[2:]}/{names.get(key, key)}": value for update, row in losses for key, value in row.items()}
    assert {key: float(term) for key, term in terms.items()} == pytest.approx(expected, abs=1e-8)
    assert_outputs(OFFICIAL["after"])


def test_baseline_has_official_parameter_shapes():
    with torch.device("meta"):
        networks = baseline_stargan.build_networks(64, 3)
    actual = {
        name: {key: list(value.shape) for key, value in network.state_dict().items()}
        for name, network in networks.items()
    }
    assert actual == OFFICIAL["shapes"]


@pytest.mark.parametrize(("size", "width", "micro_batch"), [(64, 1 / 16, None), (32, 1 / 16, 1)])
def test_two_bottleneck_steps_match_baseline(size, width, micro_batch):
    trainer, networks = (
        create_trainer(size=size, width=width, micro_batch=micro_batch),
        create_baseline_networks(size, width),
    )
    trainer.networks.load_state_dict(convert_networks(networks))
    trainer.ema_model.load_state_dict(trainer.recipe.model.state_dict())
    baseline = baseline_stargan.Trainer(networks)
    for step in (1, 2):
        batch = create_batch(size) | trainer.sample_noise(step)
        assert batch["noise/generator_latent"].std() == pytest.approx(1, abs=0.05)
        torch.testing.assert_close(trainer.step(batch, step), baseline.step(batch, step), rtol=1e-9, atol=1e-9)
    torch.testing.assert_close(dict(trainer.networks.state_dict()), convert_networks(networks), rtol=0, atol=1e-9)
    ema_weights = dict(trainer.ema_model.state_dict(prefix="model."))
    torch.testing.assert_close(ema_weights, convert_networks(baseline.ema_networks), rtol=0, atol=1e-9)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("r1_weight", [0, 1, 1000])
def test_four_pass_gradient_is_as_accurate_as_autograd_in_16_bits(dtype, r1_weight):
    torch.manual_seed(0)
    network, images, domains = (
        Discriminator(64, 3, 1 / 16),
        create_image("x", [8, 3, 64, 64]).to(dtype),
        torch.arange(8) % 3,
    )

    def compute_autograd_loss(images):
        images = images.clone().requires_grad_()
        real, fake = network(images, domains).double().split(4)
        (g,) = torch.autograd.grad(real.sum() * 256, images, create_graph=True)
        softplus = torch.nn.functional.softplus
        return softplus(-real).mean() + softplus(fake).mean() + r1_weight * (g.double() / 256).square().sum() / 8

    def compute_gradient(loss):
        return torch.cat([part.flatten() for part in torch.autograd.grad(64 * loss, list(network.parameters()))])

    actual = compute_gradient(compute_discriminator_loss(network, r1_weight, images, domains)[0])
    autograd_result, exact = (
        compute_gradient(compute_autograd_loss(images)),
        compute_gradient(compute_autograd_loss(images.double())),
    )
    assert (actual - exact).norm() <= 1.5 * (autograd_result - exact).norm() < 0.3 * exact.norm()


@pytest.mark.parametrize(
    ("size", "counts"),
    [(128, (33_632_003, 3_259_072, 20_832_576, 20_735_619)), (256, (33_892_995, 3_259_072, 20_949_760, 20_852_803))],
)
def test_parameter_counts_match_paper_except_canceled_biases(size, counts):
    with torch.device("meta"):
        model, discriminator = StarGAN(size, 3), Discriminator(size, 3)
    convs = [block.conv1 for block in model.encoder.blocks]
    convs += [conv for block in model.decoder.blocks for conv in (block.conv1, block.conv2)]
    networks = (model.encoder, model.decoder, model.mapping, model.style_encoder, discriminator)
    encoder, decoder, *rest = (sum(parameter.numel() for parameter in network.parameters()) for network in networks)
    assert (encoder + decoder + sum(len(conv.weight) for conv in convs), *rest) == counts


def test_eq8_keeps_only_the_adversarial_cycle_and_bottleneck_terms():
    trainer = create_trainer(preset="eq8", size=32, width=1 / 16)
    terms = trainer.step(create_batch(32) | trainer.sample_noise(1), 1)
    actual = {key for key in terms if key.startswith("generator_latent")}
    assert actual == {f"generator_latent/{term}" for term in ("adversarial", "cycle", "penalty")}
