"""A trained agent for a user's own loop."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from worldmodels.agents.players import load_player
from worldmodels.agents.rollout import PolicyOptions
from worldmodels.envs.observation import Preprocessor
from worldmodels.weights import Weights
from worldmodels.workers.threads import torch_threads


class Agent:
    """A trained agent for anyone's Gymnasium loop. It crops, resizes and repeats actions itself."""

    def __init__(self, weights: Weights) -> None:
        self._player = load_player(weights)
        self._preprocess = Preprocessor(self._player.task)
        self.reset()

    def reset(self) -> None:
        """Start an episode."""
        self._world = SimpleNamespace(task=self._player.task, raw=None)
        self._policy = self._player.policy(PolicyOptions([0], [self._world]))
        self._steps = 0
        self._action = np.empty(0)

    def act(self, observation: Any) -> Any:
        """The action for `env.step`. Call it once for each step, with the raw observation.
        One that is refused leaves the agent as it was."""
        task = self._player.task
        self._preprocess.check(observation)
        self._world.raw = observation
        if self._steps % task.action_repeat == 0:
            with torch_threads(1):
                self._action = self._policy.act(self._preprocess(observation)[None], np.arange(1))
        self._steps += 1
        return task.action_space.to_env(self._action[0])
