"""`select_config` keeps the fastest candidate that agrees with the first, and times each problem once."""

from contextlib import nullcontext

import pytest
import torch

from allaprima.kernels import autotune

CUDA = torch.device("cuda", 0)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(autotune, "get_cache_directory", lambda _: tmp_path)
    monkeypatch.setattr(autotune, "_selections", {})
    monkeypatch.delenv("ALLAPRIMA_AUTOTUNE", raising=False)


@pytest.fixture
def select(cache_directory, monkeypatch):
    """Selects on a mock device, on which a candidate's name gives its duration and its result."""
    durations, calls = {"slow": 9.0, "fast": 3.0, "wrong": 1.0, "nan": 1.0, "failing": 1.0}, []
    monkeypatch.setattr(autotune, "time_call", lambda call: durations[call() is not None and calls[-1]])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())

    def run(name):
        calls.append(name)
        if name == "failing":
            raise RuntimeError("out of resources")
        return [torch.tensor([{"wrong": 1.1, "nan": torch.nan}.get(name, 1.0), torch.inf]), None]

    def select(key=1):
        calls.clear()
        return autotune.select_config("test", key, list(durations), run, CUDA), bool(calls)

    return select


def test_the_fastest_correct_candidate_is_cached_in_memory_and_on_disk(select):
    assert select() == ("fast", True)
    assert select() == ("fast", False)
    autotune._selections.clear()  # as in another process
    assert (select(), select(key=2)) == (("fast", False), ("fast", True))


def test_deterministic_mode_ignores_timings(select, monkeypatch):
    select()
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert select() == ("slow", False)


def test_nothing_is_timed_when_disabled_or_capturing(select, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("ALLAPRIMA_AUTOTUNE", "0")
        assert select() == ("slow", False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert select() == ("slow", False)


@pytest.mark.gpu
def test_selection_runs_on_the_device(cache_directory):
    x = torch.randn(1024, device=CUDA)
    assert autotune.select_config("test", 1, [1, 2], lambda factor: x * factor, CUDA) == 1
    assert 0 < autotune.time_call(lambda: x * 2) < torch.inf
