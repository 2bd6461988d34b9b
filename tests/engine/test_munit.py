"""MUNIT's data, schedule, translation, evaluation and checkpoint import."""

from contextlib import closing
from itertools import pairwise

import pytest
import torch
from PIL import Image

from allaprima.engine.convert import main as convert_main
from allaprima.engine.data import batches
from allaprima.engine.errors import UsageError
from allaprima.engine.inference import load
from allaprima.engine.metrics.evaluation import evaluate
from allaprima.engine.recipes.munit.checkpoint import import_checkpoint
from allaprima.engine.recipes.munit.recipe import MunitRecipe
from allaprima.engine.runtime.device import Runtime
from allaprima.engine.settings import resolve_settings, validate_settings
from allaprima.engine.settings.stored import migrate_settings
from allaprima.engine.training.loop import train
from allaprima.engine.training.trainer import Trainer
from bench.baselines import munit as baseline
from tests.engine.runs import create_photo, save_image
from tests.engine.training import load_last_checkpoint, run_training, write_domains
from tests.seeded import create_image

TINY = {"model": "munit", "size": 64, "width": 1 / 16, "batch": 1}
COLORS = {"blue": (0, 0, 255), "green": (0, 255, 0), "red": (255, 0, 0)}


def convert(checkpoint, out, domains=("dog", "cat")):
    convert_main([str(checkpoint), "--model", "munit", "--size", "64", "--domains", *domains, "--out", str(out)])
    return out


@pytest.fixture(scope="module")
def networks():
    torch.manual_seed(0)
    return baseline.build_networks(1 / 16).requires_grad_(False)


@pytest.fixture(scope="module")
def imported_run(networks, tmp_path_factory):
    """Its domain A is `dog`, and B is `cat`."""
    directory = tmp_path_factory.mktemp("official")
    generators = baseline.get_checkpoint(networks, "gen")
    generators["a"]["dec.model.0.model.0.model.0.norm.running_mean"] = torch.zeros(16)  # a buffer of official files
    torch.save(generators, directory / "gen_00020000.pt", _use_new_zipfile_serialization=False)
    torch.save(baseline.get_checkpoint(networks, "dis"), directory / "dis_00020000.pt")
    return convert(directory / "gen_00020000.pt", directory / "run")


@pytest.fixture(scope="module")
def color_data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("colors")
    for name, color in COLORS.items():
        save_image(Image.new("RGB", (64, 64), color), directory / name / "0.png")
    return directory


def translate_with_baseline(networks, source, target, image, reference):
    source, target = networks[f"gen_{source}"], networks[f"gen_{target}"]
    return target.decode(source.encode_content(image), target.encode_style(reference))


def test_batches_and_preview_hold_selected_domains(color_data):
    data, info = MunitRecipe.scan_dataset(validate_settings(TINY | {"domains": ["red", "blue"]}), color_data)
    assert info.domains == ["blue", "red"] and data.excluded_count == 1
    with closing(batches(data, seed=0, batch=3, steps=[1], loader="pillow")) as stream:
        for batch, count in ((next(stream), 3), (data.load_preview(4, "cpu"), 4)):
            assert [batch[key].mean((2, 3)).argmax(1).tolist() for key in batch] == [[2] * count, [0] * count]


@pytest.mark.parametrize(
    ("domains", "message"),
    [
        ([], "pass --domains with two of blue, green, red"),
        (["red", "pink"], "no domain 'pink'"),
        (["red", "red"], "two different names"),
        (list(COLORS), "two different names"),
    ],
)
def test_invalid_domains_raise_usage_error(color_data, domains, message):
    with pytest.raises(UsageError, match=message):
        MunitRecipe.scan_dataset(validate_settings(TINY | {"domains": domains}), color_data)


def test_learning_rate_is_halved():
    """Adam's first update moves a weight by the learning rate."""
    for step, expected in ((5, 1e-4), (6, 5e-5), (11, 2.5e-5)):
        settings = validate_settings(TINY | {"halve_every": 5})
        trainer = Trainer(settings, {"domains": ["cat", "dog"]}, Runtime(torch.device("cpu")))
        biases = trainer.recipe.model.a.decoder.to_rgb.bias, trainer.recipe.discriminator["b"].scales[0].head.bias
        images = {key: create_image(key, (1, 3, 64, 64)).float() for key in ("image_a", "image_b")}
        trainer.step(images | trainer.sample_noise(step), step)
        assert [bias.abs().max().item() for bias in biases] == pytest.approx([expected] * 2, rel=1e-3)


def test_resumed_run_equals_uninterrupted_run(tmp_path):
    data = write_domains(tmp_path / "data", ("cat", "dog", "wild"))
    flags = TINY | {"domains": ["wild", "cat"], "halve_every": 2, "noise": 1, "diff_augment": True}
    expected = load_last_checkpoint(run_training(data, tmp_path / "whole", steps=3, **flags))
    for steps in (1, 3):
        run_training(data, tmp_path / "resumed", steps=steps, **flags)
    torch.testing.assert_close(load_last_checkpoint(tmp_path / "resumed"), expected, rtol=0, atol=0)


def test_imported_model_translates_like_baseline(networks, imported_run):
    model = load(imported_run, device="cpu", precision="fp32")
    assert (model.size, model.step, model.domains) == (64, 20_000, ["dog", "cat"])
    source, reference = create_image("x", (2, 3, 64, 80)).float(), create_image("y", (2, 3, 64, 64)).float()
    for domain, direction in (("cat", "ab"), ("dog", "ba")):
        expected = translate_with_baseline(networks, *direction, source, reference)
        torch.testing.assert_close(model.translate(source, reference, domain=domain), expected, rtol=0, atol=1e-4)
    latent = torch.randn(1, 8, generator=torch.Generator().manual_seed(3)).expand(2, -1)
    expected = networks.gen_b.decode(networks.gen_a.encode_content(source), latent)
    torch.testing.assert_close(model.translate(source, domain="cat", seed=3), expected, rtol=0, atol=1e-4)
    expected = translate_with_baseline(networks, "b", "b", source, reference)
    actual = model.create_within_domain_translator().translate(source, reference, domain="cat")
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def test_references_of_both_domains_select_their_own_networks(imported_run, tmp_path):
    model = load(imported_run, device="cpu", precision="fp32")
    names = ("cat", "dog", "cat")
    references = [save_image(create_photo(i), tmp_path / name / f"{i}.png") for i, name in enumerate(names)]
    sources = create_image("x", (3, 3, 64, 64)).float()
    expected = torch.stack([model.translate(*pair) for pair in zip(sources, references, strict=True)])
    torch.testing.assert_close(model.translate(sources, references), expected, rtol=0, atol=1e-4)
    assert model.grid(sources[0], references[::2], between=1).size == (4 * 64, 2 * 64)
    with pytest.raises(UsageError, match="interpolate between references of one domain"):
        model.grid(sources[0], references[:2], between=1)


def test_evaluation_uses_only_the_models_domains(imported_run, tmp_path):
    for index in range(12):
        save_image(create_photo(index), tmp_path / ("cat", "dog", "wild")[index % 3] / f"{index}.png")
    model = load(imported_run, device="cpu", precision="fp32")
    for within, expected in ((False, {("cat", "dog"), ("dog", "cat")}), (True, {("cat", "cat"), ("dog", "dog")})):
        results = evaluate(model, tmp_path, ["leakage"], within=within)
        assert {(x.source_domain, x.target_domain) for x in results if x.source_domain} == expected


def test_init_matches_networks_by_domain_name(networks, imported_run, tmp_path):
    run = run_training(write_domains(tmp_path / "data"), tmp_path / "run", steps=1, init=imported_run, **TINY)
    weights = load_last_checkpoint(run)
    for name, expected in (
        ("model.a.encoder.stem", networks.gen_b.enc_content.model[0].conv),
        ("discriminator.b.scales.0.stem", networks.dis_a.cnns[0][0].conv),
    ):
        assert 0 < (weights[f"weights.{name}.weight"] - expected.weight).abs().max() < 2e-4


def test_unsupported_checkpoints_raise_usage_error(networks, tmp_path):
    generators, discriminators = (baseline.get_checkpoint(networks, kind) for kind in ("gen", "dis"))
    grayscale = generators | {"a": generators["a"] | {"enc_content.model.0.conv.weight": torch.zeros(4, 1, 7, 7)}}
    for checkpoint, domains, message in (
        (generators, "abc", "two domains"),
        ({"gen": {"state": {}}}, "ab", "no weights under the keys a and b"),
        (generators | {"c": generators["a"]}, "ab", "unexpected keys: c"),
        (discriminators, "ab", "lacks 'enc_content"),
        (grayscale, "ab", "size mismatch for a.encoder.stem"),
    ):
        torch.save(checkpoint, tmp_path / "gen_1.pt")
        with pytest.raises(UsageError, match=message):
            convert(tmp_path / "gen_1.pt", tmp_path / "run", domains)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("kind", "key"),
    [
        ("gen", "enc_content.model.3.model.4.model.0.conv.weight"),  # n_res: 5
        ("gen", "enc_style.model.0.activation.weight"),  # activ: prelu
        ("gen", "enc_content.model.0.norm.weight"),  # an affine instance norm
        ("gen", "enc_style.model.0.norm.running_mean"),  # a norm in the style encoder
        ("dis", "cnns.3.0.conv.weight"),  # num_scales: 4
        ("dis", "cnns.0.1.norm.gamma"),  # norm: ln
    ],
)
def test_unknown_keys_are_named(networks, tmp_path, kind, key):
    for each_kind in ("gen", "dis"):
        checkpoint = baseline.get_checkpoint(networks, each_kind)
        checkpoint["b"] |= {key: torch.ones(4)} if each_kind == kind else {}
        torch.save(checkpoint, tmp_path / f"{each_kind}_1.pt")
    with pytest.raises(UsageError, match=rf"{kind}_1\.pt does not have .* unexpected keys: {key}"):
        convert(tmp_path / "gen_1.pt", tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("dim", "style_dim", "mlp_dim", "discriminator_dim"), [(4, 8, 256, 8), (3, 5, 10, 1)])
def test_independent_widths_translate_and_initialize_training(tmp_path, dim, style_dim, mlp_dim, discriminator_dim):
    torch.manual_seed(0)
    networks = baseline.build_networks(dim / 64)
    for domain in "ab":
        generator = networks[f"gen_{domain}"]
        generator.enc_style.model[6] = torch.nn.Conv2d(4 * dim, style_dim, 1)
        for layer, sizes in zip(generator.mlp.model, pairwise((style_dim, mlp_dim, mlp_dim, 64 * dim)), strict=True):
            layer.fc = torch.nn.Linear(*sizes)
        networks[f"dis_{domain}"] = baseline.Discriminator(discriminator_dim)
    for kind in ("gen", "dis"):
        torch.save(baseline.get_checkpoint(networks.requires_grad_(False), kind), tmp_path / f"{kind}_1.pt")
    imported = convert(tmp_path / "gen_1.pt", tmp_path / "imported", ("cat", "dog"))

    model = load(imported, device="cpu", precision="fp32")
    source, reference = (create_image(name, (1, 3, 64, 64)).float() for name in "xy")
    expected = translate_with_baseline(networks, "a", "b", source, reference)
    torch.testing.assert_close(model.translate(source, reference, domain="dog"), expected, rtol=0, atol=1e-4)
    latent = torch.randn(1, style_dim, generator=torch.Generator().manual_seed(3))
    expected = networks.gen_b.decode(networks.gen_a.encode_content(source), latent)
    torch.testing.assert_close(model.translate(source, domain="dog", seed=3), expected, rtol=0, atol=1e-4)

    directories = {"data": write_domains(tmp_path / "data"), "init": imported, "out": tmp_path / "run"}
    train(resolve_settings(steps=1, device="cpu", **directories))
    weights = load_last_checkpoint(tmp_path / "run")
    for name, layer in (
        ("model.a.decoder.mlp.0", networks.gen_a.mlp.model[0].fc),
        ("discriminator.b.scales.0.stem", networks.dis_b.cnns[0][0].conv),
    ):
        assert (weights[f"weights.{name}.weight"] - layer.weight).abs().max() < 2e-4


def test_generators_wider_than_the_official_ones_are_imported(tmp_path):
    torch.save(baseline.get_checkpoint(baseline.build_networks(65 / 64).half(), "gen"), tmp_path / "gen_1.pt")
    model, _ = import_checkpoint(tmp_path / "gen_1.pt", ["cat", "dog"])
    assert len(model.network.a.encoder.stem.weight) == 65


def test_settings_without_layer_sizes_migrate_to_the_official_ones():
    fixed = validate_settings(TINY).dump_fixed()
    stored = {key: value for key, value in fixed.items() if key not in ("style_dim", "mlp_dim", "discriminator_width")}
    assert migrate_settings(stored) == fixed
