"""Chooses each action by a search in M, and keeps count of how far M can be trusted.

The aim decides the search. All of them see M through an `Outlook`, or through the learner's own
look-ahead. docs/control.md has the method.
"""

import math
import time
from collections import deque
from collections.abc import Mapping
from statistics import median
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from worldmodels.config.control_section import Control
from worldmodels.config.model_sections import Plan
from worldmodels.dreams.aims import Aims, Column
from worldmodels.dreams.cross_entropy import CRITIC_DEPTH, Cost, CrossEntropy, Guides
from worldmodels.dreams.dream import Starts
from worldmodels.dreams.forecast import constant_inputs, is_calibrated
from worldmodels.dreams.gauss_newton import GaussNewton
from worldmodels.dreams.look_ahead import LookAhead, Looking, has_few_options
from worldmodels.dreams.near_c import NearC
from worldmodels.dreams.outlook import (
    ADAPTATION,
    BAND_DEVIATIONS,
    Choice,
    Errors,
    Outlook,
    half_widths,
)
from worldmodels.errors import WorldModelsError
from worldmodels.intervals import readable
from worldmodels.models.critic import DiscreteCritic
from worldmodels.models.ensemble import Ensemble
from worldmodels.models.exploration import Categorical
from worldmodels.models.memory import Memory, features_of
from worldmodels.progress import log
from worldmodels.task import Task

OUTLIER = 8  # deviations, the most that one error counts for: a wild reading is soon forgotten
RESERVE = 1.5  # times what a decision usually takes after dreaming is set aside for that
WORSE = 4  # times as bad, and a warning is given again


class Planning(NamedTuple):
    settings: Plan
    cost: Cost | None = None  # in place of the rewards
    control: Control = Control()
    rewarded: bool = True  # or else M and C have met no reward


class Decision(NamedTuple):
    """What the planner chose, and what it expects of that."""

    inputs: dict[str, float]
    # The limits that no plan could keep, each with how far its band goes past. An infinite `cost`
    # is there too, with the count of steps.
    violations: dict[str, float]
    horizon: int  # the steps that it looked ahead
    outside: bool | None  # the step is unlike M's data. None if M keeps no record of them


class Search(Protocol):
    horizon: int
    blank: Tensor  # the plan that an episode begins with

    def choose(self, outlook: Outlook, plans: Tensor) -> Choice: ...


class EachOption:
    """The learner's look-ahead. An option that C finds e times less likely than another must be
    worth more by the error that M has lately caused in the critic's value."""

    blank = torch.zeros(0)

    def __init__(self, memory: Memory, guides: Guides, depth: int | None) -> None:
        assert isinstance(guides.critic, DiscreteCritic)
        looking = guides.looking or Looking(CRITIC_DEPTH, guides.objective.discount, 1.0, True)
        self.horizon = depth or looking.depth
        self._look_ahead = LookAhead(memory, guides.critic, looking._replace(depth=self.horizon))
        self._guides = guides

    def choose(self, outlook: Outlook, plans: Tensor) -> Choice:
        codec = self._guides.codec
        scores = self._look_ahead.values(outlook.now) / self._look_ahead.critic.scale
        # An agent that was trained with the look-ahead has a critic of that, and not of C.
        if self._guides.looking is None:
            outputs = self._guides.outputs(features_of(outlook.memory, *outlook.now))
            scores += outlook.errors.value[:, None] * Categorical(codec).log_chances(outputs)
        return Choice(self._look_ahead.greedy(scores), plans, torch.zeros(len(plans), 1, 0))


class Planner:
    """For a batch of episodes that begin together. Call `decide`, and then `remember`."""

    def __init__(
        self,
        memory: Memory,
        guides: Guides,
        planning: Planning,
        columns: dict[str, Column],
        task: Task,
        episodes: int = 1,
    ) -> None:
        self._memory = memory
        self._all_guides = guides
        self._columns = columns
        self._task = task
        self._predicted = [x for x in range(memory.latent_dim) if x not in memory.disturbances]
        self._errors = Errors.at_first(episodes, memory)
        self._last = torch.full((episodes, memory.codec.space.dim), torch.nan)
        self._expected = torch.zeros(2, episodes, memory.latent_dim)  # z's mean and deviation
        self._plans = torch.zeros(episodes, 0)
        self._said: dict[str, float] = {}
        self._timing: tuple[float | None, float] = None, math.inf  # of the decision under way
        self._closing_seconds: deque[float] = deque(maxlen=9)  # that decisions took after dreaming
        self.steps = 0
        self.decisions: list[Decision] = []  # the latest, of the episodes that were running
        self.aim(planning)

    @torch.inference_mode()
    def aim(self, planning: Planning) -> None:
        """What it has learned of M's errors is kept, and so is a plan that still fits."""
        settings, cost, control, rewarded = planning
        memory = self._memory
        if cost is not None and control.track:
            raise WorldModelsError("Give set points, a cost or a goal, and not two of them.")
        if cost is None and not (rewarded or control.has_aims):
            raise WorldModelsError(
                "This run has met no reward. Give a cost or a goal, or set points or limits."
            )
        aims = Aims(control, self._columns, self._task)
        self._check(aims)
        seeks_reward = rewarded and cost is None and not control.track
        # C and the critic are of the rewards, and say nothing about another aim.
        guides = self._all_guides if seeks_reward else Guides(memory.codec)
        continuous = memory.codec.space.continuous
        search: Search
        may_try_each = has_few_options(memory) and not control.limits
        if isinstance(guides.critic, DiscreteCritic) and may_try_each:
            search = EachOption(memory, guides, settings.horizon)
        elif cost is None and not seeks_reward and continuous:
            search = GaussNewton(memory, aims, settings)
        elif guides.critic is not None and continuous and not aims.output_limits:
            search = NearC(guides, aims, cost, settings)
        else:
            search = CrossEntropy(guides, aims, cost, settings)
        blank = search.blank.expand(len(self._plans), *search.blank.shape)
        if (blank.shape, blank.dtype) != (self._plans.shape, self._plans.dtype):
            self._plans = blank.clone()
        self.aims = aims
        self._guides = guides
        self._search = search
        self._seconds = (settings.milliseconds or math.inf) / 1000

    def _check(self, aims: Aims) -> None:
        memory = self._memory
        if aims.output_limits and aims.control.margin and not is_calibrated(memory):
            if not memory.stochastic:
                raise WorldModelsError(
                    "This M has no band to hold a limit against. Set control.margin = 0 to hold "
                    "it against the mean."
                )
            self._say("band", "Limits are held against M's own spread, which nothing has checked.")
        if aims.control.has_aims:
            for entry in constant_inputs(memory).actions:
                name = aims.inputs[entry]
                self._say(f"constant {name}", f"{name} never varied in the logs, so M ignores it.")

    @torch.inference_mode()
    def decide(
        self,
        now: Starts,
        rows: np.ndarray,
        disturbances: Mapping[str, np.ndarray] | None = None,
        began: float | None = None,
    ) -> Tensor:
        """The actions `[E, A]` of the episodes `rows`. `disturbances` are their values after each
        coming action. The time allowed runs from when the decision `began`."""
        deadline = (began or time.perf_counter()) + self._seconds
        stop = deadline
        if deadline < math.inf:
            stop -= RESERVE * median(self._closing_seconds or [self._seconds / 3])
        aims = self.aims
        outlook = Outlook(
            self._memory,
            now,
            self._last[rows],
            self.steps,
            self._known(now.z, disturbances or {}),
            self._errors_after(now, rows),
            aims.outputs if aims.control.track and aims.outputs else self._predicted,
            self._search.horizon,
            bool(aims.output_limits),
            stop,
        )
        choice = self._search.choose(outlook, self._plans[rows])
        actions = choice.actions.float()
        if aims.control.has_aims:
            actions = aims.allowed_exactly(choice.actions, outlook.last)
        self._plans[rows] = choice.plans
        for kept, new in zip(self._errors, outlook.errors, strict=True):
            kept[rows] = new
        self._report(outlook, choice, actions)
        self._timing = outlook.dreamt_at, deadline
        return actions

    @torch.inference_mode()
    def remember(self, now: Starts, actions: Tensor, rows: np.ndarray) -> Tensor:
        """The actions that were really taken. Gives M's next state."""
        state, expected = self._memory.step(now.state, now.z, actions)
        self._expected[:, rows] = torch.stack(expected.z.summary())
        self.follow(actions, rows)
        dreamt_at, deadline = self._timing
        self._timing = None, math.inf
        if dreamt_at is not None:
            self._closing_seconds.append(time.perf_counter() - dreamt_at)
        if time.perf_counter() > deadline:
            self._say("late", "A decision took longer than plan.milliseconds.")
        return state

    @torch.inference_mode()
    def follow(self, actions: Tensor, rows: np.ndarray) -> None:
        """The next actions' moves are measured from these."""
        self._last[rows] = actions

    def _errors_after(self, now: Starts, rows: np.ndarray) -> Errors:
        offset, surprise, value = (x[rows] for x in self._errors)
        if not self.steps:
            return Errors(offset, surprise, value)
        memory = self._memory
        mean, spread = self._expected[:, rows]
        if self.aims.control.has_aims:
            # Once the offset is M's whole steady error, a set point is met exactly.
            missed = now.z - mean - offset
            missed[:, list(memory.disturbances)] = 0
            allowed = (half_widths(memory, spread[:, None])[:, 0] / BAND_DEVIATIONS).clamp(min=1e-6)
            most = OUTLIER * allowed * surprise.clamp(min=1).sqrt()
            missed = missed.clamp(-most, most)
            offset = offset + ADAPTATION * missed
            surprise = surprise.lerp((missed / allowed).square(), ADAPTATION)
        if (critic := self._guides.critic) is not None:
            both = features_of(memory, torch.cat([now.z, mean]), torch.cat([now.state] * 2))
            real, predicted = self._guides.value(both).chunk(2)
            error = (real - predicted).abs() / critic.scale
            value = value.lerp(error, max(1 / self.steps, ADAPTATION))
        return Errors(offset, surprise, value)

    def _known(self, z: Tensor, given: Mapping[str, np.ndarray]) -> Tensor | None:
        """z after each action `[E, T, Z]`, of which only the disturbances are read."""
        aims = self.aims
        steps = self._search.horizon
        schedules = aims.control.forecast.items()
        future = {name: aims.scheduled(x, self.steps + 1, steps) for name, x in schedules}
        if not (future := future | dict(given)):
            return None
        if isinstance(self._search, EachOption):
            raise WorldModelsError("The look-ahead takes no forecast, unless there are limits.")
        known = z[:, None].repeat(1, steps, 1)
        for name, values in future.items():
            column = aims.column(name, "disturbance")
            held = values[np.minimum(np.arange(steps), len(values) - 1)]
            known[..., column.entry] = column.scaled(held)
        return known

    def _report(self, outlook: Outlook, choice: Choice, actions: Tensor) -> None:
        memory = self._memory
        aims = self.aims
        outside: list[bool | None] = [None] * len(actions)
        if isinstance(memory, Ensemble) and is_calibrated(memory):
            novelty = memory.calibration.novelty(memory.line.columns(outlook.now.z, actions))
            outside = (novelty > 1).tolist()
        self.decisions = []
        for row, action in enumerate(actions):
            violations = aims.violations(choice.excess[row], action) if aims.control.limits else {}
            for name, amount in violations.items():
                self._say(
                    f"limit {name}",
                    f"No plan is sure to keep {name} within its limit: it may pass it by "
                    f"{readable(amount)}. The agent takes the action that comes closest.",
                    amount,
                )
            if choice.infinite is not None and choice.infinite[row]:
                violations["cost"] = float(choice.infinite[row])
                self._say("cost", "Every plan's cost is infinite. The agent makes that briefest.")
            inputs = dict(zip(aims.inputs, action.tolist(), strict=True))
            self.decisions.append(Decision(inputs, violations, outlook.horizon, outside[row]))
        if any(outside) and aims.control.has_aims:
            self._say("outside", "This step is unlike M's data, so its forecast is a guess.")
        if outlook.horizon < self._search.horizon:
            cause = "M's held-out error" if outlook.distrusted else "plan.milliseconds"
            steps = f"{outlook.horizon} steps ahead, not {self._search.horizon}"
            self._say(cause, f"{cause} lets the planner look only {steps}.")

    def _say(self, subject: str, warning: str, size: float = 1.0) -> None:
        """Once in an episode, and again if it becomes much worse."""
        if size > WORSE * self._said.get(subject, 0.0):
            self._said[subject] = size
            log.warning(warning)
