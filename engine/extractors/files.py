"""Extraction of many photos to PNG files, whose metadata identifies the extractor and the photo."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import batched, chain, pairwise

import torch
from PIL import Image, PngImagePlugin
from tqdm import tqdm

from allaprima.engine.data.files import raise_if_errors
from allaprima.engine.data.images import ImageSource, open_image
from allaprima.engine.data.index import ImageFile, compute_file_digest, get_file_signature
from allaprima.engine.errors import UsageError
from allaprima.engine.extractors.base import Extractor, Photo, get_resized_size, load_extractor
from allaprima.engine.runtime.workers import open_thread_pool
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
        reads = (pool.map(partial(_read_unchanged_photo, extractor), chunk) for chunk in chain(chunks, [()]))
        writes: Iterable[None] = ()
        for chunk, (inputs, _) in zip(chunks, pairwise(reads), strict=True):
            images = extractor.extract(list(inputs))
            list(writes)
            writes = pool.map(save_result, chunk, images)
            progress.update(len(chunk))
        list(writes)


def _read_unchanged_photo(extractor: Extractor, file: ImageFile) -> Photo:
    """Read a photo whose result will be stored under `file.digest`. Raise `UsageError` if that is no longer its own."""
    signature = get_file_signature(file.path)
    photo = extractor.read_photo(file.path)
    if (compute_file_digest(file.path), get_file_signature(file.path)) != (file.digest, signature):
        raise UsageError(f"{file.path} changed during the extraction; run the command again to resume it")
    return photo
