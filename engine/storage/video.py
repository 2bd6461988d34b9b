"""Writes MP4 files with H.264 video and a source's audio. Importing this module requires PyAV."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from torch import Tensor

from allaprima.engine.data.color import BT709
from allaprima.engine.data.video import ACCURATE_CONVERSION
from allaprima.engine.storage.files import replace_atomically

ENCODER_OPTIONS = {"crf": "18", "preset": "faster"}
COPIED_AUDIO_CODECS = {"aac", "mp3", "ac3", "eac3", "alac", "opus", "flac"}  # the others are encoded as AAC


class VideoWriter:
    def __init__(
        self,
        container: av.container.OutputContainer,
        shape: Sequence[int],
        frame_rate: Fraction,
        time_base: Fraction,
        audio_streams: Sequence[av.AudioStream],
    ) -> None:
        self.container, self.time_base = container, time_base
        self.stream = container.add_stream("libx264", frame_rate, ENCODER_OPTIONS)
        codec = self.stream.cctx
        # Most players decode only 4:2:0, which needs even sizes.
        codec.height, codec.width, codec.pix_fmt = shape[0] + shape[0] % 2, shape[1] + shape[1] % 2, "yuv420p"
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        codec.color_range = ColorRange.MPEG
        codec.time_base = self.stream.time_base = time_base
        self._audio_streams = {stream.index: self._add_audio_stream(stream) for stream in audio_streams}
        self._reformatter = VideoReformatter()
        self._durations: dict[int | None, int] = {}  # by timestamp, of the frames that the encoder holds

    def write_frame(self, pixels: Tensor, pts: int, duration: int = 1) -> None:
        """Encode uint8 (3, H, W). An odd height or width is extended by repeating the last row or column."""
        array = pixels.permute(1, 2, 0).contiguous().cpu().numpy()
        array = np.pad(array, ((0, array.shape[0] % 2), (0, array.shape[1] % 2), (0, 0)), "edge")
        frame = self._reformatter.reformat(
            av.VideoFrame.from_numpy_buffer(array, "rgb24"),
            format="yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
            interpolation=ACCURATE_CONVERSION,
        )
        frame.pts, frame.time_base, self._durations[pts] = pts, self.time_base, duration
        self._encode_frame(frame)

    def write_audio(self, packet: av.Packet) -> None:
        """Copy or transcode a packet of one of the source's audio streams."""
        stream, is_copied = self._audio_streams[packet.stream_index]
        if is_copied:
            packet.stream = stream
            self.container.mux(packet)
        else:
            for frame in packet.decode():
                self.container.mux(stream.encode(frame))

    def flush(self) -> None:
        self._encode_frame(None)
        for stream, is_copied in self._audio_streams.values():
            if not is_copied:
                self.container.mux(stream.encode(None))

    def _encode_frame(self, frame: av.VideoFrame | None) -> None:
        for packet in self.stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts)
            self.container.mux(packet)

    def _add_audio_stream(self, source: av.AudioStream) -> tuple[Any, bool]:
        """Return the output stream for `source`, and whether it takes the packets without transcoding."""
        if is_copied := source.cctx.codec.canonical_name in COPIED_AUDIO_CODECS:
            stream = self.container.add_stream_from_template(source)
        else:
            stream = self.container.add_stream("aac", 48_000, layout=f"{source.cctx.channels}c")
        stream.disposition = source.disposition
        stream.metadata["language"] = source.language or "und"
        return stream, is_copied


@contextmanager
def create_video(
    path: Path,
    shape: Sequence[int],
    frame_rate: Fraction,
    time_base: Fraction,
    audio_streams: Sequence[av.AudioStream] = (),
    comment: str = "",
) -> Iterator[VideoWriter]:
    """Yield a writer for frames of `shape`, (height, width). The file replaces `path` only if the block succeeds."""
    with (
        replace_atomically(path) as partial,
        av.open(partial.absolute(), "w", "mp4", container_options={"movflags": "+faststart"}) as container,
    ):
        container.metadata["comment"] = comment
        writer = VideoWriter(container, shape, frame_rate, time_base, audio_streams)
        yield writer
        writer.flush()
