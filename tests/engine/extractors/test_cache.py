"""An entry of the content cache matches its key, or is extracted again."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from allaprima.engine.data import read_image
from allaprima.engine.data.index import scan_files
from allaprima.engine.errors import UsageError
from allaprima.engine.extractors import EXTRACTOR_CLASSES
from allaprima.engine.extractors.cache import extract_cached
from tests.engine.extractors import helpers
from tests.engine.extractors.helpers import SolarizingExtractor, write_photos

pytestmark = pytest.mark.usefixtures("batch_sizes")
NAMES = ["1.png", "2.png", "3.png", "4.png", "empty.png"]


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path / "photos", *NAMES)


def extract_photos(directory):
    return extract_cached("sketches", 48, torch.device("cpu"), scan_files(directory, NAMES))


def extract_and_check(directory):
    *files, undetected = extract_photos(directory)
    assert undetected is None
    for name, file in zip(NAMES[:-1], files, strict=True):
        assert np.array_equal(read_image(file.path), ImageOps.solarize(read_image(directory / name)))
    return [Path(file.path) for file in files]


@pytest.mark.parametrize(
    "corrupt_entry",
    [
        lambda path, other: path.write_bytes(b""),
        lambda path, other: path.write_bytes(path.read_bytes()[:-40]),
        lambda path, other: path.unlink(),
        lambda path, other: shutil.copy(other, path),
        lambda path, other: [shutil.copy(other.with_suffix(x), path.with_suffix(x)) for x in (".png", ".checksum")],
        lambda path, other: path.with_suffix(".checksum").unlink(),
        lambda path, other: path.with_suffix(".checksum").write_bytes(b""),
    ],
)
def test_only_the_corrupt_entry_is_extracted_again(photos, batch_sizes, corrupt_entry):
    corrupt_entry(*extract_and_check(photos)[:2])
    for _ in range(2):
        extract_and_check(photos)
        assert len(batch_sizes) == len(NAMES) + 1


@pytest.mark.parametrize("is_restored", [False, True])
def test_photo_replaced_during_extraction_is_not_cached(photos, tmp_path, monkeypatch, is_restored):
    path, read_photo = photos / "4.png", SolarizingExtractor.read_photo
    original = shutil.copy(path, tmp_path / "original.png")

    def read_replacement(extractor, source):
        if source != str(path):
            return read_photo(extractor, source)
        Image.new("RGB", (75, 48), "red").save(path)
        photo = read_photo(extractor, source)
        if is_restored:
            os.replace(shutil.copy(original, tmp_path / "restored.png"), path)
        return photo

    with monkeypatch.context() as patch, pytest.raises(UsageError, match=r"4\.png changed during the extraction"):
        patch.setattr(SolarizingExtractor, "read_photo", read_replacement)
        extract_photos(photos)
    shutil.copy(original, path)
    extract_and_check(photos)


def test_changed_extractor_or_weights_hash_invalidates_entries(photos, tmp_path, monkeypatch):
    """The module's source code contains the hash of its weights."""
    module = tmp_path / "edited_extractor.py"
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(EXTRACTOR_CLASSES, "sketches", "edited_extractor:SolarizingExtractor")
    for sha256, expected_count in (("01", 1), ("01", 1), ("02", 2)):
        module.write_text(f"from {helpers.__name__} import SolarizingExtractor\nSHA256 = {sha256!r}\n")
        extract_and_check(photos)
        assert len(SolarizingExtractor.batch_sizes) == expected_count * len(NAMES)
