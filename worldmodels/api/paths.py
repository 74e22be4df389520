"""Paths as users give them."""

import os
from collections.abc import Sequence
from pathlib import Path

from worldmodels.store.recording import PathLike

# As a `list`, `checked` takes any iterable, such as a glob.
Files = PathLike | Sequence[PathLike] | list[PathLike]


def as_path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def as_paths(paths: Files) -> list[Path]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [Path(path).expanduser() for path in listed]
