"""Translates videos. Importing this module requires PyAV."""

from collections.abc import Iterator, Sequence
from itertools import batched, groupby
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from allaprima.engine.data.files import StrPath
from allaprima.engine.data.video import Frame, VideoReader, open_video
from allaprima.engine.errors import UsageError
from allaprima.engine.inference.frames import get_batch_size
from allaprima.engine.inference.inputs import ImageInput
from allaprima.engine.inference.outputs import check_output_paths, create_provenance
from allaprima.engine.inference.translator import OutputSize, Translator, check_output_size
from allaprima.engine.inference.upsampling import resize_bicubic, upsample_guided
from allaprima.engine.runtime.workers import open_thread_pool
from allaprima.engine.storage.grids import to_uint8
from allaprima.engine.storage.video import VideoWriter, create_video


def translate_video(
    model: Translator,
    source: StrPath,
    style: Tensor,
    out: StrPath,
    *,
    output_size: OutputSize = "model",
    conditions: Sequence[ImageInput] = (),
) -> None:
    """Write the MP4 file `out`, with each frame of `source` in `style`, which is one row of `model.styles`.

    The timestamps and the audio are kept. `conditions` are still images, which apply to every frame.
    """
    out = Path(out)
    check_output_size(output_size)
    model.check_condition_count(len(conditions))
    if out.suffix.lower() != ".mp4":
        raise UsageError(f"out must end in .mp4, got {out}")
    if len(style) != 1:
        raise UsageError(f"a video takes one style, got {len(style)}")
    provenance = create_provenance(source)
    check_output_paths({out: provenance}, [source, *conditions])

    def read_inputs(frame: Frame) -> list[Tensor]:
        try:
            return model.read([frame.image, *conditions])
        except UsageError as error:
            raise UsageError(f"{source}, frame at {float(frame.pts * reader.time_base):.2f} s: {error}") from None

    with open_video(source) as reader:
        # An MP4's header needs the frame size before the first audio packet, which may precede the first frame.
        first = next(item for item in reader.read() if isinstance(item, Frame))
        model_shape = read_inputs(first)[0].shape[2:]
        shape = first.image.size[::-1] if output_size == "source" else model_shape
        audio_tracks = reader.get_audio_tracks()
        with (
            create_video(out, shape, reader.frame_rate, reader.time_base, audio_tracks, provenance) as writer,
            open_thread_pool() as pool,
            tqdm(total=reader.frame_count or None, unit="frame", desc="translating", leave=False) as progress,
        ):
            for frames in _batch_frames(_forward_audio(reader, writer), model):
                inputs = [torch.cat(column) for column in zip(*pool.map(read_inputs, frames), strict=True)]
                for frame, image in zip(frames, next(model.render(inputs, [style])), strict=True):
                    if output_size == "source":
                        pixels = upsample_guided(image, model.read_guide(frame.image))
                    else:
                        pixels = to_uint8(image)
                    writer.write_frame(_letterbox_frame(pixels, *shape), frame.pts, frame.duration)
                    progress.update()


def _batch_frames(frames: Iterator[Frame], model: Translator) -> Iterator[tuple[Frame, ...]]:
    """Yield batches of consecutive frames of one size."""
    for size, group in groupby(frames, lambda frame: frame.image.size):
        yield from batched(group, get_batch_size(model, *size))


def _letterbox_frame(pixels: Tensor, height: int, width: int) -> Tensor:
    """Scale uint8 (3, H, W) to fit `height` and `width` at its own aspect ratio, and center it on black."""
    if pixels.shape[1:] == (height, width):
        return pixels
    scale = min(height / pixels.shape[1], width / pixels.shape[2])
    inner_height, inner_width = (max(1, round(side * scale)) for side in pixels.shape[1:])
    resized = resize_bicubic(pixels.float(), inner_height, inner_width).round_().clamp_(0, 255).byte()
    top, left = (height - inner_height) // 2, (width - inner_width) // 2
    return F.pad(resized, (left, width - inner_width - left, top, height - inner_height - top))


def _forward_audio(reader: VideoReader, writer: VideoWriter) -> Iterator[Frame]:
    """Yield the frames of `reader`, and pass its audio packets to `writer`."""
    for item in reader.read():
        if isinstance(item, Frame):
            yield item
        else:
            writer.write_audio(item)
