"""Versions of the rules by which a scan interprets a directory. A stored run keeps the version that it started with.

| Version | Change |
|---|---|
| 1 | The version of a run that stores none |
| 2 | `traina` and `traincat` are splits. Side-by-side pairs and files with several frames are errors. |
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

LATEST_RULES = 2

# Not a parameter, because scans are called by `scan_dataset` methods, which plugins implement.
_version = ContextVar("data_rules", default=LATEST_RULES)


def get_rules_version() -> int:
    return _version.get()


@contextmanager
def use_rules(version: int) -> Iterator[None]:
    """Apply `version` to the scans in the block."""
    token = _version.set(version)
    try:
        yield
    finally:
        _version.reset(token)
