"""Writes MP4 files with H.264 video and a source's audio. Importing this module requires PyAV."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter
from torch import Tensor

from allaprima.engine.data.color import BT709
from allaprima.engine.data.video import ACCURATE_CONVERSION, AudioTrack
from allaprima.engine.errors import UsageError
from allaprima.engine.storage.audio import create_audio_writer
from allaprima.engine.storage.files import replace_atomically
from allaprima.engine.storage.provenance import Provenance, create_output

ENCODER_OPTIONS = {"crf": "18", "preset": "faster"}


class VideoWriter:
    def __init__(
        self,
        container: av.container.OutputContainer,
        shape: Sequence[int],
        frame_rate: Fraction,
        time_base: Fraction,
        audio_tracks: Sequence[AudioTrack],
    ) -> None:
        self.container, self.time_base = container, time_base
        self.stream = container.add_stream("libx264", frame_rate, ENCODER_OPTIONS)
        codec = self.stream.cctx
        # Most players decode only 4:2:0, which needs even sizes.
        codec.height, codec.width, codec.pix_fmt = shape[0] + shape[0] % 2, shape[1] + shape[1] % 2, "yuv420p"
        codec.colorspace = codec.color_primaries = codec.color_trc = BT709
        codec.color_range = ColorRange.MPEG
        # With B-frames at a variable frame rate, the muxer derives a wrong duration from the decoding timestamps.
        codec.max_b_frames = 0
        codec.time_base = self.stream.time_base = time_base
        self._audio_writers = {track.stream.index: create_audio_writer(container, track) for track in audio_tracks}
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
        self._audio_writers[packet.stream_index].write_packet(packet)

    def flush(self) -> None:
        self._encode_frame(None)
        for writer in self._audio_writers.values():
            writer.flush()

    def _encode_frame(self, frame: av.VideoFrame | None) -> None:
        for packet in self.stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts)
            self.container.mux(packet)


@contextmanager
def create_video(
    path: Path,
    shape: Sequence[int],
    frame_rate: Fraction,
    time_base: Fraction,
    audio_tracks: Sequence[AudioTrack] = (),
    provenance: Provenance | None = None,
) -> Iterator[VideoWriter]:
    """Yield a writer for frames of `shape`, (height, width). The file replaces `path` only if the block succeeds."""
    try:
        with (
            create_output(path, provenance) if provenance else replace_atomically(path) as partial,
            av.open(partial.absolute(), "w", "mp4", container_options={"movflags": "+faststart"}) as container,
        ):
            if provenance:
                container.metadata["comment"] = provenance.format_tag(path)
            writer = VideoWriter(container, shape, frame_rate, time_base, audio_tracks)
            yield writer
            writer.flush()
    except av.FFmpegError as error:
        raise UsageError(f"{path}: failed to encode the output ({error.strerror})") from None
