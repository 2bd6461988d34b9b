"""The cache of extracted content. An entry is a PNG file, unless nothing was detected, and a checksum file."""

import hashlib
import importlib.util
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import platformdirs
import torch
from filelock import FileLock
from PIL import Image

from allaprima.engine.data.index import ImageFile, compute_file_digest, index_files, scan_files
from allaprima.engine.extractors import EXTRACTOR_CLASSES
from allaprima.engine.extractors.files import encode_content, extract_files
from allaprima.engine.storage.files import write_atomic

# The modules that determine a content image, apart from the one that defines its extractor.
_SHARED_MODULES = ("extractors.base", "extractors.head", "data.images", "data.color", "data.edges")


def extract_cached(name: str, size: int, device: torch.device, photos: Sequence[ImageFile]) -> list[ImageFile | None]:
    """Return each photo's content file in the user's cache, or None if nothing was detected.

    Entries are named by the photo's digest, so they remain valid when it moves, and never outlive a change to it.
    """
    root = platformdirs.user_cache_path("allaprima") / "content"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory = root / f"{name}-{size}-{_hash_extractor(name)}"
    unique = {photo.digest: photo for photo in photos}
    names = {digest: f"{digest[:2]}/{digest}.png" for digest in unique}
    is_detected: dict[str, bool] = {}  # of the valid entries, by the photo's digest

    def get_checksum(photo_digest: str, content_digest: str) -> tuple[Path, bytes]:
        """Return the path and the expected contents of an entry's checksum file."""
        path = (directory / names[photo_digest]).with_suffix(".checksum")
        return path, f"{directory.name} {photo_digest} {content_digest or 'undetected'}".encode()

    def save_result(photo: ImageFile, image: Image.Image | None) -> None:
        path = directory / names[photo.digest]
        path.parent.mkdir(parents=True, exist_ok=True)
        if image:
            write_atomic(path, encode_content(image, name, photo))
        else:
            path.unlink(missing_ok=True)
        write_atomic(*get_checksum(photo.digest, compute_file_digest(path)))
        is_detected[photo.digest] = image is not None

    # Ranks that share a cache wait for one extraction, while other data sets proceed.
    with FileLock(root / f"{name}-{size}-{hashlib.sha256(''.join(unique).encode()).hexdigest()[:16]}.lock"):
        stored, _ = index_files(directory, list(names.values()))
        for digest, entry_name in names.items():
            path, expected = get_checksum(digest, stored[entry_name].digest if entry_name in stored else "")
            with suppress(OSError):  # the entry is missing
                if path.read_bytes() == expected:
                    is_detected[digest] = entry_name in stored
        extract_files(name, [x for x in unique.values() if x.digest not in is_detected], size, device, save_result)
    detected = [digest for digest in unique if is_detected[digest]]
    files = dict(zip(detected, scan_files(directory, [names[digest] for digest in detected]), strict=True))
    return [files.get(photo.digest) for photo in photos]


def _hash_extractor(name: str) -> str:
    """Hash the extractor's source code, which pins its weights' SHA-256. Neither its library nor they are loaded."""
    digest = hashlib.sha256(EXTRACTOR_CLASSES[name].encode())
    for module in (EXTRACTOR_CLASSES[name].partition(":")[0], *(f"allaprima.engine.{x}" for x in _SHARED_MODULES)):
        spec = importlib.util.find_spec(module)
        assert spec and spec.origin
        digest.update(Path(spec.origin).read_bytes())
    return digest.hexdigest()[:16]
