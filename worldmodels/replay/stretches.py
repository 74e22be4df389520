"""Logs cut into stretches of one length, so that their returns can be held against an agent's."""

from typing import NamedTuple

import numpy as np

from worldmodels.episode import Ending
from worldmodels.replay.history import History, Places

LONGEST = 1000  # steps
ENOUGH = 8  # stretches
LEAST_COVERED = 0.5  # of the logged steps


class Stretches(NamedTuple):
    """Each has that many `steps`, or fewer if its episode terminates in it. What is left of an
    episode that was only cut off is in none, since its return is not known."""

    places: Places
    steps: int
    returns: np.ndarray

    @classmethod
    def of(cls, history: History) -> "Stretches":
        """The longest of which there are enough, and which hold enough of the logs."""
        lengths = history.lengths
        terminated = history.endings == Ending.TERMINATED
        for steps in range(min(int(lengths.max()), LONGEST), 0, -1):
            covered = np.where(terminated, lengths, lengths - lengths % steps)
            counts = -(-covered // steps)
            if counts.sum() >= ENOUGH and covered.sum() >= LEAST_COVERED * history.steps:
                break
        episode = np.repeat(np.arange(len(lengths)), counts)
        step = steps * np.concatenate([np.arange(count) for count in counts])
        earned = np.concatenate([[0], np.cumsum(history.rewards, dtype=np.float64)])
        first = history.firsts[episode] + step
        end = first + np.minimum(steps, lengths[episode] - step)
        return cls(Places(episode, step), steps, earned[end] - earned[first])
