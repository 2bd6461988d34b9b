"""Loading checkpoints and hub ids, and exporting for the hub."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from PIL import Image

from allaprima.engine import evaluate, export, translate
from allaprima.engine.errors import UsageError
from allaprima.engine.inference import load
from allaprima.engine.storage.files import load_tensors, select_by_prefix
from allaprima.engine.storage.model import load_model
from allaprima.engine.storage.results import load_results, save_results
from allaprima.engine.training.trainer import Trainer
from tests.engine.hub import mock_hub
from tests.engine.runs import write_seeded_run, write_stargan_run
from tests.engine.training import run_training, write_domains

STORED = Path(__file__).parent / "stored" / "0.1.0"
CHECKPOINT = "checkpoints/0000002.safetensors"
HUB_FLAGS = ["--format", "hub", "--out", "hub"]
EVALUATION_FLAGS = ["--metrics", "leakage", "--limit", "2", "--outputs", "1"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hub_requests(tmp_path):
    repositories = {
        "alice/pets/resolve/main": write_stargan_run(tmp_path / "main"),
        "alice/pets/resolve/v2": write_stargan_run(tmp_path / "v2", size=64),
    }
    with mock_hub(repositories, tmp_path / "cache") as requested_paths:
        yield requested_paths


@pytest.mark.parametrize("name", ["bottleneck", "cfft-masks"])
def test_released_checkpoint_matches_model_file(name):
    actual, expected = load_model(STORED / name / CHECKPOINT), load_model(STORED / name)
    assert (actual.step, actual.settings, actual.dataset_info) == (2, expected.settings, expected.dataset_info)
    torch.testing.assert_close(actual.network.state_dict(), expected.network.state_dict())
    with pytest.raises(UsageError, match="keep it in its run's checkpoints directory"):
        load_model(shutil.copy(STORED / name / CHECKPOINT, "copy.safetensors"))


def test_earlier_checkpoint_is_translated_evaluated_and_used_for_init(tmp_path, monkeypatch):
    data = write_domains(tmp_path / "data")
    run, checkpoint = run_training(data, tmp_path / "run", steps=2, save_every=1), "checkpoints/0000001.safetensors"
    tensors = load_tensors(run / checkpoint)[0]
    model = load_model(shutil.copy(run / checkpoint, "copy.safetensors"))
    assert model.step == 1
    torch.testing.assert_close(model.network.state_dict(), select_by_prefix(tensors, "average"), atol=0, rtol=0)

    evaluate.main([f"run/{checkpoint}", *EVALUATION_FLAGS])
    assert {(result.model, result.step) for result in load_results(run)} == {(checkpoint, 1)}
    assert len(list((run / "checkpoints").iterdir())) == 2

    def check_initial_weights(trainer, *_):
        torch.testing.assert_close(trainer.networks.state_dict(), select_by_prefix(tensors, "weights"), atol=0, rtol=0)
        raise UsageError("checked")

    monkeypatch.setattr(Trainer, "step", check_initial_weights)
    with pytest.raises(UsageError, match="checked"):
        run_training(data, tmp_path / "next", steps=1, init=run / checkpoint)


def test_hub_id_selects_repository_and_revision(hub_requests, tmp_path):
    torch.testing.assert_close(load("alice/pets").network.state_dict(), load("main").network.state_dict())
    assert load("alice/pets@v2").size == 64
    write_domains(tmp_path / "data")
    translate.main(["alice/pets", "--source", "data/cat/0.png", "--domain", "dog", "--out", "out"])
    evaluate.main(["alice/pets", "--data", "data", *EVALUATION_FLAGS])
    assert Path("out/0.png").exists() and not list(tmp_path.rglob("evaluation.json"))
    Path("alice").mkdir()
    assert load("hf://alice/pets").size == 32


@pytest.mark.parametrize(
    "run", ["runs/pets", "main/pets", "./alice/pets", "a/b/c", "pets", "alice/model.safetensors", Path("alice/pets")]
)
def test_missing_local_path_is_not_sent_to_hub(hub_requests, run):
    with pytest.raises(UsageError, match=r"is not a run: it does not exist$"):
        load(run)
    assert not hub_requests


def test_unknown_hub_id_names_both_interpretations(hub_requests):
    with pytest.raises(UsageError, match=r"outputs/pest is not a run: it does not exist locally, and .* hub.*404"):
        load("outputs/pest")


@pytest.mark.parametrize("name", ["bottleneck", "cfft-masks"])
def test_hub_export_round_trips_and_contains_no_local_path(tmp_path, name):
    run = shutil.copytree(STORED / name, tmp_path / "private" / name)
    stored = replace(load_results(run)[0], source_domain="", data=str(run), network=str(run / "vgg.pth"))
    save_results(run, [replace(stored, step=2, value=0.4321), replace(stored, step=1, value=0.8765)])
    export.main([str(run / CHECKPOINT), *HUB_FLAGS])

    files = sorted(Path("hub").iterdir())
    assert [file.name for file in files] == ["README.md", "model.safetensors"]
    assert not any(text in file.read_bytes() for file in files for text in (b"private", b"/tmp/", b"/work/"))
    card = ModelCard.load("hub/README.md")
    assert card.data.pipeline_tag == "image-to-image" and "| 0.4321 |" in card.text and "0.8765" not in card.text

    shutil.copy(STORED / ("masks" if "masks" in name else "data") / "cat/0.png", "source.png")
    shutil.copy(STORED / "data/dog/1.png", "reference.png")
    with mock_hub({"OWNER/NAME/resolve/main": tmp_path / "hub"}, tmp_path / "cache"):
        exec(card.text.split("```python")[1].split("```")[0], {})
    expected = np.asarray(Image.open(STORED / f"{name}-translation.png"), int)
    assert np.abs(np.asarray(Image.open("output.png")) - expected).mean() < 0.1 * expected.std()
    with pytest.raises(UsageError, match="not an empty directory"):
        export.main([str(run), *HUB_FLAGS])


def test_domain_names_stay_inside_code_blocks_of_model_card(tmp_path):
    domains = ["cat", "dog\n```\n# <img src=x>"]
    export.main([str(write_seeded_run(tmp_path / "run", {"domains": domains}, model="stargan2", size=32)), *HUB_FLAGS])
    prose = re.split(r"^```.*$", Path("hub/README.md").read_text(), flags=re.MULTILINE)[::2]
    assert len(prose) == 4 and "<img" not in "".join(prose)
