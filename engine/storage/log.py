"""`log.jsonl`: one JSON object for every step. A user may edit the file between runs or during one."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from allaprima.engine.errors import UsageError
from allaprima.engine.storage.files import write_atomic


def truncate_log(path: Path, last_step: int) -> None:
    """Remove the records after `last_step` and an incomplete last record. Keep every other nonblank line."""
    original = path.read_bytes() if path.exists() else b""
    try:
        text = original.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text ({error.reason} at byte {error.start}); save it as UTF-8") from None
    lines = text.rstrip("\0").encode().splitlines()  # a power failure can leave NUL bytes at the end
    if lines and lines[-1].startswith(b"{") and _parse_step(lines[-1]) is None and not text.endswith("\n"):
        lines.pop()
    kept = b"".join(line + b"\n" for line in lines if line.strip() and (_parse_step(line) or 0) <= last_step)
    if kept != original:
        write_atomic(path, kept)


def append_records(path: Path, records: Iterable[Mapping[str, Any]], *, sync: bool = False) -> None:
    """Append one line for each record. The file is reopened on each call, because editors replace it on save."""
    with path.open("a+b") as file:
        file.seek(max(0, file.tell() - 1))
        if file.read(1) not in (b"", b"\n"):
            file.write(b"\n")
        for record in records:
            row = {key: float(f"{value:.6g}") if isinstance(value, float) else value for key, value in record.items()}
            file.write(json.dumps(row).encode() + b"\n")
        if sync:
            file.flush()
            os.fsync(file.fileno())


def _parse_step(line: bytes) -> int | None:
    try:
        return int(json.loads(line)["step"])
    except (ValueError, KeyError, TypeError):
        return None
