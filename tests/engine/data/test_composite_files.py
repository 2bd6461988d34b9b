"""Files that hold several images: side-by-side pairs, animations and pages."""

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw, ImageFilter, ImageOps

from allaprima.engine.data import DomainData, ExemplarData
from allaprima.engine.data.demo import load_demo_photos
from allaprima.engine.data.rules import use_rules
from allaprima.engine.errors import UsageError
from allaprima.engine.prepare.side_by_side import write_halves
from tests.engine.data.helpers import create_image, save_image, write_images

PAIRS_ERROR = "two images side by side; split them with `allaprima prepare side-by-side`"


def list_photos(size):
    return [ImageOps.fit(photo.convert("RGB"), size) for photo in load_demo_photos().values()]


def join_halves(left, right):
    return Image.fromarray(np.hstack([left.convert("RGB"), right.convert("RGB")]))


def draw_product(photo, seed):
    """Return a shape on white and its outline, which have no seam between them, as in Edges2Shoes."""
    mask = Image.new("L", photo.size)
    corners = np.random.default_rng(seed).uniform(0.1, 0.9, (5, 2)) * photo.size
    ImageDraw.Draw(mask).polygon(corners.ravel().tolist(), fill=255)
    product = Image.composite(photo, Image.new("RGB", photo.size, "white"), mask)
    return product, ImageOps.invert(mask.filter(ImageFilter.FIND_EDGES))


def write_all(directory, images, suffix="jpg"):
    for index, image in enumerate(images):
        save_image(image, directory / f"{index}.{suffix}")
    return directory


@pytest.mark.parametrize("size", [(64, 64), (256, 256), (178, 218), (1030, 700)])
@pytest.mark.parametrize(
    "create_halves",
    [
        draw_product,
        lambda photo, _: (photo.convert("L"), photo),
        lambda photo, seed: (photo, create_image(seed, *photo.size).quantize(4)),
    ],
)
def test_side_by_side_files_are_rejected(tmp_path, size, create_halves):
    write_all(tmp_path, (join_halves(*create_halves(photo, seed)) for seed, photo in enumerate(list_photos(size))))
    with pytest.raises(UsageError, match=PAIRS_ERROR):
        ExemplarData.scan(tmp_path, 32)


@pytest.mark.parametrize("size", [(32, 16), (64, 32), (128, 64), (512, 256), (640, 360), (1536, 512)])
def test_wide_photos_are_accepted(tmp_path, size):
    photos = list_photos(size)
    for index, photo in enumerate(photos):
        assert ExemplarData.scan(write_all(tmp_path / str(index), [photo]), 32).count_images("train") == 1
    save_image(join_halves(*list_photos((128, 128))[:2]), tmp_path / "collages/0.png")
    assert ExemplarData.scan(tmp_path, 32).count_images("train") == len(photos) + 1


def test_grids_are_accepted(tmp_path):
    cells = (np.random.default_rng(seed).integers(0, 256, (4, 8, 3), dtype=np.uint8) for seed in range(3))
    write_all(tmp_path, (Image.fromarray(x).resize((256, 128), Image.Resampling.NEAREST) for x in cells))
    assert ExemplarData.scan(tmp_path, 32).count_images("train") == 3


def test_domain_of_pairs_is_named_and_its_halves_are_accepted(tmp_path):
    write_all(tmp_path / "data/photos", list_photos((256, 128)))
    photos = list_photos((128, 128))[:3]
    pairs = write_all(tmp_path / "data/pairs", (join_halves(*draw_product(x, seed)) for seed, x in enumerate(photos)))
    with pytest.raises(UsageError, match=r"\(1\):\n.*pairs: 3 of 3 files, such as 0\.jpg$"):
        DomainData.scan(tmp_path / "data", 32)
    with use_rules(1):
        assert DomainData.scan(tmp_path / "data", 32).domains == ["pairs", "photos"]
    write_halves(pairs, tmp_path / "halves", ["photo", "edges"])
    assert DomainData.scan(tmp_path / "halves", 32).domains == ["edges", "photo"]


@pytest.mark.parametrize("suffix", ["gif", "tif", "png", "webp", "avif"])
def test_further_frames_are_rejected(tmp_path, suffix):
    root = write_images(tmp_path / "data", f"a/still.{suffix}", "b/1.png")
    save_image(create_image(1), root / f"b/frames.{suffix}", save_all=True, append_images=[create_image(2)])
    for read_directory in (
        lambda: DomainData.scan(root, 32),
        lambda: ExemplarData.scan(root, 32),
        lambda: write_halves(root, tmp_path / "halves", ["left", "right"]),
    ):
        with pytest.raises(UsageError, match=rf"\(1\):\n.*frames\.{suffix}: has several frames or pages"):
            read_directory()
    with use_rules(1):
        assert DomainData.scan(root, 32).count_images("train") == 3


def test_further_pages_of_a_mask_are_rejected(tmp_path):
    masks = [Image.new("L", (32, 32), class_id) for class_id in (1, 2)]
    save_image(masks[0], tmp_path / "masks/1.tif", save_all=True, append_images=masks[1:])
    with pytest.raises(UsageError, match=r"1\.tif: has several frames or pages"):
        ExemplarData.scan(write_images(tmp_path / "photos", "1.png"), 32, tmp_path / "masks")


def test_embedded_previews_are_not_frames(tmp_path):
    photo, preview = create_image(0, 48, 48), create_image(0, 16, 16)
    photo.save(tmp_path / "camera.jpg", "MPO", save_all=True, append_images=[preview])
    preview = preview.copy()  # without the JPEG encoder's options
    preview.encoderinfo = {"tiffinfo": {ExifTags.Base.NewSubfileType: 1}}
    photo.save(tmp_path / "scan.tif", save_all=True, append_images=[preview])
    for name in ("camera.jpg", "scan.tif"):
        with Image.open(tmp_path / name) as image:
            assert image.n_frames == 2
    assert [file.width for file in ExemplarData.scan(tmp_path, 32).groups["train"][""]] == [48, 48]
