"""A history's frames, on the device where V learns from them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


class Frames:
    """Its rows are the history's. On a CPU it shares the `episodes`' memory."""

    def __init__(self, episodes: Sequence[np.ndarray], device: torch.device) -> None:
        self._episodes = [torch.from_numpy(frames).to(device) for frames in episodes]
        self._firsts = np.cumsum([0, *map(len, episodes[:-1])])

    def at(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """The frame of each of the `rows` `[N]`, and the one before it in its episode."""
        episodes = np.searchsorted(self._firsts, rows, "right") - 1
        steps = rows - self._firsts[episodes]
        return self._gather(episodes, steps), self._gather(episodes, np.maximum(steps - 1, 0))

    def _gather(self, episodes: np.ndarray, steps: np.ndarray) -> Tensor:
        """Consecutive steps are copied as one slice."""
        begins = np.flatnonzero(np.r_[True, (np.diff(steps) != 1) | (np.diff(episodes) != 0)])
        sizes = np.diff(begins, append=len(steps))
        runs = np.stack([episodes[begins], steps[begins], sizes], 1).tolist()
        return torch.cat([self._episodes[each][step : step + size] for each, step, size in runs])
