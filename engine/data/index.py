"""The file index: every file is decoded once before training, and its metadata is cached between runs."""

import contextlib
import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import platformdirs
from filelock import FileLock
from PIL import Image
from tqdm import tqdm

from allaprima.engine.data.files import StrPath, normalize_name, raise_if_errors
from allaprima.engine.data.images import convert_to_8_bit, get_orientation, get_srgb_transform, open_image
from allaprima.engine.data.masks import MaskInfo, decode_mask, is_smoothed
from allaprima.engine.errors import UsageError
from allaprima.engine.runtime.workers import open_thread_pool

_CACHE_VERSION = 3  # increment it when a cached field or a validation rule changes
# DALI decodes at full size in GPU memory, whereas Pillow decodes a large JPEG at a reduced scale.
_MAX_DALI_PIXELS = 16_000_000
_FILES_PER_TASK = 32

_CacheEntry = list[Any]  # JSON: the file's signature, then the fields of `ImageFile` after `path`


class ImageFile(NamedTuple):
    path: str
    digest: str
    width: int  # after applying the EXIF orientation
    height: int
    is_dali_compatible: bool
    mask_info: MaskInfo | None


def scan_files(root: StrPath, names: Sequence[str], is_mask: bool = False) -> list[ImageFile]:
    """Inspect the files `names` under `root`. Raises one `UsageError` that lists every unreadable file."""
    prefix = os.path.join(os.path.abspath(root), "")
    errors: list[str] = []
    with _open_cache(prefix, is_mask) as (cached, updated), open_thread_pool() as pool:
        signatures = {name: get_file_signature(prefix + name) for name in names}
        stale = [name for name in signatures if name not in cached or cached[name][0] != signatures[name]]
        chunks = itertools.batched(stale, _FILES_PER_TASK)
        tasks = pool.map(lambda chunk: [_inspect_file(prefix + name, is_mask) for name in chunk], chunks)
        progress = tqdm(stale, desc=f"checking {root}", unit=" images", delay=1, leave=False, disable=None)
        for name, result in zip(progress, itertools.chain.from_iterable(tasks), strict=True):
            if isinstance(result, str):
                errors.append(result)
            else:
                updated[name] = [signatures[name], *result]
    raise_if_errors("unreadable images", errors)
    entries = ((name, updated.get(name) or cached[name]) for name in names)
    return [ImageFile._make([prefix + name, *entry[1:5], entry[5] and MaskInfo(*entry[5])]) for name, entry in entries]


def compute_fingerprint(files: Iterable[tuple[str, ImageFile]]) -> str:
    """Hash the relative names and the contents of `files`. Moving or copying their directory changes neither."""
    digest = hashlib.sha256()
    for name, file in files:
        digest.update(os.fsencode(f"{normalize_name(name)}\0{file.digest}\0"))
    return digest.hexdigest()[:32]


def get_file_signature(path: StrPath) -> str:
    try:
        stat = os.stat(path)
    except OSError:
        return ""
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"  # `cp -p` and rsync preserve mtime, but not ctime


def _inspect_file(path: str, is_mask: bool) -> list[Any] | str:
    """Return the fields of `ImageFile` after `path`, or an error message."""
    try:
        with open_image(path) as image, open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:24]
            if is_mask:
                mask, info = decode_mask(image, path)
                return [digest, *mask.size, False, info._replace(is_smoothed=is_smoothed(mask, info))]
            full_size = image.size
            is_reduced = image.draft(None, (1, 1))  # decodes all of a JPEG's data, at 1/8 scale
            image.load()
            convert_to_8_bit(image)  # validates the value range
            size = full_size if is_reduced else image.size  # loading a TIFF applies its orientation
            width, height = size[::-1] if get_orientation(image) in (5, 6, 7, 8) else size
            file.seek(-2, os.SEEK_END)
            use_dali = _is_srgb_jpeg(image) and width * height <= _MAX_DALI_PIXELS and file.read() == b"\xff\xd9"
            return [digest, width, height, use_dali, None]
    except UsageError as error:
        return str(error)  # the exception's traceback would keep the image in memory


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
    key = hashlib.sha256(os.fsencode(f"{_CACHE_VERSION} {is_mask} {os.path.realpath(root)}")).hexdigest()[:32]
    path = platformdirs.user_cache_path("allaprima") / "index" / f"{key}.json"
    cached: dict[str, _CacheEntry] = {}
    updated: dict[str, _CacheEntry] = {}
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        with contextlib.suppress(OSError, ValueError):
            cached = json.loads(path.read_bytes())
        try:
            yield cached, updated
        finally:
            if updated:
                with contextlib.suppress(OSError):
                    path.with_suffix(".part").write_text(json.dumps(cached | updated))
                    path.with_suffix(".part").replace(path)
