"""Shares a round of the general method among workers: of one run, or of a batch of seeds."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any, NamedTuple

from tqdm import tqdm

from worldmodels.progress import bar
from worldmodels.replay.history import History
from worldmodels.runs.folder import RunFolder
from worldmodels.training.control import ControlRound, train_together
from worldmodels.weights import Weights

Job = Callable[[], Any]


class Plan(NamedTuple):
    run: RunFolder
    control: ControlRound
    history: History
    ahead: Job | None  # the next round's episodes and M


class Team:
    """Runs add their plans, and the first to ask for its results sets them all going."""

    def __init__(self, runs: Sequence[RunFolder], *, is_batch: bool) -> None:
        """A batch stays one when a single seed is left, so that its rounding does not change."""
        self._runs = runs
        self._is_batch = is_batch
        self._plans: list[Plan] = []
        self._results: dict[int, tuple[Weights, Any]] = {}  # by seed

    @cached_property
    def progress(self) -> tqdm:
        """One bar for the rounds of all."""
        done = sum(run.round - 1 + run.state.round_done for run in self._runs)
        return bar("learn", sum(run.config.rounds for run in self._runs), "rounds", done)

    def add(self, plan: Plan) -> None:
        self._plans.append(plan)

    def results(self, run: RunFolder) -> tuple[Weights, Any]:
        """What its `control` and its `ahead` gave."""
        if self._plans:
            self._work()
        return self._results.pop(run.seed)

    def _work(self) -> None:
        plans, self._plans = self._plans, []
        runs = [plan.run for plan in plans]
        size = min(max(len(plans) // 2, 1), runs[0].compute.for_networks().workers.size)
        groups = [plans[first::size] for first in range(size)]
        controls = [
            partial(train_together if self._is_batch else _train_apart, _lessons(group))
            for group in groups
        ]
        found = side_by_side(runs, [*controls, *(plan.ahead for plan in plans if plan.ahead)])
        aheads = iter(found[size:])
        for place, plan in enumerate(plans):
            state = found[place % size][place // size]
            self._results[plan.run.seed] = state, next(aheads) if plan.ahead else None


def side_by_side(runs: list[RunFolder], jobs: list[Job]) -> list[Any]:
    """On the workers that the `runs` share."""
    config, compute = runs[0].config, runs[0].compute
    with ExitStack() as stack:
        for run in runs:
            stack.enter_context(run.timing("play_and_train", shared_by=len(runs)))
        # A worker would have nothing to do beside this process, and would only take memory.
        if not config.general.game_name:
            return [job() for job in jobs]
        if config.learns_features:  # the frames are too many to send
            return compute.workers.beside(*jobs)
        return compute.for_networks().workers.call(jobs)


def _lessons(plans: list[Plan]) -> list[tuple[ControlRound, History]]:
    return [(plan.control, plan.history) for plan in plans]


def _train_apart(lessons: list[tuple[ControlRound, History]]) -> list[Weights]:
    return [control(history) for control, history in lessons]
