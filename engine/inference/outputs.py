"""Names and writes output files, and protects all other files from being overwritten."""

import hashlib
import io
import os
import struct
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image
from torch import Tensor

from allaprima.engine.data.files import normalize_name, raise_if_errors
from allaprima.engine.data.images import read_image
from allaprima.engine.data.index import compute_file_digest
from allaprima.engine.errors import UsageError
from allaprima.engine.inference.inputs import ImageInput
from allaprima.engine.runtime.workers import open_thread_pool
from allaprima.engine.storage.provenance import (
    Provenance,
    compute_digest,
    create_output,
    write_png_output,
)

DEFAULT_QUALITY = 95
MAX_STEM_BYTES = 243  # file systems allow 255, and a duplicate's number and an extension follow
MAX_SIDES = {".jpg": 65_500, ".webp": 16_383, ".gif": 65_535, ".mp4": 16_384}
MIN_GIF_MILLISECONDS = 20  # browsers slow down shorter frames


def get_output_paths(
    sources: Sequence[Path], labels: Sequence[str], out: Path, suffix: str, root: str | None = None
) -> list[list[Path]]:
    """Return a distinct path for each source and label. With `root`, the sources' directories below it are kept."""
    directories = [Path(os.path.abspath(path)).parent.relative_to(root) if root else Path() for path in sources]
    indices_by_directory = defaultdict(list)
    for index, directory in enumerate(directories):
        indices_by_directory[_casefold(str(directory))].append(index)
    paths: list[list[Path]] = [[] for _ in sources]
    for indices in indices_by_directory.values():
        stems = get_unique_stems([sources[index] for index in indices])
        names = iter(_deduplicate_names(f"{stem}__{label}" if label else stem for stem in stems for label in labels))
        for index in indices:
            paths[index] = [out / directories[index] / f"{next(names)}{suffix}" for _ in labels]
    return paths


def get_unique_stems(paths: Sequence[Path]) -> list[str]:
    """Return each stem or, if stems collide, the path below the common directory: `a/1.jpg` becomes `a-1-jpg`."""
    counts = Counter(_casefold(path.stem) for path in paths)
    absolute = [Path(os.path.abspath(path)) for path in paths]
    root = os.path.commonpath([path.parent for path in absolute])
    return _deduplicate_names(
        path.stem
        if counts[_casefold(path.stem)] == 1
        else "-".join([*path.parent.relative_to(root).parts, path.stem, path.suffix[1:]])
        for path in absolute
    )


def _deduplicate_names(names: Iterable[str]) -> list[str]:
    """Append a number to each name that repeats an earlier one, ignoring case as some file systems do."""
    used_names: dict[str, str] = {}
    for name in map(_truncate_stem, names):
        candidate, number = name, 1
        while _casefold(candidate) in used_names:
            number += 1
            candidate = f"{name}-{number}"
        used_names[_casefold(candidate)] = candidate
    return list(used_names.values())


def _truncate_stem(stem: str) -> str:
    """Replace the middle of a stem above `MAX_STEM_BYTES` with a digest, which keeps distinct stems distinct."""
    encoded = os.fsencode(stem)
    if len(encoded) <= MAX_STEM_BYTES:
        return stem
    head, tail = (part.decode(errors="ignore") for part in (encoded[:110], encoded[-110:]))
    return f"{head}~{hashlib.sha256(encoded).hexdigest()[:8]}~{tail}"


def _casefold(name: str) -> str:
    return normalize_name(name).casefold()


def create_provenance(source: ImageInput) -> Provenance:
    if isinstance(source, Tensor):
        return Provenance("translate", [], lambda: compute_digest(source.detach().float().cpu().numpy().tobytes()))
    if isinstance(source, Image.Image):
        return Provenance("translate", [], lambda: compute_digest(source.tobytes()))
    return Provenance("translate", [source], partial(compute_file_digest, source))


def check_output_paths(targets: Mapping[Path, Provenance], inputs: Iterable[object]) -> None:
    """Raise `UsageError` if a target is a path in `inputs`, or any other file than an unedited output of its source."""
    if existing := [target for target in targets if os.path.lexists(target)]:
        input_paths = {os.path.realpath(path) for path in inputs if isinstance(path, str | os.PathLike)}
        overwritten_inputs = [str(target) for target in existing if os.path.realpath(target) in input_paths]
        raise_if_errors("choose another --out; results would overwrite inputs", overwritten_inputs)
        with open_thread_pool() as pool:
            conflicts = list(filter(None, pool.map(lambda target: targets[target].find_conflict(target), existing)))
        raise_if_errors("choose another --out, or move these files; results would overwrite them", conflicts)


def check_format_limit(path: Path, width: int, height: int) -> None:
    if (limit := MAX_SIDES.get(path.suffix.lower())) and max(width, height) > limit:
        raise UsageError(f"{path}: {width}×{height} exceeds the format's limit of {limit:,} pixels a side")


def save_output(
    image: Image.Image, path: Path, provenance: Provenance, quality: int = DEFAULT_QUALITY, **options: Any
) -> None:
    """Write `image` in the format of `path`'s suffix, creating its directory. `options` are those of `Image.save`."""
    check_format_limit(path, *image.size)
    suffix, tag, exif = path.suffix.lower(), provenance.format_tag(path), Image.Exif()
    if suffix == ".png":
        image.save(buffer := io.BytesIO(), "PNG", compress_level=1, **options)
        write_png_output(path, buffer.getvalue(), provenance)
        return
    exif[ExifTags.Base.Software] = tag
    format_options: dict[str, dict[str, Any]] = {
        ".jpg": {"format": "JPEG", "quality": quality, "subsampling": "4:4:4", "exif": exif},
        ".webp": {"format": "WEBP", "quality": quality, "method": 2, "exif": exif},
        ".gif": {"format": "GIF", "comment": tag},
    }
    with create_output(path, provenance) as partial_path:
        adapt_alpha(image, suffix).save(partial_path, **format_options[suffix], **options)


def save_animation(
    frames: Sequence[Image.Image],
    milliseconds: Sequence[float],
    play_count: int,
    path: Path,
    provenance: Provenance,
    quality: int,
) -> None:
    """Write `frames`, with the duration of each in `milliseconds`. A `play_count` of 0 means an endless loop."""
    suffix = path.suffix.lower()
    # Rounding the timestamps instead of the durations keeps the rounding errors from accumulating.
    unit = 10 if suffix == ".gif" else 1
    timestamps = [unit * round(time / unit) for time in accumulate(milliseconds, initial=0)]
    durations = [end - start for start, end in pairwise(timestamps)]
    has_alpha = any(frame.mode == "RGBA" for frame in frames)
    first, *others = (adapt_alpha(x.convert("RGBA"), suffix) for x in frames) if has_alpha else frames
    options: dict[str, Any] = {"save_all": True, "append_images": others, "duration": durations, "loop": play_count}
    if suffix == ".gif":
        if min(durations) < MIN_GIF_MILLISECONDS:
            raise UsageError(f"{path}: GIF needs frames of at least {MIN_GIF_MILLISECONDS} ms; use --format webp")
        # GIF stores the number of repetitions. Disposal method 2 clears a frame, so that none shows through the next.
        options |= {"loop": None if play_count == 1 else max(play_count - 1, 0), "disposal": 2 if has_alpha else 0}
    try:
        save_output(first, path, provenance, quality, **options)
    except UsageError:
        raise
    except (ValueError, struct.error) as error:  # such as a duration above the format's limit
        raise UsageError(f"{path}: failed to encode the output ({error})") from None


def adapt_alpha(image: Image.Image, suffix: str) -> Image.Image:
    """Make the alpha channel binary for GIF, and composite it over white for the formats that have none."""
    if image.mode != "RGBA" or suffix in (".png", ".webp"):
        return image
    if suffix != ".gif":
        return read_image(image)
    binary = Image.new("RGBA", image.size)
    binary.paste(image.convert("RGB"), mask=image.getchannel("A").convert("1", dither=Image.Dither.NONE))
    return binary
