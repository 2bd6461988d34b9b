"""The expected duration, and the suggested settings."""

import pytest

from allaprima.engine.recipes.stargan.settings import BottleneckSettings
from allaprima.engine.settings import resolve_settings
from allaprima.engine.training import advice
from allaprima.engine.training.advice import DurationEstimator, format_duration, suggest_settings
from tests.engine.training import run_training, write_domains

FAST = {"size": 128, "steps": 9, "diff_augment": True, "cycle_weight": 3.0, "r1_weight": 0.5}


@pytest.fixture
def fast_preset(monkeypatch):
    monkeypatch.setitem(BottleneckSettings.PRESETS, "fast", FAST)


def list_estimates(timings, first_step=1, **flags):
    """Return (step, message) of each estimate for `timings`, which are (step count, seconds per step)."""
    estimator, step, estimates = DurationEstimator(resolve_settings(data="photos", **flags), first_step), first_step, []
    for count, seconds in timings:
        if message := estimator.add_timing(range(step, step + count), seconds):
            estimates.append((step + count - 1, message))
        step += count
    return estimates


def test_estimate_ignores_warmup_and_late_compilation():
    assert list_estimates([(1, 300), (1, 20), (1, 2), (1, 90), *[(1, 2)] * 9], steps=3605) == [
        (5, "Expected duration: 2.0 hours until step 3,605, at 2 s per step.")
    ]


def test_estimate_of_resumed_run_skips_the_group_with_the_graph_capture():
    timings = [(1, 300), (9, 1), *[(10, 0.08)] * 9]
    assert list_estimates(timings, first_step=1001, steps=10_050, evaluate_every=500) == [
        (1050, "Expected duration: 12 minutes until step 10,050, at 0.08 s per step, plus the evaluations.")
    ]


def test_finished_run_has_no_estimate():
    assert list_estimates([(1, 2)] * 5, steps=5) == []


@pytest.mark.parametrize(("seconds", "expected"), [(4.2, "4.2 seconds"), (100, "100 seconds"), (4.4e6, "51 days")])
def test_duration_uses_a_fitting_unit(seconds, expected):
    assert format_duration(seconds) == expected


@pytest.mark.parametrize(
    ("flags", "image_count", "device", "expected"),
    [
        ({}, 300, "cuda", "with 300 training images, --preset fast gives"),
        ({"diff_augment": True}, 300, "cuda", "--preset fast gives"),
        ({}, 15_000, "cpu", "Note: on a CPU, --preset fast --size 64 --width 1/16 gives"),
        ({"preset": "fast"}, 300, "cpu", "Note: on a CPU, --size 64 --width 1/16 gives"),
        ({"preset": "demo"}, 300, "cpu", "with 300 training images on a CPU, --preset fast gives"),
        ({"preset": "fast", "init": "other", "size": 256, "width": 0.5}, 300, "cpu", "--size 64 --width 1/2 gives"),
        ({}, 15_000, "cuda", None),
        ({"preset": "fast", "size": 256, "steps": 5, "cycle_weight": 1}, 300, "cuda", None),
        ({"preset": "fast", "size": 64, "width": "1/8"}, 300, "cpu", None),
        ({"data": None}, 300, "cpu", None),
    ],
)
def test_suggestion_fits_data_and_device(fast_preset, flags, image_count, device, expected):
    message = suggest_settings(resolve_settings(**{"data": "photos"} | flags), image_count, device)
    assert expected in message if expected else message is None


def test_missing_preset_is_not_suggested(monkeypatch):
    monkeypatch.delitem(BottleneckSettings.PRESETS, "fast", raising=False)
    settings = resolve_settings(data="photos")
    assert suggest_settings(settings, 300, "cuda") is None
    assert "on a CPU, --size 64 --width 1/16 gives" in suggest_settings(settings, 300, "cpu")


def test_run_prints_estimate_and_only_a_new_run_prints_suggestion(fast_preset, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(advice, "MIN_TIMING_COUNT", 1)
    monkeypatch.setattr(advice, "MIN_TIMED_SECONDS", 0)
    data = write_domains(tmp_path / "data")
    run_training(data, tmp_path / "run", steps=1, batch=1)
    assert "Note: with 6 training images on a CPU, --preset fast" in capsys.readouterr().out
    run_training(data, tmp_path / "run", steps=5, batch=1)
    output = capsys.readouterr().out
    assert output.count("Expected duration: ") == 1 and "--preset" not in output
