"""One episode in memory.

The time rule, everywhere: `states[t]` is seen, `actions[t]` is taken, then `rewards[t]` and
`states[t + 1]` follow.
"""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from itertools import chain

import numpy as np


class Ending(IntEnum):
    UNKNOWN = 0  # classic files do not say
    TERMINATED = 1
    TRUNCATED = 2
    CUT_SHORT = 3  # stopped by the recorder, not by the environment

    @classmethod
    def of(cls, terminated: bool, truncated: bool) -> "Ending | None":
        """Termination wins when Gymnasium sets both flags."""
        if terminated:
            return cls.TERMINATED
        return cls.TRUNCATED if truncated else None


@dataclass(frozen=True)
class Episode:
    states: np.ndarray  # [T, *state_shape]
    actions: np.ndarray  # [T, A]
    rewards: np.ndarray  # [T]
    ending: Ending = Ending.UNKNOWN
    final_state: np.ndarray | None = None  # [*state_shape], seen after the last action
    seed: int = -1
    round: int = -1
    source: int = 0  # for latents, the digest of the episode that was encoded

    def __len__(self) -> int:
        return len(self.rewards)


def digest(blocks: Iterable[np.ndarray], *more: np.ndarray) -> int:
    """A 63-bit hash of the arrays' bytes, however they are split into blocks."""
    state = hashlib.sha256()
    for array in chain(blocks, more):
        state.update(np.ascontiguousarray(array).data)
    return int.from_bytes(state.digest()[:8]) >> 1
