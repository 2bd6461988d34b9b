import os
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
if "PYTEST_XDIST_WORKER" in os.environ:
    # The workers already use every core, and OpenMP threads that wait for a busy core spin.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """With a GPU the kernels' tests run on it, and not under the interpreter, so `-m gpu` includes them."""
    for item in items:
        if torch.cuda.is_available() and item.path.parent.name == "kernels":
            item.add_marker("gpu")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Redirects file indexes and features to a temporary cache. Downloaded weights stay in the user's cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(cache / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def gpu_regions(monkeypatch):
    """Makes a CPU compile the regions that a GPU compiles."""
    monkeypatch.setattr("allaprima.kernels.compilation.should_compile", lambda _, devices: "cuda" in devices)


@pytest.fixture
def large_map_paths(monkeypatch):
    """Lowers the size thresholds, so that small feature maps take the code paths for large ones."""
    from allaprima.kernels.library_conv.reflection import MIN_NUMEL_FOR_BORDER_CORRECTION
    from allaprima.kernels.modulation.functional import MIN_MACS

    for device in ("cpu", "cuda"):
        monkeypatch.setitem(MIN_MACS, device, 0)
        monkeypatch.setitem(MIN_NUMEL_FOR_BORDER_CORRECTION, device, 2**15)
