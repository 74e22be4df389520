"""Writes a recording as a Minari dataset, in its HDF5 form."""

import json
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from worldmodels.episode import Ending
from worldmodels.errors import WorldModelsError
from worldmodels.store.atomic import locked, replacing, write_bytes, writing
from worldmodels.store.hdf5_output import hdf5_output
from worldmodels.store.interrupts import raise_deferred
from worldmodels.store.recording import Recording
from worldmodels.task import ActionSpace
from worldmodels.views import unpack

VERSION = "0.5.4"  # earlier ones take every image for a JPEG, and must refuse our files
DATA = "main_data.hdf5"
METADATA = "metadata.json"
OURS = "worldmodels"  # names what Minari has no place for, so that an import can restore it


def datasets_root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()


def _describe_actions(space: ActionSpace) -> dict[str, Any]:
    low, high = (bound.reshape(space.shape) for bound in space.bounds)
    if space.kind == "box":
        return _box(space.dtype, low, high)
    if space.kind == "multi_binary":
        return {"type": "MultiBinary", "n": space.dim if len(space.shape) == 1 else space.shape}
    start = low.astype(int).tolist()
    sizes = (high - low + 1).astype(int).tolist()
    if space.kind == "discrete":
        return {"type": "Discrete", "dtype": "int64", "start": start, "n": sizes}
    return {"type": "MultiDiscrete", "dtype": space.dtype, "start": start, "nvec": sizes}


def _box(dtype: str, low: np.ndarray, high: np.ndarray) -> dict[str, Any]:
    bounds = {"low": low.astype(dtype).tolist(), "high": high.astype(dtype).tolist()}
    return {"type": "Box", "dtype": dtype, "shape": low.shape, **bounds}


def write(recording: Recording, folder: Path, on_episode: Callable[[], object]) -> None:
    """Losslessly. The dataset appears under its name only once it is whole."""
    folder = folder.resolve()
    with locked(folder.with_name(f".{folder.name}.lock"), folder), writing(folder):
        if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
            raise WorldModelsError(
                f"{folder} exists already. It is unchanged; choose another path."
            )
        recording.check_finite()
        space = recording.action_space()
        meta = _describe(recording, space, folder)
        staging = folder.with_name(f".{folder.name}.tmp")
        try:
            with replacing(staging / "data" / DATA) as data, hdf5_output(data) as file:
                for index in range(len(recording)):
                    raise_deferred()
                    _write_episode(file, index, recording, space)
                    on_episode()
            meta["dataset_size"] = round((staging / "data" / DATA).stat().st_size / 1e6, 1)
            write_bytes(staging / "data" / METADATA, json.dumps(meta).encode())
            if folder.exists():
                folder.rmdir()  # Windows renames nothing onto a folder, even an empty one
            staging.replace(folder)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _describe(recording: Recording, space: ActionSpace, folder: Path) -> dict[str, Any]:
    root = datasets_root().resolve()
    name = folder.relative_to(root).as_posix() if root in folder.parents else folder.name
    name = re.sub(r"[^-\w/]", "_", name)
    header = recording.header
    states = _any_values(header.state_shape, header.state_dtype)
    if views := header.readings:
        parts = {export_name(x.name): _any_values(x.shape, np.dtype(x.kind)) for x in views}
        states = {"type": "Dict", "subspaces": parts}
    return {
        "dataset_id": name if re.search(r"-v\d+$", name) else f"{name}-v0",
        "minari_version": VERSION,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": len(recording),
        "total_steps": recording.transitions,
        "observation_space": json.dumps(states),
        "action_space": json.dumps(_describe_actions(space)),
        OURS: json.dumps(header.env),
    }


def export_name(view: str) -> str:
    """A slash would make a group."""
    return view.replace("/", ".")


def _any_values(shape: tuple[int, ...], dtype: np.dtype) -> dict[str, Any]:
    limits = (-np.inf, np.inf) if dtype.kind == "f" else (0, 1)
    limits = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else limits
    return _box(str(dtype), *(np.full(shape, limit) for limit in limits))


def _write_episode(file: h5py.File, index: int, recording: Recording, space: ActionSpace) -> None:
    episode = recording.episode(index)
    group = file.create_group(f"episode_{index}")
    group.attrs.update(id=index, total_steps=len(episode))
    group.attrs[f"{OURS}_ending"] = int(episode.ending)
    group.attrs[f"{OURS}_has_final"] = int(episode.final_state is not None)
    if episode.seed >= 0 and episode.label("options") < 0:  # else the seed would not repeat it
        group.attrs["seed"] = episode.seed
    # Minari needs a last observation; where none was recorded, the one before stands in.
    final = episode.states[-1] if episode.final_state is None else episode.final_state
    states = np.concatenate([episode.states, final[None]])
    views = unpack(recording.header.readings, states)
    arrays = {f"observations/{export_name(name)}": array for name, array in views.items()}
    for name, array in (arrays or {"observations": states}).items():
        group.create_dataset(name, data=array, compression="gzip", compression_opts=1)
    group["actions"] = episode.actions.reshape(len(episode), *space.shape)
    group["rewards"] = episode.rewards
    last = np.arange(len(episode)) == len(episode) - 1
    terminated = episode.ending == Ending.TERMINATED
    group["terminations"] = last & terminated
    group["truncations"] = last & (not terminated)
    group.create_group("infos")
