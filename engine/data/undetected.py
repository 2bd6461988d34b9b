"""The list, in a directory of extracted content, of the photos in which nothing was detected."""

import json
from pathlib import Path

from allaprima.engine.data.files import StrPath, get_stem
from allaprima.engine.errors import UsageError

UNDETECTED_FILE = "allaprima-undetected.json"


def encode_undetected(extractor: str, digests: dict[str, str]) -> bytes:
    """Return the file's contents. `digests` maps a photo's relative path to its `ImageFile.digest`."""
    return json.dumps({"extractor": extractor, "photos": dict(sorted(digests.items()))}, indent=2).encode()


def read_undetected(directory: StrPath) -> tuple[str | None, dict[str, str]]:
    """Return the arguments of `encode_undetected`, without the photos whose image the user has since added."""
    if not (path := Path(directory, UNDETECTED_FILE)).is_file():
        return None, {}
    try:
        record = json.loads(path.read_bytes())
        extractor, digests = str(record["extractor"]), {name: str(value) for name, value in record["photos"].items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UsageError(f"{path} is damaged; delete it and run the extraction again") from None
    return extractor, {name: value for name, value in digests.items() if not get_content_path(directory, name).exists()}


def get_content_path(directory: StrPath, photo_name: str) -> Path:
    return Path(directory, f"{get_stem(photo_name)}.png")
