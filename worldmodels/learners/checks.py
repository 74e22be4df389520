"""Episodes from elsewhere, checked against the task that a learner has."""

from dataclasses import replace

import numpy as np

from worldmodels.envs.games import DEFAULT_GAME, GAME, is_self_play
from worldmodels.episode import Episode
from worldmodels.errors import WorldModelsError
from worldmodels.learners.acting import as_choices
from worldmodels.store.recording import Recording
from worldmodels.task import Task


def check_recording(file: Recording, task: Task, *, dynamics: bool = False) -> None:
    """To learn `dynamics`, a step must also be the same thing in both."""
    if not len(file):
        raise WorldModelsError(f"{file.path} has no episodes.")
    file.check_finite()
    ours = task.model_dump(mode="json")
    theirs = file.header.env | {"state_shape": list(file.input_shape)}
    keys = ["env_id", "state_shape", "views", "crop_range", "action_repeat", "observation_key"]
    if task.env_id == GAME:  # the opponent may differ
        for described in ours, theirs:
            kwargs = described.get("env_kwargs", task.env_kwargs)
            described["game"] = kwargs.get("game", DEFAULT_GAME)
            described["self-play"] = is_self_play(GAME, kwargs)
        keys += ["game", "self-play"] if dynamics else ["game"]
    for key in [*keys, "rendered"]:
        if theirs.get(key, ours[key]) != ours[key]:
            raise WorldModelsError(
                f"{file.path} was recorded with {key} = {theirs[key]!r}, not {ours[key]!r}."
            )
    if not task.action_space.holds(space := file.action_space()):
        raise WorldModelsError(f"{file.path} has {space}, not {task.action_space}.")


def read_episode(file: Recording, index: int, task: Task) -> Episode:
    """In the types that the task's own simulator gives."""
    episode = file.episode(index)
    episode = replace(episode, actions=task.action_space.typed(episode.actions))
    if task.views:
        return episode
    final = None if episode.final_state is None else file.as_inputs(episode.final_state)[0]
    return replace(episode, states=file.as_inputs(episode.states), final_state=final)


def check_episode(episode: Episode, task: Task, action_set: np.ndarray, levels: int) -> None:
    """Whatever would stop training, or be learnt as nonsense, is refused here."""
    states = episode.states
    final = episode.final_state
    actions = episode.actions
    for shape in states.shape[1:], task.state_shape if final is None else final.shape:
        if shape != task.state_shape:
            raise WorldModelsError(f"Its states have the shape {shape}, not {task.state_shape}.")
    arrays = [states, actions, episode.rewards, *([] if final is None else [final])]
    if not all((np.abs(array) <= np.finfo(np.float32).max).all() for array in arrays):
        raise WorldModelsError("It has inf or NaN in its states, actions or rewards.")
    space = task.action_space
    low, high = space.bounds
    if actions.shape[1] != space.dim or ((actions < low - 1e-6) | (actions > high + 1e-6)).any():
        raise WorldModelsError(f"Its actions are not among {space}.")
    nearest = action_set[as_choices(action_set, actions)[:, 0]]
    if not space.continuous and (nearest != actions).any():
        raise WorldModelsError("It has an action that is not among the learner's choices.")
    if is_self_play(task.env_id, task.env_kwargs) and "player" not in episode.per_step:
        raise WorldModelsError("It does not say which player made each move.")
    if levels > 1 and not 0 <= episode.label("level") < levels:
        raise WorldModelsError(f"Its level is not from 0 to {levels - 1}.")
    columns = episode.per_step
    choices = len(action_set) if space.continuous else np.prod(space.choices)
    for name in columns.keys() & {"policy", "legal"}:
        if columns[name].shape[1] != choices:
            raise WorldModelsError(f"Its {name} rows do not have {choices} numbers.")
    if "legal" in columns and not columns["legal"].any(1).all():
        raise WorldModelsError("It has a step with no legal action.")
    if "policy" in columns:
        given = columns["policy"][~np.isnan(columns["policy"]).all(1)]
        if (given < 0).any() or not np.allclose(given.sum(1), 1, atol=0.01):
            raise WorldModelsError("It has a policy row that is neither NaN nor shares of 1.")
    values = [columns.get(name, np.zeros(1)) for name in ("value", "priority")]
    if np.isinf(np.hstack([*values, episode.per_episode.get("final_value", 0)])).any():
        raise WorldModelsError("It has an infinite value or priority.")
