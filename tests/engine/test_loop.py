import json
import math
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from allaprima.engine.errors import UsageError
from allaprima.engine.runtime.device import Runtime
from allaprima.engine.settings import resolve_settings
from allaprima.engine.storage.directory import RunDirectory
from allaprima.engine.storage.files import load_tensors
from allaprima.engine.storage.model import load_model
from allaprima.engine.training import health, logger, loop, scoring
from allaprima.engine.training.loop import train
from allaprima.engine.training.trainer import Trainer
from tests.engine.training import (
    ROOT,
    build_command,
    load_last_checkpoint,
    read_files,
    read_log,
    run_training,
    write_domains,
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_domains(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def finished_run(data, tmp_path_factory):
    return run_training(data, tmp_path_factory.mktemp("run"), steps=3, save_every=1, sample_every=2)


@pytest.fixture
def copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "copy")


def test_training_writes_expected_files(finished_run):
    assert sorted(path.name for path in (finished_run / "checkpoints").iterdir()) == [
        "0000002.safetensors",
        "0000003.safetensors",
    ]
    assert sorted(int(path.stem) for path in (finished_run / "samples").iterdir()) == [1, 2, 3]
    assert Image.open(finished_run / "samples/0000003.png").size[0] > 3 * 32
    assert (finished_run / "report.html").exists()
    log = read_log(finished_run)
    assert [row["step"] for row in log] == [1, 2, 3]
    assert all(row["images_per_second"] > 0 and 0 <= row["data_wait"] <= 1 for row in log)
    assert "sample/spread" in log[-1]


def test_model_file_is_self_contained_ema(finished_run, data, tmp_path):
    model = load_model(shutil.copy(finished_run / "model.safetensors", tmp_path / "alone.safetensors"))
    assert (model.step, model.dataset_info.to_json(), model.settings.size) == (3, {"domains": ["cat", "dog"]}, 32)
    stored = load_last_checkpoint(finished_run)
    assert all(torch.equal(value, stored[f"average.{name}"]) for name, value in model.network.state_dict().items())
    assert not torch.equal(stored["average.decoder.to_rgb.weight"], stored["weights.model.decoder.to_rgb.weight"])
    assert str(data).encode() not in (finished_run / "model.safetensors").read_bytes()


def test_demo_trains_without_data_and_resumes_from_config(tmp_path):
    train(resolve_settings(out=tmp_path, steps=1, batch=2, device="cpu"))
    train(resolve_settings(tmp_path / "settings.toml", steps=2))
    assert load_model(tmp_path).step == 2


def test_either_loader_trains_with_augmented_discriminator(tmp_path_factory, tmp_path, loader):
    data = write_domains(tmp_path_factory.mktemp("data"), suffix="jpg")
    run_training(data, tmp_path, steps=2, loader=loader, diff_augment=True, precision="auto")
    assert all(math.isfinite(row["loss/generator_latent/adversarial"]) for row in read_log(tmp_path))


def test_finished_run_is_unchanged(data, copy):
    before = load_last_checkpoint(copy), read_log(copy)
    run_training(data, copy, steps=2)
    torch.testing.assert_close(load_last_checkpoint(copy), before[0], rtol=0, atol=0)
    assert read_log(copy) == before[1] and load_model(copy).step == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"batch": 4, "seed": 1}, "batch was 2, now 4; seed was 0, now 1"),
        ({"model": "stargan2"}, "model was bottleneck"),
    ],
)
def test_changed_settings_are_rejected_without_writes(data, copy, flags, message):
    before = read_files(copy)
    with pytest.raises(UsageError, match=message):
        run_training(data, copy, steps=4, **flags)
    assert read_files(copy) == before


def test_resume_accepts_moved_data_and_rejects_changed_data(data, copy, tmp_path):
    moved = shutil.copytree(data, tmp_path / "moved")
    run_training(moved, copy, steps=4)
    before = read_files(copy)
    (moved / "cat/0.png").unlink()
    with pytest.raises(UsageError, match="trained on other data"):
        run_training(moved, copy, steps=5)
    assert read_files(copy) == before


def test_resume_rejects_changed_dataset_info(data, copy):
    record = json.loads((copy / "run.json").read_text())
    (copy / "run.json").write_text(json.dumps(record | {"inputs": {"domains": ["dog", "cat"]}}))
    with pytest.raises(UsageError, match="trained with another domains"):
        run_training(data, copy, steps=4)


def test_resume_deletes_only_samples_after_checkpoint(data, copy):
    for name in ("0000009.png", "9.png"):
        shutil.copy(copy / "samples/0000003.png", copy / "samples" / name)
    run_training(data, copy, steps=4)
    assert {path.stem for path in (copy / "samples").iterdir()} == {"0000001", "0000002", "0000003", "0000004", "9"}


def test_health_warnings_reach_terminal_and_log(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(health, "WARMUP_STEPS", 2)
    monkeypatch.setattr(health, "MIN_SENSITIVITY", math.inf)
    first, second = read_log(run_training(data, tmp_path, steps=2))
    assert first["warnings"] == [] and "The outputs ignore the content." in second["warnings"]
    assert "Step 2: The outputs ignore the reference." in capsys.readouterr().out


def test_evaluation_error_saves_its_step(data, tmp_path, monkeypatch):
    def compute_score(trainer, model, data, **_):
        if model.step:
            raise UsageError("unreadable image")

    monkeypatch.setattr(scoring, "compute_score", compute_score)
    with pytest.raises(UsageError, match="unreadable image"):
        run_training(data, tmp_path, steps=5, evaluate_every=2)
    assert load_model(tmp_path).step == len(read_log(tmp_path)) == 2


def test_noise_and_initial_weights_depend_on_seed_and_noise_on_step(data):
    def create_trainer(seed):
        settings = resolve_settings(data=data, size=32, width=1 / 16, seed=seed)
        return Trainer(settings, {"domains": ["cat", "dog"]}, Runtime(torch.device("cpu")))

    first, second = create_trainer(0), create_trainer(1)
    assert len({float(each.sample_noise(step)["latent"].sum()) for each in (first, second) for step in (1, 2)}) == 4
    assert not torch.equal(*(each.ema_model.decoder.to_rgb.weight for each in (first, second)))


def test_lock_rejects_second_process(data, copy):
    with (
        RunDirectory(copy).acquire_lock(resolve_settings(copy / "settings.toml")),
        pytest.raises(UsageError, match="another process"),
    ):
        run_training(data, copy, steps=4)


@pytest.mark.parametrize(("removed", "message"), [("checkpoints/*", "no checkpoint to resume"), ("run.json", "no run")])
def test_unresumable_model_is_not_overwritten(data, copy, removed, message):
    for path in copy.glob(removed):
        path.unlink()
    before = read_files(copy)
    with pytest.raises(UsageError, match=message):
        run_training(data, copy, steps=1)
    assert read_files(copy) == before


def test_corrupt_checkpoint_is_reported_and_previous_one_resumes(data, finished_run, copy):
    newest = copy / "checkpoints/0000003.safetensors"
    newest.write_bytes(newest.read_bytes()[:-100])
    with pytest.raises(UsageError, match=r"0000003\.safetensors is damaged"):
        run_training(data, copy, steps=3)
    newest.unlink()
    torch.testing.assert_close(
        load_last_checkpoint(run_training(data, copy, steps=3)), load_last_checkpoint(finished_run), rtol=0, atol=0
    )


def test_run_directory_inside_data_is_rejected(data):
    with pytest.raises(UsageError, match="is inside data"):
        run_training(data, data / "run", steps=1)
    assert not (data / "run").exists()


def test_non_finite_loss_stops_without_saving(data, copy, monkeypatch):
    step = Trainer.step
    monkeypatch.setattr(
        Trainer, "step", lambda self, batch, n: step(self, batch | {"reference2": batch["source"] * math.nan}, n)
    )
    with pytest.raises(UsageError, match="loss/generator_reference/diversity is nan at step 4"):
        run_training(data, copy, steps=4)
    assert RunDirectory(copy).get_last_saved_step() == load_model(copy).step == 3


def test_out_of_memory_error_suggests_micro_batch(data, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UsageError, match="--micro-batch 4"):
        run_training(data, tmp_path, steps=1, batch=8)


def test_init_matches_domains_by_name(finished_run, tmp_path):
    other = write_domains(tmp_path / "data", ("ant", "bee", "cat"))
    frozen_rates = {"learning_rate": 1e-12, "mapping_learning_rate": 1e-12}
    actual, previous = (
        load_last_checkpoint(run_training(other, tmp_path / "run", steps=1, init=finished_run, seed=1, **frozen_rates)),
        load_last_checkpoint(finished_run),
    )
    for name in ("model.decoder.to_rgb.weight", "discriminator.trunk.stem.weight"):
        torch.testing.assert_close(actual[f"weights.{name}"], previous[f"weights.{name}"])
    for name in ("model.mapping.unshared.0.weight", "model.style_encoder.head.weight", "discriminator.head.weight"):
        torch.testing.assert_close(actual[f"weights.{name}"][2], previous[f"weights.{name}"][0])
        assert not torch.allclose(actual[f"weights.{name}"][0], previous[f"weights.{name}"][0])
    with pytest.raises(UsageError, match=r"has width = 0\.0625, and this run 0\.125"):
        run_training(other, tmp_path / "larger", steps=1, init=finished_run, width=1 / 8)


def test_periodic_evaluation_logs_default_metric(data, tmp_path):
    run_training(data, tmp_path, steps=1, evaluate_every=1)
    assert load_tensors(tmp_path / "best.safetensors")[1]["score"] == pytest.approx(
        read_log(tmp_path)[0]["metric/translation_score"], rel=1e-5
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_best_model_is_kept_across_resume(data, tmp_path, monkeypatch, sign):
    monkeypatch.setattr(
        scoring, "compute_score", lambda trainer, model, data, **_: (sign * [9, 5, 3, 4][model.step], sign > 0)
    )
    run_training(data, tmp_path, steps=2, evaluate_every=1)
    run_training(data, tmp_path, steps=3, evaluate_every=1)
    assert load_model(tmp_path / "best.safetensors").step == 2


def test_changing_metric_keeps_previous_best_model(data, tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "compute_score", lambda trainer, model, data, **_: (model.step, True))
    run_training(data, tmp_path, steps=1, evaluate_every=1, metric="kid")
    run_training(data, tmp_path, steps=2, metric="leakage")
    assert {path.stem: load_model(path).step for path in tmp_path.glob("best*")} == {"best": 2, "best-kid-0000001": 1}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"device": "cuda:99"}, "cuda:99 is absent"),
        ({"device": "tpu"}, "unknown device 'tpu'"),
        ({"init": "nowhere"}, "nowhere is not a run"),
        ({"evaluate_every": 1, "metric": "beauty"}, "beauty"),
    ],
)
def test_invalid_settings_raise_usage_error(data, tmp_path, flags, message):
    with pytest.raises(UsageError, match=message):
        run_training(data, tmp_path, steps=1, **flags)


def test_empty_data_directory_raises_usage_error(tmp_path):
    (tmp_path / "empty").mkdir()
    with pytest.raises(UsageError, match=r"/empty \w+ no images"):
        run_training(tmp_path / "empty", tmp_path / "run")


def test_command_prints_usage_error_in_one_line(tmp_path):
    result = subprocess.run(
        build_command(tmp_path / "absent", tmp_path / "run"), cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 1
    (line,) = result.stderr.splitlines()
    assert line.startswith("error: ") and "absent" in line
    assert not (tmp_path / "run").exists()


def test_slow_loader_causes_warning(tmp_path, monkeypatch):
    def slow_batches(*args, **kwargs):
        for batch in batches(*args, **kwargs):
            clock.append(clock[-1] + 1000)
            yield batch

    clock, batches = [0], loop.batches
    monkeypatch.setattr(loop, "batches", slow_batches)
    for module in (loop, logger):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock[-1]))
    out = run_training(write_domains(tmp_path / "data"), tmp_path / "run", steps=11)
    first, *_, last = read_log(out)
    assert "Training waits for data." in set(last["warnings"]) - set(first["warnings"])
    assert "Training waits for data." in (out / "report.html").read_text()
