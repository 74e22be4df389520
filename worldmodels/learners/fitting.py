"""Episodes from elsewhere, checked against the task that a learner has."""

from dataclasses import replace

import numpy as np

from worldmodels.episode import Episode
from worldmodels.errors import WorldModelsError
from worldmodels.store.recording import Recording
from worldmodels.task import ActionSpace, Task


def check_recording(file: Recording, task: Task) -> None:
    if not len(file):
        raise WorldModelsError(f"{file.path} has no episodes.")
    file.check_finite()
    ours = task.model_dump(mode="json")
    theirs = file.header.env | {"state_shape": list(file.input_shape)}
    for key in "env_id", "state_shape", "views", "crop_range", "action_repeat":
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


def check_episode(episode: Episode, task: Task, choices: int, levels: int) -> None:
    """Whatever would stop training, or be learnt as nonsense, is refused here."""
    states, final, actions = episode.states, episode.final_state, episode.actions
    for shape in states.shape[1:], task.state_shape if final is None else final.shape:
        if shape != task.state_shape:
            raise WorldModelsError(f"Its states have the shape {shape}, not {task.state_shape}.")
    arrays = [states, actions, episode.rewards, *([] if final is None else [final])]
    if not all((np.abs(array) <= np.finfo(np.float32).max).all() for array in arrays):
        raise WorldModelsError("It has inf or NaN in its states, actions or rewards.")
    space = task.action_space
    whole = actions if space.continuous else np.rint(actions).astype(np.int64)
    whole = whole.astype(float) if space.continuous else whole
    if (whole != actions).any() or not space.holds(
        ActionSpace.spanning(whole.min(0), whole.max(0))
    ):
        raise WorldModelsError(f"Its actions are not among {space}.")
    if levels > 1 and not 0 <= episode.label("level") < levels:
        raise WorldModelsError(f"Its level is not from 0 to {levels - 1}.")
    columns = episode.per_step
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
