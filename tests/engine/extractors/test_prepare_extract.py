"""`allaprima prepare extract`, with a substitute for the detectors."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from allaprima.engine.data import ExemplarData, read_image
from allaprima.engine.data.undetected import UNDETECTED_FILE
from allaprima.engine.errors import UsageError
from allaprima.engine.prepare.__main__ import main
from tests.engine.extractors.helpers import SolarizingExtractor, write_photos
from tests.engine.runs import create_photo, save_image
from tests.engine.training import read_files

pytestmark = pytest.mark.usefixtures("batch_sizes")


def run_extraction(root, *flags, name="poses"):
    main(["extract", name, str(root / "photos"), "--out", str(root / "out"), "--size=48", "--device=cpu", *flags])


def list_outputs(root):
    return sorted(path.relative_to(root / "out").as_posix() for path in (root / "out").rglob("*.png"))


def test_images_mirror_the_source_tree_and_undetected_photos_are_listed(tmp_path, capsys):
    photos = write_photos(tmp_path / "photos", "a/1.png", "b/1.JPG", "b/empty.png")
    run_extraction(tmp_path)
    assert list_outputs(tmp_path) == ["a/1.png", "b/1.png"]
    assert np.array_equal(read_image(tmp_path / "out/a/1.png"), ImageOps.solarize(read_image(photos / "a/1.png")))
    assert f"person (1):\n  {photos / 'b/empty.png'}\nwrote 2 images" in capsys.readouterr().out

    data = ExemplarData.scan(photos, 32, conditions=[tmp_path / "out"])
    assert (data.count_images("train"), data.undetected) == (2, [str(photos / "b/empty.png")])
    save_image(create_photo(0, 74, 48), tmp_path / "out/b/empty.png")  # the user's own drawing
    assert ExemplarData.scan(photos, 32, conditions=[tmp_path / "out"]).count_images("train") == 3


def test_batches_contain_photos_of_one_size(tmp_path, batch_sizes):
    for number in range(6):
        save_image(create_photo(number, (48, 96)[number % 2]), tmp_path / f"photos/{number}.png")
    run_extraction(tmp_path, "--batch=4")
    assert batch_sizes == [3, 1, 2]
    for number in range(6):
        expected = ImageOps.solarize(read_image(tmp_path / f"photos/{number}.png"))
        assert np.array_equal(read_image(tmp_path / f"out/{number}.png"), expected)


def test_interrupted_extraction_resumes(tmp_path, batch_sizes, monkeypatch):
    write_photos(tmp_path / "photos", "0-empty.png", *(f"{number}.png" for number in range(1, 6)))
    draw_batch = SolarizingExtractor.draw_batch

    def draw_until_interrupt(*arguments):
        if len(batch_sizes) == 4:
            raise KeyboardInterrupt
        return draw_batch(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SolarizingExtractor, "draw_batch", draw_until_interrupt)
        run_extraction(tmp_path)
    written_count = len(list_outputs(tmp_path))
    batch_sizes.clear()
    run_extraction(tmp_path)
    assert written_count >= 2 and len(batch_sizes) == 5 - written_count
    assert len(list_outputs(tmp_path)) == 5


def test_only_modified_photos_are_extracted_again(tmp_path, batch_sizes, capsys):
    photos = write_photos(tmp_path / "photos", "1.png", "2.png", "3.png", "empty.png")
    run_extraction(tmp_path)
    for name, image in {"1": create_photo(7), "2": Image.new("RGB", (48, 48)), "empty": create_photo(8)}.items():
        image.save(photos / f"{name}.png")
    batch_sizes.clear()
    run_extraction(tmp_path)
    assert len(batch_sizes) == 3 and list_outputs(tmp_path) == ["1.png", "3.png", "empty.png"]
    assert np.array_equal(read_image(tmp_path / "out/1.png"), ImageOps.solarize(create_photo(7)))
    assert f"2.png\nwrote 2 images to {tmp_path / 'out'}, and kept 1" in capsys.readouterr().out


def test_other_files_are_never_overwritten(tmp_path):
    write_photos(tmp_path / "photos", "1.png", "2.png")
    run_extraction(tmp_path)
    save_image(create_photo(0), tmp_path / "out/2.png")
    expected_files = read_files(tmp_path / "out")
    for flags, name, message in [
        ([], "poses", r"2\.png: not extracted"),
        ([], "sketches", r"1\.png: poses at 48 px"),
        (["--size=64"], "poses", r"1\.png: poses at 48 px"),
    ]:
        with pytest.raises(UsageError, match=message):
            run_extraction(tmp_path, *flags, name=name)
    assert read_files(tmp_path / "out") == expected_files


@pytest.mark.parametrize(
    ("add_input", "flags", "message"),
    [
        (lambda root: (root / "photos/2.jpg").write_bytes(b""), [], r"2\.jpg: empty file"),
        (lambda root: create_photo(0).save(root / "photos/1.jpg"), [], r"1\.jpg and 1\.png"),
        (lambda root: create_photo(0, 90, 10).save(root / "photos/2.png"), [], r"2\.png is 90×10"),
        (lambda root: Image.new("RGB", (48, 48)).save(root / "photos/1.png"), [], "detected in any photo"),
        (lambda root: (root / "out").symlink_to(root / "photos"), [], "is inside"),
        (lambda root: (root / "out").touch(), [], "is not a directory"),
        (lambda root: write_photos(root / "out", "9.jpg").joinpath(UNDETECTED_FILE).write_text("[]"), [], "damaged"),
        (lambda root: None, ["--size=4096"], "between 32 and 1024"),
    ],
)
def test_invalid_input_writes_no_image(tmp_path, add_input, flags, message):
    write_photos(tmp_path / "photos", "1.png")
    add_input(tmp_path)
    expected_images = set(tmp_path.rglob("*.png"))
    with pytest.raises(UsageError, match=message):
        run_extraction(tmp_path, *flags)
    assert set(tmp_path.rglob("*.png")) == expected_images
