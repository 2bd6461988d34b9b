"""Extraction of many photos to PNG files, whose metadata identifies the extractor and the photo."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from itertools import batched, chain, pairwise

import platformdirs
import torch
from filelock import FileLock
from PIL import Image, PngImagePlugin
from tqdm import tqdm

from allaprima.engine.data.files import raise_if_errors
from allaprima.engine.data.images import ImageSource, open_image
from allaprima.engine.data.index import ImageFile, scan_files
from allaprima.engine.errors import UsageError
from allaprima.engine.extractors.base import get_resized_size, load_extractor
from allaprima.engine.runtime.workers import open_thread_pool
from allaprima.engine.storage.files import write_atomic
from allaprima.engine.storage.grids import encode_png

EXTRACTOR_KEY, PHOTO_KEY = "allaprima:extractor", "allaprima:photo"  # PNG text chunks
GPU_BATCH_SIZE = 8


def read_metadata(source: ImageSource) -> tuple[str | None, str | None]:
    """Return the extractor's name and the photo's digest that `encode_content` stored, or None for each."""
    if isinstance(source, Image.Image):
        return source.info.get(EXTRACTOR_KEY), source.info.get(PHOTO_KEY)
    with open_image(source) as image:
        return read_metadata(image)


def encode_content(image: Image.Image, name: str, photo: ImageFile) -> bytes:
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text(EXTRACTOR_KEY, name)
    metadata.add_text(PHOTO_KEY, photo.digest)
    return encode_png(image, pnginfo=metadata)


def extract_files(
    name: str,
    photos: Iterable[ImageFile],
    size: int,
    device: torch.device,
    save_result: Callable[[ImageFile, Image.Image | None], None],
    batch_size: int | None = None,
) -> None:
    """Pass each photo's result to `save_result` in a worker thread. Without photos, the extractor is not loaded."""
    sizes, errors = {}, []
    for photo in photos:
        try:
            sizes[photo] = get_resized_size((photo.width, photo.height), size, photo.path)
        except UsageError as error:
            errors.append(str(error))
    raise_if_errors("photos that cannot be extracted", errors)
    if not sizes:
        return
    extractor = load_extractor(name, size, device)
    ordered = sorted(sizes, key=sizes.__getitem__)  # so that a batch has few distinct sizes
    chunks = list(batched(ordered, batch_size or (GPU_BATCH_SIZE if device.type == "cuda" else 1)))
    progress = tqdm(total=len(ordered), desc=f"extracting {name}", unit=" images", leave=False, disable=None)
    with open_thread_pool() as pool, progress:
        # `pairwise` submits the next batch's reads, which run with the previous batch's writes during extraction.
        reads = (pool.map(extractor.read_photo, [photo.path for photo in chunk]) for chunk in chain(chunks, [()]))
        writes: Iterable[None] = ()
        for chunk, (inputs, _) in zip(chunks, pairwise(reads), strict=True):
            images = extractor.extract(list(inputs))
            list(writes)
            writes = pool.map(save_result, chunk, images)
            progress.update(len(chunk))
        list(writes)


def extract_cached(name: str, size: int, device: torch.device, photos: Sequence[ImageFile]) -> list[ImageFile | None]:
    """Return each photo's content file in the user's cache, or None if nothing was detected.

    Files are named by the photo's digest, so they remain valid when it moves, and never outlive a change to it.
    """
    root = platformdirs.user_cache_path("allaprima") / "content"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory = root / f"{name}-{size}"

    def get_name(photo: ImageFile, extension: str = "png") -> str:
        return f"{photo.digest[:2]}/{photo.digest}.{extension}"

    def save_result(photo: ImageFile, image: Image.Image | None) -> None:
        path = directory / get_name(photo, "png" if image else "undetected")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(path, encode_content(image, name, photo) if image else b"")

    def is_cached(photo: ImageFile) -> bool:
        return any(os.path.exists(directory / get_name(photo, extension)) for extension in ("png", "undetected"))

    unique = {photo.digest: photo for photo in photos}
    # Ranks that share a cache wait for one extraction, while other data sets proceed.
    with FileLock(root / f"{name}-{size}-{hashlib.sha256(''.join(unique).encode()).hexdigest()[:16]}.lock"):
        extract_files(name, (photo for photo in unique.values() if not is_cached(photo)), size, device, save_result)
    names = {digest: get_name(photo) for digest, photo in unique.items() if (directory / get_name(photo)).exists()}
    files = dict(zip(names, scan_files(directory, list(names.values())), strict=True))
    return [files.get(photo.digest) for photo in photos]
