"""How a population of controllers is scored, in the dream or in the real environment."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from worldmodels import seeding
from worldmodels.config.schema import at_round
from worldmodels.dreaming import Dream, Starts, Trial, dream_returns
from worldmodels.models.actions import ActionCodec
from worldmodels.models.mdn_rnn import Memory
from worldmodels.play import Play, play
from worldmodels.run_folder import RunFolder
from worldmodels.store.weights import Weights

# Mean returns `[P]` of controllers `[P, Z + H + 1, outputs]`, in a generation.
Fitness = Callable[[np.ndarray, int], np.ndarray]

REVIEW_EVERY = 20  # generations between searches for hard starts
REVIEW_STARTS = 1024


class DreamFitness:
    """Most starts are easy for every candidate and say little. So a share of them is drawn from
    those on which the population has lately done worst."""

    def __init__(self, run: RunFolder, memory: Memory, codec: ActionCodec, starts: Starts) -> None:
        self._run, self._codec, self._starts = run, codec, starts
        self._settings = es = run.config.es_training
        rnn = run.config.rnn_training
        cap = None if es.reward_cap is None else at_round(es.reward_cap, run.round)
        self._trial = Trial(es.horizon, es.action_noise, rnn.reward_clip, cap, es.cap_window)
        self._dream = Dream(memory, rnn.temperature, es.sampling)
        self._chances: np.ndarray | None = None

    def __call__(self, population: np.ndarray, generation: int) -> np.ndarray:
        rng = seeding.generator(self._run.seed, "dream", self._run.round, generation)
        count, share = len(self._starts.z), self._settings.hard_starts
        if share and generation % REVIEW_EVERY == 0:
            tried = rng.permutation(count)[:REVIEW_STARTS]
            returns = self._returns(population[:2], tried, self._trial, rng).mean(0)
            self._chances = np.full(count, (1 - share) / count)
            self._chances[tried] += share * shortfall_shares(returns.astype(np.float64))
        chosen = rng.choice(count, self._settings.n_episodes, p=self._chances)
        return self._returns(population, chosen, self._trial, rng).mean(1)

    def expected_return(self, controller: np.ndarray) -> float:
        """What M expects from ordinary starts, with no cap and no noise on the actions."""
        plain = replace(self._trial, cap=None, action_noise=0.0)
        rows, rng = np.arange(len(self._starts.z))[:REVIEW_STARTS], seeding.generator("score")
        return float(self._returns(controller[None], rows, plain, rng).mean())

    def _returns(
        self, population: np.ndarray, rows: np.ndarray, trial: Trial, rng: np.random.Generator
    ) -> np.ndarray:
        controllers, starts = (
            torch.from_numpy(population).to(self._run.device),
            self._starts.take(rows),
        )
        return (
            dream_returns(self._dream, self._codec, controllers, starts, trial, rng).cpu().numpy()
        )


def shortfall_shares(returns: np.ndarray) -> np.ndarray:
    """Shares that sum to 1, by how far each return is under the median."""
    shortfall = np.nan_to_num(np.median(returns) - returns, posinf=0).clip(0)
    return (
        shortfall / shortfall.sum() if shortfall.any() else np.full(len(returns), 1 / len(returns))
    )


def real_fitness(run: RunFolder, agent: Weights) -> Fitness:
    each = run.config.es_training.n_episodes

    def fitness(population: np.ndarray, generation: int) -> np.ndarray:
        # Every candidate plays the same episodes, which are new in each generation.
        stream = run.seed, "evolve", run.round
        seeds = seeding.episode_seeds(seeding.TRAINING_SEEDS, generation * each, each, *stream)
        request = Play(
            run.env,
            agent,
            seeds * len(population),
            fast=run.env.fast,
            controllers=population.repeat(each, 0),
        )
        returns = [e.rewards.sum() for batch in play(run.workers, request) for e in batch]
        return np.reshape(returns, (len(population), each)).mean(1)

    return fitness
