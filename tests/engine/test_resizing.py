"""`init` across image sizes loads each layer into the layer that has the same role."""

import pytest
import torch

from allaprima.engine.errors import UsageError
from allaprima.engine.recipes.stargan.recipe import StarganRecipe
from allaprima.engine.runtime.device import Runtime
from allaprima.engine.settings import resolve_settings
from allaprima.engine.storage.directory import RunDirectory
from allaprima.engine.training.checkpoints import load_initial_weights, save_checkpoint
from allaprima.engine.training.recipe import Recipe
from allaprima.engine.training.trainer import Trainer
from allaprima.models.stargan.networks import STYLE_DIM, call_layer
from tests.engine.runs import EDGES

DOMAINS = {"domains": ["cat", "dog"]}


def create_trainer(size, info=DOMAINS, **flags):
    settings = resolve_settings(data="photos", size=size, width=1 / 16, seed=size, **flags)
    return Trainer(settings, info, Runtime(torch.device("cpu")))


def save_run(trainer, path):
    (path / "checkpoints").mkdir()
    save_checkpoint(RunDirectory(path), trainer, 1)
    return path


def record_outputs(blocks, function):
    """Call `function`, and return the feature map that each of `blocks` returns."""
    outputs = []
    for block in blocks:
        block.register_forward_hook(lambda _module, _inputs, result: outputs.append(result[0]))
    function()
    return outputs


@torch.no_grad()
@pytest.mark.parametrize(("source_size", "size"), [(32, 128), (64, 32)])
def test_stargan_computes_the_same_features_at_shared_resolutions(tmp_path, source_size, size):
    source, target = create_trainer(source_size), create_trainer(size)
    for parameter in source.networks.parameters():
        parameter.add_(0.05 * torch.randn_like(parameter))  # initial biases and norms are equal in both
    load_initial_weights(target, save_run(source, tmp_path))

    # The feature map at 32 px has 32 channels, and passes one encoder block and three trunk blocks that downsample.
    feature, code, style = torch.randn(1, 32, 32, 32), torch.randn(1, 32, 16, 16), torch.randn(1, STYLE_DIM)

    def compute_features(model, discriminator):
        results, x = record_outputs(model.decoder.blocks[:3], lambda: model.decoder(code, style)), feature
        for block in model.encoder.blocks[-3:]:
            x = block(x, None)[0]
        results.append(x)
        for trunk in (model.style_encoder.trunk, discriminator.trunk):
            x = feature
            for block in trunk.blocks[-3:]:
                x = block(x, call_layer)
            results.append(trunk.top(x))
        return results

    expected = compute_features(source.recipe.model, source.recipe.discriminator)
    torch.testing.assert_close(compute_features(target.ema_model, target.recipe.discriminator), expected)


def test_stargan_keeps_initial_weights_at_new_resolutions(tmp_path):
    source, target = create_trainer(32), create_trainer(64)
    for parameter in source.networks.parameters():
        parameter.detach().fill_(7)
    load_initial_weights(target, save_run(source, tmp_path))
    new_layers = ("encoder.blocks.0", "trunk.blocks.0", "decoder.blocks.3", ".stem", "decoder.norm", "decoder.to_rgb")
    for name, value in target.networks.state_dict().items():
        if ".modulation." in name:
            row_count = sum(source.ema_model.decoder.modulation_sizes)
            assert (value[:row_count] == 7).all() and (value[row_count:] != 7).all()
        else:
            assert (value == 7).all() != any(layer in name for layer in new_layers), name


def test_cfft_loads_every_tensor_and_interpolates_positions(tmp_path):
    flags = {"info": {"content": [EDGES]}, "model": "cfft", "vgg": "vgg16", "hiformer": ["4x1"]}
    source, target = create_trainer(64, **flags), create_trainer(128, **flags)
    position = source.recipe.model.fusions[0].position.detach()
    position[:, :2] = torch.cartesian_prod(*[torch.arange(16) + 0.5] * 2) / 16  # each token's center
    tensor_count = len(target.networks.state_dict())
    assert f"{tensor_count} of {tensor_count} tensors" in load_initial_weights(target, save_run(source, tmp_path))
    centers = torch.cartesian_prod(*[torch.arange(32) + 0.5] * 2) / 32
    torch.testing.assert_close(target.ema_model.fusions[0].position[:, :2], centers.clamp(1 / 32, 31 / 32))


@pytest.mark.parametrize(
    ("domains", "size"), [(["cat", "dog"], 32), (["cat", "fox"], 32), (["ant", "fox"], 32), (["cat", "dog"], 64)]
)
def test_summary_counts_only_loaded_values(tmp_path, domains, size):
    source, target = create_trainer(32), create_trainer(size, {"domains": domains})
    for parameter in source.networks.parameters():
        parameter.detach().fill_(7)
    summary = load_initial_weights(target, save_run(source, tmp_path))
    fractions = [float((value == 7).double().mean()) for value in target.networks.state_dict().values()]
    partial_count = sum(0 < fraction < 1 for fraction in fractions)
    assert summary.startswith(f"Loaded {fractions.count(1)} of {len(fractions)} tensors")
    assert summary.endswith(f", and parts of {partial_count} more." if partial_count else f"{tmp_path}.")


def test_munit_loads_every_tensor(tmp_path):
    source, target = create_trainer(128, model="munit"), create_trainer(64, model="munit")
    load_initial_weights(target, save_run(source, tmp_path))
    torch.testing.assert_close(target.networks.state_dict(), source.networks.state_dict(), rtol=0, atol=0)


def test_recipe_without_resizing_rejects_another_size(tmp_path, monkeypatch):
    monkeypatch.setattr(StarganRecipe, "resize_pretrained_weights", Recipe.resize_pretrained_weights)
    with pytest.raises(UsageError, match="has size = 32, and this run 64"):
        load_initial_weights(create_trainer(64), save_run(create_trainer(32), tmp_path))
