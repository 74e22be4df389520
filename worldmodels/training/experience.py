"""The real steps that C and the critic learn from."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn

from worldmodels.dreams.dream import Starts
from worldmodels.dreams.starts import Replayed, replayed
from worldmodels.models.devices import sent
from worldmodels.models.memory import Memory
from worldmodels.models.memory_loss import Batch
from worldmodels.models.train_state import TrainState
from worldmodels.replay.history import History

POOL = 4096  # windows
POOL_UPDATES = 320
WINDOWS = 24  # in an update
WINDOW_STEPS = 8


class RealSteps(NamedTuple):
    """B windows of T steps. The last three fields are set where V and M learn from them too."""

    steps: Batch
    features: Tensor  # [B, T + 1, F]
    starts: Starts  # for dreams
    states: Tensor  # [B, T + 1, ...], M's. It is empty unless they are to be remembered
    predicted: Tensor | None = None  # [B, T, F], the features after each step as M expects them
    beyond: Tensor | None = None  # [B], the return from the last position on, as last worked out
    model_loss: Tensor | float = 0.0


class Experience(Protocol):
    memory: Memory  # to dream in
    networks: Sequence[TrainState[Any]]  # that learn from the critic's loss too
    reader: nn.Module  # from a draw to `RealSteps`. It is a part of `ActorCriticLoss`

    def draw(self, dreams: int, rng: np.random.Generator) -> tuple[Tensor, ...]: ...

    def remember(self, returns: Tensor, states: Tensor) -> None:
        """What was found for the last draw: its returns `[B, T]`, and `RealSteps.states`."""


class _AsDrawn(nn.Module):
    def forward(self, features: Tensor, z: Tensor, state: Tensor, *steps: Tensor) -> RealSteps:
        return RealSteps(Batch(*steps), features, Starts(z, state), features[:, :0])


class FixedLatents:
    """Where z is numbers, or comes from a V that has been trained by itself."""

    def __init__(self, memory: Memory, history: History, recency: float) -> None:
        self.memory = memory
        self.networks: Sequence[TrainState[Any]] = ()
        self.reader: nn.Module = _AsDrawn()
        self._history = history
        self._recency = recency
        self._pools: Iterator[Replayed] = iter(())

    def draw(self, dreams: int, rng: np.random.Generator) -> tuple[Tensor, ...]:
        if (pool := next(self._pools, None)) is None:
            pool = replay_some(self.memory, self._history, self._recency, rng)
            self._pools = iter([pool] * (POOL_UPDATES - 1))
        windows, starts = (
            sent(rng.integers(len(z), size=count), z.device)
            for z, count in ((pool.steps.z, WINDOWS), (pool.starts.z, dreams))
        )
        return (
            pool.features.index_select(0, windows),
            *(part.index_select(0, starts) for part in pool.starts),
            *(part.index_select(0, windows) for part in pool.steps if part is not None),
        )

    def remember(self, returns: Tensor, states: Tensor) -> None:
        pass


def replay_some(
    memory: Memory, history: History, recency: float, rng: np.random.Generator
) -> Replayed:
    """A step that lies the share x of the way through the history has a chance of x^recency.

    Where the first agents blundered, values are far from those that the newest meets. A critic that
    had to fit them all would be too coarse to tell one good action from another.
    """
    places = history.places(rng.power(1 + recency, POOL), WINDOW_STEPS)
    return replayed(memory, history.windows(places, WINDOW_STEPS, history.states(memory, places)))


def best_last(history: History) -> History:
    """Logs in the order in which a learner might have played them: from the worst episode to the
    best. Where none terminates, their lengths say nothing, so the mean reward counts."""
    worth = np.add.reduceat(history.rewards, history.firsts, dtype=np.float64)
    if not history.can_end:
        worth /= history.lengths
    order = np.argsort(worth, kind="stable")
    rows = np.argsort(np.repeat(np.argsort(order), history.lengths + 1), kind="stable")
    parts: dict[str, Any] = {}
    for name in "z", "actions", "rewards", "informed":
        parts[name] = getattr(history, name)[rows]
    for name in "lengths", "endings", "has_final", "variances":
        parts[name] = getattr(history, name)[order]
    return replace(history, **parts)
