"""Adds episodes to a file without ever writing into it.

HDF5 does not survive a kill in mid-write. So new episodes go into small finished files in
`NAME.parts/`, each named after the index of its first episode, and `join` builds a new whole
beside the old one before it takes its place.
"""

import errno
import io
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from worldmodels.episode import Episode, digest
from worldmodels.store import columns, layout
from worldmodels.store.atomic import replacing, write_bytes
from worldmodels.store.hdf5_output import hdf5_output
from worldmodels.store.recording import Recording


def folder(path: Path) -> Path:
    return path.with_name(f"{path.name}.parts")


def pending(path: Path) -> list[Path]:
    """The parts that are not yet in the file, oldest first."""
    parts = _listed(path)
    if not parts or not path.exists():
        return parts
    # A kill between the join and the clean-up leaves parts that are already in.
    with Recording(path) as whole:
        return [part for part in parts if not _holds(whole, part)]


def pieces(path: Path) -> list[Path]:
    """The file and its pending parts; or the parts alone, if they have never been joined."""
    unjoined = pending(path)
    return unjoined if unjoined and not path.exists() else [path, *unjoined]


def write_part(path: Path, first: int, header: layout.Header, episodes: Sequence[Episode]) -> None:
    # Built in memory, so that a full disk meets a plain write and not the HDF5 library.
    image = io.BytesIO()
    with h5py.File(image, "w") as file:
        layout.create(file, header)
        add(file, header, episodes)
    write_bytes(folder(path) / f"{first:010d}.h5", image.getvalue())


def add(file: h5py.File, header: layout.Header, episodes: Sequence[Episode]) -> None:
    """Append to a file that is being built."""
    for name in ("states", "actions", "rewards"):
        _extend(file[name], np.concatenate([getattr(episode, name) for episode in episodes]))
    blank = np.zeros(header.state_shape, header.state_dtype)
    finals = [blank if e.final_state is None else e.final_state for e in episodes]
    _extend(file[layout.FINAL_STATES], np.stack(finals))
    labels = {
        name: np.array([getattr(episode, name) for episode in episodes])
        for name in ("seed", "ending", "round", "source")
    }
    labels["has_final"] = np.array([e.final_state is not None for e in episodes], np.int64)
    labels["digest"] = np.array([digest([e.states], e.actions, e.rewards) for e in episodes])
    _add_episodes(
        file, np.array([len(episode) for episode in episodes]), labels, columns.gather(episodes)
    )


def join(path: Path, header: layout.Header | None = None) -> None:
    """Move the parts into the file. With a `header`, the file is made even if there are none."""
    sources = pending(path)
    if sources or (header is not None and not path.exists()):
        if path.exists():
            sources.insert(0, path)
        with replacing(path) as temporary:
            build(temporary, sources, header)
    with suppress(OSError):
        for part in _listed(path):
            part.unlink()
        for leftover in folder(path).glob(".*.tmp"):
            leftover.unlink()
        folder(path).rmdir()


def _listed(path: Path) -> list[Path]:
    return sorted(folder(path).glob("[0-9]" * 10 + ".h5"))


def _holds(whole: Recording, part: Path) -> bool:
    first = int(part.stem)
    if first >= len(whole):
        return False
    with Recording(part) as piece:
        return np.array_equal(whole.digests[first : first + len(piece)], piece.digests)


def build(target: Path, sources: list[Path], header: layout.Header | None) -> None:
    target.unlink(missing_ok=True)
    needed = sum(source.stat().st_size for source in sources) * 1.05 + (1 << 20)
    if shutil.disk_usage(target.parent).free < needed:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    extendable = False
    if sources:
        with Recording(sources[0]) as first:
            header = first.header
            extendable = first.version > 0 and first.file["states"].maxshape[0] is None
    assert header is not None
    if extendable:
        shutil.copy(sources[0], target)
    with hdf5_output(target, extend=extendable) as file:
        if not extendable:
            layout.create(file, header)
        for source in sources[1 if extendable else 0 :]:
            with Recording(source) as recording:
                _append(file, recording)
    Recording(target).close()


def _append(file: h5py.File, source: Recording) -> None:
    states, theirs = file["states"], source.file["states"]
    if source.version and states.chunks[0] == 1 and _same_storage(states, theirs):
        offset, origin = len(states), (0,) * (states.ndim - 1)
        states.resize(offset + source.transitions, axis=0)
        for row in range(source.transitions):
            mask, chunk = theirs.id.read_direct_chunk((row, *origin))
            states.id.write_direct_chunk((offset + row, *origin), chunk, mask)
    else:
        for slab in source.slabs(0, source.transitions):
            _extend(states, source.states(*slab))
    for slab in source.slabs(0, source.transitions):
        _extend(file["actions"], source.actions(*slab))
        _extend(file["rewards"], source.rewards(*slab))
    blank = np.zeros(source.header.state_shape, source.header.state_dtype)
    for first, last in source.slabs(0, len(source)):
        finals = (source.final_state(index) for index in range(first, last))
        _extend(file[layout.FINAL_STATES], np.stack([blank if f is None else f for f in finals]))
    _add_episodes(
        file, source.lengths, {**source.columns, "digest": source.digests}, source.optional
    )
    if not source.version:
        _keep_extras(file, source.file)


def _same_storage(ours: h5py.Dataset, theirs: h5py.Dataset) -> bool:
    traits = ("dtype", "chunks", "compression", "shuffle", "fletcher32")
    return all(getattr(ours, trait) == getattr(theirs, trait) for trait in traits)


def _keep_extras(file: h5py.File, classic: h5py.File) -> None:
    """Whatever else a user put into a classic file comes along."""
    for name in set(classic.attrs) - set(file.attrs):
        file.attrs[name] = classic.attrs[name]
    for name in set(classic) - set(file):
        link = classic.get(name, getlink=True)
        if isinstance(link, h5py.HardLink):
            classic.copy(name, file)
        else:
            file[name] = link


def _add_episodes(
    file: h5py.File, lengths: np.ndarray, labels: dict[str, np.ndarray], optional: dict[str, Any]
) -> None:
    first_rows = file.attrs["N_TRANSITIONS"], file.attrs["N_GAMES"]
    _extend(file["episodes"], file.attrs["N_TRANSITIONS"] + lengths.cumsum())
    for name in layout.EPISODE_COLUMNS:
        _extend(file[f"per_episode/{name}"], labels[name])
    file.attrs.modify("N_TRANSITIONS", file.attrs["N_TRANSITIONS"] + lengths.sum())
    file.attrs.modify("N_GAMES", file.attrs["N_GAMES"] + len(lengths))
    columns.write(file, optional, *first_rows)


def _extend(dataset: h5py.Dataset, rows: np.ndarray) -> None:
    size = len(dataset)
    dataset.resize(size + len(rows), axis=0)
    dataset[size:] = rows
