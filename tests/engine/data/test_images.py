import io
import struct

import numpy as np
import pytest
import torch
from PIL import Image

from allaprima.engine.data import DomainData, ExemplarData, images, read_image, read_tensor
from allaprima.engine.errors import UsageError
from tests.engine.data.helpers import SRGB, SWAPPED_PROFILE, create_image, load_batch, save_image

PHOTO = create_image(1, 60, 40)
GRAY = PHOTO.convert("L")
LEFT_REGION = np.broadcast_to(np.arange(60) < 25, (40, 60))
JPEG = {"quality": 98, "subsampling": 0}
# EXIF's definition: how each orientation stores the rows and columns of the displayed image.
ORIENTATIONS = {
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def create_oriented_case(orientation, format, **options):
    exif = Image.Exif()
    exif[274] = orientation
    return Image.fromarray(ORIENTATIONS[orientation](np.asarray(PHOTO))), format, {"exif": exif, **options}, PHOTO


def fill_left_region(image, value):
    pixels = np.array(image)
    pixels[LEFT_REGION] = value
    return Image.fromarray(pixels)


def create_alpha_case(image, format, **options):
    stored = image.copy()
    stored.putalpha(102)
    return stored, format, options, image.point(lambda value: round(0.4 * value + 0.6 * 255))


def create_palette_case(transparent):
    stored = PHOTO.quantize(200)
    if not transparent:
        return stored, "PNG", {}, stored
    stored.paste(201, mask=Image.fromarray(LEFT_REGION))
    stored.putpalette(bytes(stored.getpalette()).ljust(768, b"\0"))
    return stored, "PNG", {"transparency": 201}, fill_left_region(stored.convert("RGB"), 255)


def create_swapped_profile_case():
    return Image.merge("RGB", PHOTO.split()[::-1]), "JPEG", {"icc_profile": SWAPPED_PROFILE, **JPEG}, PHOTO


GRAY_16_BIT = Image.fromarray(np.asarray(GRAY).astype(np.uint16) * 257)
# name: (stored image, format, options, expected image)
FORMAT_CASES = {
    "jpeg": (PHOTO, "JPEG", JPEG, PHOTO),
    "progressive": (PHOTO, "JPEG", {"progressive": True, **JPEG}, PHOTO),
    "rgb-jpeg": (PHOTO, "JPEG", {"keep_rgb": True, **JPEG}, PHOTO),
    "gray-jpeg": (GRAY, "JPEG", JPEG, GRAY),
    "cmyk-jpeg": (PHOTO.convert("CMYK"), "JPEG", JPEG, PHOTO),
    "cmyk-tiff": (PHOTO.convert("CMYK"), "TIFF", {}, PHOTO),
    "srgb-profile": (PHOTO, "JPEG", {"icc_profile": SRGB, **JPEG}, PHOTO),
    "other-profile": create_swapped_profile_case(),
    "corrupt-profile": (PHOTO, "JPEG", {"icc_profile": b"nonsense", **JPEG}, PHOTO),
    "corrupt-exif": (PHOTO, "PNG", {"exif": b"Exif\0\0nonsense"}, PHOTO),
    **{f"jpeg-orientation{index}": create_oriented_case(index, "JPEG", **JPEG) for index in ORIENTATIONS},
    "png-rotated": create_oriented_case(6, "PNG"),
    "webp-rotated": create_oriented_case(8, "WEBP", lossless=True),
    "tiff-rotated": create_oriented_case(6, "TIFF", compression="tiff_lzw"),
    "raw-tiff-rotated": create_oriented_case(5, "TIFF"),
    "one-bit": (GRAY.convert("1"), "PNG", {}, GRAY.convert("1")),
    "16-bit-png": (GRAY_16_BIT, "PNG", {}, GRAY),
    "16-bit-tiff": (GRAY_16_BIT, "TIFF", {}, GRAY),
    "16-bit-key": (fill_left_region(GRAY_16_BIT, 1), "PNG", {"transparency": 1}, fill_left_region(GRAY, 255)),
    "float-tiff": (Image.fromarray(np.asarray(GRAY) / np.float32(255)), "TIFF", {}, GRAY),
    "palette": create_palette_case(False),
    "palette-key": create_palette_case(True),
    "rgb-key": (fill_left_region(PHOTO, 0), "PNG", {"transparency": (0, 0, 0)}, fill_left_region(PHOTO, 255)),
    "alpha-png": create_alpha_case(PHOTO, "PNG"),
    "gray-alpha-png": create_alpha_case(GRAY, "PNG"),
    "alpha-webp": create_alpha_case(PHOTO, "WEBP", lossless=True),
    "alpha-tiff": create_alpha_case(PHOTO, "TIFF"),
    "webp": (PHOTO, "WEBP", {"lossless": True}, PHOTO),
    "bmp": (PHOTO, "BMP", {}, PHOTO),
}


@pytest.mark.parametrize("kind", FORMAT_CASES)
def test_read_image_converts_every_format_to_srgb(tmp_path, kind):
    stored, format, options, expected = FORMAT_CASES[kind]
    image = read_image(save_image(stored, tmp_path / "a.jpg", format, **options))
    assert (image.mode, image.size, image.info) == ("RGB", PHOTO.size, {})
    with Image.open(tmp_path / "a.jpg") as opened:
        assert read_image(opened) == image
    error = np.abs(np.asarray(image).astype(int) - np.asarray(expected.convert("RGB")))
    assert error.max() <= (5 if format == "JPEG" else 1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_batches_of_every_format_match_rgb_png(tmp_path, loader, device):
    for name, (stored, format, options, expected) in FORMAT_CASES.items():
        save_image(stored, tmp_path / "unusual" / name / "a.jpg", format, **options)
        save_image(expected.convert("RGB"), tmp_path / "clean" / name / "a.png")
    unusual = DomainData.scan(tmp_path / "unusual", 32)
    dali_cases = {name for name, (file,) in unusual.groups["train"].items() if file.is_dali_compatible}
    assert {(file.width, file.height) for (file,) in unusual.groups["train"].values()} == {PHOTO.size}
    assert dali_cases == {"jpeg", "progressive", "srgb-profile", "corrupt-profile"}
    actual = load_batch(unusual, 256, loader=loader, device=device)
    expected = load_batch(DomainData.scan(tmp_path / "clean", 32), 256)
    assert len(actual["source_domain"].unique()) == len(FORMAT_CASES)
    for key in ("source", "reference", "reference2"):
        assert (actual[key].cpu() - expected[key]).abs().max() * 127.5 < 6


RAMP = np.tile(np.linspace(0, 1, 32), (32, 1))


def write_tiff(path, data, bit_depth, photometric=1, sample_format=1, channels=1):
    """Write an uncompressed 32×32 TIFF, including the kinds that Pillow cannot save."""
    tags = {256: 32, 257: 32, 258: bit_depth, 259: 1, 262: photometric, 273: 8, 277: channels, 279: len(data)}
    entries = [struct.pack("<HHIH2x", tag, 3, 1, value) for tag, value in (tags | {339: sample_format}).items()]
    path.parent.mkdir(exist_ok=True)
    header = struct.pack("<2sHI", b"II", 42, 8 + len(data))
    path.write_bytes(header + data + struct.pack("<H", len(entries)) + b"".join(entries) + bytes(4))
    return path


def pack_12_bit(values):
    return int("".join(f"{round(value):012b}" for value in values.ravel()), 2).to_bytes(values.size * 3 // 2)


@pytest.mark.parametrize(
    ("data", "options", "expected"),
    [
        ((65535 * (1 - RAMP)).astype("<u2").tobytes(), (16, 0), 255 * RAMP),
        ((255 * (1 - RAMP)).round().astype("u1").tobytes(), (8, 0), 255 * RAMP),
        ((1 - RAMP).astype("<f4").tobytes(), (32, 0, 3), 255 * RAMP),
        (pack_12_bit(4095 * RAMP), (12,), 255 * RAMP),
        ((65535 * RAMP).astype("<i4").tobytes(), (32, 1, 2), 255 * RAMP),
        ((257 * (9 * RAMP).round()).astype("<u2").tobytes(), (16,), 9 * RAMP),
    ],
    ids=["inverted-16-bit", "inverted-8-bit", "inverted-float", "12-bit", "32-bit", "dark-16-bit"],
)
def test_high_bit_depth_tiff_is_scaled_to_8_bits(tmp_path, data, options, expected):
    path = write_tiff(tmp_path / "a.tif", data, *options)
    with Image.open(path) as opened:
        for source in (path, opened):
            assert np.abs(np.asarray(read_image(source))[..., 0] - expected).max() < 0.6


@pytest.mark.parametrize(
    ("values", "dtype", "message"),
    [
        (255 * RAMP, "<f4", "floating-point values range from 0 to 255"),
        (2 * RAMP - 1, "<f4", "from -1 to 1"),
        (np.where(RAMP > 0.5, np.nan, RAMP), "<f4", "from nan to nan"),
        (255 * RAMP, "<i4", "from 0 to 255"),
        (100_000 * RAMP, "<i4", "from 0 to 100000"),
        (4000 * RAMP - 1000, "<i2", "signed.*from -1000 to 3000"),
        (32767 * RAMP, "<i2", "signed.*from 0 to 32767"),
        (200 * RAMP - 100, "i1", "signed.*from -100 to 100"),
        (4095 * RAMP, "<u2", "from 0 to 4095, which suggests 12 bits"),
        (np.dstack([4095 * RAMP] * 3), "<u2", "16-bit color values are all below 4096"),
    ],
)
def test_ambiguous_value_range_raises_usage_error(tmp_path, values, dtype, message):
    values, is_color = values.astype(dtype), values.ndim == 3
    options = 8 * values.itemsize, 1 + is_color, 1 + "uif".index(values.dtype.kind), 1 + 2 * is_color
    path = write_tiff(tmp_path / "photos" / "a.tif", values.tobytes(), *options)
    for read in (lambda: read_image(path), lambda: ExemplarData.scan(path.parent, 32)):
        with pytest.raises(UsageError, match=rf"a\.tif: .*{message}"):
            read()


def test_jpeg_with_trailing_data_is_not_sent_to_dali(tmp_path):
    path = save_image(PHOTO, tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes() + b"trailer")
    assert not ExemplarData.scan(tmp_path, 32).groups["train"][""][0].is_dali_compatible


def test_reduced_scale_jpeg_decoding_is_aligned(tmp_path):
    photo = create_image(2, 1301, 1103)
    jpeg, png = save_image(photo, tmp_path / "a.jpg", **JPEG), save_image(photo, tmp_path / "a.bmp")
    assert (read_tensor(jpeg, 64) - read_tensor(png, 64)).abs().max() * 127.5 < 3


def test_read_tensor_returns_center_crop_or_whole_image(tmp_path):
    path = save_image(PHOTO, tmp_path / "a.png")
    whole = torch.from_numpy(np.array(PHOTO)).permute(2, 0, 1)[None] / 127.5 - 1
    torch.testing.assert_close(read_tensor(path, (40, 60)), whole)
    torch.testing.assert_close(read_tensor(path, 40), whole[..., 10:50])


def test_scan_lists_every_unreadable_file(tmp_path):
    save_image(PHOTO, tmp_path / "a" / "good.png")
    save_image(PHOTO, tmp_path / "b" / "good.png")
    invalid_files = {"empty.png": b"", "page.jpg": b"<html>404</html>", "phone.heic": b"\0\0\0\x18ftypheic"}
    for format, options in [
        ("JPEG", {}),
        ("JPEG", {"progressive": True}),
        *((f, {}) for f in ("PNG", "WEBP", "BMP", "TIFF")),
    ]:
        create_image(0, 200, 200).save(whole := io.BytesIO(), format, **options)
        invalid_files[f"cut{len(invalid_files)}.{format}"] = whole.getvalue()[: whole.tell() * 9 // 10]
    for name, contents in invalid_files.items():
        (tmp_path / "b" / name).write_bytes(contents)
    (tmp_path / "a" / "link.png").symlink_to("nowhere")
    for _ in range(2):  # the second scan has a cache
        with pytest.raises(UsageError) as error:
            DomainData.scan(tmp_path, 32)
        assert all(name in str(error.value) for name in [*invalid_files, "link.png"])
        assert "good.png" not in str(error.value)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [12_300, 60_000])
def test_pixel_limit_is_checked_before_decoding(tmp_path, size):
    path = save_image(PHOTO, tmp_path / "huge.bmp")
    contents = path.read_bytes()
    path.write_bytes(contents[:18] + struct.pack("<ii", size, size) + contents[26:])
    with pytest.raises(UsageError, match=rf"huge\.bmp.*limit of {images.MAX_PIXELS:,} pixels"):
        read_image(path)
