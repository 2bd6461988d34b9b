import io

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image
from skimage import feature

from allaprima.engine.data import ContentSpec, ExemplarData, batches, read_content, read_tensor
from allaprima.engine.data.demo import load_demo_photos
from allaprima.engine.data.edges import detect_edges
from allaprima.engine.data.pairs import read_pairs
from allaprima.engine.errors import UsageError
from tests.engine.data.helpers import (
    SWAPPED_PROFILE,
    create_constant_image,
    create_image,
    get_gray_levels,
    load_batch,
    save_image,
    write_images,
)

IDS = np.array([0, 3, 7], np.uint8)
COLORS = np.array([[0, 0, 0], [0, 200, 50], [250, 0, 0]], np.uint8)


def create_labels(seed, classes=3):
    return np.random.default_rng(seed).integers(0, classes, (4, 6)).repeat(12, 0).repeat(12, 1)


def create_palette_mask(labels, indices, colors=COLORS):
    palette = np.zeros((256, 3), np.uint8)
    palette[indices] = colors
    image = Image.fromarray(indices[labels])
    image.putpalette(palette.tobytes())
    return image


ENCODINGS = {
    "gray": lambda labels, _: Image.fromarray(IDS[labels]),
    "gray-as-rgb": lambda labels, _: Image.fromarray(IDS[labels]).convert("RGB"),
    "gray-optimized": lambda labels, _: create_palette_mask(labels, np.uint8([2, 0, 1]), IDS[:, None]),
    "16-bit": lambda labels, _: Image.fromarray(IDS[labels].astype(np.uint16)),
    "palette": lambda labels, _: create_palette_mask(labels, IDS),
    "reordered": lambda labels, index: create_palette_mask(labels, np.roll(IDS, index + 1)),
    "rgb": lambda labels, _: Image.fromarray(COLORS[labels]),
    "rgba": lambda labels, _: Image.fromarray(COLORS[labels]).convert("RGBA"),
}


def create_mask_dataset(root, *encodings):
    """Write masks, and photos whose gray level encodes the class, so that misalignment is detectable."""
    for index in range(3):
        labels = create_labels(index)
        save_image(
            Image.fromarray(np.uint8(labels * 120)).convert("RGB"), root / "photos" / f"{index}.jpg", quality=100
        )
        save_image(ENCODINGS[encodings[index % len(encodings)]](labels, index), root / "masks" / f"{index}.png")
    return ExemplarData.scan(root / "photos", 32, masks=root / "masks")


@pytest.mark.parametrize(
    "encodings",
    [
        *(name for name in ENCODINGS if name != "gray-optimized"),
        "palette rgb gray",
        "gray gray-as-rgb 16-bit",
        "reordered rgb",
        "gray gray-optimized",
    ],
)
def test_mask_encodings_give_equal_classes(tmp_path, encodings):
    expected, data = (
        create_mask_dataset(tmp_path / "clean", "gray"),
        create_mask_dataset(tmp_path / "other", *encodings.split()),
    )
    assert [spec.channel_count for spec in data.content] == [3]
    assert torch.equal(load_batch(data, 6)["content0"], load_batch(expected, 6)["content0"])


@pytest.mark.parametrize(
    ("training_encoding", "input_encoding"),
    [
        *(("palette", input_encoding) for input_encoding in ("palette", "gray", "rgb", "reordered")),
        *(("gray", input_encoding) for input_encoding in ("palette", "gray-as-rgb", "gray-optimized", "16-bit")),
        ("rgb", "reordered"),
    ],
)
def test_stored_content_spec_reads_other_encodings(tmp_path, training_encoding, input_encoding):
    spec = ContentSpec.model_validate_json(
        create_mask_dataset(tmp_path, training_encoding).content[0].model_dump_json()
    )
    labels = create_labels(9, 2) + 1  # not all of the classes
    actual = read_content(spec, save_image(ENCODINGS[input_encoding](labels, 0), tmp_path / "input.png"), labels.shape)
    assert torch.equal(actual[0], F.one_hot(torch.from_numpy(labels), 3).permute(2, 0, 1).float())
    assert torch.equal(read_content(spec, ENCODINGS[input_encoding](labels, 0), labels.shape), actual)


@pytest.mark.parametrize(("encoding", "message"), [("gray", "class 5"), ("rgb", "color #0500ff")])
def test_unknown_class_raises_usage_error(tmp_path, encoding, message):
    (spec,) = create_mask_dataset(tmp_path, encoding).content
    mask = ENCODINGS[encoding](create_labels(0), 0)
    mask.putpixel((0, 0), 5 if encoding == "gray" else (5, 0, 255))  # outside the square that is read
    with pytest.raises(UsageError, match=rf"input\.png: {message} is not among the 3 classes"):
        read_content(spec, save_image(mask, tmp_path / "input.png"), 32)


def test_content_spec_uses_stored_json_keys():
    classes = [{"id": 0, "colour": "#000000", "transparent": True}, {"id": None, "colour": "#ff0000"}]
    for stored in ({"kind": "edges"}, {"kind": "picture"}, {"kind": "mask", "classes": classes}):
        assert ContentSpec(**stored).model_dump() == stored


def test_binary_mask_encodings_give_two_classes(tmp_path):
    labels = create_labels(0, 2).astype(np.uint8)
    masks = [Image.fromarray(labels), Image.fromarray(labels * 255), Image.fromarray(labels > 0)]
    for index, mask in enumerate(masks):
        save_image(create_image(0, *mask.size), tmp_path / "photos" / f"{index}.png")
        save_image(mask, tmp_path / "masks" / f"{index}.png")
    data = ExemplarData.scan(tmp_path / "photos", 32, masks=tmp_path / "masks")
    assert [spec.channel_count for spec in data.content] == [2]
    for (path,) in data.content_files.values():
        assert np.array_equal(read_content(data.content[0], path, labels.shape)[0, 1], labels)


def scan_masks(root, masks, suffix="png", **options):
    for index, mask in enumerate(masks):
        save_image(create_image(index, *mask.size), root / "photos" / f"{index}.png")
        save_image(mask, root / "masks" / f"{index}.{suffix}", **options)
    return ExemplarData.scan(root / "photos", 32, masks=root / "masks")


TRANSPARENT, BLACK, WHITE, RED = (9, 9, 9, 0), (0, 0, 0, 255), (255, 255, 255, 255), (255, 0, 0, 255)


def create_stripes(*colors):
    return Image.fromarray(np.uint8([colors])).resize((48, 48), Image.Resampling.NEAREST)


@pytest.mark.parametrize(
    ("stripes", "expected"),
    [
        ([(TRANSPARENT, WHITE), (TRANSPARENT, TRANSPARENT), (WHITE, WHITE)], [[0, 1], [0, 0], [1, 1]]),
        ([(TRANSPARENT, BLACK), (TRANSPARENT, TRANSPARENT), (WHITE, BLACK)], [[1, 0], [1, 1], [1, 0]]),
        ([(TRANSPARENT, WHITE), (TRANSPARENT, RED)], [[0, 2], [0, 1]]),
        ([(TRANSPARENT, RED), (BLACK, RED)], [[0, 1], [0, 1]]),
        ([(TRANSPARENT, RED)], [[1, 0]]),
        ([(TRANSPARENT, (255, 255, 255, 128))], [[0, 1]]),
    ],
)
def test_transparent_pixels_have_one_class_in_all_masks(tmp_path, stripes, expected):
    data = scan_masks(tmp_path, [create_stripes(*colors) for colors in stripes])
    actual = [read_content(data.content[0], path, (1, 2)).argmax(1) for (path,) in data.content_files.values()]
    assert torch.cat(actual)[:, 0].tolist() == expected


def test_white_on_transparent_mask_matches_opaque_training_masks(tmp_path):
    (spec,) = scan_masks(tmp_path, [create_stripes(BLACK, WHITE)]).content
    assert read_content(spec, create_stripes(WHITE, TRANSPARENT), (1, 2)).argmax(1).tolist() == [[[1, 0]]]
    with pytest.raises(UsageError, match="transparent"):
        read_content(spec, create_stripes(WHITE, BLACK, TRANSPARENT), 32)


DISK = Image.fromarray(np.uint8(np.hypot(*(np.mgrid[:128, :128] - 60)) < 40) * 255)


def compress_jpeg(image):
    image.save(buffer := io.BytesIO(), "JPEG")
    return Image.open(buffer)


@pytest.mark.parametrize(
    ("masks", "options", "message"),
    [
        ([DISK], {"suffix": "webp"}, r"0\.webp: lossy WebP"),
        ([DISK], {"suffix": "webp", "save_all": True, "append_images": [DISK.rotate(90)]}, "lossy WebP"),
        ([DISK], {"suffix": "avif"}, r"0\.avif: AVIF"),
        ([DISK], {"suffix": "tif", "compression": "jpeg"}, r"0\.tif: JPEG"),
        ([DISK.reduce(2)], {}, r"(?s)smoothed masks.*0\.png: 5 distinct values"),
        ([DISK] * 4 + [DISK.resize((50, 50))], {}, r"(?s)smoothed masks.*\(1\).*4\.png"),
        ([compress_jpeg(DISK)], {}, "smoothed masks"),
        ([ENCODINGS["rgb"](create_labels(0), 0).resize((50, 33), Image.Resampling.BILINEAR)], {}, "smoothed masks"),
        ([DISK.point(lambda value: value // 25).resize((50, 50), Image.Resampling.BILINEAR)], {}, "smoothed masks"),
        ([Image.merge("LA", [Image.new("L", (64, 64), 255), DISK.reduce(2)])], {}, "alpha from 64 to 255"),
        ([Image.fromarray(np.float32([[0, 0.5], [1, 1]]))], {"suffix": "tif"}, "from 0 to 1 are not all integer"),
        ([create_stripes(TRANSPARENT, BLACK, WHITE)], {}, r"0\.png: .*transparent pixels is ambiguous"),
        ([create_stripes(BLACK, WHITE), create_stripes(TRANSPARENT)], {}, r"1\.png: .*transparent pixels is ambiguous"),
    ],
)
def test_mask_with_false_classes_raises_usage_error(tmp_path, masks, options, message):
    with pytest.raises(UsageError, match=message):
        scan_masks(tmp_path, masks, **options)


def test_smoothed_masks_with_known_classes_are_rejected_only_if_frequent(tmp_path):
    smoothed = DISK.reduce(2)
    clean = Image.fromarray(np.unique(smoothed)[None]).resize((60, 60), Image.Resampling.NEAREST)
    assert scan_masks(tmp_path / "rare", [smoothed, clean, clean, clean]).content[0].channel_count == 5
    with pytest.raises(UsageError, match="smoothed masks"):
        scan_masks(tmp_path / "frequent", [smoothed, clean])


@pytest.mark.parametrize("encoding", ["gray", "palette", "16-bit", "rgb", "rgba"])
def test_mask_orientation_is_applied_and_icc_profile_is_ignored(tmp_path, encoding):
    (spec,), labels, exif = create_mask_dataset(tmp_path, encoding).content, create_labels(0), Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    mask = ENCODINGS[encoding](np.rot90(labels, 2), 0)
    path = save_image(mask, tmp_path / "rotated.png", exif=exif, icc_profile=SWAPPED_PROFILE)
    assert np.array_equal(read_content(spec, path, labels.shape)[0].argmax(0), labels)


def test_lossless_webp_and_thin_classes_are_accepted(tmp_path):
    lines = np.array(DISK)
    for class_id in range(1, 9):
        lines[10 * class_id], lines[:, 12 * class_id] = class_id, 8 + class_id
    assert scan_masks(tmp_path, [Image.fromarray(lines)], "webp", lossless=True).content[0].channel_count == 18


def test_photo_and_contents_share_crop_and_flip(tmp_path, loader):
    create_mask_dataset(tmp_path, "palette")
    for index in range(3):  # at another resolution, and inside the photo directory
        sketch = Image.fromarray(np.uint8(create_labels(index) * 120)).resize((144, 96), Image.Resampling.NEAREST)
        save_image(sketch, tmp_path / "photos" / "sketches" / f"{index}.png")
    data = ExemplarData.scan(tmp_path / "photos", 64, tmp_path / "masks", [tmp_path / "photos" / "sketches"])
    assert ([spec.channel_count for spec in data.content], data.count_images("train")) == ([3, 3], 3)
    batch = load_batch(data, 24, loader=loader)
    assert batch["content0"].unique().tolist() == [0, 1]
    assert (batch["content0"].sum(1) == 1).all()
    is_equal = ((batch["photo"][:, 0] + 1) * 127.5 / 120).round() == batch["content0"].argmax(1)
    assert is_equal.float().mean((1, 2)).min() > 0.88
    assert (batch["photo"] - batch["content1"]).abs().mean((1, 2, 3)).max() < 0.06


@pytest.mark.parametrize(
    ("name", "mask", "message"),
    [
        ("2.png", None, r"2\.jpg: no image has its stem"),
        ("2.png", Image.new("L", (48, 72)), r"2\.png is 48×72, but .*2\.jpg is 72×48"),
        ("2.jpg", Image.new("L", (72, 48)), r"2\.jpg: JPEG"),
        ("2.png", create_image(0, 72, 48), r"2\.png: more than 256 colors"),
        (
            "2.png",
            ENCODINGS["gray"](create_labels(2), 0),
            r"2\.png contains gray class ids, but other masks contain colors",
        ),
    ],
)
def test_invalid_mask_raises_usage_error(tmp_path, name, mask, message):
    create_mask_dataset(tmp_path, "rgb")
    (tmp_path / "masks" / "2.png").unlink()
    if mask:
        save_image(mask, tmp_path / "masks" / name)
    with pytest.raises(UsageError, match=message):
        ExemplarData.scan(tmp_path / "photos", 32, masks=tmp_path / "masks")


def test_fingerprint_depends_on_masks_and_pairs(tmp_path):
    fingerprints = {create_mask_dataset(tmp_path, "gray").fingerprint, create_mask_dataset(tmp_path, "rgb").fingerprint}
    for line in ("0,1", "0,2"):
        (tmp_path / "pairs.csv").write_text(line)
        fingerprints.add(
            ExemplarData.scan(tmp_path / "photos", 32, tmp_path / "masks", pairs=tmp_path / "pairs.csv").fingerprint
        )
    assert len(fingerprints) == 4


def test_exemplars_are_real_paired_or_pseudo(tmp_path, loader):
    for name in ("a/10", "a/20", "a/30", "b/110", "b/120", "alone/200"):
        save_image(create_constant_image(int(name.split("/")[1])), tmp_path / "photos" / f"{name}.jpg", quality=100)
    (tmp_path / "pairs.csv").write_text("a/10.jpg,b/120.jpg\n")
    batch = load_batch(ExemplarData.scan(tmp_path / "photos", 32, pairs=tmp_path / "pairs.csv"), 360, loader=loader)
    photo, exemplar, pseudo = (
        get_gray_levels(batch["photo"]),
        get_gray_levels(batch["exemplar"]),
        batch["is_pseudo"] == 1,
    )
    assert torch.equal(exemplar[pseudo], torch.where((photo == 10) | (photo == 120), 130 - photo, photo)[pseudo])
    assert ((exemplar != photo) & (exemplar // 100 == photo // 100))[~pseudo].all()
    assert pseudo[photo == 200].all()
    assert 0.22 < pseudo[photo != 200].float().mean() < 0.38


def test_epoch_contains_every_photo_once(tmp_path):
    for level in range(7):
        save_image(create_constant_image(level), tmp_path / f"{level}.png")
    run = batches(ExemplarData.scan(tmp_path, 32), seed=0, batch=3, steps=range(1, 8))
    epochs = torch.cat([get_gray_levels(batch["photo"]) for batch in run]).view(3, 7)
    assert (epochs.sort().values == torch.arange(7)).all()
    assert len(epochs.unique(dim=0)) == 3


def test_pseudo_exemplars_are_warped_and_pairs_are_not_flipped(tmp_path):
    for name in "ab":
        save_image(Image.linear_gradient("L").rotate(90).resize((32, 32)), tmp_path / "photos" / f"{name}.png")
    (tmp_path / "pairs.csv").write_text("a,b")

    def compute_slopes(images):
        return (images[:, 0, 8, 24] - images[:, 0, 8, 8]), (images[:, 0, 24, 16] - images[:, 0, 8, 16]).abs()

    batch = load_batch(ExemplarData.scan(tmp_path / "photos", 32, real_share=0), 64)
    (photo_x, photo_y), (exemplar_x, exemplar_y) = compute_slopes(batch["photo"]), compute_slopes(batch["exemplar"])
    assert len((2 * photo_x.sign() + exemplar_x.sign()).unique()) == 4  # independent flips
    assert photo_y.max() < 0.01 < 0.1 < exemplar_y.max() < 0.3
    batch = load_batch(ExemplarData.scan(tmp_path / "photos", 32, pairs=tmp_path / "pairs.csv", real_share=0), 64)
    assert (compute_slopes(torch.cat([batch["photo"], batch["exemplar"]]))[0] > 0).all()


NAMES = ["men/a 1.jpg", "men/b,2.jpg", "women/é.jpg"]


@pytest.mark.parametrize(
    "text",
    [
        'men/a 1.jpg,"men/b,2.jpg"\nmen/a 1.jpg,women/é.jpg\nwomen/é.jpg,"men/b,2.jpg"',
        "\ufeffMy pairs\r\nfrom;to\r\n\r\na 1; b,2; e\u0301;;\r\n",
        "# comment\nC:\\data\\men\\a 1.jpg\t.\\men\\b,2.jpg\té.png\n",
        '"a 1.jpg" "b,2.jpg"  é.jpg\n',
    ],
)
def test_pairs_file_dialects_give_equal_pairs(tmp_path, text):
    (tmp_path / "pairs.csv").write_bytes(text.encode())
    assert read_pairs(tmp_path / "pairs.csv", NAMES) == {name: sorted({*NAMES} - {name}) for name in NAMES}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"x.jpg,y.jpg\n1.jpg,2.jpg", r"line 1: x\.jpg is not among"),
        (b"1,2\nother/1.jpg,2", r"line 2: other/1\.jpg is not among"),
        (b"01,02\n1,2", "line 1: 01 is not among"),
        (b"from,to\n8.0,9.0\n1,2", r"line 2: 8\.0 is not among"),
        (b"1,2\n#N/A,#N/A", "line 2: #N/A is not among"),
        (b"1,2\n2", "line 2: 2 has no paired photo"),
        (b"1,3", "line 1: 3 could be train/3.jpg or val/3.jpg"),
        (b"1,val/3", "cross splits"),
        (b"1,1.jpg", "line 1: 1 has no paired photo"),
        (b"", "matches none of the photos"),
        ("1,2".encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_pairs_file_raises_usage_error(tmp_path, text, message):
    root = write_images(tmp_path / "photos", "train/1.jpg", "train/2.jpg", "train/3.jpg", "val/3.jpg")
    (tmp_path / "pairs.csv").write_bytes(text)
    with pytest.raises(UsageError, match=message):
        ExemplarData.scan(root, 32, pairs=tmp_path / "pairs.csv")


@pytest.mark.parametrize(
    ("names", "row"),
    [(["img_001", "img_002"], "IMG_1,IMG_2"), (["alice", "bob"], "Alice,Bob"), (["a1", "a2"], "a3,a4")],
)
def test_unmatched_first_row_is_not_a_header(tmp_path, names, row):
    path, files = tmp_path / "pairs.csv", [f"{name}.jpg" for name in names]
    path.write_text(f"Pairs 2024\nphoto1,partner\n{','.join(names)}")
    assert read_pairs(path, files) == {files[0]: files[1:], files[1]: files[:1]}
    path.write_text(f"{row}\n{','.join(names)}")
    with pytest.raises(UsageError, match=f"line 1: {row.split(',')[0]} is not among"):
        read_pairs(path, files)


def test_edges_match_scikit_image_and_read_content(tmp_path):
    path = save_image(load_demo_photos()["coffee"].resize((192, 128)), tmp_path / "coffee.png")
    gray = np.asarray(Image.open(path).convert("L")) / 255
    expected = torch.from_numpy(feature.canny(gray, 1, 0.15, 0.35, mode="nearest"))[None, None].float()
    actual = detect_edges(read_tensor(path, (128, 192)))
    for one, other in ((actual, expected), (expected, actual)):  # within a pixel: scikit-image interpolates directions
        assert (one * F.max_pool2d(other, 3, 1, 1))[..., 1:-1, 1:-1].sum() > 0.93 * one[..., 1:-1, 1:-1].sum() > 1000

    data = ExemplarData.scan(tmp_path, 64)
    assert torch.equal(data.load_preview(1, "cpu")["content0"], read_content(data.content[0], path, 64))
    batch = load_batch(data)
    assert torch.equal(batch["content0"][2:3], detect_edges(batch["photo"][2:3]))


def test_step_has_one_edge_and_constant_image_has_none():
    images = torch.full((2, 3, 16, 16), 0.7)
    images[0, :, :, 8:] = -1
    assert detect_edges(images).sum(3).tolist() == [[[1] * 16], [[0] * 16]]
