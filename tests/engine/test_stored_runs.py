"""Runs that released versions stored. Every later version must open them, so the files are never regenerated."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from allaprima.engine.errors import UsageError
from allaprima.engine.inference import load
from allaprima.engine.settings import resolve_settings, validate_settings
from allaprima.engine.settings.stored import migrate_settings
from allaprima.engine.storage.files import load_tensors, save_tensors
from allaprima.engine.storage.model import load_model
from allaprima.engine.storage.results import load_results
from allaprima.engine.training.loop import train
from tests.engine.training import read_files, read_log

STORED = Path(__file__).parent / "stored"
RUNS = pytest.mark.parametrize(
    "run", sorted(path.parent for path in STORED.glob("*/*/run.json")), ids=lambda run: f"{run.parent.name}/{run.name}"
)


@RUNS
def test_stored_run_translates_and_resumes(tmp_path, monkeypatch, run):
    monkeypatch.chdir(shutil.copytree(run.parent, tmp_path / "copy"))
    run, source = Path(run.name), f"{'masks' if 'masks' in run.name else 'data'}/cat/0.png"
    translation = load(run, device="cpu", precision="fp32").translate(source, "data/dog/1.png")
    expected = np.asarray(Image.open(f"{run}-translation.png"), int)
    assert expected.std() > 5 and np.abs(np.asarray(translation, int) - expected).max() <= 1
    assert load_results(run)

    # The log runs one step past the checkpoint, so it holds the losses that the resumed step must have.
    logged = read_log(run)
    train(resolve_settings(out=run, steps=len(logged)))
    *previous, resumed = read_log(run)
    assert previous == logged[:-1]
    for key in (key for key in logged[-1] | resumed if key.startswith("loss/")):
        assert resumed[key] == pytest.approx(logged[-1][key], rel=1e-2, abs=1e-3), key


@RUNS
def test_stored_run_takes_no_fixed_setting_from_current_defaults(run):
    migrated = migrate_settings(json.loads((run / "run.json").read_text())["settings"])
    assert migrated.keys() == validate_settings(migrated).dump_fixed().keys()


def test_original_command_with_preset_resolves_to_stored_settings(monkeypatch):
    monkeypatch.chdir(STORED / "0.1.0")
    flags = {"model": "cfft", "preset": "demo", "data": "data", "masks": "masks", "width": 1 / 16, "batch": 2}
    assert resolve_settings(**flags, hiformer=["4x1"], out="cfft-masks") == resolve_settings(out="cfft-masks")


@pytest.mark.parametrize("name", ["run.json", "model.safetensors", "checkpoints/0000002.safetensors"])
def test_newer_format_is_rejected(tmp_path, monkeypatch, name):
    monkeypatch.chdir(shutil.copytree(STORED / "0.1.0", tmp_path / "copy"))
    path = Path("bottleneck", name)
    if path.suffix == ".json":
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    else:
        tensors, header = load_tensors(path)
        save_tensors(path, tensors, header | {"format": 99})
    before = read_files(Path("bottleneck"))
    with pytest.raises(UsageError, match=f"{name} has format 99.*upgrade allaprima"):
        load_model(path) if name == "model.safetensors" else train(resolve_settings(out="bottleneck", steps=3))
    assert read_files(Path("bottleneck")) == before
