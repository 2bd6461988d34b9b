"""Copies or transcodes an audio track into an MP4 file. Importing this module requires PyAV."""

from fractions import Fraction

import av
import numpy as np

from allaprima.engine.data.timeline import MAX_JITTER_SECONDS
from allaprima.engine.data.video import AudioTrack, to_fraction

COPIED_CODECS = {"aac", "mp3", "ac3", "eac3", "alac", "opus", "flac"}
MIN_MP3_SAMPLE_RATE = 16_000  # MP4 has no object type for the lower rates of MPEG 2.5
SAMPLE_RATE = 48_000  # of transcoded audio


class AudioCopier:
    def __init__(self, container: av.container.OutputContainer, track: AudioTrack) -> None:
        self.container, self.stream = container, container.add_stream_from_template(track.stream)

    def write_packet(self, packet: av.Packet) -> None:
        if packet.size:
            packet.stream = self.stream
            self.container.mux(packet)

    def flush(self) -> None:
        """Packets are not buffered."""


class AudioTranscoder:
    """Encodes AAC. Gaps become silence and overlaps are dropped, because players ignore timestamps within a track."""

    def __init__(self, container: av.container.OutputContainer, track: AudioTrack) -> None:
        self.container, self._decode_packet = container, track.decode_packet
        channel_count = track.stream.cctx.channels or 2  # unknown for a track that starts late in an MPEG stream
        self.stream = container.add_stream("aac", SAMPLE_RATE, layout=f"{channel_count}c")
        self._time_base = to_fraction(track.stream.time_base)
        self._resampler = self._create_resampler()
        self._input_format: tuple[str, str, int] | None = None
        self._sample_index = 0  # of the next sample that is encoded

    def write_packet(self, packet: av.Packet) -> None:
        for frame in self._decode_packet(packet):
            start = self._sample_index if frame.pts is None else round(frame.pts * self._time_base * SAMPLE_RATE)
            if self._input_format is None:
                self._sample_index = start
            if (input_format := (frame.format.name, frame.layout.name, frame.sample_rate)) != self._input_format:
                self._encode_frames(self._resampler.resample(None))
                self._resampler, self._input_format = self._create_resampler(), input_format
            gap_seconds = Fraction(start - self._sample_index, SAMPLE_RATE)
            if gap_seconds > MAX_JITTER_SECONDS:
                self._encode_silence(start)
            if gap_seconds >= -MAX_JITTER_SECONDS:
                frame.pts = None
                self._encode_frames(self._resampler.resample(frame))

    def flush(self) -> None:
        self._encode_frames(self._resampler.resample(None))
        self.container.mux(self.stream.encode(None))

    def _create_resampler(self) -> av.AudioResampler:
        return av.AudioResampler("fltp", self.stream.cctx.layout, SAMPLE_RATE)

    def _encode_silence(self, end_index: int) -> None:
        layout = self.stream.cctx.layout
        while (sample_count := min(end_index - self._sample_index, SAMPLE_RATE)) > 0:
            frame = av.AudioFrame.from_ndarray(np.zeros((layout.nb_channels, sample_count), np.float32), "fltp", layout)
            frame.sample_rate = SAMPLE_RATE
            self._encode_frames([frame])

    def _encode_frames(self, frames: list[av.AudioFrame]) -> None:
        for frame in frames:
            frame.pts, frame.time_base = self._sample_index, Fraction(1, SAMPLE_RATE)
            self._sample_index += frame.samples
            self.container.mux(self.stream.encode(frame))


def create_audio_writer(container: av.container.OutputContainer, track: AudioTrack) -> AudioCopier | AudioTranscoder:
    """Add a stream for `track` to `container`. It is copied if MP4 can hold its packets as they are."""
    codec = track.stream.cctx.codec.canonical_name
    is_supported = codec in COPIED_CODECS and (codec != "mp3" or track.stream.cctx.sample_rate >= MIN_MP3_SAMPLE_RATE)
    writer = (AudioCopier if is_supported and track.is_continuous else AudioTranscoder)(container, track)
    writer.stream.disposition = track.stream.disposition
    writer.stream.metadata["language"] = track.stream.language or "und"
    return writer
