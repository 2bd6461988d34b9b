"""Writes videos with the properties that cameras give them, and reads them back without the engine."""

import itertools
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
    sample_rate=SAMPLE_RATE,
    container_format=None,
    container_options=None,
    **codec_attributes,
):
    """`milliseconds` are the frames' timestamps, by default at 25 fps. The audio is a 440 Hz tone."""
    path.parent.mkdir(parents=True, exist_ok=True)
    milliseconds = milliseconds or range(0, 40 * len(images), 40)
    with av.open(path.absolute(), "w", container_format, container_options=container_options) as container:
        stream = container.add_stream(codec, 25, {"crf": "8", "preset": "veryfast"} if codec == "libx264" else {})
        attributes = {"width": images[0].width, "height": images[0].height, "pix_fmt": pixel_format}
        attributes |= {"colorspace": MATRIX_CODES[matrix], "color_range": color_range, "time_base": Fraction(1, 1000)}
        if codec == "mpeg2video":  # it has only the standard frame rates
            attributes["time_base"] = Fraction(1, 25)
        for name, value in (attributes | codec_attributes).items():
            setattr(stream.cctx, name, value)
        if rotation:
            stream.set_display_rotation(*rotation)
        audio = audio_codec and container.add_stream(audio_codec, sample_rate, layout="mono")
        sample_index = milliseconds[0] * sample_rate // 1000
        for image, pts in zip(images, milliseconds, strict=True):
            frame = av.VideoFrame.from_image(image).reformat(
                format=pixel_format, dst_colorspace=matrix, dst_color_range=color_range, interpolation=ACCURATE
            )
            frame.pts, frame.time_base = pts, Fraction(1, 1000)
            container.mux(stream.encode(frame))
            if audio:
                indices = np.arange(sample_index, (pts + 40) * sample_rate // 1000)
                tone = 0.5 * np.sin(2 * np.pi * 440 * indices[None] / sample_rate).astype(np.float32)
                samples = av.AudioFrame.from_ndarray(tone, "flt", "mono")
                samples.sample_rate, samples.pts = sample_rate, sample_index
                samples.time_base, sample_index = Fraction(1, sample_rate), sample_index + len(indices)
                container.mux(audio.encode(samples))
        for each in container.streams:
            container.mux(each.encode(None))
    return path


def retime_packets(source, path, stream_type, get_milliseconds):
    """Remux `source`. `get_milliseconds(index, milliseconds)` is a packet's new timestamp, or None to omit it."""
    with av.open(source) as reader, av.open(path, "w") as writer:
        streams = [writer.add_stream_from_template(stream) for stream in reader.streams]
        indices = itertools.count()
        for packet in filter(lambda packet: packet.size, reader.demux()):
            if packet.stream.type == stream_type:
                ticks_per_millisecond = packet.time_base.denominator / 1000
                if (milliseconds := get_milliseconds(next(indices), packet.pts / ticks_per_millisecond)) is None:
                    continue
                packet.pts = packet.dts = round(milliseconds * ticks_per_millisecond)
            packet.stream = streams[packet.stream_index]
            writer.mux(packet)
    return path


def concatenate_files(path, *sources):
    path.write_bytes(b"".join(source.read_bytes() for source in sources))
    return path


def read_durations(path):
    """Return the seconds that the header states for each stream."""
    with av.open(str(path)) as container:
        return [float(stream.duration * stream.time_base) for stream in container.streams]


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
