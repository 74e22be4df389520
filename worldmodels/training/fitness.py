"""How a population of controllers is scored: in the dream, by plans, or for real."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import numpy as np
import torch

from worldmodels import seeding
from worldmodels.agents.jobs import Play, play
from worldmodels.config.model_sections import EsTraining
from worldmodels.dreams.jobs import Dreamers, Trial
from worldmodels.models.actions import ActionCodec
from worldmodels.models.controller import Controller
from worldmodels.workers import Workers

REVIEW_EVERY = 20  # generations between searches for hard starts
REVIEW_STARTS = 1024
REAL_REVIEW_EVERY = 10  # and for hard episodes
REVIEW_EPISODES_EACH = 8


class Fitness(Protocol):
    @property
    def review_every(self) -> int:
        """Between reviews a fitness remembers what was hard, so a search resumes from the last."""

    def __call__(self, population: np.ndarray, generation: int) -> np.ndarray:
        """Mean returns `[P]` of controllers' parameters `[P, N]`."""


class HardCases:
    """Starts or seeds, to be drawn by how far each one's return fell under the median."""

    def __init__(self, cases: Sequence[int] | np.ndarray, returns: np.ndarray) -> None:
        self._cases = cases
        shortfall = np.nan_to_num(np.median(returns) - returns.astype(float), posinf=0).clip(0)
        self._chances = shortfall / shortfall.sum() if shortfall.any() else None

    def draw(self, count: int, rng: np.random.Generator) -> list[int]:
        """None twice, if there are enough."""
        enough = len(self._cases) if self._chances is None else np.count_nonzero(self._chances)
        return rng.choice(self._cases, count, bool(enough < count), self._chances).tolist()


@dataclass
class DreamFitness:
    """Most starts are easy for every candidate and say little. So a share of them is drawn from
    those on which the population has lately done worst."""

    dreamers: Dreamers
    trial: Trial
    settings: EsTraining
    seed: int
    _hard: HardCases = field(init=False)

    @property
    def review_every(self) -> int:
        return REVIEW_EVERY if self.settings.hard_starts else 1

    def __call__(self, population: np.ndarray, generation: int) -> np.ndarray:
        rng = seeding.generator(self.seed, "dream", generation)
        rows = rng.integers(self.dreamers.count, size=self.settings.n_episodes)
        if self.settings.hard_starts:
            if generation % self.review_every == 0:
                tried = rng.permutation(self.dreamers.count)[:REVIEW_STARTS]
                returns = self.dreamers.returns(population[:2], tried, self.trial, rng)
                self._hard = HardCases(tried, returns.mean(0))
            hard = rng.binomial(len(rows), self.settings.hard_starts)
            rows[:hard] = self._hard.draw(hard, rng)
        return self.dreamers.returns(population, rows, self.trial, rng).mean(1)


@dataclass
class PlanFitness:
    """An action is worth the best imagined return among plans that begin with it. A controller is
    worth the actions that it picks at the starts, whose `features` `[starts, F]` it sees.

    So a controller is judged only on latents as sharp as those it will really see, and each start
    is dreamt once for all generations.
    """

    dreamers: Dreamers
    trial: Trial
    settings: EsTraining
    seed: int
    controller: Controller
    codec: ActionCodec
    features: np.ndarray
    review_every = 1

    @cached_property
    def _worths(self) -> np.ndarray:
        """`[starts, choices]`"""
        (choices,) = self.codec.choices
        plans = make_plans(choices, self.settings.plans, self.trial.horizon)
        actions = plans.reshape(-1, self.trial.horizon, 1) + self.codec.space.bounds[0]
        rows = np.arange(self.dreamers.count)
        # With noise, the best plan would be the one that happens to suit it.
        calm = replace(self.trial, sampling=self.trial.sampling._replace(temperature=0.0))
        returns = self.dreamers.returns(actions.astype("f"), rows, calm, seeding.generator("plans"))
        return returns.reshape(choices, -1, len(rows)).max(1).T.astype(np.float64)

    @cached_property
    def _stakes(self) -> np.ndarray:
        return np.ptp(self._worths, axis=1) + 1e-9

    @torch.no_grad()
    def __call__(self, population: np.ndarray, generation: int) -> np.ndarray:
        # Starts are drawn by how much the choice matters there, and weighted back.
        stakes = self._stakes
        rng = seeding.generator(self.seed, generation)
        rows = rng.choice(len(stakes), self.settings.n_episodes, p=stakes / stakes.sum())
        worths = self._worths[rows]
        regrets = (worths.max(1, keepdims=True) - worths) / stakes[rows, None]
        seen = torch.from_numpy(self.features[None, rows])
        outputs = self.controller.population(torch.from_numpy(population), seen).permute(2, 0, 1)
        if len(outputs) == 1:  # a choice between two has one output
            outputs = torch.cat([torch.zeros_like(outputs), outputs])
        # A softmax in place of the largest output, so that a wide margin counts for more.
        regret = (outputs.softmax(0).numpy() * regrets.T[:, None]).sum(0).mean(1)
        return self._worths.max(1).mean() - stakes.mean() * regret


def make_plans(choices: int, each: int, horizon: int) -> np.ndarray:
    """Up to `each` plans for every first action, `[choices, plans, horizon]`. One holds it to the
    end; the others switch once, to each other action in turn, at times that are spread evenly on
    a log scale."""
    others = max(choices - 1, 1)
    times = np.geomspace(1, horizon, math.ceil((each - 1) / others) + 2)[1:-1].round()
    switches = [(horizon, 0), *((time, by + 1) for time in times for by in range(others))][:each]
    shifts = np.array([(np.arange(horizon) >= time) * by for time, by in switches])
    return (np.arange(choices)[:, None, None] + shifts) % choices


@dataclass
class RealFitness:
    """The mean of `each` episodes, the same for every candidate and new in each generation.

    Where failures are rare, most generations meet none, and rank their candidates by what is gained
    in taking risks. So `hard` of the episodes are drawn from those in which a candidate has lately
    done worst, and noise in the `request` turns narrow escapes into failures.
    """

    workers: Workers
    request: Play
    seed: int
    each: int
    hard: int = 0
    _hard: HardCases = field(init=False)

    @property
    def review_every(self) -> int:
        return REAL_REVIEW_EVERY if self.hard else 1

    def __call__(self, population: np.ndarray, generation: int) -> np.ndarray:
        seeds = self._seeds("evolve", generation, self.each - self.hard)
        if self.hard:
            if generation % self.review_every == 0:
                # One candidate in each of many episodes finds more failures than all in a few.
                many = population.repeat(REVIEW_EPISODES_EACH, 0)
                tried = self._seeds("review", generation // self.review_every, len(many))
                self._hard = HardCases(tried, self._returns(many, tried))
            seeds += self._hard.draw(self.hard, seeding.generator(self.seed, "hard", generation))
        returns = self._returns(population.repeat(self.each, 0), seeds * len(population))
        return returns.reshape(len(population), self.each).mean(1)

    def _seeds(self, purpose: str, number: int, count: int) -> list[int]:
        return seeding.episode_seeds(
            seeding.TRAINING_SEEDS, number * count, count, self.seed, purpose
        )

    def _returns(self, controllers: np.ndarray, seeds: list[int]) -> np.ndarray:
        batches = play(self.workers, replace(self.request, seeds=seeds, controllers=controllers))
        return np.array([episode.rewards.sum() for batch in batches for episode in batch])
