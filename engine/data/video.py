"""Decodes a video to upright sRGB frames with square pixels. Importing this module requires PyAV."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any, NamedTuple

import av
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter
from PIL import Image

from allaprima.engine.data.color import convert_color_space
from allaprima.engine.data.files import StrPath
from allaprima.engine.data.images import read_image
from allaprima.engine.errors import UsageError

MAX_FRAME_PIXELS = 8192 * 4352  # H.264's highest level
MAX_MISSING_SECONDS = 1  # a file whose packets end earlier than its header states by more than this is truncated
ACCURATE_CONVERSION = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
# FFmpeg selects a demuxer by a file's contents. This list excludes playlists, which would open other files and URLs.
_DEMUXERS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,asf,flv,ogg"
_UNSPECIFIED_MATRIX = 2
# By whether the display matrix swaps the axes, and then whether it mirrors x and y.
_TRANSPOSES = {
    (False, True, False): Image.Transpose.FLIP_LEFT_RIGHT,
    (False, False, True): Image.Transpose.FLIP_TOP_BOTTOM,
    (False, True, True): Image.Transpose.ROTATE_180,
    (True, False, False): Image.Transpose.TRANSPOSE,
    (True, True, False): Image.Transpose.ROTATE_270,
    (True, False, True): Image.Transpose.ROTATE_90,
    (True, True, True): Image.Transpose.TRANSVERSE,
}


class Frame(NamedTuple):
    """An image with its presentation timestamp and duration, in units of the stream's time base."""

    image: Image.Image
    pts: int
    duration: int


class VideoReader:
    """One video stream and the audio streams of a file. All frames have the first frame's size and orientation."""

    def __init__(self, container: av.container.InputContainer, name: str) -> None:
        self.container, self.name = container, name
        streams = [
            each for each in container.streams.video if av.stream.Disposition.attached_pic not in each.disposition
        ]
        if not streams or streams[0].cctx is None:
            raise UsageError(f"{name}: no video stream that can be decoded")
        self.stream = streams[0]
        self.stream.cctx.thread_type = "AUTO"
        self.time_base = to_fraction(self.stream.time_base)
        self.frame_rate = to_fraction(self.stream.average_rate or self.stream.guessed_rate or 25)
        self.frame_count = self.stream.frames or round((container.duration or 0) / av.time_base * self.frame_rate)
        # Phones add tracks in proprietary codecs, such as spatial audio, beside a standard one.
        self.audio_streams = [stream for stream in container.streams.audio if stream.cctx is not None]
        if container.streams.audio and not self.audio_streams:
            raise UsageError(f"{name}: no audio stream that can be decoded; convert the audio to AAC")
        self._reformatter = VideoReformatter()
        self._geometry: tuple[int, int, Image.Transpose | None] | None = None

    def read(self) -> Iterator[Frame | av.Packet]:
        """Yield frames and undecoded audio packets in the file's order, with timestamps relative to its start."""
        start_seconds = Fraction(max(self.container.start_time or 0, 0), av.time_base)
        end_seconds, packet_count, previous = Fraction(0), 0, None
        audio_indices = {stream.index for stream in self.audio_streams}
        for packet in self.container.demux():
            if packet.is_corrupt:
                raise UsageError(f"{self.name}: truncated or corrupt after {float(end_seconds):.1f} s")
            if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
                end_seconds = max(end_seconds, (timestamp + (packet.duration or 0)) * to_fraction(packet.time_base))
            if packet.stream_index == self.stream.index:
                packet_count += bool(packet.size)
                for frame in self.stream.decode(packet):
                    previous = self._convert_frame(frame, round(start_seconds / self.time_base), previous)
                    yield previous
            elif packet.stream_index in audio_indices and packet.size:
                offset = round(start_seconds / to_fraction(packet.time_base))
                packet.pts, packet.dts = (None if x is None else x - offset for x in (packet.pts, packet.dts))
                yield packet
        if previous is None:
            raise UsageError(f"{self.name}: no frame can be decoded")
        seconds = (self.container.duration or 0) / av.time_base
        # Packet durations are unreliable at a variable frame rate, so a complete packet count takes precedence.
        may_be_truncated = self.container.duration_estimation_method == "stream" and packet_count != self.stream.frames
        if may_be_truncated and end_seconds < seconds - MAX_MISSING_SECONDS:
            raise UsageError(f"{self.name}: truncated after {float(end_seconds):.1f} of {seconds:.1f} s")

    def _convert_frame(self, frame: av.VideoFrame, offset: int, previous: Frame | None) -> Frame:
        width, height, transpose = self._geometry = self._geometry or self._get_geometry(frame)
        matrix = None
        if frame.colorspace == _UNSPECIFIED_MATRIX:  # players assume BT.709 above standard definition
            is_high_definition = max(frame.width, frame.height) >= 1280 or min(frame.width, frame.height) > 576
            matrix = Colorspace.ITU709 if is_high_definition else Colorspace.ITU601
        has_alpha = any(component.is_alpha for component in frame.format.components)
        converted = self._reformatter.reformat(
            frame,
            width,
            height,
            "rgba" if has_alpha else "rgb24",
            src_colorspace=matrix,
            src_color_range=frame.color_range,
            interpolation=ACCURATE_CONVERSION,
        )
        image = Image.fromarray(converted.to_ndarray())
        image = convert_color_space(read_image(image) if has_alpha else image, frame.color_primaries, frame.color_trc)
        timestamp = frame.best_effort_timestamp
        pts = 0 if timestamp is None else timestamp - offset
        if previous and pts <= previous.pts:  # an encoder needs increasing timestamps
            pts = previous.pts + previous.duration
        duration = frame.duration or max(1, round(1 / (self.frame_rate * self.time_base)))
        return Frame(image if transpose is None else image.transpose(transpose), pts, duration)

    def _get_geometry(self, frame: av.VideoFrame) -> tuple[int, int, Image.Transpose | None]:
        """Return the frame's width and height in square pixels, and the transposition that makes it upright."""
        width = max(1, round(frame.width * to_fraction(self.stream.sample_aspect_ratio or 1)))
        if width * frame.height > MAX_FRAME_PIXELS:
            raise UsageError(f"{self.name}: {width}×{frame.height} exceeds the limit of {MAX_FRAME_PIXELS:,} pixels")
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return width, frame.height, None
        a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))  # x' = a x + c y, and y' = b x + d y
        return width, frame.height, _TRANSPOSES.get((abs(b) > abs(a), a + c < 0, b + d < 0))


@contextmanager
def open_video(path: StrPath) -> Iterator[VideoReader]:
    """Open a local file. Codec and container errors, including those in the block, raise `UsageError`."""
    name = os.fspath(path)
    if not os.path.isfile(name):
        raise UsageError(f"{name}: no such file")
    try:
        # FFmpeg would interpret a relative name with a colon as a URL.
        with av.open(os.path.abspath(name), "r", container_options={"format_whitelist": _DEMUXERS}) as container:
            yield VideoReader(container, name)
    except av.FFmpegError as error:
        if isinstance(error, OSError) and error.filename != os.path.abspath(name):
            raise
        raise UsageError(f"{name}: truncated, corrupt or not a supported video ({error.strerror})") from None


def to_fraction(value: Any) -> Fraction:
    return Fraction(value.numerator, value.denominator)
