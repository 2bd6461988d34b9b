import pytest

from allaprima.engine.extractors import EXTRACTOR_CLASSES
from tests.engine.extractors.helpers import SolarizingExtractor


@pytest.fixture
def batch_sizes(monkeypatch, tmp_path):
    """Replaces every extractor, and empties the cache. Returns the sizes of the batches that are then extracted."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(SolarizingExtractor, "batch_sizes", [])
    for name in EXTRACTOR_CLASSES:
        monkeypatch.setitem(EXTRACTOR_CLASSES, name, f"{SolarizingExtractor.__module__}:SolarizingExtractor")
    return SolarizingExtractor.batch_sizes
