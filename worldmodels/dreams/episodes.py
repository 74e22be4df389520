"""Whole imagined episodes, which end when M says so. People and other learners play these."""

from typing import Any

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

    def reset(self, count: int, rng: np.random.Generator, given: Starts | None = None) -> None:
        """With a start `given` for each episode, it also begins again there."""
        self._rng = rng
        self._given = given
        self.now = self._draw(np.ones(count, bool))

    @torch.inference_mode()
    def restart(self, rows: np.ndarray) -> None:
        """Begin again where the mask `rows` `[B]` is set."""
        for part, new in zip(self.now, self._draw(rows), strict=True):
            part[rows] = new

    @torch.no_grad()
    def _draw(self, rows: np.ndarray) -> Starts:
        if self._given is not None:
            return self._given.take(rows)
        return self._starts.take(self._rng.integers(len(self._starts.z), size=rows.sum()))

    @torch.no_grad()
    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray]:
        """The rewards of actions `[B, A]`, and whether each ended its episode."""
        codec = self._memory.codec
        # M has never seen a number out of bounds, and most simulators clip it.
        taken = codec.clipped(codec.checked(actions, len(self.now.z)))[:, None]
        dreamt = imagine_actions(self._memory, self.now, taken, self.sampling, self._rng)
        self.now = dreamt.state
        rewards = dreamt.reward[:, 0].double().numpy().clip(*self._reward_range)
        return rewards, self._rng.random(len(taken)) < dreamt.ended[:, 0].numpy()

    @torch.no_grad()
    def features(self) -> Tensor:
        return features_of(self._memory, *self.now)
