"""Observations and actions that a user gives by name, put in the order that a model takes."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldmodels.errors import WorldModelsError
from worldmodels.signals import Signal, by_view, names_text, with_role
from worldmodels.task import Task


def observation_by_name(task: Task, observation: Any, axes: int = 0) -> Any:
    """A raw observation, with `axes` batch axes. Whatever is not given by name passes through.

    Names that the model does not use are left alone, so that a whole row of a log will do.
    """
    observation = _by_label(task, observation)
    if not isinstance(observation, Mapping):
        return observation
    shapes = {view.name: view.raw_shape for view in task.readings}
    views = dict(observation)
    for view, signals in by_view(task.signals).items():
        names = {signal.name for signal in signals}
        whole = view or task.observation_key
        if whole in observation and whole not in names:
            continue
        numbers = _stacked(signals, observation, axes).detach().numpy()
        if not shapes:
            return numbers
        views[view] = numbers.reshape(*numbers.shape[:-1], *shapes[view])
    return views


def actions_by_name(task: Task, actions: Any, axes: int = 0) -> Any:
    """`[..., A]` of a mapping, with `axes` batch axes. Gradients pass through."""
    actions = _by_label(task, actions)
    if not isinstance(actions, Mapping):
        return actions
    if not (signals := with_role(task.signals, "action")):
        raise WorldModelsError("This model's actions have no names. Give them as an array.")
    return _stacked(signals, actions, axes)


def values_of(name: str, given: Any, axes: int) -> Tensor:
    """One signal as float64 with `axes` axes. Those that it lacks are added in front."""
    try:
        values = given.cpu() if isinstance(given, Tensor) else torch.tensor(np.array(given))
    except (TypeError, ValueError) as error:
        raise WorldModelsError(f"{name!r} must be numbers, not {reprlib.repr(given)}.") from error
    if values.ndim == axes + 1:
        values = values.squeeze(-1)
    if values.ndim > axes:
        wanted = "one number, or [T] or [B, T] of them" if axes else "one number"
        raise WorldModelsError(f"{name!r} must be {wanted}, not {list(values.shape)}.")
    values = values.double()
    if not values.float().isfinite().all():
        raise WorldModelsError(f"{name!r} holds NaN, infinity or a number too large for float32.")
    return values.reshape((1,) * (axes - values.ndim) + values.shape)


def _by_label(task: Task, given: Any) -> Any:
    """A pandas row is no `Mapping`. As an array, it would be read in the order of its columns."""
    if isinstance(given, Mapping) or not hasattr(given, "keys"):
        return given
    names = {signal.name for signal in task.signals}
    return given if names.isdisjoint(given.keys()) else dict(given)


def _stacked(signals: Sequence[Signal], given: Mapping[str, Any], axes: int) -> Tensor:
    if missing := [signal for signal in signals if signal.name not in given]:
        raise WorldModelsError(
            f"There is no value for {names_text(missing)}. The names that were given are "
            f"{', '.join(map(repr, given)) or 'none'}."
        )
    columns = {signal.name: values_of(signal.name, given[signal.name], axes) for signal in signals}
    try:
        return torch.stack(torch.broadcast_tensors(*columns.values()), -1)
    except RuntimeError as error:
        shapes = ", ".join(f"{name!r} is {list(column.shape)}" for name, column in columns.items())
        raise WorldModelsError(f"The signals must have one B and T, but {shapes}.") from error
