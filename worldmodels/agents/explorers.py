"""Policies that explore without having learned anything."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from worldmodels import seeding
from worldmodels.config.arguments import checked
from worldmodels.envs.car_racing import wander
from worldmodels.errors import WorldModelsError
from worldmodels.task import ActionSpace

LONGEST_MEAN_HOLD = 32
OVERREACH = 1.3


class RandomAgent:
    """Uniform actions, each kept for 1 to `hold` decisions."""

    def __init__(self, action_space: Any, *, hold: int = 1, seed: int | None = None) -> None:
        self._space, self._hold = ActionSpace.of(action_space), hold
        self._low, self._high = self._space.bounds
        self._rng = np.random.default_rng()
        self._check_space()
        self.reset(seed)

    def reset(self, seed: int | None = None) -> None:
        """Start an episode."""
        if seed is not None:
            # Not the seed itself, which the environment's own generator starts from too.
            self._rng = seeding.generator(int(seed), "explore")
        self._left, self._action = 0, self._low

    def act(self, observation: Any = None) -> Any:
        """An action for `env.step`."""
        return self._space.to_env(self._decide(observation))

    def _check_space(self) -> None:
        pass

    def _decide(self, observation: Any) -> np.ndarray:
        if self._left == 0:
            self._left = self._duration()
            self._action = self._draw()
        self._left -= 1
        legal = self._space.legal(observation)
        if legal is not None and not legal[int(self._action[0] - self._low[0])]:
            self._action = self._low + self._rng.choice(np.flatnonzero(legal))
        return self._action

    def _duration(self) -> int:
        return int(self._rng.integers(self._hold)) + 1

    def _draw(self) -> np.ndarray:
        low, high = self._low, self._high
        if np.dtype(self._space.dtype).kind != "f":
            return self._rng.integers(low.astype(np.int64), high.astype(np.int64), endpoint=True)
        bounded = np.isfinite(low) & np.isfinite(high)
        uniform = self._rng.uniform(np.where(bounded, low, 0), np.where(bounded, high, 1))
        normal = np.clip(0, low, high) + self._rng.standard_normal(len(low))
        return np.where(bounded, uniform, normal.clip(low, high))


class CarRacingAgent(RandomAgent):
    """Wanders down the road on smooth noise. Uniform actions would mostly stand on the brake."""

    def _check_space(self) -> None:
        if not (self._space.continuous and self._space.dim == 3):
            raise WorldModelsError(f"car_racing needs (steer, gas, brake), not {self._space}.")

    def reset(self, seed: int | None = None) -> None:
        super().reset(seed)
        self._actions = wander(self._rng, scale=self._rng.uniform(0.15, 0.5))

    def _draw(self) -> np.ndarray:
        return np.clip(next(self._actions), self._low, self._high)


class MoveNPushAgent(RandomAgent):
    """For Sokoban's four pushes and four moves, in that order: pushes with probability 0.7."""

    def _check_space(self) -> None:
        if self._space.kind != "discrete" or self._space.choices != [8]:
            raise WorldModelsError(f"move_n_push needs Discrete(8), not {self._space}.")

    def _draw(self) -> np.ndarray:
        return self._low + self._rng.integers(4) + (0 if self._rng.random() < 0.7 else 4)


class VariedAgent(RandomAgent):
    """Random actions at a pace that is drawn for each episode, from a jitter to long pushes, so
    that no one has to know which suits the task. A bounded number is often at a bound."""

    def reset(self, seed: int | None = None) -> None:
        super().reset(seed)
        self._mean_hold = LONGEST_MEAN_HOLD ** self._rng.random()

    def _duration(self) -> int:
        return int(self._rng.geometric(1 / self._mean_hold))

    def _draw(self) -> np.ndarray:
        action = super()._draw()
        if not self._space.continuous or not np.isfinite(self._high - self._low).all():
            return action
        centre = (self._low + self._high) / 2
        return (centre + OVERREACH * (action - centre)).clip(self._low, self._high)


EXPLORERS = {
    "random": RandomAgent,
    "varied": VariedAgent,
    "car_racing": CarRacingAgent,
    "move_n_push": MoveNPushAgent,
}


@checked
def create_generating_agent(
    name: str, env: Any, *, hold: int = 1, seed: int | None = None
) -> RandomAgent:
    """The exploration policy of that name, for a Gymnasium environment or action space."""
    if name not in EXPLORERS:
        raise WorldModelsError(f"There is no agent {name!r}. Choose from {', '.join(EXPLORERS)}.")
    return EXPLORERS[name](getattr(env, "action_space", env), hold=hold, seed=seed)


class Explorers:
    """One explorer for each episode of a batch."""

    def __init__(self, name: str, worlds: Sequence[Any], hold: int, seeds: Sequence[int]) -> None:
        space, self._worlds = worlds[0].task.action_space, worlds
        self._agents = [create_generating_agent(name, space, hold=hold, seed=s) for s in seeds]

    def act(self, states: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return np.stack([self._agents[row]._decide(self._worlds[row].raw) for row in rows])
