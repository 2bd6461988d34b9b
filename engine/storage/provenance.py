"""The tag in an output's metadata, which identifies its source and shows whether the file was edited.

A source is identified by two digests: of its contents, which survives a move, and of its path relative to the output,
which survives a modification. The tag contains no path. Its last field is a checksum of the output file itself.
"""

import hashlib
import io
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple

from PIL import ExifTags, PngImagePlugin

from allaprima.engine.data.files import StrPath
from allaprima.engine.data.images import open_image
from allaprima.engine.errors import UsageError
from allaprima.engine.storage.files import replace_atomically

_DIGEST_LENGTH = 24
# Files from before the tag had fields contain only its first word.
_TAG_PATTERN = re.compile(r"allaprima(?: (\w+) source=(\w+) location=(\w+) checksum=(\w+))?", re.ASCII)
_PNG_KEYWORD = "Software"
_PNG_HEADER_BYTES = 33  # the signature and the IHDR chunk
_CRC_BYTES = 4
_CHUNK_BYTES = 2**20


class Tag(NamedTuple):
    text: str
    command: str | None
    content_digest: str | None
    location_digest: str | None
    checksum: str | None


@dataclass
class Provenance:
    """The command and the source of an output. `paths` is empty for a source in memory."""

    command: Literal["translate", "extract"]
    paths: Sequence[StrPath]
    compute_content_digest: Callable[[], str]

    @cached_property
    def content_digest(self) -> str:
        return self.compute_content_digest()

    def compute_location_digest(self, target: Path) -> str:
        if not self.paths:
            return self.content_digest
        directory = os.path.realpath(target.parent)
        return combine_digests(os.path.relpath(os.path.realpath(path), directory) for path in self.paths)

    def format_tag(self, target: Path) -> str:
        """Return the tag to store in `target`, with a placeholder that `create_output` replaces by the checksum."""
        fields = f"source={self.content_digest} location={self.compute_location_digest(target)}"
        return f"allaprima {self.command} {fields} checksum={'0' * _DIGEST_LENGTH}"

    def find_conflict(self, target: Path) -> str | None:
        """Return why `target` must not be replaced, or None if it is absent or an unedited output of this source."""
        if not os.path.lexists(target):
            return None
        if (tag := read_tag(target)) is None or tag.command not in (None, self.command):
            return f"{target}: not an output of {self.command}"
        if tag.command is None:
            return f"{target}: from an earlier version, which did not record its source"
        if tag.location_digest != self.compute_location_digest(target) and tag.content_digest != self.content_digest:
            return f"{target}: the output of another source"
        with target.open("rb") as file:
            tag_end = _find_end(file, tag.text)
            is_edited = tag_end is None or _compute_checksum(file, tag_end) != tag.checksum
        return f"{target}: edited after it was written" if is_edited else None

    def check_replaceable(self, target: Path) -> None:
        if conflict := self.find_conflict(target):
            raise UsageError(f"{conflict}; it was not replaced")


def compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGEST_LENGTH]


def combine_digests(values: Iterable[str]) -> str:
    """Return a digest of the set of `values`."""
    return compute_digest(os.fsencode("\0".join(sorted(set(values)))))


def read_tag(path: Path) -> Tag | None:
    """Return the tag of an image or an MP4 file, or None if it has none or is unreadable."""
    try:
        if path.suffix.lower() == ".mp4":
            from allaprima.engine.data.video import open_video

            with open_video(path) as reader:
                text = reader.container.metadata.get("comment")
        else:
            with open_image(path) as image:
                if image.format in ("JPEG", "WEBP"):
                    text = image.getexif().get(ExifTags.Base.Software)
                else:
                    text = image.info.get(_PNG_KEYWORD) or image.info.get("comment")
    except UsageError:
        return None
    match = _TAG_PATTERN.fullmatch(text.decode("latin-1") if isinstance(text, bytes) else str(text))
    return Tag(match[0], *match.groups()) if match else None


@contextmanager
def create_output(target: Path, provenance: Provenance) -> Iterator[Path]:
    """Yield a temporary path for a file that contains `provenance.format_tag(target)`, which then replaces `target`.

    Raise `UsageError` instead if `target` has a conflict by then.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    with replace_atomically(target) as partial:
        yield partial
        tag = provenance.format_tag(target)
        with partial.open("r+b") as file:
            tag_end = _find_end(file, tag)
            assert tag_end is not None, f"the encoder of {target} did not store its tag"
            tag = tag[:-_DIGEST_LENGTH] + _compute_checksum(file, tag_end)
            file.seek(tag_end - len(tag))
            file.write(tag.encode())
            if target.suffix.lower() == ".png":
                file.write(zlib.crc32(f"tEXt{_PNG_KEYWORD}\0{tag}".encode()).to_bytes(_CRC_BYTES))
        provenance.check_replaceable(target)


def write_png_output(target: Path, data: bytes, provenance: Provenance) -> None:
    """Write the encoded PNG file `data` with a tag, as `create_output` does."""
    PngImagePlugin.putchunk(chunk := io.BytesIO(), b"tEXt", f"{_PNG_KEYWORD}\0{provenance.format_tag(target)}".encode())
    with create_output(target, provenance) as partial:
        partial.write_bytes(data[:_PNG_HEADER_BYTES] + chunk.getvalue() + data[_PNG_HEADER_BYTES:])


def _find_end(file: BinaryIO, text: str) -> int | None:
    """Return the offset after the first occurrence of `text` in `file`."""
    window = b""
    while chunk := file.read(_CHUNK_BYTES):
        window = window[-len(text) :] + chunk
        if (index := window.find(text.encode())) >= 0:
            return file.tell() - len(window) + index + len(text)
    return None


def _compute_checksum(file: BinaryIO, tag_end: int) -> str:
    """Hash all of `file` except the checksum and, in PNG, the CRC that follows it and depends on it."""
    file.seek(0)
    head = file.read(tag_end - _DIGEST_LENGTH)
    digest = hashlib.sha256(head)
    file.seek(tag_end + (_CRC_BYTES if head.startswith(b"\x89PNG") else 0))
    while chunk := file.read(_CHUNK_BYTES):
        digest.update(chunk)
    return digest.hexdigest()[:_DIGEST_LENGTH]
