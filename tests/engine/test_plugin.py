"""A third-party model, registered only by its entry point, works through every command."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file

from allaprima.engine.data import read_tensor
from allaprima.engine.storage.grids import to_pil_image
from tests.engine.training import ROOT, load_last_checkpoint, write_domains


@pytest.fixture(autouse=True)
def installed_plugin(tmp_path, monkeypatch):
    """Creates the files that pip installs for a distribution with two entry points, of which one is broken."""
    site = shutil.copytree(Path(__file__).parent / "plugin", tmp_path / "site")
    (metadata := site / "tint-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: tint\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text("[allaprima.models]\ntint = tint:SPEC\nbroken = absent_module:SPEC\n")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(site), str(ROOT)]))
    monkeypatch.chdir(tmp_path)


def run_command(line, expected_status=0):
    result = subprocess.run([sys.executable, "-m", *f"allaprima.engine.{line}".split()], capture_output=True, text=True)
    assert result.returncode == expected_status and "Traceback" not in result.stderr, result.stderr
    return result


def compute_expected_output(source, reference):
    weights = load_file("resumed/model.safetensors")
    color = read_tensor(reference, 32).mean((2, 3), keepdim=True)
    return (read_tensor(source, 32) + F.conv2d(color, weights["weight"], weights["bias"])).tanh()[0]


def test_plugin_trains_resumes_translates_and_evaluates():
    write_domains(Path("data"))
    flags = "--model tint --data data --size 32 --tint-beta1 0.8 --device cpu --precision fp32"
    run_command(f"train {flags} --out uninterrupted --steps 4")
    run_command(f"train {flags} --out resumed --steps 2")
    initial = load_last_checkpoint(Path("resumed"))
    run_command("train --out resumed --steps 4")
    final = load_last_checkpoint(Path("resumed"))
    torch.testing.assert_close(final, load_last_checkpoint(Path("uninterrupted")), rtol=0, atol=0)
    for name in ("model", "patch1", "patch8"):
        assert not torch.equal(initial[f"weights.{name}.weight"], final[f"weights.{name}.weight"])

    Image.open("data/cat/0.png").resize((32, 32)).save("source.png")
    run_command("translate resumed --source source.png --reference data/dog/1.png --out out --precision fp32")
    expected = to_pil_image(compute_expected_output("source.png", "data/dog/1.png"))
    np.testing.assert_allclose(np.asarray(Image.open("out/source.png"), int), np.asarray(expected, int), atol=1)

    run_command("evaluate resumed --precision fp32")
    (result,) = json.loads(Path("resumed/evaluation.json").read_text())["figures"]
    errors = [(compute_expected_output(x, x) - read_tensor(x, 32)[0]).mean((1, 2)) for x in Path("data").rglob("*.png")]
    assert result["metric"] == "color_error"
    assert result["value"] == pytest.approx(127.5 * float(torch.stack(errors).abs().mean()), abs=0.1)


def test_broken_entry_point_affects_only_its_model():
    assert "--tint-beta1" in run_command("train --help").stdout
    assert "error: failed to load the model 'broken'" in run_command("train --model broken", 1).stderr
