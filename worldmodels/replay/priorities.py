"""Draws rows in proportion to their weights."""

import math

import numpy as np


class Priorities:
    """A sum tree of two wide levels, so that a batch takes a few NumPy calls and no loop.

    Sums are always recomputed from the weights, so rounding errors never build up.
    """

    def __init__(self, size: int) -> None:
        self._width = min(max(math.isqrt(size) // 16, 8), 128)
        self._weights = np.zeros((math.ceil(size / self._width), self._width), np.float32)
        self._within = np.zeros(self._weights.shape)  # running sums inside each block
        self._totals = np.zeros(len(self._weights) + 1)  # of each block, after a zero
        self._ends: np.ndarray | None = None  # running sums of those
        self.weights = self._weights.reshape(-1)

    def set(self, rows: np.ndarray, weights: np.ndarray | float) -> None:
        self.weights[rows] = weights
        blocks = rows // self._width
        blocks = np.unique(blocks) if len(blocks) > 1024 else blocks
        self._within[blocks] = sums = self._weights.take(blocks, 0).cumsum(1, np.float64)
        self._totals[blocks + 1] = sums[:, -1]
        self._ends = None

    @property
    def total(self) -> float:
        return float(self._running()[-1])

    def _running(self) -> np.ndarray:
        if self._ends is None:
            self._ends = self._totals.cumsum()
        return self._ends

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """One row from each of `count` equal slices of the total. None has a weight of 0."""
        ends = self._running()
        points = (np.arange(count) + rng.random(count)) * (ends[-1] * (1 - 1e-12) / count)
        blocks = ends.searchsorted(points, "right") - 1
        within = self._within.take(blocks, 0)
        rest = np.minimum(points - ends[blocks], within[:, -1] * (1 - 1e-12))
        return blocks * self._width + (within > rest[:, None]).argmax(1)
