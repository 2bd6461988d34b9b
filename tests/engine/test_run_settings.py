"""An existing run supplies the default settings, and training modifies only that run's own files."""

import math
import os
import shutil

import pytest

from allaprima.engine.errors import UsageError
from allaprima.engine.settings import resolve_settings
from allaprima.engine.storage.files import load_tensors, save_tensors
from allaprima.engine.storage.log import append_records, truncate_log
from allaprima.engine.storage.model import load_model
from allaprima.engine.training.loop import train
from tests.engine.runs import EDGES, write_cfft_run
from tests.engine.training import read_files, run_training, write_domains


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    data = write_domains(tmp_path_factory.mktemp("data"))
    return run_training(data, tmp_path_factory.mktemp("run"), steps=3, save_every=1, keep=9, learning_rate=3e-4)


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


@pytest.mark.parametrize("argument", ["out", "config"])
def test_resume_uses_stored_settings_and_modifies_only_that_run(original, copy, argument):
    before = read_files(original)
    settings_file = copy / "settings.toml"
    settings_file.write_text(settings_file.read_text() + "# trial 7\n")
    (copy / ".draft.partial").write_text("notes")
    train(resolve_settings(**{argument: copy if argument == "out" else settings_file}, steps=4))
    assert read_files(original) == before
    assert len(list((copy / "checkpoints").iterdir())) == 4 and not (copy / "demo-data").exists()
    assert resolve_settings(out=copy) == resolve_settings(out=original).model_copy(update={"out": copy, "steps": 4})
    assert "# trial 7" in settings_file.read_text() and (copy / ".draft.partial").exists()


def test_default_output_directory_supplies_settings(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = resolve_settings(out=original).data
    shutil.copytree(original, f"runs/{data.name}-bottleneck")
    assert (resolve_settings(data=data).keep, resolve_settings(data=data, keep=1).keep) == (9, 1)


def test_preset_overrides_fixed_settings_but_not_schedule(original):
    settings = resolve_settings(out=original, preset="demo")
    assert (settings.cycle_weight, settings.learning_rate, settings.steps, settings.save_every) == (10, 3e-4, 3, 1)


def test_missing_settings_file_deletes_no_checkpoint(original, copy):
    (copy / "settings.toml").unlink()
    with pytest.raises(UsageError, match="pass --data"):
        resolve_settings(out=copy)
    settings = resolve_settings(out=copy, data=resolve_settings(out=original).data)
    assert (settings.keep, settings.size) == (3, 32)


def test_init_supplies_architecture_only(tmp_path):
    source = write_cfft_run(tmp_path, EDGES, fusion="no-hiformer", features=32, learning_rate=0.5)
    settings = resolve_settings(data="photos", init=source)
    expected = resolve_settings(
        data="photos", model="cfft", size=64, width=1 / 16, fusion="no-hiformer", features=32, hiformer=["4x1"]
    )
    assert settings == expected.model_copy(update={"init": source})
    assert resolve_settings(data="photos", init=source, size=128).size == 128


def test_init_architecture_overrides_preset_but_not_flags(tmp_path):
    source = write_cfft_run(tmp_path, EDGES, color_skip=True, colour_weight=0.0)
    settings, demo = resolve_settings(data="photos", init=source, preset="demo"), resolve_settings(model="cfft")
    assert (settings.color_skip, settings.colour_weight, settings.width) == (True, 0, 1 / 16)
    assert (settings.steps, settings.learning_rate) == (demo.steps, demo.learning_rate)
    assert not resolve_settings(data="photos", init=source, preset="demo", color_skip=False).color_skip


def test_command_with_init_and_preset_resumes_after_source_is_deleted(original, copy, tmp_path):
    flags = {"data": resolve_settings(out=original).data, "out": tmp_path / "new", "init": copy, "preset": "afhq"}
    settings = resolve_settings(**flags, batch=2, steps=1, device="cpu")
    assert settings.size == 32
    train(settings)
    shutil.rmtree(copy)
    assert resolve_settings(**flags) == settings


def test_demo_does_not_overwrite_unrelated_directory(tmp_path):
    write_domains(tmp_path / "demo-data")
    before = read_files(tmp_path)
    with pytest.raises(UsageError, match="contains demo-data"):
        train(resolve_settings(out=tmp_path, steps=1, device="cpu"))
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("key", ["data", "out", "vgg"])
def test_non_utf8_path_is_rejected(key):
    with pytest.raises(UsageError, match=rf"^{key} = .* is not UTF-8"):
        resolve_settings(model="cfft", **{key: os.fsdecode(b"donn\xe9es")})


def test_model_at_non_utf8_path_raises_usage_error(copy):
    with pytest.raises(UsageError, match="not valid UTF-8"):
        load_model(copy.rename(copy.with_name(os.fsdecode(b"r\xe9n"))))


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["model.safetensors", "checkpoints/0000003.safetensors"])
def test_non_finite_weights_are_rejected(original, copy, tmp_path, name, value):
    tensors, header = load_tensors(copy / name)
    next(tensor for key, tensor in tensors.items() if key.endswith("to_rgb.weight"))[0, 0] = value
    save_tensors(copy / name, tensors, header)
    message = r"safetensors is damaged: .*to_rgb\.weight contains NaN or infinity"
    with pytest.raises(UsageError, match=message):
        load_model(copy) if name == "model.safetensors" else train(resolve_settings(out=copy, steps=4))
    with pytest.raises(UsageError, match=message):
        run_training(resolve_settings(out=original).data, tmp_path / "new", init=copy, steps=1)


LOG = b'{"step": 1}\n{"step": 2}\n'


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"\xef\xbb\xbf" + LOG, LOG),
        (LOG.replace(b"\n", b"\r\n"), LOG),
        (b"\n" + LOG.replace(b"\n", b"\n \n"), LOG),
        (LOG.rstrip(), LOG),
        (LOG + b'{"step": 3}\n{"step": 4, "lo', LOG),
        (LOG + b"\0\0\0", LOG),
        (b"# note\n" + LOG + b'{"step": 3}\n{"note": 1}\n', b"# note\n" + LOG + b'{"note": 1}\n'),
    ],
)
def test_truncation_keeps_saved_steps_and_notes(tmp_path, text, expected):
    (path := tmp_path / "log.jsonl").write_bytes(text)
    truncate_log(path, last_step=2)
    assert path.read_bytes() == expected


def test_utf16_log_is_rejected_unchanged(tmp_path):
    (path := tmp_path / "log.jsonl").write_bytes(text := LOG.decode().encode("utf-16"))
    with pytest.raises(UsageError, match="not UTF-8"):
        truncate_log(path, last_step=2)
    assert path.read_bytes() == text


def test_append_adds_missing_newline(tmp_path):
    (path := tmp_path / "log.jsonl").write_bytes(b'{"step": 1}')
    append_records(path, [{"step": 2}])
    assert path.read_bytes() == LOG
