"""The preset `fast`. The tests of resuming, ranks and CUDA graphs run it through `MODELS`."""

from contextlib import closing

import pytest
import torch

from allaprima.engine.data import batches
from allaprima.engine.errors import UsageError
from allaprima.engine.recipes.cfft.projected import roll_maps
from allaprima.engine.registry import get_model_spec
from allaprima.engine.runtime.device import Runtime
from allaprima.engine.settings import resolve_settings
from allaprima.engine.training.advice import suggest_settings
from allaprima.engine.training.trainer import Trainer
from bench.counts import count_call
from tests.engine.training import MODELS, TINY, load_last_checkpoint, run_training, write_domains

FAST_MODELS = ["bottleneck-fast", "cfft-fast"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_domains(tmp_path_factory.mktemp("data"))


def create_trainer(data, dtype=torch.float32, **flags):
    settings = resolve_settings(**TINY | {"data": data} | flags)
    images, info = get_model_spec(settings.model).recipe_class.scan_dataset(settings, data)
    trainer = Trainer(settings, info, Runtime(torch.device("cpu"), dtype))
    with closing(batches(images, seed=0, batch=settings.batch, steps=[1])) as stream:
        return trainer, next(stream) | trainer.sample_noise(1)


@pytest.mark.parametrize("model", FAST_MODELS)
def test_step_reads_no_value_on_the_host(data, model):
    """A CUDA graph could not capture it. The step runs on fake tensors, with the Triton backend."""
    trainer, batch = create_trainer(data, torch.bfloat16, **MODELS[model])
    assert count_call(lambda: trainer.step(batch, 1)).flops > 0


def test_sampled_styles_approach_encoded_ones_and_colors_follow_references(data):
    trainer, batch = create_trainer(data, **MODELS["bottleneck-fast"], batch=4)
    first, *_, last = [trainer.step(batch, step) for step in range(1, 41)]
    assert all(last[f"generator/{name}"] < first[f"generator/{name}"] / 2 for name in ("mapping", "moment"))


@pytest.mark.parametrize(
    "flags",
    [
        {"preset": "fast", "cycle_weight": 5},
        {"preset": "fast", "model": "cfft", "contextual_weight": 1},
        {"structure_weight": 1},
        {"model": "cfft", "moment_weight": 1},
    ],
)
def test_setting_of_the_other_recipe_is_rejected(data, flags):
    with pytest.raises(UsageError, match=f"{list(flags)[-1]} would have no effect with backbone"):
        resolve_settings(data=data, **flags)


@pytest.mark.parametrize("model", ["bottleneck", "stargan2", "cfft"])
def test_preset_is_suggested_unless_it_is_used(data, model):
    assert "--preset fast" in suggest_settings(resolve_settings(data=data, model=model), 500, "cuda")
    assert suggest_settings(resolve_settings(data=data, model=model, preset="fast"), 500, "cuda") is None


@pytest.mark.parametrize(("source", "target"), [("bottleneck", "bottleneck-fast"), ("bottleneck-fast", "bottleneck")])
def test_either_recipe_initializes_the_other(data, tmp_path, source, target):
    first = run_training(data, tmp_path / "first", **MODELS[source], steps=1)
    second = run_training(data, tmp_path / "second", **MODELS[target], steps=1, init=first, seed=1, learning_rate=1e-12)
    name = "weights.model.decoder.to_rgb.weight"
    torch.testing.assert_close(load_last_checkpoint(second)[name], load_last_checkpoint(first)[name])


def test_roll_maps_shifts_each_sample():
    maps = torch.randn(2, 3, 4, 8)
    expected = torch.stack([maps[0].roll((-1, -4), (1, 2)), maps[1].roll((-3, 0), (1, 2))])
    torch.testing.assert_close(roll_maps(maps, torch.tensor([[0.3, 0.5], [0.99, 0.0]])), expected)
