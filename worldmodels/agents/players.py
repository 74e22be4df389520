"""Any stored agent as something that plays."""

from importlib import import_module
from typing import Protocol

from worldmodels.agents.mind import Mind
from worldmodels.agents.rollout import Policy, PolicyOptions
from worldmodels.config.schema import SECTIONS_OF
from worldmodels.errors import WorldModelsError
from worldmodels.task import Task
from worldmodels.weights import Weights


class Player(Protocol):
    task: Task

    def policy(self, options: PolicyOptions) -> Policy: ...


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
