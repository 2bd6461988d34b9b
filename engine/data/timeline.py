"""Maps the timestamps of a video file's packets, which may restart or jump, to one playback timeline."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

MAX_JITTER_SECONDS = Fraction(1, 10)  # a smaller timestamp error is neither a restart nor a gap
MAX_GAP_SECONDS = 10  # as in FFmpeg, a longer gap in an MPEG stream is a clock reset


@dataclass
class Segment:
    """Consecutive packets of one stream without a discontinuity. Times are in seconds."""

    packet_index: int  # of the first packet, within its stream
    start: Fraction
    end: Fraction


class StreamTiming:
    """Splits a stream into segments.

    `is_mpeg_stream` means MPEG-TS or MPEG-PS, which store decoding timestamps, and whose clock may also jump forward.
    """

    def __init__(self, is_mpeg_stream: bool) -> None:
        self.is_mpeg_stream = is_mpeg_stream
        self.segments: list[Segment] = []
        self.packet_count = 0
        self.is_continuous = True  # each packet starts where its predecessor ends; meaningful without B-frames
        self._latest_time = Fraction(0)

    def add_packet(self, pts: Fraction | None, dts: Fraction | None, duration: Fraction, is_keyframe: bool) -> None:
        packet_index, self.packet_count = self.packet_count, self.packet_count + 1
        if pts is None:
            return
        time = dts if self.is_mpeg_stream and dts is not None else pts
        if self.segments:
            self.is_continuous &= self._latest_time < time <= self.segments[-1].end + MAX_JITTER_SECONDS
        if not self.segments or self._is_discontinuity(time, is_keyframe):
            self.segments.append(Segment(packet_index, pts, pts))
            self._latest_time = time
        segment, self._latest_time = self.segments[-1], max(self._latest_time, time)
        segment.start, segment.end = min(segment.start, pts), max(segment.end, pts + duration)

    def _is_discontinuity(self, time: Fraction, is_keyframe: bool) -> bool:
        is_earlier = time < self._latest_time - MAX_JITTER_SECONDS
        if self.is_mpeg_stream:
            return is_earlier or time > self.segments[-1].end + MAX_GAP_SECONDS
        return is_earlier and is_keyframe  # a B-frame is presented before the packet that precedes it


def compute_offsets(timings: Mapping[int, StreamTiming], origin: Fraction) -> dict[tuple[int, int], Fraction]:
    """Return the seconds to add to timestamps from each (stream index, packet index) on, so that `origin` becomes 0.

    Streams with equal segment counts share their offsets, which keeps concatenated recordings synchronized.
    """
    groups: dict[int, dict[int, list[Segment]]] = {}
    for stream_index, timing in timings.items():
        segments = _merge_pauses(timing.segments, timings.values())
        groups.setdefault(len(segments), {})[stream_index] = segments
    offsets = {(stream_index, 0): -origin for stream_index in timings}
    for group in groups.values():
        offset = -origin
        for previous, current in pairwise(zip(*group.values(), strict=True)):
            offset += max(segment.end for segment in previous) - min(segment.start for segment in current)
            offsets |= {(index, segment.packet_index): offset for index, segment in zip(group, current, strict=True)}
    return offsets


def _merge_pauses(segments: list[Segment], timings: Iterable[StreamTiming]) -> list[Segment]:
    """Merge the segments around each gap during which a stream with fewer segments continues to play."""
    reference = min((timing.segments for timing in timings if timing.segments), key=len, default=[])
    merged = segments[:1]
    for segment in segments[1:]:
        previous, gap_center = merged[-1], (merged[-1].end + segment.start) / 2
        playing = reference[min(len(merged), len(reference)) - 1]
        if previous.end < segment.start and playing.start < gap_center < playing.end:
            merged[-1] = Segment(previous.packet_index, previous.start, segment.end)
        else:
            merged.append(segment)
    return merged
