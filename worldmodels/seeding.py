"""Every random number comes from the run's seed and a name for what it is for.

No generator lives across epochs, generations or episodes, so resuming needs no generator state.
Environment seeds fall in three separate ranges: test, validation and training.
"""

import hashlib
import json
import math
from collections.abc import Iterator

import numpy as np

from worldmodels.errors import WorldModelsError

TEST_SEEDS = range(0, 1_000_000)
VALIDATION_SEEDS = range(1_000_000, 2_000_000)
TRAINING_SEEDS = range(2_000_000, 2**31)
NOISE_MEMORY = 0.7


def fingerprint(*parts: object) -> str:
    """A short, stable name for JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def derive(*parts: object) -> int:
    """A 63-bit seed."""
    return int(fingerprint(*parts), 16) >> 1


def generator(*parts: object) -> np.random.Generator:
    return np.random.default_rng(derive(*parts))


def unseen_seeds(first: int, count: int) -> range:
    if count < 1 or first not in TEST_SEEDS or first + count - 1 not in TEST_SEEDS:
        raise WorldModelsError(
            f"This needs at least 1 episode, on seeds from 0 to {TEST_SEEDS[-1]:,}. "
            "Higher seeds are kept for training and validation."
        )
    return range(first, first + count)


def episode_seeds(pool: range, first: int, count: int, *stream: object) -> list[int]:
    """Seeds for episodes `first` onwards of a stream. They are consecutive, so none repeats."""
    offset = derive(*stream)
    return [pool[(offset + index) % len(pool)] for index in range(first, first + count)]


def correlated_noise(rng: np.random.Generator, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Standard deviates that keep part of their last value, so that they add up to manoeuvres."""
    noise = np.zeros(shape)
    while True:
        noise = NOISE_MEMORY * noise + math.sqrt(1 - NOISE_MEMORY**2) * rng.standard_normal(shape)
        yield noise
