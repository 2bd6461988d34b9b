"""A run keeps the data rules that it started with."""

import json

from allaprima.engine import evaluate
from allaprima.engine.storage.directory import RunDirectory
from tests.engine.training import run_training, write_domains


def test_run_without_stored_rules_resumes_and_evaluates_with_the_first_ones(tmp_path, monkeypatch):
    data, run = write_domains(tmp_path / "data", ("traina", "trainb", "testa")), RunDirectory(tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(RunDirectory, "read_rules_version", lambda _: 1)
        run_training(data, run.path, steps=1)
    record = json.loads(run.record.read_text())
    del record["data_rules"]
    run.record.write_text(json.dumps(record))
    for steps in (2, 3):
        run_training(data, run.path, steps=steps)
    assert run.get_last_saved_step() == 3
    evaluate.main([str(run.path), "--metrics=leakage", "--device=cpu"])
    assert "traina" in (run.path / "evaluation.json").read_text()
    new_record = json.loads((run_training(data, tmp_path / "new", steps=1) / "run.json").read_text())
    assert (new_record["inputs"]["domains"], new_record["data_rules"]) == (["A", "B"], 2)
