"""Names and writes output files, and protects all other files from being overwritten."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image, PngImagePlugin

from allaprima.engine.data.files import normalize_name, raise_if_errors
from allaprima.engine.data.images import open_image
from allaprima.engine.errors import UsageError
from allaprima.engine.storage.files import replace_atomically

SOFTWARE = "allaprima"  # in the metadata of every output
DEFAULT_QUALITY = 95
MAX_STEM_BYTES = 243  # file systems allow 255, and a duplicate's number and an extension follow
MAX_SIDES = {".jpg": 65_500, ".webp": 16_383, ".gif": 65_535}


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


def check_video_support() -> None:
    if not find_spec("av"):
        raise UsageError("video needs PyAV, which the extra `video` installs: pip install av")


def check_output_paths(targets: Iterable[Path], inputs: Iterable[object]) -> None:
    """Raise `UsageError` if a target is one of the paths in `inputs`, or a file that translation did not write."""
    if existing := [target for target in targets if os.path.lexists(target)]:
        input_paths = {os.path.realpath(path) for path in inputs if isinstance(path, str | os.PathLike)}
        conflicts = [str(target) for target in existing if os.path.realpath(target) in input_paths]
        raise_if_errors("choose another --out; results would overwrite inputs", conflicts)
        unrelated = [str(target) for target in existing if not _is_previous_output(target)]
        raise_if_errors("choose another --out; results would overwrite files that are not earlier results", unrelated)


def _is_previous_output(path: Path) -> bool:
    try:
        if path.suffix.lower() == ".mp4":
            from allaprima.engine.data.video import open_video

            with open_video(path) as reader:
                return reader.container.metadata.get("comment") == SOFTWARE
        with open_image(path) as image:
            if image.format in ("JPEG", "WEBP"):
                return image.getexif().get(ExifTags.Base.Software) == SOFTWARE
            return image.info.get("Software") == SOFTWARE or image.info.get("comment") == SOFTWARE.encode()
    except UsageError:
        return False


def save_output(image: Image.Image, path: Path, quality: int = DEFAULT_QUALITY, **options: Any) -> None:
    """Write `image` in the format of `path`'s suffix, creating its directory. `options` are those of `Image.save`."""
    suffix, exif, text = path.suffix.lower(), Image.Exif(), PngImagePlugin.PngInfo()
    if suffix in MAX_SIDES and max(image.size) > MAX_SIDES[suffix]:
        size = f"{image.width}×{image.height}"
        raise UsageError(f"{path}: {size} exceeds the format's limit of {MAX_SIDES[suffix]:,} pixels a side")
    exif[ExifTags.Base.Software] = SOFTWARE
    text.add_text("Software", SOFTWARE)
    format_options: dict[str, dict[str, Any]] = {
        ".png": {"format": "PNG", "compress_level": 1, "pnginfo": text},
        ".jpg": {"format": "JPEG", "quality": quality, "subsampling": "4:4:4", "exif": exif},
        ".webp": {"format": "WEBP", "quality": quality, "method": 2, "exif": exif},
        ".gif": {"format": "GIF", "comment": SOFTWARE},
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with replace_atomically(path) as partial:
        image.save(partial, **format_options[suffix], **options)
