"""Translates videos. Importing this module requires PyAV."""

from collections.abc import Iterator, Sequence
from itertools import batched, chain
from pathlib import Path

from torch import Tensor
from tqdm import tqdm

from allaprima.engine.data.files import StrPath
from allaprima.engine.data.video import Frame, VideoReader, open_video
from allaprima.engine.errors import UsageError
from allaprima.engine.inference.inputs import ImageInput
from allaprima.engine.inference.outputs import SOFTWARE, check_output_paths
from allaprima.engine.inference.translator import OutputSize, Translator, check_output_size, group_by_shape
from allaprima.engine.inference.upsampling import upsample_guided
from allaprima.engine.runtime.workers import open_thread_pool
from allaprima.engine.storage.grids import to_uint8
from allaprima.engine.storage.video import VideoWriter, create_video

MAX_BATCH_PIXELS = 2**25  # of the decoded frames in one batch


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
    check_output_paths([out], [source, *conditions])

    def read_inputs(frame: Frame) -> list[Tensor]:
        try:
            return model.read([frame.image, *conditions])
        except UsageError as error:
            raise UsageError(f"{source}, frame at {float(frame.pts * reader.time_base):.2f} s: {error}") from None

    # An MP4's header needs the frame size before the first audio packet, which may precede the first frame.
    with open_video(source) as reader:
        first = next(item for item in reader.read() if isinstance(item, Frame))
    model_shape = read_inputs(first)[0].shape[2:]
    shape = first.image.size[::-1] if output_size == "source" else model_shape
    batch_size = min(model.batch, max(1, MAX_BATCH_PIXELS // (first.image.width * first.image.height)))
    out.parent.mkdir(parents=True, exist_ok=True)
    with (
        open_video(source) as reader,
        create_video(out, shape, reader.frame_rate, reader.time_base, reader.audio_streams, SOFTWARE) as writer,
        open_thread_pool() as pool,
        tqdm(total=reader.frame_count or None, unit="frame", desc="translating", leave=False) as progress,
    ):
        for frames in batched(_forward_audio(reader, writer), batch_size):
            groups = group_by_shape(dict(enumerate(pool.map(read_inputs, frames))))
            images = chain.from_iterable(next(model.render(inputs, [style])) for _, inputs in groups)
            for frame, image in zip(frames, images, strict=True):
                if output_size == "source":
                    pixels = upsample_guided(image, model.read_guide(frame.image))
                else:
                    pixels = to_uint8(image)
                writer.write_frame(pixels, frame.pts, frame.duration)
                progress.update()


def _forward_audio(reader: VideoReader, writer: VideoWriter) -> Iterator[Frame]:
    """Yield the frames of `reader`, and pass its audio packets to `writer`."""
    for item in reader.read():
        if isinstance(item, Frame):
            yield item
        else:
            writer.write_audio(item)
