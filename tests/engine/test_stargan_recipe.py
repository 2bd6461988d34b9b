import pytest
import torch
import torch.nn.functional as F

from allaprima.engine.runtime.device import Runtime
from allaprima.engine.settings import validate_settings
from allaprima.engine.training.recipe import StepCache
from allaprima.engine.training.trainer import Trainer
from tests.seeded import create_image


def create_trainer(compiles=False, **values):
    settings = validate_settings({"model": "bottleneck", "size": 32, "width": 1 / 16, "batch": 2} | values)
    return Trainer(settings, {"domains": ["cat", "dog"]}, Runtime(torch.device("cpu"), torch.float64, compiles))


def create_batch(trainer):
    images = {key: create_image(key, (2, 3, 32, 32)) for key in ("source", "reference", "reference2")}
    return (
        images
        | {"source_domain": torch.tensor([0, 1]), "target_domain": torch.tensor([1, 1])}
        | trainer.sample_noise(1)
    )


def test_reconstruction_loss_is_weighted_l1_of_source_decoded_with_its_own_style():
    trainer, baseline = create_trainer(reconstruction_weight=7), create_trainer()
    batch, model = create_batch(trainer), trainer.recipe.model
    for each in (trainer, baseline):
        each.recipe.update_schedules(1)
    (total, terms), (baseline_total, _) = (
        each.recipe.updates[3].compute_loss(batch, StepCache(True)) for each in (trainer, baseline)
    )
    code = model.encoder(batch["source"]) + batch["noise/generator_reference/reconstruction"].permute(0, 3, 1, 2)
    output = model.decoder(code, model.style_encoder(batch["source"], batch["source_domain"]))
    expected = F.l1_loss(output, batch["source"]).item()
    assert terms["reconstruction"].item() == pytest.approx(expected, rel=1e-9)
    assert (total - baseline_total).item() == pytest.approx(7 * expected, rel=1e-9)


def test_ema_follows_weights_with_warmup():
    trainer = create_trainer()
    for step, decay in ((1, 2 / 11), (50_000, 0.999)):
        previous = trainer.ema_model.decoder.to_rgb.weight.clone()
        trainer.step(create_batch(trainer), step)
        expected = decay * previous + (1 - decay) * trainer.recipe.model.decoder.to_rgb.weight
        torch.testing.assert_close(trainer.ema_model.decoder.to_rgb.weight, expected, rtol=1e-12, atol=1e-15)


def test_compiled_step_equals_eager_step(monkeypatch):
    """Traces the regions and their backward passes. Inductor's code generation is left to the slow tests."""
    compile_function, graphs = torch.compile, []

    def record_graph(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(
        torch, "compile", lambda function, **options: compile_function(function, backend=record_graph, **options)
    )
    monkeypatch.setattr("allaprima.kernels.compilation.MIN_CPU_NUMEL", 2**16)
    eager, compiled = create_trainer(), create_trainer(compiles=True)
    batch = create_batch(eager)
    torch.testing.assert_close(compiled.step(batch, 1), eager.step(batch, 1), rtol=1e-8, atol=0)
    torch.testing.assert_close(compiled.state_dict()[0], eager.state_dict()[0], rtol=1e-6, atol=1e-9)
    assert graphs
