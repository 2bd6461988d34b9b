"""Listing of image files, and matching of files across directories by their stems."""

import itertools
import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from allaprima.engine.errors import UsageError

StrPath = str | os.PathLike[str]

MAX_FILES = 2_000_000
FORMAT_NAMES = "JPEG, PNG, HEIC, WebP, BMP, TIFF, GIF or AVIF"
# JPEG XL cannot be decoded. It is listed so that such files cause an error instead of being skipped.
_SUFFIXES = tuple(f".{ext}" for ext in "jpg jpeg jpe jfif png webp bmp tif tiff gif avif ppm pgm heic heif jxl".split())  # noqa: SIM905
_VIDEO_EXTENSIONS = "mp4 m4v mov 3gp 3g2 mkv webm avi ts mts m2t m2ts mpg mpeg vob m2v wmv asf flv ogv"
VIDEO_SUFFIXES = tuple(f".{extension}" for extension in _VIDEO_EXTENSIONS.split())
_IGNORED_NAMES = {"__MACOSX", "__pycache__", "@eaDir", "lost+found", "$RECYCLE.BIN", "System Volume Information"}


def list_images(root: StrPath, exclude: Sequence[StrPath] = (), include_videos: bool = False) -> list[str]:
    """Return the relative paths of the images under `root`, in a platform-independent order."""
    if not os.path.isdir(root):
        raise UsageError(f"{root} is not a directory" if os.path.exists(root) else f"directory {root} does not exist")
    excluded = {os.path.realpath(directory) for directory in exclude}
    suffixes = _SUFFIXES + VIDEO_SUFFIXES if include_videos else _SUFFIXES
    names = list(itertools.islice(_walk_directory(os.fspath(root), "", excluded, suffixes), MAX_FILES + 1))
    if len(names) > MAX_FILES:
        raise UsageError(f"{root} exceeds the limit of {MAX_FILES:,} images")
    if not names:
        raise UsageError(f"{root} contains no images ({FORMAT_NAMES})")
    return sorted(names, key=normalize_name)


def _walk_directory(directory: str, prefix: str, excluded: set[str], suffixes: tuple[str, ...]) -> Iterator[str]:
    excluded = excluded | {os.path.realpath(directory)}  # breaks symbolic link cycles
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _IGNORED_NAMES:
                continue
            if not entry.is_dir():
                if entry.name.lower().endswith(suffixes):
                    yield prefix + entry.name
            elif os.path.realpath(entry.path) not in excluded:
                yield from _walk_directory(entry.path, f"{prefix}{entry.name}/", excluded, suffixes)


def find_images(path: StrPath) -> list[Path]:
    """Return `path` if it is a file, or else the sorted images under it, except hidden and system files."""
    if not os.path.exists(path):
        raise UsageError(f"{path} does not exist")
    return [Path(path)] if os.path.isfile(path) else [Path(path, name) for name in list_images(path)]


def is_video(path: StrPath) -> bool:
    return os.fspath(path).lower().endswith(VIDEO_SUFFIXES)


def normalize_name(name: str) -> str:
    """Normalize to NFC, because copying files to or from macOS can change the Unicode form of their names."""
    return unicodedata.normalize("NFC", name)


class StemIndex:
    """Looks up names by their trailing path components, ignoring extensions: `b/1` matches `a/b/1.png`."""

    def __init__(self, names: Sequence[str]) -> None:
        self._by_stem: dict[str, list[str]] = defaultdict(list)
        self._by_suffix: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self._by_stem[get_stem(name)].append(name)
            for suffix in _list_suffixes(get_stem(name)):
                self._by_suffix[suffix].append(name)

    def find_matches(self, query: str) -> list[str]:
        """Return the names that share the most trailing components with `query`."""
        matches = (self._by_suffix[suffix] for suffix in _list_suffixes(get_stem(query)) if suffix in self._by_suffix)
        return self._by_stem.get(get_stem(query)) or next(matches, [])


def get_stem(name: str) -> str:
    """Return the normalized path without its image or video extension."""
    return normalize_name(name.rpartition(".")[0] if name.lower().endswith(_SUFFIXES + VIDEO_SUFFIXES) else name)


def _list_suffixes(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def match_names(root: StrPath, names: Sequence[str], directory: StrPath) -> list[str]:
    """For each photo under `root`, return the name of the unique image under `directory` with the same stem."""
    index = StemIndex(list_images(directory, exclude=[root]))
    subdirectories = {normalize_name(os.path.dirname(name)) for name in names} - {""}
    photo_by_match: dict[str, str] = {}
    matches, errors = [], []
    for name in names:
        found, path = index.find_matches(name), os.path.join(root, name)
        parent, match_parent = (normalize_name(os.path.dirname(each)) for each in (name, found[0] if found else name))
        # b/1.png is not the mask of a/1.jpg if the photos also have a subdirectory b.
        if not found or (match_parent != parent and match_parent in subdirectories):
            errors.append(f"{path}: no image has its stem")
        elif len(found) > 1:
            errors.append(f"{path}: both {found[0]} and {found[1]} have its stem")
        elif get_stem(photo_by_match.setdefault(found[0], name)) != get_stem(name):
            errors.append(f"{path}: {found[0]} also matches {photo_by_match[found[0]]}")
        else:
            matches.append(found[0])
    raise_if_errors(f"photos without a unique match in {directory}", errors)
    return matches


def match_stems(root: StrPath, photos: Sequence[Path], directory: StrPath) -> list[Path]:
    """For each photo under `root`, return the path of its mask or condition under `directory`."""
    names = [photo.relative_to(root).as_posix() for photo in photos]
    return [Path(directory, name) for name in match_names(root, names, directory)]


def raise_if_errors(summary: str, errors: Sequence[str]) -> None:
    """Raise one `UsageError` that lists all `errors`, so that the user can fix them in one pass."""
    if errors:
        raise UsageError("\n  ".join([f"{summary} ({len(errors):,}):", *errors]))
