"""`select_config` keeps the fastest candidate that agrees with the first, and its cache can cost only time."""

import json
import shutil
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
import torch.nn.functional as F
from filelock import FileLock

from allaprima.kernels import autotune, selection_cache
from allaprima.kernels.launch import launch_kernel
from tests.kernels.helpers import ROOT, randn

CUDA = torch.device("cuda", 0)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(autotune, "get_cache_directory", lambda _: tmp_path / "cache")
    monkeypatch.setattr(autotune, "_selections", {})
    monkeypatch.delenv("ALLAPRIMA_AUTOTUNE", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def select(cache_directory, monkeypatch):
    """Selects on a mock device, on which a candidate's name gives its duration and its result."""
    durations, calls = {"slow": 9.0, "fast": 3.0, "wrong": 1.0, "nan": 1.0, "failing": 1.0, "spilling": 1.0}, []
    monkeypatch.setattr(autotune, "time_call", lambda call: durations[call() is not None and calls[-1]])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())

    def select(key=1, value=1.0, error=RuntimeError, **options):
        """Return the selection, and whether any candidate ran."""

        def run(name):
            calls.append(name)
            if name == "failing":
                raise error("out of resources")
            kernel = MagicMock()
            kernel[1].return_value = SimpleNamespace(n_spills=3 * (name == "spilling"))
            launch_kernel(kernel, (1,), torch.ones(1))
            return [torch.ones(2), torch.tensor([{"wrong": 1.1, "nan": torch.nan}.get(name, 1.0) * value]), None]

        calls.clear()
        return autotune.select_config("test", key, list(durations), run, CUDA, **options), bool(calls)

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


def test_nothing_is_timed_when_small_disabled_or_capturing(select, monkeypatch):
    assert select(is_small=True) == ("slow", False)
    with monkeypatch.context() as patch:
        patch.setenv("ALLAPRIMA_AUTOTUNE", "0")
        assert select() == ("slow", False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert select() == ("slow", False)


@pytest.mark.parametrize(("index", "expected"), [(2, "wrong"), (99, "spilling")])
def test_forced_candidate_is_neither_timed_nor_stored(select, index, expected):
    with autotune.force_candidate(index):
        assert select(is_small=True) == (expected, False)
    assert select() == ("fast", True)


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf])
def test_zero_or_non_finite_reference_selects_nothing(select, value):
    assert select(value=value) == ("slow", True)
    assert select() == ("fast", True)


def test_out_of_memory_selects_the_default_for_this_process_only(select):
    assert (select(error=torch.OutOfMemoryError), select()) == (("slow", True), ("slow", False))
    autotune._selections.clear()
    assert select() == ("fast", True)


@pytest.mark.parametrize(
    "content",
    [b"", b'{"problem', b"\xff\xfe\x00", b"[]", b"{}", [], [1.0] * 7, ["a"] * 6, None, [9, 9, torch.nan, 9, 9, 9]],
)
def test_corrupt_entry_is_measured_again_and_replaced(select, cache_directory, content):
    select()
    (path,) = cache_directory.glob("*.json")
    if not isinstance(content, bytes):
        content = json.dumps(json.loads(path.read_text()) | {"microseconds": content}).encode()
    path.write_bytes(content)
    for is_measured in (True, False):
        autotune._selections.clear()
        assert select() == ("fast", is_measured)


def test_unwritable_cache_is_ignored(select, cache_directory):
    cache_directory.touch()
    assert (select(), select()) == (("fast", True), ("fast", False))


def test_lock_that_is_never_released_times_out(select, cache_directory, monkeypatch):
    monkeypatch.setattr(selection_cache, "LOCK_TIMEOUT", 0.01)
    monkeypatch.setattr(selection_cache, "FileLock", lambda _, timeout: FileLock(cache_directory / "lock", timeout))
    cache_directory.mkdir()
    with FileLock(cache_directory / "lock", thread_local=False):
        assert select() == ("fast", True)


def test_cache_directory_depends_on_launch_code_and_needs_no_distribution_metadata(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "kernels/conv", tmp_path / "conv")
    monkeypatch.setattr(selection_cache, "__file__", str(tmp_path / "selection_cache.py"))
    monkeypatch.setattr(autotune, "hash_sources", selection_cache.hash_sources.__wrapped__)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GPU")
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 0)
    monkeypatch.setattr("importlib.metadata.distribution", MagicMock(side_effect=ModuleNotFoundError))
    directory = autotune.get_cache_directory.__wrapped__(CUDA)
    (tmp_path / "conv/launch.py").write_text("")
    assert autotune.get_cache_directory.__wrapped__(CUDA) != directory


def convolve(x, weight, mode="reflect"):
    return F.conv2d(F.pad(x, [1] * 4, mode), weight).contiguous(memory_format=torch.channels_last)


def assign(x, index, value):
    x = x.clone()
    x[index] = value
    return x


FAULTS = {
    "zero_padding": lambda y, x, weight: convolve(x, weight, "constant"),
    "zeroed_row": lambda y, *_: assign(y, (0, slice(None), -1), 0),
    "zeroed_pixel": lambda y, *_: assign(y, (0, slice(None), 100, 100), 0),
    "zeroed_channel": lambda y, *_: assign(y, (slice(None), 3), 0),
    "nan": lambda y, *_: assign(y, (0, 0, 0, 0), torch.nan),
    "scale": lambda y, *_: 1.03 * y,
    "missing_weight": lambda y, x, weight: convolve(x, assign(weight, (slice(None), 0, 0, 0), 0)),
    "shape": lambda y, *_: y[:, :1],
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_agrees_and_planted_faults_do_not(dtype):
    """The inputs' magnitudes vary by pixel, as gradients' do, and the residual cancels some outputs."""
    x = randn(1, 8, 256, 256, device="cpu") * randn(1, 1, 256, 256, seed=1, device="cpu").exp()
    weight = randn(16, 8, 3, 3, seed=2, device="cpu") / 8
    y = convolve(x, weight)
    residual = y.flip(1)
    expected = (y.to(dtype).float() + residual).to(dtype)
    assert autotune.outputs_agree((y + residual).to(dtype), expected)
    for name, plant_fault in FAULTS.items():
        assert not autotune.outputs_agree(plant_fault(y, x, weight).to(dtype), y.to(dtype)), name
    for value in (torch.nan, torch.inf):
        assert not autotune.outputs_agree(expected, assign(expected, (0, 0, 0, 0), value))


@pytest.mark.gpu
def test_selection_runs_on_the_device(cache_directory):
    x = torch.randn(1024, device=CUDA)
    assert autotune.select_config("test", 1, [1, 2], lambda factor: x * factor, CUDA) == 1
    with torch.inference_mode():
        assert 0 < autotune.time_call(lambda: x * 2) < torch.inf
    assert 0 < autotune.time_call(lambda: x * 2) < torch.inf
