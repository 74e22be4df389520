"""Keeps freed memory for the next update."""

import ctypes
import platform

TRIM_THRESHOLD = -1  # glibc's names for `mallopt`
MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """By default glibc hands a large batch back to the system after every update, and faults
    its pages in again for the next. That can take a third of the time."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(TRIM_THRESHOLD, 256 << 20)
