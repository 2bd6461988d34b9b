import errno
import gc
import os
import sys
import weakref
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageFilter, ImageOps

from allaprima.engine.data.color import BT2020, HLG
from allaprima.engine.data.video import VideoReader, open_video
from allaprima.engine.errors import UsageError
from allaprima.engine.inference import load
from allaprima.engine.inference.video import translate_video
from allaprima.engine.storage.video import VideoWriter
from tests.engine.runs import EDGES, create_photo, save_image, write_cfft_run, write_stargan_run
from tests.engine.translation import EXACT, compute_error, translate
from tests.engine.videos import (
    SAMPLE_RATE,
    concatenate_files,
    read_audio,
    read_durations,
    read_frames,
    retime_packets,
    write_video,
)

PHOTOS = [create_photo(number, 64, 48).filter(ImageFilter.GaussianBlur(2)) for number in range(6)]

MPEG_OPTIONS = {
    "a.ts": {"audio_codec": "aac"},
    "a.vob": {"container_format": "dvd", "codec": "mpeg2video", "audio_codec": "ac3"},
    "a.mpg": {"codec": "mpeg2video", "audio_codec": "mp2"},
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return write_stargan_run(tmp_path_factory.mktemp("run"))


@pytest.fixture(scope="module")
def copy_video(run):
    """Translates with a network that returns its input, so that only decoding and encoding can change a frame."""
    model = load(run, batch=4, **EXACT)
    model.render = lambda inputs, styles: iter(inputs)
    style = model.styles(domain="cat")

    def copy(source, out=Path("out.mp4")):
        translate_video(model, source, style, out, output_size="source")
        return out

    return copy


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("kind", ["stargan", "cfft"])
def test_every_frame_matches_its_translation_as_image(run, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("allaprima.engine.storage.video.ENCODER_OPTIONS", {"qp": "0"})
    run = run if kind == "stargan" else write_cfft_run(tmp_path / "run", EDGES)
    source, reference = write_video(Path("a.mov"), PHOTOS), save_image(create_photo(9), Path("dog/r.png"))
    translate(run, f"--source {source} --reference {reference} --out out --batch 4")
    images = [Image.fromarray(frame.astype(np.uint8)) for frame in read_frames(source)[0]]
    expected = np.array(load(run, **EXACT).translate(images, reference), int)
    actual = read_frames("out/a.mp4")[0][:, :, : expected.shape[2]]
    luma = [0.2126, 0.7152, 0.0722]  # which 4:2:0 does not subsample
    errors = np.array([[compute_error(frame @ luma, image @ luma) for image in expected] for frame in actual])
    assert errors.argmin(1).tolist() == list(range(len(PHOTOS))) and errors.diagonal().max() < 1.5


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_display_matrix_is_applied(degrees, mirror):
    expected = PHOTOS[0].rotate(degrees, expand=True)
    with open_video(write_video(Path("a.mov"), PHOTOS[:1], rotation=(degrees, mirror))) as reader:
        assert compute_error(next(reader.read()).image, ImageOps.mirror(expected) if mirror else expected) < 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"color_range": 2},
        {"matrix": "itu601"},
        {"matrix": "itu601", "colorspace": 2, "color_range": 0},  # untagged
        {"pixel_format": "yuv420p10le"},
        {"codec": "mjpeg", "pixel_format": "yuvj420p", "matrix": "itu601", "color_range": 2},
    ],
    ids=str,
)
def test_colors_are_preserved(copy_video, options):
    colors = [(0, 0, 0), (255, 255, 255), (20, 20, 20), (200, 40, 30), (30, 180, 60)]
    source = write_video(Path("a.mov"), [Image.new("RGB", (64, 48), color) for color in colors], **options)
    assert np.abs(read_frames(copy_video(source))[0][:, 20, 20] - colors).max() <= 3


def test_hlg_is_tone_mapped(copy_video):
    images = [Image.new("RGB", (64, 48), (level,) * 3) for level in (97, 191)]  # 18% gray and the reference white
    tags = {"matrix": "bt2020", "color_primaries": BT2020, "color_trc": HLG}
    frames = read_frames(copy_video(write_video(Path("a.mov"), images, pixel_format="yuv420p10le", **tags)))[0]
    assert frames[:, 20, 20, 1] == pytest.approx([100, 226], abs=3)


def test_odd_size_is_extended_and_output_is_upright(copy_video):
    photo = PHOTOS[0].resize((65, 47))
    (frame,) = read_frames(copy_video(write_video(Path("a.mov"), [photo], pixel_format="yuv444p", rotation=(-90,))))[0]
    assert frame.shape == (66, 48, 3) and compute_error(frame[:65, :47], photo.rotate(-90, expand=True)) < 4
    with av.open("out.mp4") as container:
        assert next(container.decode(video=0)).rotation == 0


def test_non_square_pixels_are_resampled(copy_video):
    source = write_video(Path("a.mov"), PHOTOS[:1], sample_aspect_ratio=Fraction(3, 2))
    assert read_frames(copy_video(source))[0].shape == (1, 48, 96, 3)


def test_variable_frame_rate_and_audio_are_kept(copy_video):
    milliseconds = [0, 33, 70, 500, 516, 2000]
    source = write_video(Path("a:b.mov"), PHOTOS, milliseconds, audio_codec="aac")
    assert read_frames(copy_video(source))[1] == milliseconds
    assert np.array_equal(read_audio("out.mp4"), read_audio(source.absolute()))


@pytest.mark.parametrize(
    ("name", "codec", "audio_codec", "start"),
    [
        ("a.mov", "libx264", "pcm_s16le", 0),
        ("a.mts", "libx264", "aac", 5000),
        ("a.webm", "libvpx-vp9", "libopus", 0),
        ("a.avi", "mpeg4", "pcm_s16le", 0),
    ],
)
def test_containers_keep_timing_and_audio(copy_video, name, codec, audio_codec, start):
    milliseconds = range(start, start + 480, 40)
    options = {"codec": codec, "audio_codec": audio_codec, "matrix": "itu601"}  # AVI cannot store another matrix
    out = copy_video(write_video(Path(name), PHOTOS * 2, milliseconds, **options))
    frames, times = read_frames(out)
    assert np.diff(times).tolist() == [40] * 11 and 0 <= times[0] <= 25  # the AAC encoder's delay is 21 ms
    assert compute_error(frames, read_frames(name)[0]) < 4
    samples = read_audio(out)
    assert len(samples) / SAMPLE_RATE == pytest.approx(0.48, abs=0.05)
    assert np.abs(np.fft.rfft(samples, SAMPLE_RATE)).argmax() == 440


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_long_pauses_are_not_mistaken_for_truncation(copy_video, name):
    milliseconds = [0, 3000, 3040, 9000, 9040, 20_000, 20_040, 31_000]
    assert read_frames(copy_video(write_video(Path(name), PHOTOS[:1] * 8, milliseconds)))[1] == milliseconds
    assert read_durations("out.mp4") == pytest.approx([31.04], abs=0.001)


@pytest.mark.parametrize(
    ("milliseconds", "expected_end"),
    [([0, *range(0, 400, 17)], 391), (sorted([*range(0, 400, 40)] * 3), 360), ([0] * 10, 360)],
    ids=["one_repeat", "three_of_each", "constant"],
)
def test_repeated_timestamps_keep_frames_and_duration(copy_video, milliseconds, expected_end):
    source = write_video(Path("a.mkv"), PHOTOS[:1] * len(milliseconds), max_b_frames=0)
    times = read_frames(copy_video(retime_packets(source, "b.mkv", "video", lambda index, _: milliseconds[index])))[1]
    assert (len(times), times[-1]) == (len(milliseconds), expected_end)


@pytest.mark.parametrize("second_start", [0, 60_000], ids=["restart", "jump"])
@pytest.mark.parametrize("name", MPEG_OPTIONS)
def test_concatenated_recordings_play_in_sequence(copy_video, name, second_start):
    parts = [
        write_video(Path(f"{index}{name}"), PHOTOS * 4, range(start, start + 960, 40), **MPEG_OPTIONS[name])
        for index, start in enumerate([0, second_start, 0])
    ]
    frames, times = read_frames(copy_video(concatenate_files(Path(name), *parts)))
    assert [np.argmin([compute_error(frame, x) for x in PHOTOS]) for frame in frames] == [*range(6)] * 12
    # Each recording's audio is longer than its video, by the encoder's delay and padding.
    assert np.diff(times).min() == 40 and np.diff(times).max() <= 80
    assert len(read_audio("out.mp4")) / SAMPLE_RATE == pytest.approx((times[-1] + 40) / 1000, abs=0.1)


@pytest.mark.parametrize(("name", "options"), [("a.mkv", None), ("a.ts", {"mpegts_start_pid": "400"})])
def test_recording_with_own_header_continues_the_stream(copy_video, name, options):
    first = write_video(Path(f"0{name}"), PHOTOS * 4)
    second = write_video(Path(f"1{name}"), PHOTOS * 4, container_options=options)
    times = read_frames(copy_video(concatenate_files(Path(name), first, second)))[1]
    # After a change of packet identifiers, FFmpeg delivers the first recording's last packet at the end of the file.
    assert len(times) == 48 and times[:47] == list(range(0, 47 * 40, 40))


@pytest.mark.parametrize("name", MPEG_OPTIONS)
def test_command_translates_mpeg_streams(run, name):
    write_video(Path("in", name), PHOTOS, **MPEG_OPTIONS[name])
    translate(run, "--source in --videos --domain cat --out out")
    assert len(read_frames("out/a.mp4")[0]) == len(PHOTOS)


def test_video_pause_in_mpeg_stream_is_kept_while_audio_plays(copy_video):
    source = write_video(Path("a.ts"), PHOTOS[:4], [0, 40, 12_000, 12_040], audio_codec="aac", max_b_frames=0)
    assert np.diff(read_frames(copy_video(source))[1]).tolist() == [40, 11_960, 40]


def test_mpeg_stream_that_is_cut_at_both_ends_is_translated(copy_video):
    data = write_video(Path("a.ts"), PHOTOS * 10, audio_codec="mp2", gop_size=6).read_bytes()
    Path("b.ts").write_bytes(data[len(data) // 4 : -len(data) // 4])
    frames, times = read_frames(copy_video("b.ts"))
    assert len(frames) >= 18 and np.diff(times[:18]).tolist() == [40] * 17


def test_audio_of_mpeg_stream_is_copied_unless_it_is_corrupt(copy_video):
    source = write_video(Path("a.ts"), PHOTOS * 4, audio_codec="aac")
    assert np.array_equal(read_audio(copy_video(source)), read_audio(source))
    with av.open(source) as container:
        packet = bytes(next(container.demux(audio=0)))
    source.write_bytes(source.read_bytes().replace(packet[:40], packet[:7] + b"\xff" * 33))
    samples = read_audio(copy_video(source))
    assert len(samples) / SAMPLE_RATE == pytest.approx(0.96, abs=0.05)


def test_repeated_audio_timestamp_loses_no_samples(copy_video):
    source, times = write_video(Path("a.mkv"), PHOTOS * 4, audio_codec="aac"), []

    def repeat_timestamp(index, milliseconds):
        times.append(milliseconds)
        return times[19] if index == 20 else milliseconds

    out = copy_video(retime_packets(source, "b.mkv", "audio", repeat_timestamp))
    assert len(read_audio(out)) == pytest.approx(len(read_audio("b.mkv")), abs=1024)


@pytest.mark.parametrize("audio_codec", ["aac", "pcm_s16le"])
def test_audio_gap_becomes_silence(copy_video, audio_codec):
    source = write_video(Path("a.mkv"), PHOTOS * 10, audio_codec=audio_codec)
    out = copy_video(retime_packets(source, "b.mkv", "audio", lambda _, time: None if 600 <= time < 1800 else time))
    levels = [np.abs(part[2400:-2400]).max() for part in np.array_split(read_audio(out), 4)]
    assert levels == pytest.approx([0.5, 0, 0, 0.5], abs=0.1)
    assert read_durations(out) == pytest.approx([2.4, 2.4], abs=0.05)


@pytest.mark.parametrize(
    ("audio_codec", "sample_rate"), [("libmp3lame", 8000), ("libmp3lame", 11_025), ("pcm_u8", 4000)]
)
def test_low_audio_sample_rate_is_converted(copy_video, audio_codec, sample_rate):
    options = {"codec": "mpeg4", "audio_codec": audio_codec, "sample_rate": sample_rate}
    samples = read_audio(copy_video(write_video(Path("a.avi"), PHOTOS * 4, **options)))
    assert len(samples) >= 0.95 * SAMPLE_RATE and np.abs(np.fft.rfft(samples, SAMPLE_RATE)).argmax() == 440


def test_audio_sample_rate_may_change(copy_video):
    parts = [write_video(Path(f"{x}.ts"), PHOTOS * 4, audio_codec="mp2", sample_rate=x) for x in (48_000, 32_000)]
    samples = read_audio(copy_video(concatenate_files(Path("a.ts"), *parts)))
    assert [np.abs(np.fft.rfft(part, SAMPLE_RATE)).argmax() for part in np.array_split(samples, 2)] == [440, 440]


@pytest.mark.parametrize(
    ("size", "sample_aspect_ratio", "expected_box"),
    [((48, 96), 1, (20, 0, 44, 48)), ((128, 96), 1, (0, 0, 64, 48)), ((64, 48), 2, (0, 12, 64, 36))],
)
def test_frames_after_resolution_change_are_letterboxed(copy_video, size, sample_aspect_ratio, expected_box):
    first = write_video(Path("1.ts"), [Image.new("RGB", (64, 48), "white")] * 6)
    images = [Image.new("RGB", size, "white")] * 6
    second = write_video(Path("2.ts"), images, sample_aspect_ratio=Fraction(sample_aspect_ratio))
    frames = read_frames(copy_video(concatenate_files(Path("a.ts"), first, second, first)))[0]
    boxes = [Image.fromarray(frame[..., 1] > 127).getbbox() for frame in frames]
    assert boxes == [(0, 0, 64, 48)] * 6 + [expected_box] * 6 + [(0, 0, 64, 48)] * 6


def test_encoder_error_names_only_the_output(copy_video, monkeypatch):
    monkeypatch.setattr("allaprima.engine.storage.video.ENCODER_OPTIONS", {"preset": "unknown"})
    with pytest.raises(UsageError, match=r"^out\.mp4: failed to encode the output"):
        copy_video(write_video(Path("a.mov"), PHOTOS))
    assert os.listdir() == ["a.mov"]


def test_edit_list_of_trimmed_video_is_applied(copy_video):
    source = write_video(Path("a.mov"), PHOTOS, range(-80, 160, 40), audio_codec="aac")
    frames, milliseconds = read_frames(copy_video(source))
    assert milliseconds == [0, 40, 80, 120] and compute_error(frames[0], PHOTOS[2]) < 4
    assert np.array_equal(read_audio("out.mp4"), read_audio(source))


def test_file_name_need_not_be_utf8(copy_video):
    source = write_video(Path("a.mov"), PHOTOS[:2]).rename(os.fsdecode(b"caf\xe9.mov"))
    assert len(read_frames(copy_video(source, source.with_suffix(".mp4")).rename("out.mp4"))[0]) == 2


def test_frames_in_memory_do_not_grow_with_length(copy_video, monkeypatch):
    images, live_counts, convert_frame = [], [], VideoReader._convert_frame

    def convert_and_count(*arguments):
        image = convert_frame(*arguments)
        images.append(weakref.ref(image))
        live_counts.append(sum(reference() is not None for reference in images))
        return image

    monkeypatch.setattr(VideoReader, "_convert_frame", convert_and_count)
    gc.disable()  # frames must be freed by reference counting
    try:
        copy_video(write_video(Path("a.mp4"), PHOTOS * 20, audio_codec="aac"))
    finally:
        gc.enable()
    assert len(live_counts) > 120 and max(live_counts) <= max(live_counts[:13]) + 1


@pytest.mark.parametrize("name", ["end.mp4", "start.mp4", "a.mkv"])
def test_truncated_video_is_reported_and_others_translated(run, name):
    options = {"movflags": "+faststart"} if name == "start.mp4" else None
    source = write_video(Path("in", name), PHOTOS * 3, range(0, 3600, 200), container_options=options)
    source.write_bytes(source.read_bytes()[: source.stat().st_size // 2])
    write_video(Path("in/good.mp4"), PHOTOS[:2])
    with pytest.raises(UsageError, match=f"{name}: truncated"):
        translate(run, "--source in --videos --domain cat --out out")
    assert list(Path("out").iterdir()) == [Path("out/good.mp4")]


def test_playlist_is_not_followed(copy_video):
    write_video(Path("other.mp4"), PHOTOS)
    Path("a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(UsageError, match=r"a\.mp4: .*not a supported video"):
        copy_video("a.mp4")


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_interrupted_write_keeps_previous_output(copy_video, monkeypatch, error):
    previous = copy_video(write_video(Path("a.mp4"), PHOTOS)).read_bytes()

    def fail(_):
        raise error

    monkeypatch.setattr(VideoWriter, "flush", fail)
    with pytest.raises(type(error)):
        copy_video("a.mp4")
    assert Path("out.mp4").read_bytes() == previous and len(list(Path().iterdir())) == 2


def test_only_previous_outputs_are_overwritten(run, copy_video):
    source, other = write_video(Path("a.mp4"), PHOTOS[:1]), write_video(Path("b.mp4"), PHOTOS[:1])
    with pytest.raises(UsageError, match="overwrite inputs"):
        translate(run, "--source a.mp4 --domain cat --out .")
    with pytest.raises(UsageError, match="not an output of translate"):
        copy_video(source, other)
    assert source.read_bytes() == other.read_bytes()
    out = copy_video(source)
    with pytest.raises(UsageError, match="output of another source"):
        copy_video(write_video(other, PHOTOS[:2]))
    data = copy_video(source).read_bytes()
    out.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(UsageError, match="edited"):
        copy_video(source)


def test_directory_includes_videos_only_on_request(run, capsys, monkeypatch):
    save_image(PHOTOS[0], Path("in/day/IMG_1.jpg"))
    write_video(Path("in/day/IMG_1.MOV"), PHOTOS[:2])
    translate(run, "--source in --domain cat --out out --keep-directories")
    assert "videos in in (1):\n  in/day/IMG_1.MOV" in capsys.readouterr().err and not list(Path("out").rglob("*.mp4"))
    translate(run, "--source in --domain cat --out out --keep-directories --videos --count 2")
    assert {"IMG_1__1.mp4", "IMG_1__2.mp4", "IMG_1__2.png"} < {path.name for path in Path("out/day").iterdir()}
    with pytest.raises(UsageError, match="take images, not videos"):
        translate(run, "--source in --domain cat --out out --videos --grid")
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(UsageError, match="needs the `video` extra"):
        translate(run, "--source in --domain cat --out out --videos")
