"""What each suite runs, and the published scores to compare with."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib import resources
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, PositiveInt

from worldmodels.agents.explorers import EXPLORERS
from worldmodels.config.loading import load
from worldmodels.errors import WorldModelsError
from worldmodels.runs.starting import Observe

STEPS = 100_000
EPISODES = 10
EVALUATIONS = 5  # of a run, at equal distances
CURVE_EPISODES = 3  # at each evaluation but the last
CURVE_DECISIONS = 5000  # those are cut here, or an early agent that is stuck would play for long
# No agent is chosen by validation, and none learns from steps that are not counted.
FIXED = {
    "run.learner": "general",
    "run.rounds": 0,
    "run.stop_at": None,
    "es_training.validation_episodes": 0,
    "finish.epochs": 0,
}
# Each has an option of its own.
OPTIONS = {
    "run.steps": "--steps",
    "run.eval_episodes": "--episodes",
    "general.seed": "--seeds",
    "general.game_name": "--tasks",
}
# Runs would share a file outside their folders, and the first to end would delete it.
FILE_KEYS = (".ckpt_path", ".mind_path", ".logs_dir")
UNREAD_SECTIONS = ("finish.", "plan.", "control.", "play.")
# A score with one of these changed is of another task than the published scores are.
TASK_KEYS = (
    "general.env_kwargs",
    "general.action_repeat",
    "general.max_episode_steps",
    "general.render",
    "general.state_shape",
    "general.read",
    "general.observation_key",
    "general.crop_range",
    "recording.reset_options",
    "run.eval_kwargs",
)


@dataclass(frozen=True)
class Suite:
    name: str
    env_id: str  # with a place for the task
    action_repeat: int
    gigabytes: float  # of memory, for one run
    observe: Observe | None = None
    anchors: tuple[str, str] | None = None  # the published scores that count as 0 and as 1

    @cached_property
    def _table(self) -> dict[str, dict[str, str]]:
        file = resources.files("worldmodels.third_party") / f"{self.name}.csv"
        rows = csv.DictReader(file.read_text(encoding="utf-8").splitlines())
        return {row.pop("task"): row for row in rows}

    @property
    def unit(self) -> str:
        return "return" if self.anchors is None else f"{self.anchors[1]}-normalised score"

    def tasks(self, chosen: Sequence[str] | None = None) -> list[str]:
        """In the suite's own order."""
        every = list(self._table)
        if chosen is None:
            return every
        unknown = [task for task in chosen if task not in every]
        if unknown or not chosen:
            mistake = f"{self.name} has no task {unknown[0]!r}" if unknown else "No task is named"
            raise WorldModelsError(f"{mistake}. Choose from {', '.join(every)}.")
        return [task for task in every if task in chosen]

    def published(self, tasks: Sequence[str]) -> dict[str, np.ndarray]:
        """Each method's mean return on each task, or NaN."""
        methods = [name for name in self._table[tasks[0]] if name not in (self.anchors or ())]
        return {method: self._column(method, tasks) for method in methods}

    def normalised(self, returns: np.ndarray, tasks: Sequence[str]) -> np.ndarray:
        """`returns` is `[..., tasks]`."""
        if self.anchors is None:
            return returns
        zero, one = (self._column(name, tasks) for name in self.anchors)
        return (returns - zero) / (one - zero)

    def _column(self, name: str, tasks: Sequence[str]) -> np.ndarray:
        return np.array([float(self._table[task][name] or "nan") for task in tasks])


SUITES = {
    suite.name: suite
    for suite in (
        Suite("atari100k", "ALE/{}-v5", 1, 3.0, anchors=("random", "human")),
        Suite("dmc", "dmc/{}-v0", 2, 1.5),
        Suite("dmc-pixels", "dmc/{}-v0", 2, 2.5, observe="pixels"),
        Suite("gym", "{}-v4", 1, 1.5, anchors=("random", "TD3")),
    )
}


class Settings(BaseModel):
    """What all the runs in one folder share."""

    suite: str
    steps: PositiveInt
    episodes: PositiveInt
    overrides: dict[str, Any]

    @classmethod
    def of(
        cls, suite: Suite, steps: int | None, episodes: int | None, overrides: Mapping[str, Any]
    ) -> Self:
        steps = STEPS if steps is None else steps
        episodes = EPISODES if episodes is None else episodes
        if steps < (least := EVALUATIONS * suite.action_repeat):
            raise WorldModelsError(f"steps must be at least {least}, not {steps}.")
        if not 1 <= episodes <= 1000:
            raise WorldModelsError(f"episodes must be from 1 to 1000, not {episodes}.")
        for key in overrides:
            if key in OPTIONS:
                raise WorldModelsError(f"In a suite, {OPTIONS[key]} takes the place of {key}.")
            if key in FIXED or key.endswith(FILE_KEYS):
                raise WorldModelsError(f"A suite's protocol fixes {key}. Leave it out.")
            if key.startswith(UNREAD_SECTIONS):
                raise WorldModelsError(f"{key} has no effect on a suite. Leave it out.")
        values = load({}, overrides).config.flat()  # or a mistake in them is raised
        named = {key: values[key] if callable(x) else x for key, x in overrides.items()}
        return cls(suite=suite.name, steps=steps, episodes=episodes, overrides=named)

    @property
    def evaluation_steps(self) -> list[int]:
        return [self.steps * n // EVALUATIONS for n in range(1, EVALUATIONS + 1)]

    def departures(self) -> list[str]:
        """From the protocol of the published scores."""
        found = [f"{self.steps:,} steps in place of {STEPS:,}"] if self.steps != STEPS else []
        for key, value in self.overrides.items():
            is_taught = key == "general.generating_agent" and value not in EXPLORERS
            if is_taught or key.startswith(TASK_KEYS):
                found.append(f"{key} = {value!r}")
        return found
