"""How a population of controllers is scored, in the dream or in the real environment."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Protocol

import numpy as np
import torch

from worldmodels import seeding
from worldmodels.agents.jobs import Play, play
from worldmodels.config.schema import at_round
from worldmodels.dreams.dream import Starts, Trial
from worldmodels.dreams.jobs import Dreamers
from worldmodels.errors import WorldModelsError
from worldmodels.models.actions import ActionCodec
from worldmodels.runs.folder import RunFolder
from worldmodels.weights import Weights

REVIEW_EVERY = 20  # generations between searches for hard starts
REVIEW_STARTS = 1024
REAL_REVIEW_EVERY = 10  # and for hard episodes
REVIEW_EPISODES_EACH = 8


class Fitness(Protocol):
    # Between reviews a fitness remembers what was hard, so a search resumes from the last one.
    review_every: int

    def __call__(self, population: np.ndarray, generation: int) -> np.ndarray:
        """Mean returns `[P]` of controllers `[P, Z + H + 1, outputs]`."""


def trial_of(run: RunFolder) -> Trial:
    es, clip = run.config.es_training, run.config.rnn_training.reward_clip
    cap = None if es.reward_cap is None else at_round(es.reward_cap, run.round)
    return Trial(es.horizon, es.action_noise, clip, cap, es.cap_window, es.tail)


class DreamFitness:
    """Most starts are easy for every candidate and say little. So a share of them is drawn from
    those on which the population has lately done worst."""

    def __init__(self, run: RunFolder, memory: Weights, starts: Starts) -> None:
        self._run, self._count, self._trial = run, len(starts.z), trial_of(run)
        self._returns = Dreamers(run, memory, starts, run.config.rnn_training.temperature).returns
        self._chances: np.ndarray | None = None
        self.review_every = REVIEW_EVERY if run.config.es_training.hard_starts else 1

    def __call__(self, population: np.ndarray, generation: int) -> np.ndarray:
        settings, count = self._run.config.es_training, self._count
        rng = seeding.generator(self._run.seed, "dream", self._run.round, generation)
        if (share := settings.hard_starts) and generation % self.review_every == 0:
            tried = rng.permutation(count)[:REVIEW_STARTS]
            returns = self._returns(population[:2], tried, self._trial, rng).mean(0)
            self._chances = np.full(count, (1 - share) / count)
            self._chances[tried] += share * shortfall_shares(returns.astype(np.float64))
        chosen = rng.choice(count, settings.n_episodes, p=self._chances)
        return self._returns(population, chosen, self._trial, rng).mean(1)

    def expected_return(self, controller: np.ndarray) -> float:
        """What M expects from ordinary starts: no cap, no tail and no noise on the actions."""
        plain = replace(self._trial, cap=None, action_noise=0.0, tail=0)
        rows, rng = np.arange(self._count)[:REVIEW_STARTS], seeding.generator("score")
        return float(self._returns(controller[None], rows, plain, rng).mean())


class PlanFitness:
    """An action is worth the best imagined return among plans that begin with it. A controller is
    worth the actions that it picks at the starts.

    So a controller is judged only on latents as sharp as those it will really see, and each start
    is dreamt once for all generations.
    """

    review_every = 1

    def __init__(self, run: RunFolder, memory: Weights, codec: ActionCodec, starts: Starts) -> None:
        if len(codec.choices) != 1:
            raise WorldModelsError(
                f"es_training.plans needs one discrete action, not {codec.space}. Set it to 0."
            )
        self._run, self._codec = run, codec
        # With noise, the best plan would be the one that happens to suit it.
        self._returns = Dreamers(run, memory, starts, temperature=0.0).returns
        ones = starts.z.new_ones(len(starts.z), 1)
        self._features = torch.cat([starts.z, starts.h, ones], 1).cpu().numpy()

    @cached_property
    def _worths(self) -> np.ndarray:
        """`[starts, choices]`"""
        settings, (choices,) = self._run.config.es_training, self._codec.choices
        plans = make_plans(choices, settings.plans, settings.horizon)
        actions = (plans.reshape(-1, settings.horizon, 1) + self._codec.space.bounds[0]).astype("f")
        rows, rng = np.arange(len(self._features)), seeding.generator(self._run.seed, "plans")
        returns = self._returns(actions, rows, trial_of(self._run), rng, planned=True)
        return returns.reshape(choices, -1, len(rows)).max(1).T.astype(np.float64)

    @cached_property
    def _stakes(self) -> np.ndarray:
        return np.ptp(self._worths, axis=1) + 1e-9

    def __call__(self, population: np.ndarray, generation: int) -> np.ndarray:
        # Starts are drawn by how much the choice matters there, and weighted back.
        rng, stakes = seeding.generator(self._run.seed, self._run.round, generation), self._stakes
        count = self._run.config.es_training.n_episodes
        rows = rng.choice(len(stakes), count, p=stakes / stakes.sum())
        worths = self._worths[rows]
        regrets = (worths.max(1, keepdims=True) - worths) / stakes[rows, None]
        weights = population.transpose(2, 0, 1).reshape(-1, population.shape[1])
        outputs = (weights @ self._features[rows].T).reshape(-1, len(population), count)
        if len(outputs) == 1:  # a choice between two has one output
            outputs = np.concatenate([np.zeros_like(outputs), outputs])
        # A softmax in place of the largest output, so that a wide margin counts for more.
        odds = np.exp(outputs - outputs.max(0))
        regret = ((odds * regrets.T[:, None].astype("f")).sum(0) / odds.sum(0)).mean(1)
        return self._worths.max(1).mean() - stakes.mean() * regret.astype(np.float64)


def make_plans(choices: int, each: int, horizon: int) -> np.ndarray:
    """Up to `each` plans for every first action, `[choices, plans, horizon]`. One holds it to the
    end; the others switch once, to each other action in turn, at times that are spread evenly on
    a log scale."""
    others = max(choices - 1, 1)
    times = np.geomspace(1, horizon, math.ceil((each - 1) / others) + 2)[1:-1].round()
    switches = [(horizon, 0), *((time, by + 1) for time in times for by in range(others))][:each]
    shifts = np.array([(np.arange(horizon) >= time) * by for time, by in switches])
    return (np.arange(choices)[:, None, None] + shifts) % choices


def shortfall_shares(returns: np.ndarray) -> np.ndarray:
    """Shares that sum to 1, by how far each return is under the median."""
    shortfall = np.nan_to_num(np.median(returns) - returns, posinf=0).clip(0)
    return (
        shortfall / shortfall.sum() if shortfall.any() else np.full(len(returns), 1 / len(returns))
    )


class RealFitness:
    """The mean of `each` episodes, the same for every candidate and new in each generation.

    Where failures are rare, most generations meet none, and rank their candidates by what is gained
    in taking risks. So `hard` of the episodes are drawn from those in which a candidate has lately
    done worst, and `noise` on the actions turns narrow escapes into failures.
    """

    def __init__(
        self, run: RunFolder, agent: Weights, each: int, hard: int = 0, noise: float = 0.0
    ) -> None:
        self._run, self._each, self._hard = run, each, hard
        self._request = Play(run.env, agent, (), fast=run.env.fast).with_noise(noise)
        self.review_every = REAL_REVIEW_EVERY if hard else 1

    def __call__(self, population: np.ndarray, generation: int) -> np.ndarray:
        seeds = self._seeds("evolve", generation, self._each - self._hard)
        if self._hard:
            if generation % self.review_every == 0:
                self._review(population, generation // self.review_every)
            rng = seeding.generator(self._run.seed, "hard", self._run.round, generation)
            again = int(np.count_nonzero(self._chances)) < self._hard
            seeds += rng.choice(self._tried, self._hard, again, self._chances).tolist()
        returns = self._returns(population.repeat(self._each, 0), seeds * len(population))
        return returns.reshape(len(population), self._each).mean(1)

    def _review(self, population: np.ndarray, number: int) -> None:
        """One candidate in each of many episodes finds more failures than all of them in a few."""
        self._tried = self._seeds("review", number, REVIEW_EPISODES_EACH * len(population))
        returns = self._returns(population.repeat(REVIEW_EPISODES_EACH, 0), self._tried)
        self._chances = shortfall_shares(returns.astype(np.float64))

    def _seeds(self, purpose: str, number: int, count: int) -> list[int]:
        stream = self._run.seed, purpose, self._run.round
        return seeding.episode_seeds(seeding.TRAINING_SEEDS, number * count, count, *stream)

    def _returns(self, controllers: np.ndarray, seeds: list[int]) -> np.ndarray:
        request = replace(self._request, seeds=seeds, controllers=controllers)
        batches = play(self._run.compute.workers, request)
        return np.array([episode.rewards.sum() for batch in batches for episode in batch])
