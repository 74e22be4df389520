"""Reads and writes Minari datasets in their HDF5 form.

The minari package is not used: its loader may make whatever environment a dataset names.
"""

import io
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from PIL import Image

from worldmodels.episode import Ending, Episode
from worldmodels.errors import WorldModelsError
from worldmodels.store import layout
from worldmodels.store.atomic import locked, replacing, write_bytes, writing
from worldmodels.store.hdf5_output import hdf5_output
from worldmodels.store.interrupts import raise_deferred
from worldmodels.store.recording import Recording
from worldmodels.task import ActionSpace, is_image

VERSION = "0.5.4"  # earlier ones take every image for a JPEG, and must refuse our files
_DATA = "main_data.hdf5"
_METADATA = "metadata.json"


def datasets_root() -> Path:
    return Path(os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()


def find(source: Path) -> Path | None:
    """The `data` folder of a dataset, given by path or by id."""
    places = [source / "data", source]
    if source.name in (_DATA, _METADATA):
        places.append(source.parent)
    if not source.exists():
        places.append(datasets_root() / source / "data")
    return next((place for place in places if (place / _METADATA).is_file()), None)


class MinariReader:
    """Observations come as one array, the entry at `key` if they are nested."""

    def __init__(self, folder: Path, key: str) -> None:
        self._path = folder / _DATA
        with layout.reading(self._path.parent):
            meta = json.loads((folder / _METADATA).read_bytes())
            if meta.get("data_format", "hdf5") != "hdf5":
                raise layout.LayoutError(
                    f'is in the {meta["data_format"]} format; only "hdf5" is read'
                )
            self.count = int(meta["total_episodes"])
            self.env_id = json.loads(meta.get("env_spec") or "{}").get("id")
            self.action_space = _parse_actions(json.loads(meta["action_space"]))
            self._parts = _choose(dict(_leaves(json.loads(meta["observation_space"]))), key)

    def __iter__(self) -> Iterator[Episode]:
        with layout.reading(self._path.parent), layout.open_unlocked(self._path) as file:
            for index in range(self.count):
                yield self._episode(file, f"episode_{index}")

    def _episode(self, file: h5py.File, name: str) -> Episode:
        steps = len(layout.dataset(file, f"{name}/rewards", 0))
        actions, rewards, terminations, truncations = (
            _read(file, f"{name}/{column}", steps)
            for column in ("actions", "rewards", "terminations", "truncations")
        )
        parts = [
            _read(file, f"{name}/observations{path}", steps + 1, tuple(space.get("shape", ())))
            for path, space in self._parts.items()
        ]
        states = parts[0]
        if len(parts) > 1 or states.ndim == 1:
            states = np.hstack([part.reshape(steps + 1, -1) for part in parts])
        ending = Ending.of(any(terminations[-1:]), any(truncations[-1:])) or Ending.CUT_SHORT
        seed = -1
        if "seed" in file[name].attrs and file[name].attrs.get_id("seed").dtype.kind in "iu":
            seed = int(file[name].attrs["seed"])
        rows = actions.reshape(steps, self.action_space.dim)
        # Minari draws 64-bit seeds, and the column is signed.
        seed = seed if seed < 2**63 else -1
        return Episode(states[:-1], rows, rewards.reshape(steps), ending, states[-1], seed)


def _read(file: h5py.File, name: str, rows: int, shape: tuple[int, ...] = ()) -> np.ndarray:
    """Images may be stored as JPEG files, one to a row."""
    node = layout.dataset(file, name, rows, ragged=True)
    size = max(math.prod(shape), math.prod(node.shape[1:])) * node.dtype.base.itemsize
    packed = len(shape) > 1 and node.ndim <= 2
    if rows * (math.prod(shape) if packed else size) > layout.MAX_IMPORT_BYTES:
        raise layout.LayoutError(f"has {name} past the limit of 512 MiB an episode")
    if not packed:
        return node[:rows]
    frames = np.empty((rows, *shape), np.uint8)
    for row in range(rows):
        with Image.open(io.BytesIO(node[row].tobytes()), formats=["JPEG"]) as image:
            if image.size != shape[1::-1]:
                raise layout.LayoutError(f"has an image of the wrong size in {name}")
            frames[row] = np.asarray(image).reshape(shape)
    return frames


def _leaves(space: dict[str, Any], path: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    if space["type"] == "Dict":
        for name in sorted(space["subspaces"]):
            yield from _leaves(space["subspaces"][name], f"{path}/{name}")
    elif space["type"] == "Tuple":
        for index, part in enumerate(space["subspaces"]):
            yield from _leaves(part, f"{path}/_index_{index}")
    elif space["type"] != "Text":
        yield path, space


def _choose(leaves: dict[str, dict[str, Any]], key: str) -> dict[str, dict[str, Any]]:
    """The one image under `key`, or else all the numbers there."""
    names = {path: path.replace("_index_", "") for path in leaves}
    under = {p: s for p, s in leaves.items() if not key or f"{names[p]}/".startswith(f"/{key}/")}
    images = {path: space for path, space in under.items() if is_image(space.get("shape"))}
    if not under or len(images) > 1:
        keys = ", ".join(name[1:] for name in names.values())
        raise layout.LayoutError(f"has the observations {keys}: set general.observation_key to one")
    return images or under


def _parse_actions(space: dict[str, Any]) -> ActionSpace:
    kind = space["type"]
    if kind == "Box":
        return ActionSpace.between(
            "box", space["shape"], space["dtype"], space["low"], space["high"]
        )
    if kind == "MultiBinary":
        zeros = np.zeros(space["n"])
        return ActionSpace.between("multi_binary", zeros.shape, "int8", zeros, zeros + 1)
    if kind not in ("Discrete", "MultiDiscrete"):
        raise layout.LayoutError(f"has {kind} actions, which are not supported")
    sizes = np.array(space.get("nvec", space.get("n")))
    low = np.zeros_like(sizes) + space.get("start", 0)
    name = "discrete" if kind == "Discrete" else "multi_discrete"
    return ActionSpace.between(name, sizes.shape, space["dtype"], low, low + sizes - 1)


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
            with replacing(staging / "data" / _DATA) as data, hdf5_output(data) as file:
                for index in range(len(recording)):
                    raise_deferred()
                    _write_episode(file, index, recording.episode(index), space)
                    on_episode()
            meta["dataset_size"] = round((staging / "data" / _DATA).stat().st_size / 1e6, 1)
            write_bytes(staging / "data" / _METADATA, json.dumps(meta).encode())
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
    dtype = header.state_dtype
    limits = (-np.inf, np.inf) if dtype.kind == "f" else (0, 1)
    limits = (np.iinfo(dtype).min, np.iinfo(dtype).max) if dtype.kind in "iu" else limits
    states = _box(str(dtype), *(np.full(header.state_shape, limit) for limit in limits))
    return {
        "dataset_id": name if re.search(r"-v\d+$", name) else f"{name}-v0",
        "minari_version": VERSION,
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "total_episodes": len(recording),
        "total_steps": recording.transitions,
        "observation_space": json.dumps(states),
        "action_space": json.dumps(_describe_actions(space)),
    }


def _write_episode(file: h5py.File, index: int, episode: Episode, space: ActionSpace) -> None:
    group = file.create_group(f"episode_{index}")
    group.attrs.update(id=index, total_steps=len(episode))
    if episode.seed >= 0 and episode.label("options") < 0:  # else the seed would not repeat it
        group.attrs["seed"] = episode.seed
    # Minari needs a last observation; where none was recorded, the one before stands in.
    final = episode.states[-1] if episode.final_state is None else episode.final_state
    states = np.concatenate([episode.states, final[None]])
    group.create_dataset("observations", data=states, compression="gzip", compression_opts=1)
    group["actions"] = episode.actions.reshape(len(episode), *space.shape)
    group["rewards"] = episode.rewards
    last = np.arange(len(episode)) == len(episode) - 1
    terminated = episode.ending == Ending.TERMINATED
    group["terminations"] = last & terminated
    group["truncations"] = last & (not terminated)
    group.create_group("infos")
