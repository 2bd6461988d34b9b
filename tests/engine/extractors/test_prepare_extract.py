"""`allaprima prepare extract`, with a substitute for the detectors."""

import numpy as np
import pytest
from PIL import Image, ImageOps, PngImagePlugin

from allaprima.engine.data import ExemplarData, read_image
from allaprima.engine.data.undetected import UNDETECTED_FILE
from allaprima.engine.errors import UsageError
from allaprima.engine.prepare.__main__ import main
from allaprima.engine.storage.grids import encode_png
from tests.engine.extractors.helpers import SolarizingExtractor, write_photos
from tests.engine.runs import create_photo, save_image
from tests.engine.training import read_files

pytestmark = pytest.mark.usefixtures("batch_sizes")


def run_extraction(root, *flags, name="poses", source="photos"):
    main(["extract", name, str(root / source), "--out", str(root / "out"), "--size=48", "--device=cpu", *flags])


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


def rewrite_png(path, image, keys):
    """Save `image` to `path` with those of the file's text chunks whose key starts with one of `keys`."""
    metadata = PngImagePlugin.PngInfo()
    for key, value in Image.open(path).text.items():
        if key.startswith(keys):
            metadata.add_text(key, value)
    path.write_bytes(encode_png(image, pnginfo=metadata))


@pytest.mark.parametrize("is_first_detected", [True, False])
@pytest.mark.parametrize("is_second_detected", [True, False])
def test_results_of_another_source_directory_are_kept(tmp_path, is_first_detected, is_second_detected):
    write_photos(tmp_path / "photos", "2.png")
    save_image(create_photo(1) if is_first_detected else Image.new("RGB", (48, 48)), tmp_path / "photos/1.png")
    save_image(create_photo(2) if is_second_detected else Image.new("RGB", (50, 48)), tmp_path / "val/1.jpg")
    run_extraction(tmp_path)
    expected_files = read_files(tmp_path / "out")
    with pytest.raises(UsageError, match=r"1\.png: .*another source"):
        run_extraction(tmp_path, source="val")
    assert read_files(tmp_path / "out") == expected_files
    (tmp_path / "val/1.jpg").rename(tmp_path / "val/3.jpg")
    write_photos(tmp_path / "val", "4.png")
    run_extraction(tmp_path, source="val")
    assert {"2.png", "4.png"} <= set(list_outputs(tmp_path))


@pytest.mark.parametrize(
    ("keys", "message"),
    [(("",), "edited after it was written"), (("allaprima:",), "from another photo, or from this one before")],
    ids=["edited", "earlier_version"],
)
def test_unverifiable_image_is_resumed_but_not_replaced(tmp_path, batch_sizes, keys, message):
    photos = write_photos(tmp_path / "photos", "1.png")
    run_extraction(tmp_path)
    rewrite_png(tmp_path / "out/1.png", create_photo(5), keys)
    expected_files = read_files(tmp_path / "out")
    run_extraction(tmp_path)
    create_photo(7).save(photos / "1.png")
    with pytest.raises(UsageError, match=message):
        run_extraction(tmp_path)
    assert read_files(tmp_path / "out") == expected_files and len(batch_sizes) == 1


def test_outputs_never_become_sources(tmp_path):
    photos = write_photos(tmp_path / "photos", "1.png")
    (photos / "link").symlink_to(tmp_path / "out")
    for _ in range(2):
        run_extraction(tmp_path)
    assert list_outputs(tmp_path) == ["1.png"]
    write_photos(tmp_path / "out/a", "a/2.png")  # whose image would be out/a/2.png
    with pytest.raises(UsageError, match="is inside"):
        run_extraction(tmp_path, source="out/a")
