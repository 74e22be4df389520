"""Set points and limits, by the signals' names and in their units. See docs/control.md."""

from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from worldmodels.config.section import Amount, Rate, Real, Section

Changes = tuple[tuple[Real, Real], ...]  # each is a time, and the value from then on
Bounds = dict[Literal["min", "max", "rate"], Real]


def _as_changes(value: object) -> object:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        return [[0, value]]
    if not value or not all(isinstance(x, list | tuple) and len(x) == 2 for x in value):
        raise ValueError("each must be a number, or a schedule of [time, value] pairs")
    return value


def _in_order(changes: Changes) -> Changes:
    times = [time for time, _ in changes]
    if times[0] != 0 or any(later <= earlier for earlier, later in pairwise(times)):
        raise ValueError("a schedule's times must begin at 0 and rise")
    return changes


def _as_table(value: object) -> object:
    if not isinstance(value, dict) or not value or value.keys() - {"min", "max", "rate"}:
        raise ValueError("each must be a table with any of min, max and rate")
    return value


def _can_be_kept(bounds: Bounds) -> Bounds:
    if "min" in bounds and "max" in bounds and bounds["min"] > bounds["max"]:
        raise ValueError("min must not be over max")
    if bounds.get("rate", 1) <= 0:
        raise ValueError("a rate must be over 0")
    return bounds


Schedule = Annotated[Changes, BeforeValidator(_as_changes), AfterValidator(_in_order)]
Limit = Annotated[Bounds, BeforeValidator(_as_table), AfterValidator(_can_be_kept)]


class Control(Section):
    track: dict[str, Schedule] = Field(default_factory=dict)
    limits: dict[str, Limit] = Field(default_factory=dict)
    forecast: dict[str, Schedule] = Field(default_factory=dict)
    weights: dict[str, Rate] = Field(default_factory=dict)
    smoothing: Amount = 0.3
    margin: Amount = 2.0

    @model_validator(mode="after")
    def _weighs_what_is_tracked(self) -> Self:
        if untracked := self.weights.keys() - self.track.keys():
            raise ValueError(f"control.weights names {min(untracked)!r}, which has no set point")
        return self

    @property
    def has_aims(self) -> bool:
        return bool(self.track or self.limits)
