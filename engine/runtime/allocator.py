"""Configures the C library's allocator, which holds the tensors of a CPU."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def retain_freed_memory() -> None:
    """Make glibc reuse freed tensors' pages, which it would otherwise return and fault in again at every step.

    This affects the whole process, so only commands call it.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
