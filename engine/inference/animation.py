"""Writes animations: a style interpolation of a still image, or the translation of an animated image."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from allaprima.engine.data.files import StrPath
from allaprima.engine.errors import UsageError
from allaprima.engine.inference import outputs
from allaprima.engine.inference.frames import (
    apply_alpha,
    check_still_image,
    get_batch_size,
    read_alpha,
    read_frames,
    read_header,
)
from allaprima.engine.inference.inputs import ImageInput
from allaprima.engine.inference.outputs import DEFAULT_QUALITY
from allaprima.engine.inference.translator import (
    MAX_GRID_PIXELS,
    OutputSize,
    Translator,
    check_output_size,
    interpolate_styles,
)
from allaprima.engine.inference.upsampling import upsample_guided
from allaprima.engine.storage.grids import to_pil_image

SUFFIXES = (".webp", ".gif", ".png", ".mp4")
MAX_FRAME_COUNT = 10_000
MAX_FPS = 1000 // outputs.MIN_GIF_MILLISECONDS


def check_animation(style_count: int, between: int, fps: int) -> None:
    if style_count < 2:
        raise UsageError(f"an animation needs two or more references or sampled styles, got {style_count}")
    if between < 0:
        raise UsageError(f"between must be at least 0, got {between}")
    if (frame_count := style_count * (between + 1)) > MAX_FRAME_COUNT:
        raise UsageError(f"an animation of {frame_count:,} frames exceeds the limit of {MAX_FRAME_COUNT:,}")
    if not 1 <= fps <= MAX_FPS:
        raise UsageError(f"fps must be from 1 to {MAX_FPS}, got {fps}")


def write_animation(
    model: Translator,
    source: ImageInput,
    styles: Tensor,
    out: StrPath,
    *,
    between: int = 24,
    fps: int = 25,
    quality: int = DEFAULT_QUALITY,
    output_size: OutputSize = "model",
    conditions: Sequence[ImageInput] = (),
) -> None:
    """Write `source` in each row of `styles` and back to the first, with `between` interpolated frames between two.

    The suffix of `out` selects the format: .webp, .gif, .png, or .mp4, which requires PyAV.
    """
    out, frame_count = Path(out), len(styles) * (between + 1)
    check_output_size(output_size)
    model.check_condition_count(len(conditions))
    if out.suffix.lower() not in SUFFIXES:
        raise UsageError(f"an animation's name must end in one of {', '.join(SUFFIXES)}, got {out}")
    check_animation(len(styles), between, fps)
    check_still_image(source)
    provenance = outputs.create_provenance(source)
    outputs.check_output_paths({out: provenance}, [source, *conditions])
    inputs, alpha = model.read([source, *conditions]), read_alpha(model, source)
    guide = model.read_guide(source) if output_size == "source" else None
    height, width = inputs[0].shape[2:] if guide is None else guide.shape[1:]
    _check_animation_size(out, frame_count, width, height)
    keyframes = styles.split(1)
    images = model.render(inputs, interpolate_styles([*keyframes, keyframes[0]], between)[:-1])
    frames = (_convert_frame(image[0], guide, alpha) for image in images)

    if out.suffix.lower() == ".mp4":
        from allaprima.engine.storage.video import create_video

        with create_video(out, (height, width), Fraction(fps), Fraction(1, fps), provenance=provenance) as writer:
            for index, frame in enumerate(frames):
                pixels = torch.from_numpy(np.array(outputs.adapt_alpha(frame, ".mp4")))
                writer.write_frame(pixels.permute(2, 0, 1), index)
    else:
        outputs.save_animation(list(frames), [1000 / fps] * frame_count, 0, out, provenance, quality)


def translate_animation(
    model: Translator, row: Sequence[Path], style: Tensor, out: Path, output_size: OutputSize, quality: int
) -> None:
    """Write every frame of an animated image in `style`, with its timing. `row` is the image and its conditions."""
    source, *conditions = row
    header = read_header(source)
    frame_count = len(header.frame_indices)
    if out.suffix == ".jpg":
        raise UsageError(f"{source}: has {frame_count:,} frames, but JPEG holds one; use --format png, webp or gif")

    def read_inputs(frame: Image.Image) -> list[Tensor]:
        try:
            return model.read([frame, *conditions])
        except UsageError as error:
            raise UsageError(f"{source}: {error}") from None

    frames: list[Image.Image] = []
    milliseconds: list[float] = []
    for batch in batched(read_frames(source, header.frame_indices), get_batch_size(model, *header.size)):
        inputs = [torch.cat(column) for column in zip(*(read_inputs(frame) for frame, _ in batch), strict=True)]
        width, height = header.size if output_size == "source" else inputs[0].shape[2:][::-1]
        _check_animation_size(out, frame_count, width, height)
        for (frame, duration), image in zip(batch, next(model.render(inputs, [style])), strict=True):
            guide = model.read_guide(frame) if output_size == "source" else None
            frames.append(_convert_frame(image, guide, read_alpha(model, frame)))
            milliseconds.append(duration)
    outputs.save_animation(frames, milliseconds, header.play_count, out, outputs.create_provenance(source), quality)


def _convert_frame(image: Tensor, guide: Tensor | None, alpha: Image.Image | None) -> Image.Image:
    return apply_alpha(to_pil_image(image if guide is None else upsample_guided(image, guide)), alpha)


def _check_animation_size(out: Path, frame_count: int, width: int, height: int) -> None:
    outputs.check_format_limit(out, width, height)
    # Pillow's encoders keep every frame in memory.
    if out.suffix.lower() != ".mp4" and frame_count * height * width > MAX_GRID_PIXELS:
        size = f"{frame_count:,} frames of {width}×{height}"
        raise UsageError(f"{out}: {size} exceed the limit of {MAX_GRID_PIXELS:,} pixels; only MP4 has no such limit")
