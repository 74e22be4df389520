"""One episode in memory.

The time rule, everywhere: `states[t]` is seen, `actions[t]` is taken, then `rewards[t]` and
`states[t + 1]` follow.
"""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import chain
from typing import Any

import numpy as np

from worldmodels.errors import WorldModelsError

# The optional columns, each with what it holds when it is not given. docs/formats.md explains them.
STEP_BLANKS: dict[str, np.ndarray] = {
    "informed": np.array(False),
    "player": np.array(0, np.int16),
    "legal": np.array([True]),
    "policy": np.array([np.nan], np.float32),
    "value": np.array(np.nan, np.float32),
    "priority": np.array(np.nan, np.float32),
    "sampled": np.array(0, np.int32),
}
EPISODE_BLANKS: dict[str, np.ndarray] = {
    "level": np.array(0),
    "agent": np.array(-1),
    "version": np.array(-1),
    "analysed": np.array(-1),
    "options": np.array(-1),
    "evicted": np.array(0),
    "final_player": np.array(0),
    "final_value": np.array(np.nan),
}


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
    per_step: Mapping[str, np.ndarray] = field(default_factory=dict)  # `[T, ...]` each
    per_episode: Mapping[str, float] = field(default_factory=dict)
    success: bool | None = None  # if the environment says. It is not stored.

    def __len__(self) -> int:
        return len(self.rewards)

    def label(self, name: str) -> int:
        """A whole number of `per_episode`, or its blank."""
        return int(self.per_episode.get(name, EPISODE_BLANKS[name]))

    @property
    def score(self) -> float:
        """The return; with several players, the first mover's rewards less the others'."""
        players = self.per_step.get("player", np.zeros(1))
        return float(np.where(players == players[0], self.rewards, -self.rewards).sum())

    def check_columns(self) -> None:
        unknown = (self.per_step.keys() - STEP_BLANKS) | (self.per_episode.keys() - EPISODE_BLANKS)
        if unknown:
            raise WorldModelsError(
                f"There is no column {min(unknown)!r} there. Steps can have "
                f"{', '.join(STEP_BLANKS)}, and episodes {', '.join(EPISODE_BLANKS)}."
            )
        for name, column in self.per_step.items():
            if column.shape[:1] != (len(self),) or column.ndim != 1 + STEP_BLANKS[name].ndim:
                raise WorldModelsError(
                    f"The column {name!r} has the shape {column.shape}, which does not fit an "
                    f"episode of {len(self)} steps."
                )


def with_columns(episode: Episode, **columns: Any) -> Episode:
    """The episode with these optional columns added or replaced."""
    steps = {name: column for name, column in columns.items() if name in STEP_BLANKS}
    labels = {name: column for name, column in columns.items() if name not in STEP_BLANKS}
    return replace(
        episode,
        per_step={**episode.per_step, **steps},
        per_episode={**episode.per_episode, **labels},
    )


def digest(blocks: Iterable[np.ndarray], *more: np.ndarray) -> int:
    """A 63-bit hash of the arrays' bytes, however they are split into blocks."""
    state = hashlib.sha256()
    for array in chain(blocks, more):
        state.update(np.ascontiguousarray(array).data)
    return int.from_bytes(state.digest()[:8]) >> 1
