"""Reads folders of one `.npz` file for each episode, as other World Models code writes them."""

import math
import re
import zipfile
import zlib
from pathlib import Path

import numpy as np

from worldmodels.episode import Ending, Episode
from worldmodels.errors import WorldModelsError
from worldmodels.store.layout import MAX_IMPORT_BYTES

_NAMES = {
    "obs": ("obs", "action", "reward", "done"),
    "observations": ("observations", "actions", "rewards", "terminals"),
}


def episode_files(folder: Path) -> list[Path]:
    """In natural order: rollout_2 before rollout_10."""

    def order(path: Path) -> list[str]:
        return [part.zfill(20) for part in re.split(r"(\d+)", path.as_posix())]

    found = [folder] if folder.is_file() else folder.rglob("*")
    # A leading dot marks the twins that macOS adds to archives.
    return sorted((p for p in found if p.suffix.lower() == ".npz" and p.name[0] != "."), key=order)


def read_episode(path: Path) -> Episode:
    try:
        with zipfile.ZipFile(path) as archive:
            present = {name.removesuffix(".npy") for name in archive.namelist()}
            names = next((v for v in _NAMES.values() if present >= set(v[:2])), None)
            if names is None:
                raise ValueError(
                    f"it has {sorted(present)}, not obs/action or observations/actions"
                )
            states, actions, rewards, ends = (
                _read_array(archive, name) if name in present else None for name in names
            )
        assert states is not None and actions is not None
        return _align(states, actions, rewards, ends, after=names[0] == "observations")
    except (
        OSError,
        ValueError,
        KeyError,
        EOFError,
        RuntimeError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise WorldModelsError(f"Cannot import {path}: {error}.") from error


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(f"{name}.npy") as stream:
        old = np.lib.format.read_magic(stream) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, _, dtype = read(stream)
        if dtype.kind not in "buif" or not shape:
            raise ValueError(f"{name} is not an array of numbers, and pickles are never loaded")
        if math.prod(shape) * dtype.itemsize > MAX_IMPORT_BYTES:
            raise ValueError(f"{name} has shape {shape}, past the limit of 512 MiB an episode")
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)


def _align(
    states: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray | None,
    ends: np.ndarray | None,
    after: bool,
) -> Episode:
    """With `after`, row t of the observations is what followed action t, unless there is one
    more of them than there are steps. Actions that were drawn but never taken are dropped."""
    steps = len(rewards) if rewards is not None else min(len(states), len(actions))
    wrong_ends = ends is not None and ends.size != steps
    wrong_rewards = rewards is not None and rewards.size != steps
    if len(states) - steps not in (0, 1) or len(actions) < steps or wrong_ends or wrong_rewards:
        raise ValueError(f"its arrays do not have one row for each of {steps} steps")
    first = int(after and len(states) == steps and steps > 0)
    rewards = np.zeros(steps) if rewards is None else rewards.reshape(-1)
    ending = Ending.UNKNOWN
    if ends is not None and steps:
        ending = Ending.TERMINATED if ends.reshape(-1)[-1] else Ending.CUT_SHORT
    count = steps - first
    final = states[count] if len(states) > count else None
    rows = actions[first:steps].reshape(count, math.prod(actions.shape[1:]))
    return Episode(states[:count], rows, rewards[first:], ending, final)
