"""CFFT-GAN's training step, compared with the baseline implementation."""

import pytest
import torch
from safetensors.torch import save_file

from allaprima.engine.recipes.cfft import paper
from allaprima.engine.runtime.device import Runtime
from allaprima.engine.settings import validate_settings
from allaprima.engine.training.trainer import Trainer
from bench.baselines import cfft as baseline_cfft
from bench.baselines.config import BaselineConfig
from bench.baselines.vgg import Vgg, create_vgg_weights
from bench.steps import PAPER_SETTINGS
from tests.seeded import create_image, create_weight

GAINS = [2.0, 3.0, 5.0, 7.0, 11.0]
EDGES, PICTURE = {"kind": "edges"}, {"kind": "picture"}
MASK = {"kind": "mask", "classes": [{"id": value, "colour": f"#0000{value:02x}"} for value in range(5)]}


@pytest.fixture(scope="module")
def vgg(tmp_path_factory):
    weights, path = create_vgg_weights(), tmp_path_factory.mktemp("vgg") / "vgg.safetensors"
    save_file(weights, path)
    return weights, path


@pytest.fixture
def create_trainer(vgg, monkeypatch, large_map_paths):
    monkeypatch.setattr(paper, "compute_layer_gains", lambda *_: torch.tensor(GAINS))

    def create(content=(EDGES,), dtype=torch.float64, device="cpu", compiles=False, seeded=True, **values):
        settings = validate_settings({"model": "cfft", "size": 64, "width": 1 / 16, "batch": 2, "vgg": vgg[1]} | values)
        result = Trainer(settings, {"content": list(content)}, Runtime(torch.device(device), dtype, compiles))
        if seeded:
            for name, parameter in result.networks.named_parameters():
                parameter.data.copy_(create_weight(name, parameter.shape))
            result.ema_model.load_state_dict(result.recipe.model.state_dict())
        return result

    return create


def create_batch(trainer):
    count, size = trainer.settings.batch, trainer.settings.size
    channels = {f"content{i}": c for i, c in enumerate(trainer.recipe.model.layout.content_channels)}
    batch = {
        key: create_image(key, (count, c, size, size)) for key, c in ({"photo": 3, "exemplar": 3} | channels).items()
    }
    batch["is_pseudo"] = 1 - torch.arange(count) % 2
    runtime = trainer.runtime
    return {key: x.to(runtime.device, runtime.weight_dtype) for key, x in batch.items()} | trainer.sample_noise(1)


def create_baseline(trainer, vgg, config=None):
    settings = trainer.settings
    options = baseline_cfft.ModelConfig(
        settings.size,
        settings.width,
        trainer.recipe.model.layout.content_channels,
        color_skip=settings.color_skip,
        conditional_discriminator=settings.conditional_discriminator,
        discriminator_match_weight=settings.discriminator_match_weight,
        rewrites=config is not None,
    )
    return baseline_cfft.Trainer(options, Vgg(vgg[0], GAINS), trainer.networks.state_dict(), config)


def get_second_moments(optimizers):
    """Adam's first step is a sign, so the weights alone would hide a gradient of the wrong size."""
    return [each.state[p]["exp_avg_sq"].sqrt() for each in optimizers for p in each.param_groups[0]["params"]]


def assert_same_gradients(actual, expected, tolerance):
    for a, b in zip(get_second_moments(actual), get_second_moments(expected), strict=True):
        assert (a - b).norm() <= tolerance * b.norm() + 1e-12


@pytest.mark.parametrize(
    ("content", "values", "config"),
    [
        ((EDGES,), {}, None),
        (
            (MASK, PICTURE),
            {"batch": 1, "conditional_discriminator": True, "discriminator_match_weight": 10},
            BaselineConfig(channels_last=True, fused_adam=True),
        ),
    ],
    ids=["paper-plain", "cascade-cocosnet-tuned"],
)
def test_step_matches_baseline(create_trainer, vgg, content, values, config):
    trainer = create_trainer(content, **values, **PAPER_SETTINGS)
    baseline, batch = create_baseline(trainer, vgg, config), create_batch(trainer)
    torch.testing.assert_close(trainer.step(batch, 1), baseline.step(batch, 1), rtol=1e-10, atol=0)
    torch.testing.assert_close(trainer.networks.state_dict(), baseline.networks.state_dict(), rtol=0, atol=1e-9)
    ema_weights = (dict(model.named_parameters()) for model in (trainer.ema_model, baseline.ema_model))
    torch.testing.assert_close(*ema_weights, rtol=0, atol=1e-9)
    by_name = dict(baseline.networks.named_parameters())
    for optimizer, other in zip(trainer.optimizers.values(), baseline.optimizers, strict=True):
        for parameter, state in optimizer.state.items():
            a, b = state["exp_avg_sq"].sqrt(), other.state[by_name[trainer.names[parameter]]]["exp_avg_sq"].sqrt()
            assert (a - b).norm() <= 1e-8 * b.norm() + 1e-12, trainer.names[parameter]


def test_micro_batches_match_full_batch(create_trainer):
    full_batch, split = (
        create_trainer(micro_batch=size, diff_augment=True, conditional_discriminator=True) for size in (2, 1)
    )
    batch = create_batch(full_batch)
    torch.testing.assert_close(full_batch.step(batch, 1), split.step(batch, 1), rtol=1e-10, atol=0)
    assert_same_gradients(full_batch.optimizers.values(), split.optimizers.values(), 1e-8)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_16_bit_terms_are_close_and_maps_stay_16_bit(create_trainer, device):
    half_dtype = torch.bfloat16 if device == "cpu" else torch.float16
    # The initial weights, since the seeded ones saturate the output and flip pixels at any precision.
    exact, fast = (
        create_trainer(dtype=each, device=device, seeded=False, batch=1, init_gain=1)
        for each in (torch.float32, half_dtype)
    )
    batch, saved_formats = create_batch(exact), []

    def record_saved_tensor(x):
        if x.dim() == 4 and x.shape[1] > 3 and x.shape[2:] == (64, 64):
            saved_formats.append((x.dtype, x.stride(1)))
        return x

    with torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda x: x):
        terms = fast.step(batch, 1)
    torch.testing.assert_close(terms, exact.step(batch, 1), rtol=0.03, atol=0.2)
    assert set(saved_formats) == {(half_dtype, 1)}


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiled_step_matches_eager(create_trainer, monkeypatch, device):
    monkeypatch.setattr("allaprima.kernels.compilation.MIN_CPU_NUMEL", 2**15)
    eager, compiled = (create_trainer(device=device, compiles=compiles, hiformer=["4x1"]) for compiles in (False, True))
    batch = create_batch(eager)
    torch.testing.assert_close(compiled.step(batch, 1), eager.step(batch, 1), rtol=1e-9, atol=0)
    assert_same_gradients(compiled.optimizers.values(), eager.optimizers.values(), 1e-7)


@pytest.mark.parametrize("fusion", ["no-hiformer", "correlation", "adain"])
def test_variants_train_every_parameter(create_trainer, fusion):
    trainer = create_trainer(dtype=torch.bfloat16, batch=1, fusion=fusion)
    terms = trainer.step(create_batch(trainer), 1)
    assert all(term.isfinite() for term in terms.values())
    assert all(moment.any() for moment in get_second_moments([trainer.optimizers["generator"]]))


@torch.no_grad()
def test_samples_match_exported_model(create_trainer):
    trainer = create_trainer((MASK, PICTURE))
    batch = create_batch(trainer)
    grid = trainer.recipe.generate_samples(trainer.ema_model, batch)
    assert grid.sources.shape == (2, 3, 64, 64)
    expected = trainer.export_model(1).network([batch["content0"][:1], batch["content1"][:1]], batch["exemplar"][1:])
    torch.testing.assert_close(grid.outputs[:1, 1], expected.float())


@torch.no_grad()
@pytest.mark.parametrize("key", ["id", "colour"])
def test_init_matches_mask_classes(create_trainer, key):
    def create_mask_trainer(ids, seeded):
        classes = [{"id": value if key == "id" else None, "colour": f"#0000{value:02x}"} for value in ids]
        content = ({"kind": "mask", "classes": classes}, PICTURE)
        return create_trainer(content, seeded=seeded, conditional_discriminator=True, hiformer=["4x1"])

    def compute_outputs(trainer, ids):
        labels = (3 * create_image("labels", (1, 1, 64, 64))).long() % 3
        contents = [torch.cat([labels == value for value in ids], 1).double(), create_image("picture", (1, 3, 64, 64))]
        exemplar = create_image("exemplar", (1, 3, 64, 64))
        return trainer.export_model(1).network(contents, exemplar), trainer.recipe.discriminator(exemplar, contents)

    new_ids = (2, 0, 1)
    source, target = create_mask_trainer((0, 1, 2), True), create_mask_trainer(new_ids, False)
    target.networks.load_state_dict(
        target.recipe.adapt_pretrained_weights(source.networks.state_dict(), source.dataset_info)
    )
    target.ema_model.load_state_dict(target.recipe.model.state_dict())
    torch.testing.assert_close(compute_outputs(target, new_ids), compute_outputs(source, (0, 1, 2)))

    extended, name = create_mask_trainer((1, 2, 3, 4), False), "model.content_encoders.0.stem.weight"
    old, initial = source.networks.state_dict(), extended.networks.state_dict()
    adapted = extended.recipe.adapt_pretrained_weights(old, source.dataset_info)
    assert torch.equal(adapted[name], torch.cat([old[name][:, 1:], initial[name][:, 2:]], 1))
    assert all(adapted[key].shape == value.shape for key, value in initial.items())


def test_init_restores_normalized_weights(create_trainer):
    trainer = create_trainer()
    stored = trainer.export_model(1).network.state_dict(prefix="model.")
    trainer.networks.load_state_dict(
        trainer.recipe.adapt_pretrained_weights(stored, trainer.dataset_info), strict=False
    )
    conv = trainer.recipe.model.generator.blocks[6].conv_0
    torch.testing.assert_close(conv.get_normalized_weight(), stored["model.generator.blocks.6.conv_0.weight"])


def test_checkpoint_restores_vgg_gains(create_trainer):
    original, resumed = create_trainer(), create_trainer()
    original.recipe.vgg.gains.mul_(3)
    resumed.load_state_dict(*original.state_dict())
    assert resumed.recipe.vgg.gains.tolist() == [3 * gain for gain in GAINS]
