"""The pass that collects a step's launches for precompilation leaves the training state unchanged."""

import pytest
import torch

from tests.engine.training import MODELS, load_last_checkpoint, run_training, write_domains


@pytest.mark.parametrize("model", MODELS)
def test_collecting_launches_changes_no_weight(tmp_path, monkeypatch, model):
    data, calls = write_domains(tmp_path / "data"), []
    expected = load_last_checkpoint(run_training(data, tmp_path / "expected", **MODELS[model], steps=2))
    monkeypatch.setattr("allaprima.engine.training.trainer.precompile", lambda function, *_: calls.append(function()))
    actual = load_last_checkpoint(run_training(data, tmp_path / "actual", **MODELS[model], steps=2))
    assert len(calls) == 1
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
