"""A sample of states, each with the one that followed it."""

from collections.abc import Sequence

import numpy as np

from worldmodels import seeding
from worldmodels.store.recording import Recording

MOST = 1500
MOST_BYTES = 20 << 20
ORDINARY = 0.98


def frame_pairs(files: Sequence[Recording]) -> tuple[np.ndarray, np.ndarray]:
    """As V takes them. The oddest are left out: a title screen would count as everything moving."""
    rng = seeding.generator("pairs")
    wanted = max(min(MOST, MOST_BYTES // files[0].header.state_bytes), 2)
    total = sum(file.transitions for file in files)
    pairs = []
    for file in files:
        count = min(-(-wanted * file.transitions // total), file.transitions)
        rows = np.sort(rng.choice(file.transitions, count, replace=False))
        # An episode's last state is paired with itself.
        lengths = 2 - np.isin(rows + 1, file.bounds)
        for row, length in zip(rows.tolist(), lengths.tolist(), strict=True):
            pairs.append(file.as_inputs(file.states(row, row + length))[[0, -1]])
    sample = np.stack(pairs)
    mean = sample.mean((0, 1), np.float32)
    oddness = np.array([max(np.abs(state - mean).mean() for state in pair) for pair in sample])
    kept = sample[oddness <= np.quantile(oddness, ORDINARY, method="higher")]
    return kept[:, 0], kept[:, 1]
