import subprocess
import sys

import pytest

from allaprima.engine.errors import UsageError
from allaprima.engine.registry import list_model_specs
from allaprima.engine.settings import resolve_settings
from allaprima.engine.settings.flags import parse_settings
from allaprima.engine.storage.directory import to_toml


def test_precedence_is_flags_file_preset(tmp_path):
    config = tmp_path / "run.toml"
    config.write_text('preset = "eq8"\nsize = 64\nbatch = 2\ndata = "photos"\n')
    settings = parse_settings(["--config", str(config), "--batch", "4", "--width", "1/8"])
    assert (settings.r1_weight, settings.size, settings.batch, settings.width) == (0, 64, 4, 0.125)
    assert settings.out.name == "photos-bottleneck"


def test_default_preset_is_demo():
    settings = parse_settings([])
    assert settings.data is None and settings.out.parts[-2:] == ("runs", "demo") and settings.width < 1


@pytest.mark.parametrize(
    ("model", "preset"), [(name, p) for name, spec in list_model_specs().items() for p in spec.settings_class.PRESETS]
)
def test_presets_round_trip_through_toml(tmp_path, model, preset):
    settings = resolve_settings(model=model, preset=preset, data='my "photos"\\é\n')
    (tmp_path / "settings.toml").write_text(to_toml(settings), encoding="utf-8")
    assert resolve_settings(tmp_path / "settings.toml") == settings


@pytest.mark.parametrize(
    "text",
    [
        b"\xef\xbb\xbflearning_rate = 0.0003\nsteps = 2000\n",
        b"learning_rate = 3e-4\r\nsteps = 2_000\r\n",
        b'# mine\n  learning-rate="3E-4"  \n\nsteps = 2e3',
    ],
)
def test_toml_with_bom_crlf_or_hyphens_is_accepted(tmp_path, text):
    (tmp_path / "run.toml").write_bytes(text)
    assert resolve_settings(tmp_path / "run.toml") == resolve_settings(learning_rate=0.0003, steps=2000)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"lerning_rate = 1", "'lerning_rate'; the nearest is 'learning_rate'"),
        (b"size: 64", "run.toml is not a TOML file.*line 1"),
        ("size = 64".encode("utf-16"), "not a TOML file in UTF-8"),
        (b"save_every = 1\nsave-every = 2", "sets save-every twice"),
        (b"config = 'other.toml'", "unknown setting 'config'"),
        (b"learning_rate = nan", "learning_rate = nan: .*finite"),
        (b"#" * (2**20 + 1), "too large"),
    ],
    ids=range(7),
)
def test_invalid_file_raises_usage_error(tmp_path, text, message):
    (tmp_path / "run.toml").write_bytes(text)
    with pytest.raises(UsageError, match=message):
        resolve_settings(tmp_path / "run.toml")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--preset afhq-1024", "unknown preset 'afhq-1024'.*afhq-512"),
        ("--preset afhq", "needs images: pass --data"),
        ("--model cyclegan", "unknown model 'cyclegan'"),
        ("--step 3", "'--step'; the nearest is '--steps'"),
        ("photos", "unexpected argument 'photos'"),
        ("--size 100", "size = '100': must be a power of two from 32 to 1024"),
        ("--size 2048", "power of two from 32 to 1024"),
        ("--model cfft --size 32", "power of two from 64"),
        ("--width 1/0", "width = '1/0': must be a number"),
        ("--width 0.01", "width = .*0.0625"),
        ("--batch 0", "batch = '0'"),
        ("--loader opencv", "loader = 'opencv'.*pillow"),
        ("--model stargan2 --noise 1", "noise is a setting of bottleneck and munit, not of stargan2"),
    ],
)
def test_invalid_flag_raises_usage_error(flags, message):
    with pytest.raises(UsageError, match=message):
        parse_settings(flags.split())


def test_help_shows_defaults_without_importing_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "engine.train", "--help"], capture_output=True, text=True
    )
    assert result.returncode == 0
    assert "(default: 100000)" in result.stdout and "--masks" in result.stdout
    assert "pydantic" in result.stderr and "torch" not in result.stderr
