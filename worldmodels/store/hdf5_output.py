"""Writes an HDF5 file so that a failed write is an ordinary exception.

When a write fails, the HDF5 library may carry on in silence, or fail to close the file and crash
the process at exit. So it writes through a stream that hides the failure from it.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from worldmodels.store import interrupts
from worldmodels.store.layout import bound_index_cache


class _Deferring(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            self.write_all(memoryview(data).cast("B"))
        except BaseException as error:
            interrupts.defer(error)
        return len(data)

    def write_all(self, data: memoryview) -> None:
        while data:
            data = data[super().write(data) :]

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except BaseException as error:
            interrupts.defer(error)
            return size or 0


@contextmanager
def hdf5_output(path: Path, *, extend: bool = False) -> Iterator[h5py.File]:
    """After an exception the file is of no use, so `path` should be a temporary one."""
    with (
        interrupts.deferring(),
        _Deferring(path, "r+" if extend else "w+") as stream,
        h5py.File(stream, "r+" if extend else "w") as file,
    ):
        bound_index_cache(file)
        yield file
