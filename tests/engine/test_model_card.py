"""A hub directory states only what is true of its model, and gains no local path."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from allaprima.engine import evaluate
from allaprima.engine.inference.hub_export import export_for_hub
from allaprima.engine.settings import resolve_settings
from allaprima.engine.storage.results import load_results, save_results
from tests.engine.runs import EDGES, create_photo, save_image, write_seeded_run, write_stargan_run
from tests.engine.training import read_files, run_training, write_domains

EVALUATION_FLAGS = ["--metrics", "leakage", "--precision", "fp32"]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def export_card(run, out="hub"):
    export_for_hub(run, out)
    return Path(out, "README.md").read_text()


def read_card_settings(card):
    return json.loads(card.split("```")[-2].removeprefix("json"))


def list_score_rows(card):
    return [line.split(" | ") for line in card.splitlines() if line.startswith("| ")][1:]


@pytest.mark.parametrize(
    ("flags", "used", "unused"),
    [
        ({}, {"cycle_weight", "diversity_steps"}, {"structure_weight", "head_learning_rate"}),
        ({"preset": "eq8"}, {"cycle_weight"}, {"diversity_steps"}),
        ({"preset": "fast"}, {"structure_weight", "penalty_weight"}, {"cycle_weight", "r1_weight", "weight_decay"}),
        ({"model": "cfft", "fusion": "adain"}, {"colour_weight", "vgg_scale"}, {"pixel_weight", "hiformer"}),
        ({"model": "cfft", "preset": "fast"}, {"pixel_weight", "hiformer"}, {"colour_weight", "contextual_weight"}),
    ],
)
def test_card_lists_only_settings_with_an_effect(flags, used, unused):
    settings = resolve_settings(data="photos", size=64, width=1 / 16, **flags).dump_fixed()
    inputs = {"content": [EDGES]} if settings["model"] == "cfft" else {"domains": ["cat", "dog"]}
    run = write_seeded_run(Path("run"), inputs, **settings)
    (run / "run.json").write_text(json.dumps({"format": 1, "settings": settings, "fingerprint": ""}))
    actual = read_card_settings(export_card(run))
    assert actual.items() <= settings.items() and used <= actual.keys() and unused.isdisjoint(actual)


def test_card_of_imported_model_claims_no_training():
    card = export_card(write_stargan_run(Path("imported")))
    assert read_card_settings(card) == {"model": "bottleneck", "size": 32, "width": 1 / 16}
    assert "trained with allaprima" not in card and "Training settings" not in card


def test_card_labels_each_data_set_and_omits_scores_of_other_models_and_estimators(tmp_path):
    run = run_training(write_domains(tmp_path / "data"), tmp_path / "run", steps=1)
    for split in ("train", "val"):
        shutil.copytree("data", f"other/{split}")
    save_image(create_photo(0), Path("other/val/cat/0.png"))
    for data in ("data", "other"):
        evaluate.main([str(run), "--data", data, *EVALUATION_FLAGS])
    first, second = (x for x in load_results(run) if x.metric == "leakage" and not x.source_domain)
    others = [replace(first, model=name, value=9) for name in ("unrelated.safetensors", str(tmp_path / "outputs"))]
    save_results(run, [*others, replace(first, metric="kid")])

    rows = list_score_rows(export_card(run))
    assert [row[0] for row in rows] == 2 * ["| leakage ↓", "| source_share ↓", "| structure ↑"]
    assert [row[1:3] for row in rows[::3]] == [
        [f"{first.value:.4g}", f"{first.data_fingerprint[:8]}, the model's data set, no held-out split"],
        [f"{second.value:.4g}", f"{second.data_fingerprint[:8]}, another data set, validation split"],
    ]
    assert not list_score_rows(export_card(shutil.copy(run / "model.safetensors", run / "copy.safetensors"), "second"))


@pytest.mark.parametrize("model", ["hub", "hub/model.safetensors"])
def test_evaluation_leaves_hub_directory_unchanged(tmp_path, capsys, model):
    card = export_card(write_stargan_run(Path("run")))
    Path("hub/README.md").write_text(card.replace("---\n", "---\nlicense: mit\n", 1), newline="\r\n")
    expected = read_files(Path("hub"))
    evaluate.main([str(tmp_path / model), "--data", str(write_domains(tmp_path / "data")), *EVALUATION_FLAGS])
    assert read_files(Path("hub")) == expected and "leakage = " in capsys.readouterr().out
