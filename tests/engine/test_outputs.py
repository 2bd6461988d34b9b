"""Output sizes, formats, directories and animations."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from allaprima.engine.data import read_content, read_image, read_tensor
from allaprima.engine.errors import UsageError
from allaprima.engine.inference import load, outputs, upsampling
from allaprima.engine.inference.upsampling import upsample_guided
from allaprima.engine.runtime.device import Runtime
from allaprima.engine.storage.grids import to_pil_image
from tests.engine.runs import (
    EDGES,
    MASK,
    create_mask,
    create_photo,
    save_image,
    write_cfft_run,
    write_seeded_run,
    write_stargan_run,
)
from tests.engine.translation import EXACT, compute_error, translate

RUN_WRITERS = {
    "stargan": write_stargan_run,
    "munit": lambda path: write_seeded_run(path, {"domains": ["cat", "dog"]}, model="munit", size=64),
    "edges": lambda path: write_cfft_run(path, EDGES),
    "mask": lambda path: write_cfft_run(path, MASK),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_stargan_run(tmp_path_factory.mktemp("run"))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in Path(directory).rglob("*") if path.is_file())


def create_cutout(number, box, alpha=0):
    """Return a 64×64 photo that has `alpha` within `box`."""
    image, mask = create_photo(number, 64, 64), Image.new("L", (64, 64), 255)
    mask.paste(alpha, box)
    image.putalpha(mask)
    return image


def read_animation(path):
    """Return the RGBA frames, and their durations in milliseconds."""
    with Image.open(path) as image:
        frames = [frame.convert("RGBA") for frame in ImageSequence.Iterator(image)]
    return np.array(frames), [frame.info.get("duration") for frame in frames]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_upsampling_recovers_detail_of_color_transform(device):
    guide = read_tensor(create_photo(0, 150, 150), (150, 131))[0]
    expected = torch.stack([0.1 - 0.7 * guide[1], 0.5 * guide[0] + 0.3 * guide[1], 0.8 * guide[0]])
    small = upsampling.resize_bicubic(expected, 19, 17)
    bicubic_error = compute_error(upsampling.resize_bicubic(small, 150, 131), expected)
    assert compute_error(upsample_guided(small.to(device), guide, torch.float32).cpu(), expected) < bicubic_error / 10


def test_upsampling_with_flat_guide_is_bicubic():
    image = read_tensor(create_photo(0), (16, 20))[0]
    expected = upsampling.resize_bicubic(image, 100, 123).clamp(-1, 1)
    torch.testing.assert_close(upsample_guided(image, torch.zeros(3, 100, 123), torch.float32), expected)


@pytest.mark.parametrize("rows_per_strip", [1, 7])
def test_upsampling_strips_have_no_seams(monkeypatch, rows_per_strip):
    image, guide = read_tensor(create_photo(0), (16, 20))[0], read_tensor(create_photo(1), (101, 123))[0]
    expected = upsample_guided(image, guide, torch.float32)
    monkeypatch.setattr(upsampling, "STRIP_PIXELS", 123 * rows_per_strip)
    torch.testing.assert_close(upsample_guided(image, guide, torch.float32), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", RUN_WRITERS)
def test_source_size_keeps_colors_of_model_size(tmp_path, kind):
    run = RUN_WRITERS[kind](tmp_path / "run")
    image, exif = (create_mask if kind == "mask" else create_photo)(0, 301, 203), Image.Exif()
    exif[274] = 6
    image.save("a.png", exif=exif)
    reference = save_image(create_photo(1), Path("dog/r.png"))
    translate(run, "--source a.png --reference dog --out out --output-size source")
    model, actual = load(run, **EXACT), Image.open("out/a.png")
    small = model.translate("a.png", reference)
    assert actual.size == (203, 301)
    assert np.abs(np.asarray(actual.resize((4, 6)), int) - np.asarray(small.resize((4, 6)))).max() <= 3
    assert compute_error(model.translate("a.png", reference, output_size="source"), actual) < 0.01
    tensor = read_content(model.specs[0], "a.png", (301, 203))
    assert model.translate(tensor, reference, output_size="source").shape == (1, 3, 301, 203)


@pytest.mark.parametrize("kind", ["stargan", "munit"])
def test_compile_flag_reaches_every_pass(tmp_path, monkeypatch, kind):
    names = []
    monkeypatch.setattr(Runtime, "compile", lambda _, function: names.append(function.__name__) or function)
    save_image(create_photo(0), Path("a.png"))
    translate(RUN_WRITERS[kind](tmp_path / "run"), "--source a.png --domain dog --out out --batch 1 --compile on")
    assert names == ["encode", "decode"]


def test_source_smaller_than_model_keeps_its_size(run):
    model = load(run, **EXACT)
    assert model.translate(create_photo(0, 9, 5), domain="dog", output_size="source").size == (9, 5)
    with pytest.raises(UsageError, match="output_size must be 'model' or 'source', got 512"):
        model.translate(create_photo(0), domain="dog", output_size=512)


def test_directories_are_kept(run):
    for number, name in enumerate(["a/1.png", "a/x/1.png", "a/x/1.jpg", "b/1.png"]):
        save_image(create_photo(number), Path("in", name))
    translate(run, "--source in/a --domain cat --out one --keep-directories")
    assert list_files("one") == ["1.png", "x/1-jpg.png", "x/1-png.png"]
    translate(run, "--source in/a/../b in/a/1.png --domain cat --out two --keep-directories")
    assert list_files("two") == ["a/1.png", "b/1.png"]
    assert compute_error(Image.open("two/b/1.png"), load(run, **EXACT).translate("in/b/1.png", domain="cat")) < 0.1
    with pytest.raises(UsageError, match="overwrite inputs"):
        translate(run, "--source in/a in/b --domain cat --out in --keep-directories")


@pytest.mark.parametrize(("format", "suffix"), [("JPEG", "jpg"), ("WEBP", "webp")])
def test_lossy_formats_replace_only_previous_outputs(run, format, suffix):
    source, target = save_image(create_photo(0), Path("a.png")), Path(f"out/a.{suffix}")
    expected, errors = load(run, **EXACT).translate(source, domain="cat").convert("L"), []
    for flags in ("", "--quality 10"):
        translate(run, f"--source a.png --domain cat --out out --format {format} {flags}")
        with Image.open(target) as image:
            assert image.format == format
            errors.append(compute_error(image.convert("L"), expected))
    assert errors[0] < 3 and errors[1] > 2 * errors[0]
    save_image(create_photo(1), target)
    with pytest.raises(UsageError, match="not an output of translate"):
        translate(run, f"--source a.png --domain cat --out out --format {format}")


def test_size_above_format_limit_is_reported_and_others_written(run, monkeypatch):
    image, upsampled_sizes = Image.new("RGB", (16_384, 1)), []
    with pytest.raises(UsageError, match="16384×1 exceeds"):
        outputs.save_output(image, Path("out/a.webp"), outputs.create_provenance(image))

    def record_size(image, guide):
        upsampled_sizes.append(guide.shape[-1])
        return upsample_guided(image, guide)

    monkeypatch.setattr("allaprima.engine.inference.files.upsample_guided", record_size)
    monkeypatch.setitem(outputs.MAX_SIDES, ".webp", 50)
    for size in (48, 60):
        save_image(create_photo(0, size, size), Path(f"in/{size}.png"))
    with pytest.raises(UsageError, match=r"60\.webp: 60×60 exceeds"):
        translate(run, "--source in --domain cat --out out --format webp --output-size source")
    assert list_files("out") == ["48.webp"] and upsampled_sizes == [48]


@pytest.mark.parametrize("format", ["png", "webp", "gif", "mp4"])
def test_animation_loops_through_interpolated_styles(run, format):
    source, target = save_image(create_photo(0, 60, 48), Path("a.png")), f"out/a__interpolation.{format}"
    for _ in range(2):  # the second call replaces the output of the first
        translate(run, f"--source a.png --domain dog --animate --interpolate 1 --fps 10 --format {format} --out out")
    if format == "mp4":
        from tests.engine.videos import read_frames  # so that this module's GPU test runs without PyAV

        frames, milliseconds = read_frames(target)
        assert milliseconds == [0, 100, 200, 300]
    else:
        with Image.open(target) as image:
            frames = [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(image)]
            assert (image.info["duration"], image.info["loop"]) == (100, 0)
    model = load(run, **EXACT)
    first, second = model.styles(domain="dog", count=2).split(1)
    expected = [to_pil_image(x[0]) for x in model.render(model.read([source]), [first, (first + second) / 2, second])]
    assert [np.argmin([compute_error(frame, x) for x in expected]) for frame in frames] == [0, 1, 2, 1]


@pytest.mark.parametrize("format", ["png", "webp", "gif"])
def test_animation_duration_matches_frame_rate(run, format):
    save_image(create_photo(0), Path("a.png"))
    translate(run, f"--source a.png --domain dog --animate --interpolate 5 --fps 30 --format {format} --out out")
    assert sum(read_animation(f"out/a__interpolation.{format}")[1]) == 400


@pytest.mark.parametrize("flags", ["", "--output-size source", "--animate --interpolate 1"])
@pytest.mark.parametrize("format", ["png", "webp", "gif"])
def test_alpha_is_kept(run, format, flags):
    exif = Image.Exif()
    exif[274] = 6  # the left half becomes the upper half
    create_cutout(0, (0, 0, 32, 64)).save("a.png", exif=exif)
    translate(run, f"--source a.png --domain dog --format {format} --out out {flags}")
    for frame in read_animation(next(Path("out").iterdir()))[0]:
        upper, lower = np.split(frame[..., 3], 2)
        assert upper[:-1].max() == 0 and lower[1:].min() == 255


def test_partial_alpha_is_kept_and_jpeg_is_composited_over_white(run):
    source = create_cutout(0, (0, 0, 32, 64), alpha=100)
    source.save("a.png")
    for format in ("png", "jpeg"):
        translate(run, f"--source a.png --domain dog --format {format} --output-size source --out out")
    assert Image.open("out/a.png").getchannel("A").tobytes() == source.getchannel("A").tobytes()
    assert compute_error(Image.open("out/a.jpg").convert("L"), read_image("out/a.png").convert("L")) < 3


def test_transparent_background_of_drawing_is_not_applied(tmp_path):
    create_cutout(0, (0, 0, 32, 64)).save("a.png")
    translate(write_cfft_run(tmp_path / "run", EDGES), "--source a.png --reference a.png --drawn --out out")
    assert Image.open("out/a.png").mode == "RGB"


@pytest.mark.parametrize(
    ("source", "format", "source_loop", "expected_loop"),
    [
        ("a.gif", "png", 0, 0),
        ("a.gif", "webp", None, 1),
        ("a.gif", "gif", 2, 2),
        ("a.png", "gif", 1, None),
        ("a.webp", "png", 3, 3),
        ("a.avif", "webp", 0, 0),
    ],
)
def test_animated_source_keeps_frames_timing_and_alpha(run, source, format, source_loop, expected_loop):
    first, *others = (create_cutout(index, (16 * index, 0, 16 * index + 16, 64)) for index in range(3))
    options = {"disposal": 2} if source == "a.gif" else {}
    first.save(source, save_all=True, append_images=others, duration=[50, 200, 10], loop=source_loop, **options)
    for _ in range(2):  # the second call replaces the output of the first
        translate(run, f"--source {source} --domain dog --format {format} --output-size source --batch 2 --out out")
    (frames, milliseconds), source_frames = read_animation(f"out/a.{format}"), read_animation(source)[0]
    assert milliseconds == [50, 200, 100] and Image.open(f"out/a.{format}").info.get("loop") == expected_loop
    assert np.array_equal(frames[..., 3] > 127, source_frames[..., 3] > 127)
    images = [Image.fromarray(frame) for frame in source_frames]
    expected = np.array(load(run, **EXACT).translate(images, domain="dog", output_size="source"))
    indices = [np.argmin([compute_error(x[:, 48:, :3], image[:, 48:]) for image in expected]) for x in frames]
    assert indices == [0, 1, 2]


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("a.gif", "--format jpeg", r"a\.gif: has 2 frames, but JPEG"),
        ("a.gif", "--grid", r"a\.gif: has 2 frames, but figures"),
        ("a.gif", "--animate", r"a\.gif: has 2 frames, but figures"),
        ("a.webp", "--format gif", r"a\.gif: GIF needs frames of at least 20 ms"),
        ("a.tif", "", r"a\.tif: has 2 pages"),
    ],
)
def test_frames_that_output_cannot_hold_raise_usage_error(run, source, flags, message):
    create_photo(0).save(source, save_all=True, append_images=[create_photo(1)], duration=12)
    with pytest.raises(UsageError, match=message):
        translate(run, f"--source {source} --domain dog --out out {flags}")
    assert not Path("out").exists()


@pytest.mark.parametrize("source", ["a.gif", "a.png", "a.tif"])
def test_truncated_second_frame_raises_usage_error(run, source):
    create_photo(0).save(source)
    first_frame_bytes = Path(source).stat().st_size
    create_photo(0).save(source, save_all=True, append_images=[create_photo(1)], duration=50)
    Path(source).write_bytes(Path(source).read_bytes()[: first_frame_bytes + 40])
    with pytest.raises(UsageError, match=f"{source}: "):
        translate(run, f"--source {source} --domain dog --out out")
    assert not Path("out").exists()


@pytest.mark.parametrize("format", ["MPO", "TIFF"])
def test_embedded_preview_is_not_a_frame(run, format):
    preview = create_photo(1, 16, 16)
    preview.encoderinfo = {"tiffinfo": {254: 1}}  # NewSubfileType: reduced resolution
    create_photo(0).save("a.jpg", format, save_all=True, append_images=[preview])
    translate(run, "--source a.jpg --domain dog --out out")
    assert compute_error(Image.open("out/a.png"), load(run, **EXACT).translate("a.jpg", domain="dog")) < 0.1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--count 1", "two or more"),
        ("--interpolate 9999", "20,000 frames exceeds"),
        ("--fps 99", "fps must be"),
        ("--interpolate 999 --output-size source", "2,000 frames of 300×300 exceed.*MP4"),
    ],
)
def test_invalid_animation_raises_usage_error_without_writes(run, flags, message):
    save_image(create_photo(0, 300, 300), Path("a.png"))
    with pytest.raises(UsageError, match=message):
        translate(run, f"--source a.png --domain dog --animate --out out {flags}")
    assert not Path("out").exists()


@pytest.mark.parametrize(
    "flags", ["--format mp4", "--fps 5", "--animate --format jpeg", "--grid --output-size source", "--quality 101"]
)
def test_incompatible_flags_are_rejected(run, capsys, flags):
    with pytest.raises(SystemExit):
        translate(run, f"--source a.png --domain dog --out out {flags}")
    assert flags.split()[-2] in capsys.readouterr().err.splitlines()[-1]
