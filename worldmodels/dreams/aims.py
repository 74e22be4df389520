"""Set points and limits, turned from names and units into M's numbers."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from worldmodels.config.control_section import Changes, Control
from worldmodels.dreams.bands import vectors_of
from worldmodels.errors import WorldModelsError
from worldmodels.models.vae import Numbers
from worldmodels.models.vision import Vision
from worldmodels.signals import Role, by_view, number_label, with_role
from worldmodels.task import Task

TOLERANCE = 1e-4  # by which rounding may take a plan past a limit


class Column(NamedTuple):
    """A named number. M holds (value - offset) / scale, at an `entry` of z or of the action."""

    role: Role
    entry: int
    offset: float = 0.0
    scale: float = 1.0

    def scaled(self, value: np.ndarray | float) -> Tensor:
        return torch.as_tensor((value - self.offset) / self.scale, dtype=torch.float64)


def columns_of(vision: Vision, task: Task) -> dict[str, Column]:
    """The actions, and the numbers that V keeps as they are. Those with no name go by place."""
    columns = {}
    named = by_view(task.signals)
    for view, (encoder, entries) in vectors_of(vision).items():
        if not isinstance(encoder, Numbers):
            continue
        for place in range(encoder.latent_dim):
            signal = named[view][place] if view in named else None
            name = number_label(view or "observation", place, signal.name if signal else None)
            units = float(encoder.offset[place]), float(encoder.scale[place])
            role = signal.role if signal else "observation"
            columns[name] = Column(role, (entries.start or 0) + place, *units)
    names = [signal.name for signal in with_role(task.signals, "action")]
    for entry in range(task.action_space.dim):
        name = number_label("action", entry, names[entry] if names else None)
        columns[name] = Column("action", entry)
    return columns


class OutputLimit(NamedTuple):
    name: str
    column: Column
    sign: int  # 1 for a max, and -1 for a min
    value: float


class Aims:
    """z is `[B, T, Z]` after each of the actions `[B, T, A]`. The `last` action `[B, A]` came
    before those, and is NaN if it is not known. An input is measured in its range, and a reading in
    its standard deviation in the data."""

    def __init__(self, control: Control, columns: dict[str, Column], task: Task) -> None:
        self.control = control
        self._columns = columns
        self._step_time = task.step_seconds or 1.0
        self._space = task.action_space
        low, high = self._space.bounds
        self.span = np.where(np.isfinite(high - low) & (high > low), high - low, 1.0)
        self.low, self.high, self.rate = low, high, np.full_like(low, np.inf)
        self.inputs = [name for name, column in columns.items() if column.role == "action"]
        self.output_limits: list[OutputLimit] = []
        self._tracked = {x: self.column(x, "observation", "action") for x in control.track}
        for name in control.forecast:
            self.column(name, "disturbance")
        for name in control.limits:
            self._add_limit(name)
        watched = [*self._tracked.values(), *(limit.column for limit in self.output_limits)]
        self.outputs = sorted({x.entry for x in watched if x.role == "observation"})  # of z

    def column(self, name: str, *roles: Role) -> Column:
        choices = [x for x, column in self._columns.items() if column.role in roles]
        if name not in choices:
            kinds = " and ".join(f"{role}s" for role in roles)
            raise WorldModelsError(
                f"{name!r} is not among the {kinds} that this model holds as plain numbers: "
                f"{', '.join(map(repr, choices)) or 'it has none'}."
            )
        return self._columns[name]

    def _add_limit(self, name: str) -> None:
        bounds = self.control.limits[name]
        column = self.column(name, "observation", "action")
        if column.role == "observation":
            if "rate" in bounds:
                raise WorldModelsError(f"{name!r} is no input, so its rate cannot be limited.")
            for side, value in bounds.items():
                sign = 1 if side == "max" else -1
                self.output_limits.append(OutputLimit(name, column, sign, value))
            return
        entry = column.entry
        low = max(self.low[entry], bounds.get("min", -math.inf))
        high = min(self.high[entry], bounds.get("max", math.inf))
        rate = bounds.get("rate", math.inf) * self._step_time
        if not self._space.continuous:
            low, high, rate = np.ceil(low), np.floor(high), np.floor(rate)
        if low > high:
            raise WorldModelsError(
                f"The limits of {name!r} leave none of the values that the model knows, which are "
                f"from {self.low[entry]:g} to {self.high[entry]:g}."
            )
        if not rate:
            raise WorldModelsError(f"{name!r} takes whole values, so at that rate it never moves.")
        self.low[entry], self.high[entry], self.rate[entry] = low, high, rate

    def scheduled(self, changes: Changes, first: int, steps: int) -> np.ndarray:
        """Its values `[steps]` from the step `first` on."""
        times, values = np.array(changes).T
        # The nudge keeps a change that falls on a step from being rounded into the next.
        now = (np.arange(first, first + steps) + 1e-6) * self._step_time
        return values[np.searchsorted(times, now, "right") - 1]

    def allowed(self, actions: np.ndarray, last: np.ndarray) -> np.ndarray:
        """The nearest to `[..., A]`. An input outside its limits comes back at its full rate."""
        inside = np.minimum(np.maximum(actions, self.low), self.high)
        return np.fmax(np.fmin(inside, last + self.rate), last - self.rate)

    def allowed_exactly(self, actions: Tensor, last: Tensor) -> Tensor:
        """In float32, which is rounded to the inner side of a limit."""
        before = last.double().numpy()
        rounded = self.allowed(actions.numpy(), before).astype(np.float32)
        missed = self.allowed(rounded, before) - rounded
        inward = np.nextafter(rounded, np.copysign(np.inf, missed).astype(np.float32))
        # An input that is pinned to one value has no inner side.
        mends = (missed != 0) & (self.allowed(inward, before) == inward)
        return torch.from_numpy(np.where(mends, inward, rounded))

    def residuals(self, z: Tensor, actions: Tensor, last: Tensor, step: int) -> Tensor:
        """`[B, R]`, whose sum of squares is the cost: missed set points, and the inputs' moves."""
        moves = actions.double().diff(dim=1, prepend=last[:, None].double()).nan_to_num()
        parts = [(moves * torch.from_numpy(self.control.smoothing**0.5 / self.span)).flatten(1)]
        for name, column in self._tracked.items():
            weight = self.control.weights.get(name, 1.0) ** 0.5
            if column.role == "action":
                values, first, weight = actions, step, weight / self.span[column.entry]
            else:
                values, first = z, step + 1
            wanted = self.scheduled(self.control.track[name], first, z.shape[1])
            parts.append(weight * (values[..., column.entry] - column.scaled(wanted)))
        return torch.cat(parts, 1)

    def excess(self, z: Tensor, half_widths: Tensor) -> Tensor:
        """How far the band's edge is past each output limit, `[B, T, limits]`."""
        excess = z.new_zeros(*z.shape[:2], len(self.output_limits), dtype=torch.float64)
        for number, (_, column, sign, value) in enumerate(self.output_limits):
            beyond = sign * (z[..., column.entry].double() - column.scaled(value))
            excess[..., number] = beyond + self.control.margin * half_widths[..., column.entry]
        return excess

    def violations(self, excess: Tensor, action: Tensor) -> dict[str, float]:
        """By name and in the signal's unit, of one plan's `[T, limits]` and its first action."""
        found: dict[str, float] = {}
        for (name, column, *_), most in zip(self.output_limits, excess.amax(0), strict=True):
            if most > TOLERANCE:
                found[name] = max(found.get(name, 0.0), float(most) * column.scale)
        outside = np.maximum(self.low - action.numpy(), action.numpy() - self.high)
        for name, amount, span in zip(self.inputs, outside, self.span, strict=True):
            if amount > TOLERANCE * span:
                found[name] = float(amount)
        return found
