"""Any trained agent as something that plays: in our rollouts, or in a user's own loop."""

from importlib import import_module
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from worldmodels.agent import Mind
from worldmodels.config.schema import SECTIONS_OF
from worldmodels.envs.observation import Preprocessor
from worldmodels.errors import WorldModelsError
from worldmodels.rollout import Manner, Policy
from worldmodels.store.weights import Weights
from worldmodels.task import Task
from worldmodels.threads import torch_threads


class Player(Protocol):
    task: Task

    def policy(self, manner: Manner) -> Policy: ...


def load_player(agent: Weights) -> Player:
    """Another learner's package is looked up by name, so that nothing here depends on it."""
    if (learner := agent.meta.get("learner")) is None:
        return Mind(agent)
    if learner not in [name for name in SECTIONS_OF if name != "world_model"]:
        raise WorldModelsError(
            f"{agent.origin} is of the learner {learner!r}: upgrade worldmodels to use it."
        )
    return import_module(f"worldmodels.learners.{learner}.player").load(agent)


def check_agent_fits(agent: Weights, task: Task) -> Task:
    """A world model must see as it was trained to. Other agents can take their own look.
    Returns the agent's own task."""
    player = load_player(agent)
    own, keys = player.task, ["action_repeat"]
    if isinstance(player, Mind) or own.rendered > task.rendered or own.env_id != task.env_id:
        keys = ["state_shape", "crop_range", *keys]
    for key in keys:
        if getattr(own, key) != getattr(task, key):
            raise WorldModelsError(
                f"{agent.origin} was trained with general.{key} = {getattr(own, key)!r}, "
                f"not {getattr(task, key)!r}."
            )
    if not task.action_space.holds(own.action_space):
        raise WorldModelsError(
            f"{agent.origin} gives {own.action_space}, but {task.env_id} takes {task.action_space}."
        )
    return own


class Agent:
    """A trained agent for anyone's Gymnasium loop. It crops, resizes and repeats actions itself."""

    def __init__(self, weights: Weights) -> None:
        self._player = load_player(weights)
        self._preprocess = Preprocessor(self._player.task)
        self.reset()

    def reset(self) -> None:
        """Start an episode."""
        self._world = SimpleNamespace(task=self._player.task, raw=None)
        self._policy = self._player.policy(Manner([0], [self._world]))
        self._steps, self._action = 0, np.empty(0)

    def act(self, observation: Any) -> Any:
        """The action for `env.step`. Call it once for each step, with the raw observation."""
        task, self._world.raw = self._player.task, observation
        if self._steps % task.action_repeat == 0:
            with torch_threads(1):
                self._action = self._policy.act(self._preprocess(observation)[None], np.arange(1))
        self._steps += 1
        return task.action_space.to_env(self._action[0])
