"""Reads `.npz` files a block at a time, and never unpickles."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path, PureWindowsPath

import numpy as np
from PIL import Image

from worldmodels.errors import WorldModelsError
from worldmodels.store import layout
from worldmodels.store.rows import LazyRows
from worldmodels.store.sources.log import Log, Rows, Source, files_in

_SYMPTOMS = (OSError, ValueError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


def source(path: Path) -> Source | None:
    files = files_in(path, ".npz")
    return Source(".npz", partial(_logs, files)) if files else None


def _logs(files: list[Path]) -> Iterator[Log]:
    for path in files:
        with ExitStack() as stack:
            with _reading(path):
                archive = stack.enter_context(zipfile.ZipFile(path))
            arrays = {
                name.removesuffix(".npy"): partial(_open, path, archive, name, stack)
                for name in archive.namelist()
            }
            yield Log(str(path), arrays)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except _SYMPTOMS as error:
        raise WorldModelsError(f"Cannot import {path}: {error}.") from error


def _open(path: Path, archive: zipfile.ZipFile, member: str, stack: ExitStack) -> Rows:
    name = member.removesuffix(".npy")
    with _reading(path):
        stream = stack.enter_context(archive.open(member))
        old = np.lib.format.read_magic(stream) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, by_columns, dtype = header(stream)
        if dtype.kind not in "buifU" or not shape:
            raise ValueError(f"{name} is not an array of numbers, and pickles are never loaded")
        offset = stream.tell()
        row_bytes = math.prod(shape[1:]) * dtype.itemsize
        at_once = by_columns or dtype.kind == "U"
        too_large = at_once and shape[0] * row_bytes > layout.MAX_IMPORT_BYTES
        if too_large or shape[0] > layout.MAX_TRANSITIONS or row_bytes > layout.MAX_IMPORT_BYTES:
            raise ValueError(f"{name} has the shape {shape}, which is past the limit")
        if at_once:
            stream.seek(0)
            array = np.lib.format.read_array(stream, allow_pickle=False)
            return _pictures(path, name, array) if dtype.kind == "U" else array

    def read(start: int, stop: int) -> np.ndarray:
        with _reading(path):
            stream.seek(offset + start * row_bytes)
            data = stream.read((stop - start) * row_bytes)
            if len(data) < (stop - start) * row_bytes:
                raise ValueError(f"{name} is cut short")
            return np.frombuffer(data, dtype).reshape(stop - start, *shape[1:])

    return LazyRows(shape, dtype, read)


def _pictures(path: Path, name: str, files: np.ndarray) -> LazyRows:
    """Stable Baselines stores each frame's path. They lie in a folder beside the archive."""

    def picture(file: str) -> np.ndarray:
        *_, folder, own = "", "", *PureWindowsPath(file).parts
        if not own.lower().endswith((".jpg", ".png")) or folder in ("..", "\\"):
            raise ValueError(f"{name} is not an array of numbers, or of pictures' paths")
        with Image.open(path.parent / folder / own, formats=["JPEG", "PNG"]) as image:
            return np.asarray(image)

    def read(start: int, stop: int) -> np.ndarray:
        with _reading(path):
            return np.stack([picture(str(file)) for file in files[start:stop]])

    return LazyRows((len(files), *read(0, 1).shape[1:]), np.dtype(np.uint8), read)
