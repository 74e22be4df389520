"""A recording's optional columns, which learners with a replay buffer use.

A file has a column if any of its episodes has. The other episodes hold the column's blank.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import h5py
import numpy as np

from worldmodels.episode import EPISODE_BLANKS, STEP_BLANKS, Episode, digest
from worldmodels.errors import WorldModelsError
from worldmodels.store import layout

_BLANKS: dict[str, Any] = {f"per_step/{name}": blank for name, blank in STEP_BLANKS.items()}
_BLANKS |= {f"per_episode/{name}": blank for name, blank in EPISODE_BLANKS.items()}


def present(file: h5py.File, steps: int, episodes: int) -> dict[str, h5py.Dataset]:
    """The optional datasets of a file, checked, by path."""
    found = {}
    for path, blank in _BLANKS.items():
        group, name = path.split("/")
        if isinstance(file.get(group, getlink=True), h5py.HardLink) and name in list(file[group]):
            found[path] = layout.dataset(file, path, steps if group == "per_step" else episodes)
            if found[path].ndim != 1 + blank.ndim:
                raise layout.LayoutError(f"is inconsistent: {path!r} has the wrong shape")
    return found


def gather(episodes: Sequence[Episode]) -> dict[str, np.ndarray]:
    """The episodes' optional columns end to end, by path."""
    found = {}
    for name, blank in STEP_BLANKS.items():
        if given := [e.per_step[name] for e in episodes if name in e.per_step]:
            row = given[0].shape[1:]
            if any(column.shape[1:] != row for column in given):
                raise WorldModelsError(f"The episodes' {name!r} columns differ in width.")
            parts = [e.per_step.get(name, np.full((len(e), *row), blank)) for e in episodes]
            found[f"per_step/{name}"] = np.concatenate(parts).astype(blank.dtype)
    for name, blank in EPISODE_BLANKS.items():
        if any(name in e.per_episode for e in episodes):
            values = [e.per_episode.get(name, blank) for e in episodes]
            found[f"per_episode/{name}"] = np.array(values, blank.dtype)
    return found


def checksum(episode: Episode) -> int:
    """Of what the episode's digest leaves out: its final state and its optional columns.

    Blank columns do not count, since a file gives them to an episode when another brings them."""
    arrays = [] if episode.final_state is None else [episode.final_state]
    blanks = STEP_BLANKS | EPISODE_BLANKS
    for name, given in sorted({**episode.per_step, **episode.per_episode}.items()):
        values = np.asarray(given).astype(blanks[name].dtype)
        if values.tobytes() != blanks[name].tobytes() * values.size:
            arrays += [np.frombuffer(name.encode(), np.uint8), values]
    return digest(arrays)


def write(file: h5py.File, columns: Mapping[str, Any], first_step: int, first_episode: int) -> None:
    """Write arrays or datasets at these rows, then pad every optional column to the file's size."""
    counts = {"per_step": file.attrs["N_TRANSITIONS"], "per_episode": file.attrs["N_GAMES"]}
    for path, rows in columns.items():
        if path not in file:
            row = rows.shape[1:]
            dtype = _BLANKS[path].dtype
            storage = {"chunks": (256, *row), "compression": "lzf", "fletcher32": True}
            file.create_dataset(path, (0, *row), dtype, maxshape=(None, *row), **storage)
            version = max(file.attrs["FORMAT_VERSION"], layout.COLUMNS_VERSION)
            file.attrs.modify("FORMAT_VERSION", version)
    held = {f"{group}/{name}" for group in counts for name in file.get(group, ())}
    for path in sorted(held & _BLANKS.keys()):
        dataset = file[path]
        group = path.split("/")[0]
        size = len(dataset)
        dataset.resize(counts[group], axis=0)
        dataset[size:] = _BLANKS[path].item()
        if (rows := columns.get(path)) is not None:
            first = first_step if group == "per_step" else first_episode
            for start in range(0, len(rows), 1 << 16):
                slab = rows[start : start + (1 << 16)]
                dataset[first + start : first + start + len(slab)] = slab
