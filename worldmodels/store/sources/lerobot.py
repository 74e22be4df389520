"""Reads LeRobot datasets, versions 2 and 3: Parquet files of steps, and videos."""

import io
import json
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from worldmodels.errors import WorldModelsError, missing_extra
from worldmodels.store import layout
from worldmodels.store.rows import LazyRows
from worldmodels.store.sources.film import Film
from worldmodels.store.sources.log import Log, Rows, Source, files_in, part

BATCH_ROWS = 256
# `next.done` is left out: it is set at the end of every episode, however that came about.
USUAL = {"reward": ("next.reward", "reward"), "done": ()}


def source(path: Path) -> Source | None:
    if not (file := path / "meta/info.json").is_file():
        return None
    try:
        import pyarrow  # noqa: F401
    except ImportError as error:
        raise missing_extra("lerobot", f"{path} is a LeRobot dataset. It") from error
    with layout.reading(file):
        dataset = _Dataset(path, json.loads(file.read_bytes()))
    env = {"steps_per_second": dataset.rate}
    return Source(f"LeRobot {dataset.version}", dataset.logs, env=env, filmed=True)


class _Dataset:
    def __init__(self, root: Path, info: dict[str, Any]) -> None:
        self.version = str(info["codebase_version"])
        if not self.version.startswith(("v2.", "v3.")):
            raise layout.LayoutError(f"is of LeRobot {self.version}; only v2 and v3 are read")
        self.rate = float(info["fps"])
        self._root = root
        self._count = int(info["total_episodes"])
        self._chunk = int(info.get("chunks_size", 1000))
        self._cameras = [key for key, x in info["features"].items() if x["dtype"] == "video"]
        if any(Path(key).name != key or key == ".." for key in self._cameras):
            raise layout.LayoutError("names a camera that would lie outside the dataset")
        self._opened = cache(Film)
        self._places = {
            row["episode_index"]: row
            for file in files_in(root / "meta/episodes", ".parquet")
            for batch in _batches(file, ("episode_index", "videos/"))
            for row in batch.to_pylist()
        }

    def logs(self) -> Iterator[Log]:
        import pyarrow

        found = 0
        playing: dict[str, Film] = {}
        try:
            for index, pieces in groupby(self._pieces(), key=lambda piece: piece[0]):
                steps = pyarrow.Table.from_batches([batch for _, batch in pieces])
                name = f"episode {index} of {self._root}"
                arrays: dict[str, Callable[[], Rows]] = {
                    key: partial(_column, name, key, steps[key]) for key in steps.column_names
                }
                for key in self._cameras:
                    arrays[key] = partial(self._frames, key, index, len(steps), playing)
                found += 1
                yield Log(name, arrays, whole=True, usual=USUAL)
        finally:
            for video in playing.values():
                video.close()
        if found != self._count:
            raise WorldModelsError(
                f"{self._root} should have {self._count:,} episodes, but its data folder holds "
                f"{found:,}. Fetch the rest, or correct total_episodes in meta/info.json."
            )

    def _pieces(self) -> Iterator[tuple[int, Any]]:
        """Runs of rows that belong to one episode."""
        for file in files_in(self._root / "data", ".parquet"):
            with layout.reading(file):
                for batch in _batches(file):
                    episodes = batch["episode_index"].to_numpy()
                    starts = np.flatnonzero(np.diff(episodes, prepend=-1)).tolist()
                    for start, stop in zip(starts, [*starts[1:], len(batch)], strict=True):
                        yield int(episodes[start]), batch[start:stop]

    def _frames(self, key: str, index: int, steps: int, playing: dict[str, Film]) -> Rows:
        """In version 3, episodes follow one another in a shared file."""
        shared = self.version.startswith("v3.")
        first = 0
        name = f"chunk-{index // self._chunk:03d}/{key}/episode_{index:06d}.mp4"
        if shared:
            with layout.reading(self._root / "meta/episodes"):
                chunk, file, seconds = (
                    self._places[index][f"videos/{key}/{column}"]
                    for column in ("chunk_index", "file_index", "from_timestamp")
                )
                name = f"{key}/chunk-{chunk:03d}/file-{file:03d}.mp4"
                first = round(seconds * self.rate)
        video = self._opened(self._root / "videos" / name)
        if (earlier := playing.get(key, video)) is not video:
            earlier.close()
        playing[key] = video
        if not 0 <= first <= video.count - steps or (not shared and video.count != steps):
            raise WorldModelsError(
                f"{video.path} has {video.count:,} frames, but episode {index} has {steps:,} rows"
                + (f", from frame {first:,} on." if shared else ".")
            )
        return part(video.rows(), first, first + steps)


def _batches(file: Path, prefixes: tuple[str, ...] = ("",)) -> Iterator[Any]:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(file) as opened:
        names = [name for name in opened.schema_arrow.names if name.startswith(prefixes)]
        yield from opened.iter_batches(BATCH_ROWS, columns=names)


def _column(episode: str, key: str, values: Any) -> Rows:
    """Without videos, a camera's column holds a PNG or JPEG file in each row."""

    def decoded(start: int, stop: int) -> np.ndarray:
        files = (io.BytesIO(row["bytes"]) for row in values[start:stop].to_pylist())
        with layout.reading(Path(episode)):
            return np.stack([np.asarray(Image.open(x, formats=["PNG", "JPEG"])) for x in files])

    if isinstance(values[0].as_py(), dict):
        first = decoded(0, 1)
        return LazyRows((len(values), *first.shape[1:]), first.dtype, decoded)
    with layout.reading(Path(episode)):
        array = np.array(values.to_pylist())
    if array.dtype.kind not in "buif":
        raise WorldModelsError(f"Cannot import {episode}: {key} is not an array of numbers.")
    return array
