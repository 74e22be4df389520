"""Files that are replaced whole: a replay buffer's snapshot, and a reanalysed recording."""

import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from worldmodels.episode import Episode
from worldmodels.errors import WorldModelsError
from worldmodels.store import columns, layout, parts
from worldmodels.store.atomic import replacing
from worldmodels.store.hdf5_output import hdf5_output
from worldmodels.store.recording import SLAB_BYTES, Recording
from worldmodels.store.writer import recording_lock


def write_snapshot(
    path: Path, header: layout.Header, episodes: Iterable[Episode], counters: Mapping[str, Any]
) -> None:
    """Only an earlier snapshot is replaced, and only if nothing has been added to it."""
    with recording_lock(path):
        if parts.pending(path) or (path.exists() and path.stat().st_size and not _is_bare(path)):
            raise WorldModelsError(
                f"{path} holds more than a snapshot. It is unchanged; choose another path."
            )
        with replacing(path) as temporary, hdf5_output(temporary) as file:
            layout.create(file, header)
            waiting: list[Episode] = []
            for episode in episodes:
                waiting.append(episode)
                if len(waiting) == 256 or sum(e.states.nbytes for e in waiting) > SLAB_BYTES:
                    parts.add(file, header, waiting)
                    waiting = []
            if waiting:
                parts.add(file, header, waiting)
            text = json.dumps({**counters, "episodes": int(file.attrs["N_GAMES"])}).encode()
            file["counters"] = np.frombuffer(text, np.uint8)
            file.attrs.update(COUNTERS_BYTES=len(text), FORMAT_VERSION=layout.FORMAT_VERSION)


def _is_bare(path: Path) -> bool:
    with Recording(path) as file:
        return file.counters is not None and file.counters.get("episodes") == len(file)


def replace_columns(path: Path, episodes: Iterable[tuple[int, Episode]]) -> None:
    """Give numbered episodes new optional columns, in a copy that then replaces the recording.
    The caller holds the recording's lock."""
    with Recording(path) as source, replacing(path) as temporary:
        if source.version:
            shutil.copy(path, temporary)
        else:
            parts.build(temporary, [path], None)
        with hdf5_output(temporary, extend=True) as file:
            for index, episode in episodes:
                columns.write(file, columns.gather([episode]), source.span(index)[0], index)
