"""HEIC files, and the color spaces that they share with video."""

import sys

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from allaprima.engine.data import read_image
from allaprima.engine.data.color import BT2020, DISPLAY_P3, HLG, PQ, convert_color_space
from allaprima.engine.data.index import scan_files
from allaprima.engine.errors import UsageError
from tests.engine.runs import create_photo


def save_heic(image, path, **options):
    pillow_heif.from_pillow(image).save(path, quality=95, **options)
    return path


def test_rotation_is_applied_once(tmp_path):
    photo, exif = create_photo(0, 97, 64), Image.Exif()
    exif[274] = 6
    path = save_heic(photo, tmp_path / "IMG_1.HEIC", exif=exif.tobytes(), thumbnails=[32])
    expected = np.asarray(photo.transpose(Image.Transpose.ROTATE_270), int)
    assert np.abs(np.asarray(read_image(path)) - expected).mean() < 3
    (file,) = scan_files(tmp_path, [path.name])
    assert (file.width, file.height, file.is_dali_compatible) == (64, 97, False)


def test_truncated_file_is_reported(tmp_path):
    path = save_heic(create_photo(0, 200, 200), tmp_path / "cut.heic", thumbnails=[32])
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(UsageError, match=r"cut\.heic"):
        scan_files(tmp_path, [path.name])


def test_missing_extra_is_named_only_for_heic_files(tmp_path, monkeypatch):
    save_heic(create_photo(0), tmp_path / "phone.jpg")
    (tmp_path / "page.heic").write_text("<html>404</html>")
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "pillow_heif", None)
        with pytest.raises(UsageError, match=r"phone\.jpg: HEIC needs the `heic` extra .* pip install '\.\[heic\]'"):
            scan_files(tmp_path, ["phone.jpg"])
        with pytest.raises(UsageError, match=r"page\.heic: corrupt"):
            read_image(tmp_path / "page.heic")
    assert scan_files(tmp_path, ["phone.jpg"])[0].width == 48


def test_display_p3_without_icc_profile_is_converted(tmp_path):
    profile = {"color_primaries": DISPLAY_P3, "transfer_characteristics": 13, "matrix_coefficients": 6}
    path = save_heic(Image.new("RGB", (64, 64), (152, 74, 48)), tmp_path / "a.heic", full_range_flag=1, **profile)
    assert read_image(path).getpixel((9, 9)) == pytest.approx((164, 69, 39), abs=3)


# BT.2408's levels for an 18% gray card (26 cd/m², which is 100 in sRGB) and for the reference white.
@pytest.mark.parametrize(("transfer", "gray", "white", "peak"), [(HLG, 0.38, 0.75, 1), (PQ, 0.38, 0.58, 0.752)])
def test_hdr_keeps_midtones_and_does_not_clip_highlights(transfer, gray, white, peak):
    ramp = np.asarray(convert_color_space(Image.linear_gradient("L").convert("RGB"), BT2020, transfer), int)[:, 0]
    assert np.ptp(ramp, axis=1).max() <= 1 and (np.diff(ramp[:, 0]) >= 0).all()
    levels = [ramp[round(255 * signal), 0] for signal in (0, gray, white, peak)]
    assert levels == pytest.approx([0, 100, 226, 255], abs=2)
