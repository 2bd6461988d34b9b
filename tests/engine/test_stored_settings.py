"""A run stores the settings that it trained with, and `init` keeps the training method of its source."""

import math
import shutil
import tomllib

import pytest

from allaprima.engine.errors import UsageError
from allaprima.engine.settings import resolve_settings
from allaprima.engine.storage.model import load_model
from allaprima.engine.training.loop import train
from allaprima.engine.training.trainer import Trainer
from tests.engine.runs import DOMAINS, EDGES, write_seeded_run
from tests.engine.training import TINY, read_files, read_log, run_training, write_domains


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_domains(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def original(data, tmp_path_factory):
    return run_training(data, tmp_path_factory.mktemp("run"), steps=2, save_every=1)


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


def read_settings(run):
    return tomllib.loads((run / "settings.toml").read_text())


def write_fast_run(directory, model, **flags):
    settings = resolve_settings(data="photos", model=model, preset="fast", size=64, width=1 / 16, **flags)
    inputs = {"content": [EDGES]} if model == "cfft" else {"domains": DOMAINS}
    return write_seeded_run(directory, inputs, **settings.dump_fixed())


@pytest.mark.parametrize("model", ["bottleneck", "stargan2", "cfft"])
def test_init_keeps_fast_method_and_its_settings(tmp_path, model):
    source = write_fast_run(tmp_path, model, structure_weight=1, batch=6)
    flags = {"data": "photos", "init": source}
    assert resolve_settings(**flags) == resolve_settings(**flags, preset="fast", structure_weight=1, batch=6)
    assert resolve_settings(**flags, structure_weight=3).structure_weight == 3
    for paper in (resolve_settings(**flags, backbone="none"), resolve_settings(**flags, preset="afhq")):
        assert (paper.backbone, paper.diff_augment, paper.evaluate_every) == ("none", False, 0)


def test_init_keeps_fast_method_for_another_model(tmp_path):
    settings = resolve_settings(data="photos", init=write_fast_run(tmp_path, "stargan2"), model="bottleneck")
    assert (settings.backbone, settings.penalty_weight) == ("resnet18", 8e-5)


def test_resume_keeps_the_init_that_was_used(data, original, run, tmp_path, capsys):
    run_training(data, run, steps=3, init=original)
    assert "init" not in read_settings(run) and f"--init {original} is not used" in capsys.readouterr().out
    tuned = run_training(data, tmp_path / "tuned", steps=1, init=original)
    run_training(data, tuned, steps=2, init=run)
    assert read_settings(tuned)["init"] == str(original)


def test_unknown_metric_is_rejected_without_evaluations(original):
    with pytest.raises(UsageError, match="unknown metric 'leakgae'"):
        resolve_settings(out=original, metric="leakgae")


def test_unknown_metric_that_an_earlier_version_stored_is_accepted(run):
    (run / "settings.toml").write_text((run / "settings.toml").read_text().replace("translation_score", "leakgae"))
    assert resolve_settings(out=run).metric == "leakgae"


def raise_memory_error(*_):
    raise MemoryError


def test_settings_of_failed_first_step_change_no_file(run, monkeypatch):
    def read_run_files():
        return {
            path: data
            for path, data in read_files(run).items()
            if not path.match("events.*") and path.suffix != ".html"
        }

    expected, step = read_run_files(), Trainer.step
    for fail_step, message in [
        (raise_memory_error, "out of memory"),
        (lambda *arguments: {name: x * math.nan for name, x in step(*arguments).items()}, "is nan at step 3"),
    ]:
        monkeypatch.setattr(Trainer, "step", fail_step)
        with pytest.raises(UsageError, match=message):
            train({"out": run, "steps": 9, "keep": 1, "learning_rate": 0.5, "precision": "bf16"})
        assert read_run_files() == expected


def test_demo_does_not_inherit_settings_of_failed_start(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UsageError, match="out of memory"):
        patch.setattr(Trainer, "step", raise_memory_error)
        train({"out": tmp_path, "batch": 3, "steps": 1, "device": "cpu"})
    assert train({"out": tmp_path, "steps": 1, "device": "cpu"}).settings.batch == 8


def test_fast_preset_trains_on_one_image_domain_unless_evaluation_is_requested(data, tmp_path):
    small = shutil.copytree(data, tmp_path / "data")
    for name in ("1.png", "2.png"):
        (small / "dog" / name).unlink()
    settings = TINY | {"data": small, "out": tmp_path / "run", "preset": "fast", "steps": 1}
    with pytest.raises(UsageError, match=r"images of dog.*--evaluate-every 0"):
        train(settings | {"evaluate_every": 1})
    assert not settings["out"].exists()
    train(settings)
    assert read_settings(settings["out"])["evaluate_every"] == 0
    train(settings | {"steps": 2})
    assert len(read_log(settings["out"])) == load_model(settings["out"]).step == 2
