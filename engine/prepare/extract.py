"""Extraction of a photo directory's content images. It resumes, and replaces only its own outdated files."""

import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image

from allaprima.engine.data.files import list_images, raise_if_errors
from allaprima.engine.data.images import open_image
from allaprima.engine.data.index import ImageFile, scan_files
from allaprima.engine.data.undetected import UNDETECTED_FILE, encode_undetected, get_content_path, read_undetected
from allaprima.engine.errors import UsageError
from allaprima.engine.extractors.files import encode_content, extract_files, read_metadata
from allaprima.engine.prepare.output import check_outside_sources
from allaprima.engine.storage.files import write_atomic
from allaprima.engine.storage.provenance import Provenance, read_tag, write_png_output

MIN_SIZE, MAX_SIZE = 32, 1024
LOCATIONS_FILE = ".allaprima-locations.json"  # the location digests of the photos in `UNDETECTED_FILE`


class ExtractionResult(NamedTuple):
    written_count: int
    kept_count: int  # images of an earlier call that are still current
    undetected: list[Path]


def write_content(
    name: str, source: Path, output: Path, size: int, device: torch.device, batch_size: int | None = None
) -> ExtractionResult:
    """Write the extractor `name`'s image of each photo under `source` to `output`, keeping its subdirectories."""
    if not MIN_SIZE <= size <= MAX_SIZE:
        raise UsageError(f"--size must be between {MIN_SIZE} and {MAX_SIZE}, but is {size}")
    check_outside_sources(output, [source])
    if output.exists() and not output.is_dir():
        raise UsageError(f"--out {output} is not a directory")
    targets = {photo_name: get_content_path(output, photo_name) for photo_name in list_images(source, [output])}
    _check_unique_targets(targets)
    for directory in {target.parent for target in targets.values()}:
        check_outside_sources(directory, [source])
    stored_digests = _read_stored_digests(targets, name, size)
    stored_extractor, stored_undetected = read_undetected(output)
    if stored_extractor not in (None, name):
        raise UsageError(f"--out {output} contains the results of {stored_extractor}; choose another --out")

    names = dict(zip(scan_files(source, list(targets)), targets, strict=True))
    undetected = {key: photo.digest for photo, key in names.items() if stored_undetected.get(key) == photo.digest}
    kept = {key for photo, key in names.items() if stored_digests.get(key) == photo.digest}
    pending = {photo: targets[key] for photo, key in names.items() if key not in kept and key not in undetected}
    locations = _read_locations(output)
    _check_conflicts(pending, output, stored_undetected, locations)

    def save_result(photo: ImageFile, image: Image.Image | None) -> None:
        target, provenance = pending[photo], _create_provenance(photo)
        if image:
            write_png_output(target, encode_content(image, name, photo), provenance)
        else:
            provenance.check_replaceable(target)
            target.unlink(missing_ok=True)  # the image of the photo before it changed
            undetected[names[photo]] = photo.digest

    try:
        extract_files(name, pending, size, device, save_result, batch_size)
    finally:
        # Entries of other photos are kept, because several source directories may share `output`.
        digests = {key: digest for key, digest in stored_undetected.items() if key not in targets} | undetected
        if digests or stored_extractor:
            for photo, key in names.items():
                if key in undetected:
                    locations[key] = _create_provenance(photo).compute_location_digest(targets[key])
            output.mkdir(parents=True, exist_ok=True)
            write_atomic(output / LOCATIONS_FILE, json.dumps({key: locations.get(key) for key in digests}).encode())
            write_atomic(output / UNDETECTED_FILE, encode_undetected(name, digests))
    written_count = len(targets) - len(kept) - len(undetected)
    return ExtractionResult(written_count, len(kept), [source / key for key in targets if key in undetected])


def _create_provenance(photo: ImageFile) -> Provenance:
    return Provenance("extract", [photo.path], lambda: photo.digest)


def _read_locations(output: Path) -> dict[str, str | None]:
    path = output / LOCATIONS_FILE
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError):
        raise UsageError(f"{path} is damaged; delete it and run the extraction again") from None


def _check_conflicts(
    targets: Mapping[ImageFile, Path], output: Path, undetected: Mapping[str, str], locations: Mapping[str, str | None]
) -> None:
    """Raise `UsageError` if a target was edited, or is the image or the undetected entry of another photo."""
    undetected_names = {get_content_path(output, name): name for name in undetected}
    conflicts = []
    for photo, target in targets.items():
        provenance = _create_provenance(photo)
        if name := undetected_names.get(target):
            is_same_location = locations.get(name) in (None, provenance.compute_location_digest(target))
            if not is_same_location and undetected[name] != photo.digest:
                conflicts.append(f"{target}: {UNDETECTED_FILE} lists {name} of another source")
        elif target.exists() and read_tag(target) is None:  # `_read_stored_digests` verified that it was extracted
            conflicts.append(f"{target}: from another photo, or from this one before it was modified")
        elif conflict := provenance.find_conflict(target):
            conflicts.append(conflict)
    raise_if_errors("choose another --out, or move these files; extraction would overwrite them", conflicts)


def _check_unique_targets(targets: Mapping[str, Path]) -> None:
    names_by_target = defaultdict(list)
    for name, target in targets.items():
        names_by_target[target].append(name)
    errors = [" and ".join(names) for names in names_by_target.values() if len(names) > 1]
    raise_if_errors("photos that differ only in their extension; rename them", errors)


def _read_stored_digests(targets: Mapping[str, Path], name: str, size: int) -> dict[str, str | None]:
    """Return the photo digest in each existing target. Raise `UsageError` for one with another extractor or size."""
    digests: dict[str, str | None] = {}
    errors = []
    for photo_name, target in targets.items():
        if target.exists():
            try:
                with open_image(target) as image:
                    (extractor, digests[photo_name]), stored_size = read_metadata(image), min(image.size)
            except UsageError as error:
                errors.append(str(error))
                continue
            if (extractor, stored_size) != (name, size):
                errors.append(f"{target}: {f'{extractor} at {stored_size} px' if extractor else 'not extracted'}")
    raise_if_errors(f"choose another --out; {name} at {size} px would overwrite other files", errors)
    return digests
