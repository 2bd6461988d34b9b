"""The file index: every file is decoded once before training, and its metadata is cached between runs."""

import contextlib
import hashlib
import itertools
import json
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import PIL
import platformdirs
from filelock import FileLock
from PIL import Image
from tqdm import tqdm

from allaprima.engine.data.files import StrPath, normalize_name, raise_if_errors
from allaprima.engine.data.frames import FRAMES_ERROR, has_several_frames
from allaprima.engine.data.images import (
    convert_to_8_bit,
    convert_to_srgb,
    get_orientation,
    get_srgb_transform,
    open_image,
)
from allaprima.engine.data.masks import MaskInfo, decode_mask, is_smoothed
from allaprima.engine.data.rules import get_rules_version
from allaprima.engine.data.side_by_side import DECODE_SIZE, check_no_pairs, has_pair_shape, resembles_pair
from allaprima.engine.errors import UsageError
from allaprima.engine.runtime.workers import open_thread_pool

_CACHE_VERSION = 4  # increment it when a cached field or a validation rule changes
# DALI decodes at full size in GPU memory, whereas Pillow decodes a large JPEG at a reduced scale.
_MAX_DALI_PIXELS = 16_000_000
_FILES_PER_TASK = 32
_TIMESTAMP_RESOLUTION = 2  # in seconds; FAT has the coarsest

_CacheEntry = list[Any]  # JSON: the file's signature or None, then the fields of `ImageFile` after `path`


class ImageFile(NamedTuple):
    path: str
    digest: str
    width: int  # after applying the EXIF orientation
    height: int
    is_dali_compatible: bool
    has_several_frames: bool
    resembles_pair: bool
    mask_info: MaskInfo | None


def scan_files(root: StrPath, names: Sequence[str], is_mask: bool = False) -> list[ImageFile]:
    """Inspect the files `names` under `root`. Raises one `UsageError` that lists every unreadable file."""
    files, errors = index_files(root, names, is_mask)
    if get_rules_version() >= 2:
        errors += [f"{file.path}: {FRAMES_ERROR}" for file in files.values() if file.has_several_frames]
    raise_if_errors("unreadable images", errors)
    return [files[name] for name in names]


def scan_photos(root: StrPath, names: Sequence[str]) -> list[ImageFile]:
    """`scan_files` for the images that a model learns to generate, which must not be side-by-side pairs."""
    photos = scan_files(root, names)
    if get_rules_version() >= 2:
        check_no_pairs({photo.path: photo.resembles_pair for photo in photos})
    return photos


def index_files(root: StrPath, names: Sequence[str], is_mask: bool = False) -> tuple[dict[str, ImageFile], list[str]]:
    """Return the readable files by name, and an error message for each other one."""
    prefix = os.path.join(os.path.abspath(root), "")
    errors: dict[str, str] = {}
    with _open_cache(prefix, is_mask) as (cached, updated), open_thread_pool() as pool:
        signatures = {name: get_file_signature(prefix + name) for name in names}
        stale = [name for name in signatures if name not in cached or cached[name][0] != signatures[name]]
        chunks = itertools.batched(stale, _FILES_PER_TASK)
        tasks = pool.map(lambda chunk: [_create_entry(prefix + x, is_mask, cached.get(x)) for x in chunk], chunks)
        progress = tqdm(stale, desc=f"checking {root}", unit=" images", delay=1, leave=False, disable=None)
        for name, result in zip(progress, itertools.chain.from_iterable(tasks), strict=True):
            if isinstance(result, str):
                errors[name] = result
            else:
                updated[name] = result
    entries = ((name, updated.get(name) or cached[name]) for name in signatures if name not in errors)
    files = {name: ImageFile._make([prefix + name, *x[1:-1], x[-1] and MaskInfo(*x[-1])]) for name, x in entries}
    return files, list(errors.values())


def compute_fingerprint(files: Iterable[tuple[str, ImageFile]]) -> str:
    """Hash the relative names and the contents of `files`. Moving or copying their directory changes neither."""
    digest = hashlib.sha256()
    for name, file in files:
        digest.update(os.fsencode(f"{normalize_name(name)}\0{file.digest}\0"))
    return digest.hexdigest()[:32]


def compute_file_digest(path: StrPath) -> str:
    """Return `ImageFile.digest`, or an empty string if the file cannot be read."""
    if os.path.isfile(path):  # opening a named pipe would block
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:24]
    return ""


def get_file_signature(path: StrPath) -> str:
    try:
        stat = os.stat(path)
    except OSError:
        return ""
    # `cp -p` and rsync preserve mtime, but not ctime. Renaming a directory or changing a link preserves both.
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns} {stat.st_ino}"


def _create_entry(path: str, is_mask: bool, previous: _CacheEntry | None) -> _CacheEntry | str:
    """Return the file's cache entry, or an error message. A file with the digest of `previous` is not decoded."""
    start_time, signature, digest = time.time(), get_file_signature(path), compute_file_digest(path)
    try:
        fields = previous[2:] if previous and previous[1] == digest else _inspect_file(path, is_mask)
    except UsageError as error:
        return str(error)  # the exception's traceback would keep the image in memory
    if not digest or get_file_signature(path) != signature:
        return f"{path}: changed while it was read"
    # A second write within the resolution of timestamps would keep the signature, so the next scan compares digests.
    stat = os.stat(path)
    is_recent = any(abs(start_time - x) < _TIMESTAMP_RESOLUTION for x in (stat.st_mtime, stat.st_ctime))
    return [None if is_recent else signature, digest, *fields]


def _inspect_file(path: str, is_mask: bool) -> list[Any]:
    """Return the fields of `ImageFile` after `digest`."""
    with open_image(path) as image, open(path, "rb") as file:
        if is_mask:
            mask, info = decode_mask(image, path)
            info = info._replace(is_smoothed=is_smoothed(mask, info))
            return [*mask.size, False, has_several_frames(image), False, info]
        full_size = image.size
        can_be_pair = has_pair_shape(max(full_size), min(full_size))  # in either orientation
        is_reduced = image.draft(None, DECODE_SIZE if can_be_pair else (1, 1))  # still decodes all of a JPEG's data
        image.load()
        convert_to_8_bit(image)  # validates the value range
        size = full_size if is_reduced else image.size  # loading a TIFF applies its orientation
        width, height = size[::-1] if get_orientation(image) in (5, 6, 7, 8) else size
        file.seek(-2, os.SEEK_END)
        use_dali = _is_srgb_jpeg(image) and width * height <= _MAX_DALI_PIXELS and file.read() == b"\xff\xd9"
        is_pair = has_pair_shape(width, height) and resembles_pair(convert_to_srgb(image))
        return [width, height, use_dali, has_several_frames(image), is_pair, None]


def _is_srgb_jpeg(image: Image.Image) -> bool:
    return (
        (image.format, image.mode, get_orientation(image)) == ("JPEG", "RGB", 1)
        and image.info.get("adobe_transform") != 0  # 0 means that it is stored as RGB instead of YCbCr
        and get_srgb_transform(image.info.get("icc_profile"), "RGB") is None
    )


@contextlib.contextmanager
def _open_cache(root: str, is_mask: bool) -> Iterator[tuple[dict[str, _CacheEntry], dict[str, _CacheEntry]]]:
    """Yield the cached entries and a dictionary for updated ones, which are saved even if the scan is interrupted.

    A file lock makes one rank scan while the others wait for its result. Cache errors are ignored.
    """
    key = hashlib.sha256(os.fsencode(f"{is_mask} {os.path.realpath(root)}")).hexdigest()[:32]
    path = platformdirs.user_cache_path("allaprima") / "index" / f"{key}.index"

    def compute_checksum(data: bytes) -> bytes:
        """The file's first line. It also covers what the entries were computed from, apart from the images."""
        return hashlib.sha256(f"{_CACHE_VERSION} {PIL.__version__} {key}".encode() + data).hexdigest().encode()

    cached: dict[str, _CacheEntry] = {}
    updated: dict[str, _CacheEntry] = {}
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        with contextlib.suppress(OSError):
            checksum, _, data = path.read_bytes().partition(b"\n")
            cached = json.loads(data) if checksum == compute_checksum(data) else {}
        try:
            yield cached, updated
        finally:
            if updated:
                with contextlib.suppress(OSError):
                    data = json.dumps(cached | updated).encode()
                    path.with_suffix(".part").write_bytes(compute_checksum(data) + b"\n" + data)
                    path.with_suffix(".part").replace(path)
