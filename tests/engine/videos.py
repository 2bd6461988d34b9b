"""Writes videos with the properties that cameras give them, and reads them back without the engine."""

from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import Interpolation

SAMPLE_RATE = 48_000
ACCURATE = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
MATRIX_CODES = {"itu709": 1, "itu601": 6, "bt2020": 9}


def write_video(
    path,
    images,
    milliseconds=None,
    *,
    codec="libx264",
    pixel_format="yuv420p",
    matrix="itu709",
    color_range=1,
    rotation=None,
    audio_codec=None,
    container_options=None,
    **codec_attributes,
):
    """`milliseconds` are the frames' timestamps, by default at 25 fps. The audio is a 440 Hz tone."""
    path.parent.mkdir(parents=True, exist_ok=True)
    milliseconds = milliseconds or range(0, 40 * len(images), 40)
    with av.open(path.absolute(), "w", container_options=container_options) as container:
        stream = container.add_stream(codec, 25, {"crf": "8", "preset": "veryfast"} if codec == "libx264" else {})
        attributes = {"width": images[0].width, "height": images[0].height, "pix_fmt": pixel_format}
        attributes |= {"colorspace": MATRIX_CODES[matrix], "color_range": color_range, "time_base": Fraction(1, 1000)}
        for name, value in (attributes | codec_attributes).items():
            setattr(stream.cctx, name, value)
        if rotation:
            stream.set_display_rotation(*rotation)
        audio = audio_codec and container.add_stream(audio_codec, SAMPLE_RATE, layout="mono")
        sample_index = milliseconds[0] * SAMPLE_RATE // 1000
        for image, pts in zip(images, milliseconds, strict=True):
            frame = av.VideoFrame.from_image(image).reformat(
                format=pixel_format, dst_colorspace=matrix, dst_color_range=color_range, interpolation=ACCURATE
            )
            frame.pts, frame.time_base = pts, Fraction(1, 1000)
            container.mux(stream.encode(frame))
            if audio:
                indices = np.arange(sample_index, (pts + 40) * SAMPLE_RATE // 1000)
                tone = 0.5 * np.sin(2 * np.pi * 440 * indices[None] / SAMPLE_RATE).astype(np.float32)
                samples = av.AudioFrame.from_ndarray(tone, "flt", "mono")
                samples.sample_rate, samples.pts = SAMPLE_RATE, sample_index
                samples.time_base, sample_index = Fraction(1, SAMPLE_RATE), sample_index + len(indices)
                container.mux(audio.encode(samples))
        for each in container.streams:
            container.mux(each.encode(None))
    return path


def read_frames(path):
    """Return each frame's pixels, converted as the file's tags say, and each frame's time in milliseconds."""
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
    pixels = [x.to_ndarray(format="rgb24", src_color_range=x.color_range, interpolation=ACCURATE) for x in frames]
    return np.array(pixels, int), [round(1000 * frame.time) for frame in frames]


def read_audio(path):
    """Return the samples of a mono track."""
    with av.open(str(path)) as container:
        return np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
