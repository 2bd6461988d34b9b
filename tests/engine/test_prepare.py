import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from allaprima.engine.data import DomainData, ExemplarData, read_image
from allaprima.engine.data.files import find_images
from allaprima.engine.errors import UsageError
from allaprima.engine.prepare.__main__ import main
from allaprima.engine.prepare.cub import get_domain
from tests.engine.data.helpers import create_image, save_image


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def pairs(tmp_path):
    for seed, name in enumerate(["train/1.png", "train/2.png", "val/1.png"]):
        save_image(create_image(seed, 64, 32), tmp_path / "pairs" / name)
    return tmp_path / "pairs"


@pytest.fixture
def cub(tmp_path):
    """Red photos whose bird fills the left half of a 40×20 box that touches the top edge."""
    root = tmp_path / "cub"
    names = ["017.Cardinal/a", "054.Blue_Grosbeak/b", "105.Whip_poor_Will/c"]
    mask = Image.new("L", (80, 60), 51)
    mask.paste(255, (10, 0, 30, 20))
    for name in names:
        save_image(Image.new("RGB", mask.size, "red"), root / "images" / f"{name}.jpg")
        save_image(mask, root / "segmentations" / f"{name}.png")
    (root / "images.txt").write_text("".join(f"{key} {name}.jpg\n" for key, name in enumerate(names, 1)))
    (root / "train_test_split.txt").write_text("1 1\n2 0\n3 1\n")
    (root / "bounding_boxes.txt").write_text("".join(f"{key} 10.0 0.0 40.0 20.0\n" for key in (1, 2, 3)))
    return root


def run_prepare(command, source, out, *arguments):
    main([command, str(source), "--out", str(out), *arguments])


def test_halves_are_valid_domains_and_conditions(tmp_path, pairs):
    out = tmp_path / "out"
    run_prepare("side-by-side", pairs, out, "--names", "photo", "edges")
    halves = [read_image(out / name / "val/1.png") for name in ("photo", "edges")]
    assert np.array_equal(np.hstack(halves), read_image(pairs / "val/1.png"))
    domains = DomainData.scan(out, 32)
    assert (domains.domains, domains.count_images("train"), domains.count_images("val")) == (["edges", "photo"], 4, 2)
    data = ExemplarData.scan(out / "photo", 32, conditions=[out / "edges"])
    assert data.content_files[out / "photo/val/1.png"] == [out / "edges/val/1.png"]


def test_invalid_files_are_listed_and_nothing_is_written(tmp_path, pairs):
    (pairs / "empty.png").touch()
    save_image(create_image(0, 33, 16), pairs / "odd.png")
    save_image(create_image(0, 64, 32), pairs / "val/1.jpg")
    with pytest.raises(UsageError, match=r"(?s)empty\.png.*odd\.png.*same output name, left/val/1\.png"):
        run_prepare("side-by-side", pairs, tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


def test_existing_files_are_not_modified(tmp_path, pairs):
    before = find_images(tmp_path)
    for out, arguments, message in [
        (pairs / "out", [], "is inside"),
        (tmp_path, [], "not an empty directory"),
        (tmp_path / "out", ["--names", "a", "../b"], "no / or leading dot"),
        (tmp_path / "out", ["--names", "a", "a"], "different"),
    ]:
        with pytest.raises(UsageError, match=message):
            run_prepare("side-by-side", pairs, out, *arguments)
    assert find_images(tmp_path) == before


def test_cub47_masks_backgrounds_crops_and_merges_species(tmp_path, cub):
    out = tmp_path / "out"
    run_prepare("cub47", cub, out, "--size", "40")
    names = [path.relative_to(out).as_posix() for path in find_images(out)]
    assert names == ["train/Grosbeak/a.png", "train/Warbler/c.png", "val/Grosbeak/b.png"]
    expected = np.full((40, 40, 3), 255)
    expected[10:30, :20, 1:] = 0
    assert np.abs(np.asarray(read_image(out / names[0])) - expected).max() <= 2
    assert (get_domain("200.Common_Yellowthroat"), get_domain("087.Mallard")) == ("Yellowthroat", "Mallard")


@pytest.mark.parametrize(
    ("deleted", "message"),
    [
        ("images.txt", r"images\.txt is missing"),
        ("segmentations", "separate download"),
        ("segmentations/017.Cardinal/a.png", r"a\.png: no such file"),
    ],
)
def test_incomplete_cub_raises_usage_error(tmp_path, cub, deleted, message):
    (cub / deleted).rename(tmp_path / "moved")
    with pytest.raises(UsageError, match=message):
        run_prepare("cub47", cub, tmp_path / "out")


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "engine.prepare", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "side-by-side" in result.stdout
    assert "torch" not in result.stderr
