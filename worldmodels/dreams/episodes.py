"""Whole imagined episodes, which end when M says so. People and other learners play these."""

import numpy as np
import torch
from torch import Tensor

from worldmodels.dreams.dream import Sampling, Starts, imagine_actions
from worldmodels.models.memory import Memory, features_of


class DreamEpisodes:
    """A batch of episodes, each from one of the `starts`. `now` is where they are."""

    def __init__(
        self,
        memory: Memory,
        starts: Starts,
        sampling: Sampling,
        reward_range: tuple[float, float] | None,
    ) -> None:
        self._memory = memory
        self._starts = starts
        self._reward_range = reward_range or (-np.inf, np.inf)
        self.sampling = sampling

    def reset(self, count: int, rng: np.random.Generator) -> None:
        self._rng = rng
        self.now = self._draw(count)

    def restart(self, rows: np.ndarray) -> None:
        """Begin again where the mask `rows` `[B]` is set."""
        for part, new in zip(self.now, self._draw(int(rows.sum())), strict=True):
            part[rows] = new

    def _draw(self, count: int) -> Starts:
        return self._starts.take(self._rng.integers(len(self._starts.z), size=count))

    @torch.no_grad()
    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rewards of actions `[B, A]`, and whether each ended its episode."""
        taken = torch.tensor(actions[:, None], dtype=torch.float32)
        dreamt = imagine_actions(self._memory, self.now, taken, self.sampling, self._rng)
        self.now = dreamt.state
        rewards = dreamt.reward[:, 0].double().numpy().clip(*self._reward_range)
        return rewards, self._rng.random(len(actions)) < dreamt.ended[:, 0].numpy()

    @torch.no_grad()
    def features(self) -> Tensor:
        return features_of(self._memory, *self.now)
