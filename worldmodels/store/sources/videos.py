"""Reads a folder in which each episode is a CSV file, and a video for each camera."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

import numpy as np

from worldmodels.errors import WorldModelsError
from worldmodels.store.sources import film, table
from worldmodels.store.sources.film import Film
from worldmodels.store.sources.keys import role_of
from worldmodels.store.sources.log import Log, Rows, Source, files_in
from worldmodels.store.sources.table import Table

_CLOCK = re.compile(r"(t|time|timestamp|timestep|frame|step|index|idx|unnamed)([\W_\d].*)?")


def source(path: Path) -> Source | None:
    videos = files_in(path, *film.SUFFIXES)
    if not videos:
        return None
    tables = files_in(path, *table.SUFFIXES)
    if path.is_file():
        tables = [file for file in map(path.with_suffix, table.SUFFIXES) if file.is_file()]
    episodes = _paired(videos, tables)
    opened = cache(Film)
    rate = opened(videos[0]).rate
    env = {"steps_per_second": rate} if rate > 0 else {}
    return Source("videos and CSV", partial(_logs, episodes, opened), env=env, filmed=True)


def _paired(videos: list[Path], tables: list[Path]) -> dict[Path, dict[str, Path]]:
    """The videos of each table, by camera. A video's name begins with its table's, or else the
    table is alone in their folder."""
    in_folder = defaultdict(list)
    by_name = defaultdict(list)
    for file in tables:
        in_folder[file.parent].append(file)
        by_name[file.stem].append(file)
    episodes: dict[Path, dict[str, Path]] = {file: {} for file in tables}
    unnamed = []
    for video in videos:
        for end in reversed([mark.start() for mark in re.finditer(r"[-_. ]|$", video.stem)]):
            named = by_name[video.stem[:end]]
            if len(found := [x for x in named if x.parent == video.parent] or named) == 1:
                _add(episodes[found[0]], video.stem[end + 1 :], video)
                break
        else:
            unnamed.append(video)
    taken = {file for file, cameras in episodes.items() if cameras}
    for video in unnamed:
        near = in_folder[video.parent]
        if len(near) != 1 or near[0] in taken:
            raise WorldModelsError(f"{video} has no CSV of actions, such as {video.stem}.csv.")
        _add(episodes[near[0]], video.stem, video)
    for file, cameras in episodes.items():
        if not cameras:
            raise WorldModelsError(f"{file} has no video, such as {file.stem}.mp4.")
    if all(len(cameras) == 1 for cameras in episodes.values()):
        return {file: {"camera": min(cameras.values())} for file, cameras in episodes.items()}
    return episodes


def _add(cameras: dict[str, Path], name: str, video: Path) -> None:
    if (other := cameras.setdefault(name or "camera", video)) != video:
        raise WorldModelsError(f"{other} and {video} are the same camera's. Keep one of them.")


def _logs(episodes: dict[Path, dict[str, Path]], opened: Callable[[Path], Film]) -> Iterator[Log]:
    for path, cameras in episodes.items():
        rows = Table(path)
        if shared := set(cameras) & set(rows.names):
            raise WorldModelsError(f"{path} has a column named as the camera {min(shared)!r}.")
        clocks = [name for name in rows.names if _CLOCK.fullmatch(name.lower())]
        _check_order(rows, clocks)
        arrays: dict[str, Callable[[], Rows]] = {x: partial(rows.column, x) for x in rows.names}
        with ExitStack() as stack:
            for name, video in cameras.items():
                stack.callback(opened(video).close)
                arrays[name] = partial(_frames, opened(video), rows)
            numbers = [x for x in rows.names if x not in clocks and rows.has_numbers(x)]
            usual = _usual(numbers, list(cameras))
            yield Log(str(path), arrays, whole=True, usual=usual, columns=rows.names)


def _usual(columns: list[str], cameras: list[str]) -> dict[str, tuple[str, ...]]:
    """Unless some columns are named as actions, all that have no other role are."""
    seen = [name for name in columns if name.lower().startswith(("obs", "state"))]
    others = [name for name in columns if name not in seen and not role_of(name)]
    named = [name for name in columns if re.match(r"(actions?|act)([\W_\d]|$)", name.lower())]
    return {"observation": (*cameras, *seen), "action": tuple(named or others)}


def _frames(video: Film, rows: Table) -> Rows:
    if video.count - len(rows) not in (0, 1):
        raise WorldModelsError(
            f"{video.path} has {video.count:,} frames, but {rows.path.name} has {len(rows):,} "
            "rows. Each frame needs a row, except perhaps the last."
        )
    return video.rows()


def _check_order(rows: Table, clocks: list[str]) -> None:
    for name in clocks:
        try:
            falls = np.flatnonzero(np.diff(rows.column(name)) < 0)
        except WorldModelsError:  # a date, say
            continue
        if len(falls):
            raise WorldModelsError(
                f"{rows.path} is out of order: {name!r} falls after {falls[0] + 1} rows. Sort it."
            )
