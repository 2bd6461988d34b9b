"""CUB-47: the 200 species of CUB-200-2011 as 47 domains of birds on a white background."""

import math
from pathlib import Path

from PIL import Image

from allaprima.engine.data.images import read_image
from allaprima.engine.errors import UsageError
from allaprima.engine.prepare.output import write_dataset

# A species' domain is the last word of its name, after these merges of the paper's code.
_MERGED_NAMES = {
    "Ani": ["Redstart"],
    "Auklet": ["Guillemot"],
    "Blackbird": ["Grackle", "Starling"],
    "Catbird": ["Chat"],
    "Flycatcher": ["Pewee", "Sayornis"],
    "Grosbeak": ["Cardinal"],
    "Gull": ["Kittiwake"],
    "Kingbird": ["Kingfisher"],
    "Mallard": ["Gadwall", "Loon"],
    "Oriole": ["Meadowlark"],
    "Sparrow": ["Bobolink", "Junco", "Lark"],
    "Thrasher": ["Mockingbird"],
    "Warbler": ["Widow", "Creeper", "Ovenbird", "Will"],
    "Woodpecker": ["Flicker", "Nuthatch"],
}
_DOMAINS = {word: domain for domain, words in _MERGED_NAMES.items() for word in words}
_MAX_SIZE = 4096


def get_domain(species: str) -> str:
    """Return the domain of a species directory: `017.Cardinal` gives `Grosbeak`."""
    word = species.rpartition(".")[2].rpartition("_")[2]
    return _DOMAINS.get(word, word)


def write_cub47(source: Path, segmentations: Path, output: Path, size: int) -> int:
    """Write ``output/{train,val}/<domain>/``, using CUB's split and bounding boxes."""
    if not 1 <= size <= _MAX_SIZE:
        raise UsageError(f"--size must be between 1 and {_MAX_SIZE}, but is {size}")
    names = _read_table(source / "images.txt", 1)
    splits = _read_table(source / "train_test_split.txt", 1)
    boxes = _read_table(source / "bounding_boxes.txt", 4)
    if not segmentations.is_dir():
        raise UsageError(f"{segmentations} is missing; CUB's masks are a separate download, given by --segmentations")

    def crop_bird(key: str) -> dict[str, Image.Image]:
        name = Path(names[key][0])
        try:
            split = {"1": "train", "0": "val"}[splits[key][0]]
            x, y, width, height = map(float, boxes[key])
        except (KeyError, ValueError):
            raise UsageError(f"{name}: no valid line {key} in train_test_split.txt or bounding_boxes.txt") from None
        photo, mask_path = read_image(source / "images" / name), segmentations / name.with_suffix(".png")
        mask = read_image(mask_path).convert("L")
        if mask.size != photo.size:
            raise UsageError(
                f"{mask_path} is {mask.width}×{mask.height}, but its photo is {photo.width}×{photo.height}"
            )
        if not (math.isfinite(x + y + width + height) and 1 <= max(width, height) <= 2 * max(photo.size)):
            raise UsageError(f"{name}: its line in bounding_boxes.txt does not fit the photo")
        crop_size = round(max(width, height))
        square = Image.new("RGB", (crop_size, crop_size), "white")
        corner = (-round(x + (width - crop_size) / 2), -round(y + (height - crop_size) / 2))
        square.paste(photo, corner, mask.point(lambda value: 255 * (value > 127)))  # gray means annotators disagreed
        image = square.resize((size, size), Image.Resampling.BICUBIC)
        return {f"{split}/{get_domain(name.parent.name)}/{name.stem}": image}

    return write_dataset(output, [source, segmentations], list(names), crop_bird)


def _read_table(path: Path, column_count: int) -> dict[str, list[str]]:
    """Read one of CUB's text files, in which each line has an image id and `column_count` values."""
    if not path.is_file():
        raise UsageError(f"{path} is missing; expected the extracted CUB_200_2011 directory")
    rows = {}
    for line_number, line in enumerate(path.read_text(encoding="utf-8-sig", errors="replace").splitlines(), 1):
        if cells := line.split():
            if len(cells) != 1 + column_count:
                raise UsageError(f"{path}, line {line_number}: expected {1 + column_count} values, found {len(cells)}")
            rows[cells[0]] = cells[1:]
    if not rows:
        raise UsageError(f"{path} is empty")
    return rows
