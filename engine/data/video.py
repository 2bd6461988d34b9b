"""Decodes a video to upright sRGB frames with square pixels. Importing this module requires PyAV."""

import math
import os
import struct
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

import av
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter
from PIL import Image

from allaprima.engine.data.color import convert_color_space
from allaprima.engine.data.files import StrPath
from allaprima.engine.data.images import read_image
from allaprima.engine.data.timeline import MAX_GAP_SECONDS, StreamTiming, compute_offsets
from allaprima.engine.errors import UsageError

MAX_FRAME_PIXELS = 8192 * 4352  # H.264's highest level
MAX_MISSING_SECONDS = 1  # a file whose packets end earlier than its header states by more than this is truncated
MAX_TIMESTAMP_REPEATS = 4  # after more frames with one timestamp, the frame rate determines their timing
MIN_TICKS_PER_SECOND = 10_000  # frames with equal timestamps are separated by one tick
ACCURATE_CONVERSION = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
# FFmpeg selects a demuxer by a file's contents. This list excludes playlists, which would open other files and URLs.
_DEMUXERS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,asf,flv,ogg"
_MPEG_STREAM_DEMUXERS = ("mpegts", "mpeg")  # their files can be cut and concatenated at any packet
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
    """An image with its presentation timestamp and duration, in units of the reader's `time_base`."""

    image: Image.Image
    pts: int
    duration: int


class AudioTrack(NamedTuple):
    stream: av.AudioStream
    is_continuous: bool  # its packets have no gaps, overlaps, corruption or change of format
    decode_packet: Callable[[av.Packet], list[av.AudioFrame]]


class VideoReader:
    """One video stream and the audio streams of a file. Errors in reading and decoding it raise `UsageError`."""

    def __init__(self, container: av.container.InputContainer, name: str) -> None:
        self.container, self.name = container, name
        streams = [
            stream for stream in container.streams.video if av.stream.Disposition.attached_pic not in stream.disposition
        ]
        if not streams or streams[0].cctx is None:
            raise UsageError(f"{name}: no video stream that can be decoded")
        self.stream = streams[0]
        tick_rate = self.stream.time_base.denominator
        self.time_base = Fraction(1, tick_rate * math.ceil(MIN_TICKS_PER_SECOND / tick_rate))
        self.frame_rate = to_fraction(self.stream.average_rate or self.stream.guessed_rate or 25)
        self.frame_count = self.stream.frames or round((container.duration or 0) / av.time_base * self.frame_rate)
        # Phones add tracks in proprietary codecs, such as spatial audio, beside a standard one.
        self._audio_streams = [stream for stream in container.streams.audio if stream.cctx is not None]
        if container.streams.audio and not self._audio_streams:
            raise UsageError(f"{name}: no audio stream that can be decoded; convert the audio to AAC")
        self._is_mpeg_stream = container.format.name in _MPEG_STREAM_DEMUXERS
        self._reformatter = VideoReformatter()

    def get_audio_tracks(self) -> list[AudioTrack]:
        return [
            AudioTrack(stream, timing.is_continuous, self._decode_packet)
            for stream in self._audio_streams
            if (timing := self._timings[stream.index]).packet_count
        ]

    def read(self) -> Iterator[Frame | av.Packet]:
        """Yield frames and undecoded audio packets in the file's order, with the timestamps of playback from 0.

        Frames have strictly increasing timestamps, and may differ in size. Each call starts at the beginning.
        """
        audio_indices = {track.stream.index for track in self.get_audio_tracks()}
        clock = _FrameClock(max(1, round(1 / (self.frame_rate * self.time_base))))
        tick_count = int(to_fraction(self.stream.time_base) / self.time_base)
        geometry = _FrameGeometry(self.stream)
        with _open_container(self.name) as container, _report_input_errors(self.name):
            stream = next(stream for stream in container.streams.video if stream.index == self.stream.index)
            stream.cctx.thread_type = "AUTO"
            for packet in self._shift_timestamps(_demux_packets(container)):
                if packet.stream_index in audio_indices:
                    yield packet
                elif packet.stream_index == stream.index:
                    for frame in self._decode_packet(packet):
                        geometry.update(frame, stream.cctx)
                        timestamp = frame.best_effort_timestamp
                        timing = clock.advance(timestamp and timestamp * tick_count, frame.duration * tick_count)
                        yield Frame(self._convert_frame(frame, geometry), *timing)
        if clock.pts is None:
            raise UsageError(f"{self.name}: no frame can be decoded")

    @cached_property
    def _timings(self) -> dict[int, StreamTiming]:
        """The timing by stream index, from a pass that decodes no video. A truncated file raises `UsageError`."""
        timings = {x.index: StreamTiming(self._is_mpeg_stream) for x in [self.stream, *self._audio_streams]}
        end_seconds = Fraction(0)
        with _open_container(self.name) as container, _report_input_errors(self.name):
            for packet in _demux_packets(container):
                if packet.is_corrupt and not self._is_mpeg_stream:
                    raise UsageError(f"{self.name}: truncated or corrupt after {float(end_seconds):.1f} s")
                if not packet.size:
                    continue
                time_base = to_fraction(packet.time_base)
                pts, dts = (None if x is None else x * time_base for x in (packet.pts, packet.dts))
                pts, duration = dts if pts is None else pts, (packet.duration or 0) * time_base
                if not duration and packet.stream_index == self.stream.index:
                    duration = 1 / self.frame_rate
                end_seconds = max(end_seconds, (pts or 0) + duration)
                if timing := timings.get(packet.stream_index):
                    # An edit list discards packets, whose timestamps overlap those of the packets that are shown.
                    timing.add_packet(None if packet.is_discard else pts, dts, duration, packet.is_keyframe)
                    if self._is_mpeg_stream and timing.is_continuous and packet.stream_index != self.stream.index:
                        timing.is_continuous = self._matches_audio_header(packet)
        seconds = (self.container.duration or 0) / av.time_base
        # Packet durations are unreliable at a variable frame rate, so a complete packet count takes precedence.
        is_complete = timings[self.stream.index].packet_count == self.stream.frames
        may_be_truncated = self.container.duration_estimation_method == "stream" and not is_complete
        if may_be_truncated and end_seconds < seconds - MAX_MISSING_SECONDS:
            raise UsageError(f"{self.name}: truncated after {float(end_seconds):.1f} of {seconds:.1f} s")
        return timings

    def _matches_audio_header(self, packet: av.Packet) -> bool:
        """Return whether `packet` decodes, with the sample rate and the channel count of its stream's header."""
        codec = next(stream.cctx for stream in self._audio_streams if stream.index == packet.stream_index)
        formats = {(frame.sample_rate, frame.layout.nb_channels) for frame in self._decode_packet(packet)}
        return formats == {(codec.sample_rate, codec.channels)}

    def _shift_timestamps(self, packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
        origin = Fraction(self.container.start_time or 0, av.time_base)
        # Negative timestamps precede a wraparound in an MPEG stream. In other containers, they are not shown.
        offsets = compute_offsets(self._timings, origin if self._is_mpeg_stream else max(origin, Fraction(0)))
        packet_counts: Counter[int] = Counter()
        current_offsets: Counter[int] = Counter()  # in units of each stream's time base
        for packet in packets:
            index = packet.stream_index
            if packet.size:
                if (seconds := offsets.get((index, packet_counts[index]))) is not None:
                    current_offsets[index] = round(seconds / to_fraction(packet.time_base))
                packet_counts[index] += 1
            packet.pts, packet.dts = (x if x is None else x + current_offsets[index] for x in (packet.pts, packet.dts))
            yield packet

    def _decode_packet(self, packet: av.Packet) -> list[Any]:
        with _report_input_errors(self.name):
            try:
                return packet.decode()
            except av.FFmpegError:
                if not self._is_mpeg_stream:
                    raise
                return []  # players skip the incomplete packets around a cut

    def _convert_frame(self, frame: av.VideoFrame, geometry: "_FrameGeometry") -> Image.Image:
        width, height = max(1, round(frame.width * geometry.sample_aspect_ratio)), frame.height
        if width * height > MAX_FRAME_PIXELS:
            raise UsageError(f"{self.name}: {width}×{height} exceeds the limit of {MAX_FRAME_PIXELS:,} pixels")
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
        return image if geometry.transpose is None else image.transpose(geometry.transpose)


class _FrameGeometry:
    """The pixel shape of the current frame, and the transposition that makes it upright."""

    def __init__(self, stream: av.VideoStream) -> None:
        self.sample_aspect_ratio = to_fraction(stream.sample_aspect_ratio or 1)
        self.transpose: Image.Transpose | None = None
        # A ratio that the container overrides applies to the whole stream.
        self._uses_codec_ratio = self.sample_aspect_ratio == to_fraction(stream.cctx.sample_aspect_ratio or 1)

    def update(self, frame: av.VideoFrame, codec: av.VideoCodecContext) -> None:
        if frame.key_frame and self._uses_codec_ratio:
            self.sample_aspect_ratio = to_fraction(codec.sample_aspect_ratio or 1)
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
            a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))  # x' = a x + c y, and y' = b x + d y
            self.transpose = _TRANSPOSES.get((abs(b) > abs(a), a + c < 0, b + d < 0))


class _FrameClock:
    """Makes timestamps strictly increasing, as an encoder requires, without delaying the frames that follow."""

    def __init__(self, default_duration: int) -> None:
        self.pts: int | None = None
        self._default_duration, self._end, self._repeat_count = default_duration, 0, 0
        self._previous_timestamp: int | None = None

    def advance(self, timestamp: int | None, duration: int) -> tuple[int, int]:
        """Return the next frame's timestamp and duration. The arguments are None and 0 if the file lacks them."""
        duration = duration or self._default_duration
        self._repeat_count = self._repeat_count + 1 if timestamp == self._previous_timestamp else 0
        self._previous_timestamp = timestamp
        if timestamp is None:
            timestamp = self._end
        elif self._repeat_count > MAX_TIMESTAMP_REPEATS:
            timestamp += self._repeat_count * duration
        self.pts = timestamp if self.pts is None else max(timestamp, self.pts + 1)
        self._end = self.pts + duration
        return self.pts, duration


@contextmanager
def open_video(path: StrPath) -> Iterator[VideoReader]:
    """Open a local file. Errors of the block's own code propagate unchanged."""
    name = os.fspath(path)
    if not os.path.isfile(name):
        raise UsageError(f"{name}: no such file")
    with _open_container(name) as container:
        yield VideoReader(container, name)


def _open_container(name: str) -> av.container.InputContainer:
    path = os.path.abspath(name)  # FFmpeg would interpret a relative name with a colon as a URL
    with _report_input_errors(name):
        container = av.open(path, "r", container_options={"format_whitelist": _DEMUXERS})
        if container.format.name != "mpegts":
            return container
        container.close()
        # Concatenated recordings may differ in their packet identifiers, which would make them separate streams.
        return av.open(path, "r", "mpegts", container_options={"merge_pmt_versions": "1"})


def _demux_packets(container: av.container.InputContainer) -> Iterator[av.Packet]:
    for packet in container.demux():
        # FFmpeg infers a PTS that MPEG-PS omits from the next packet, which may follow a clock reset.
        if container.format.name == "mpeg" and packet.pts is not None and packet.dts is not None:
            delay_seconds = (packet.pts - packet.dts) * to_fraction(packet.time_base)
            if not 0 <= delay_seconds <= MAX_GAP_SECONDS:
                packet.pts = packet.dts + (packet.duration or 0)
        yield packet


@contextmanager
def _report_input_errors(name: str) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise UsageError(f"{name}: truncated, corrupt or not a supported video ({error.strerror})") from None


def to_fraction(value: Any) -> Fraction:
    return Fraction(value.numerator, value.denominator)
