"""Writes a style interpolation as a looping animation."""

from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path

from torch import Tensor

from allaprima.engine.data.files import StrPath
from allaprima.engine.errors import UsageError
from allaprima.engine.inference.inputs import ImageInput
from allaprima.engine.inference.outputs import DEFAULT_QUALITY, SOFTWARE, check_output_paths, save_output
from allaprima.engine.inference.translator import (
    MAX_GRID_PIXELS,
    OutputSize,
    Translator,
    check_output_size,
    interpolate_styles,
)
from allaprima.engine.inference.upsampling import upsample_guided
from allaprima.engine.storage.grids import to_pil_image, to_uint8

SUFFIXES = (".webp", ".gif", ".png", ".mp4")
MAX_FRAME_COUNT = 10_000
MAX_FPS = 50  # browsers slow down a GIF whose frames are shorter than 20 ms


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
    check_output_paths([out], [source, *conditions])
    inputs = model.read([source, *conditions])
    guide = model.read_guide(source) if output_size == "source" else None
    height, width = inputs[0].shape[2:] if guide is None else guide.shape[1:]
    keyframes = styles.split(1)
    images = model.render(inputs, interpolate_styles([*keyframes, keyframes[0]], between)[:-1])
    frames = (to_uint8(image[0]) if guide is None else upsample_guided(image[0], guide) for image in images)

    if out.suffix.lower() == ".mp4":
        from allaprima.engine.storage.video import create_video

        out.parent.mkdir(parents=True, exist_ok=True)
        with create_video(out, (height, width), Fraction(fps), Fraction(1, fps), comment=SOFTWARE) as writer:
            for index, frame in enumerate(frames):
                writer.write_frame(frame, index)
    elif frame_count * height * width > MAX_GRID_PIXELS:  # Pillow's encoders keep every frame in memory
        size = f"{frame_count:,} frames of {width}×{height}"
        raise UsageError(f"{out}: {size} exceed the limit of {MAX_GRID_PIXELS:,} pixels; write MP4 instead")
    else:
        first, *others = map(to_pil_image, frames)
        save_output(first, out, quality, save_all=True, append_images=others, duration=round(1000 / fps), loop=0)
