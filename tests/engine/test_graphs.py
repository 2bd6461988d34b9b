"""Replayed CUDA graphs give the same results as eager execution."""

import pytest
import torch

from allaprima.engine.inference import load
from allaprima.engine.runtime.device import PRECISIONS
from tests.engine.runs import PICTURE, write_cfft_run, write_munit_run, write_stargan_run
from tests.engine.training import MODELS, read_losses, run_training, write_domains

pytestmark = pytest.mark.gpu

RUN_WRITERS = {"bottleneck": write_stargan_run, "cfft": lambda x: write_cfft_run(x, PICTURE), "munit": write_munit_run}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("micro_batch", [2, 1])
def test_training_with_graphs_matches_eager(tmp_path, monkeypatch, model, micro_batch):
    monkeypatch.setitem(PRECISIONS, "fp32", torch.float64)  # Adam would magnify the rounding of anything less
    data = write_domains(tmp_path / "data")
    flags = MODELS[model] | {"device": "cuda", "steps": 7, "micro_batch": micro_batch, "diff_augment": True}
    # The diversity weight falls in every step, and its term ends in the fifth.
    flags |= {"bottleneck": {"diversity_steps": 4}, "cfft": {"hiformer": ["4x1"]}, "munit": {"halve_every": 4}}.get(
        model, {}
    )
    replayed = read_losses(run_training(data, tmp_path / "replayed", **flags))
    for actual, expected in zip(
        replayed, read_losses(run_training(data, tmp_path / "eager", **flags, cuda_graphs=False)), strict=True
    ):
        assert actual == pytest.approx(expected, rel=1e-5, abs=1e-8)


@pytest.mark.parametrize("model", RUN_WRITERS)
@pytest.mark.parametrize("compiles", [False, True])
def test_translation_with_graphs_matches_eager(tmp_path, model, compiles):
    directory = RUN_WRITERS[model](tmp_path)
    eager = load(directory, precision="fp32", batch=16)  # only full batches are replayed
    replayed = load(directory, precision="fp32", batch=2, compile=compiles)
    sources, references = torch.rand(2, 9, 3, eager.size, eager.size) * 2 - 1
    options = {} if model == "cfft" else {"domain": "dog"}
    actual, expected = (each.translate(sources, references, **options) for each in (replayed, eager))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.02)
