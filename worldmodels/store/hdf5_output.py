"""Writes an HDF5 file so that a full disk is an ordinary error.

When a write fails, the HDF5 library may carry on in silence, or fail to close the file and crash
the process at exit. So it writes through a stream that hides the failure until the file is closed.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py

from worldmodels.store.recording import bound_index_cache


class _Deferring(io.FileIO):
    error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while rest and self.error is None:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.error = error
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.error = self.error or error
            return size or 0


@contextmanager
def hdf5_output(path: Path, *, extend: bool = False) -> Iterator[h5py.File]:
    with _Deferring(path, "r+" if extend else "w+") as stream:
        try:
            with h5py.File(stream, "r+" if extend else "w") as file:
                bound_index_cache(file)
                yield file
        finally:
            if stream.error is not None:
                raise stream.error
