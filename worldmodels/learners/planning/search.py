"""Tree search over a batch of positions. The model runs once a simulation, for all of them."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from worldmodels.config.schema import Search
from worldmodels.learners.planning.tree import Positions, Trees

# The positions after one action `[B]` in each of some states `[B, ...]`.
Step = Callable[[np.ndarray, np.ndarray], Positions]

VISIT_OFFSET = 50  # Gumbel: values weigh as if an action had had this many more visits
PUCT_START, PUCT_BASE = 1.25, 19652


class Found(NamedTuple):
    actions: np.ndarray  # [B]
    policies: np.ndarray  # [B, A], the target for the prior
    values: np.ndarray  # [B], the mean of q under the policy
    visits: np.ndarray  # [B, A]


def search(
    roots: Positions, step: Step, settings: Search, rngs: Sequence[np.random.Generator] = ()
) -> Found:
    """With a generator for each tree, it explores. No tree affects another."""
    trees = Trees(roots, settings.simulations)
    rule = (_Gumbel if settings.kind == "gumbel" else _Puct)(trees, settings, rngs)
    everyone = np.arange(trees.count)
    parents, last_actions = np.empty((2, trees.count), int)
    rule.update(everyone)
    for simulation in range(settings.simulations):
        ranges, path = trees.ranges()[:, None], []
        going, rows, actions = everyone, everyone, rule.at_roots(simulation, ranges)
        while True:
            path.append((going, rows, actions))
            parents[going], last_actions[going] = rows, actions
            rows = trees.children[rows, actions]
            known = rows >= 0
            going, rows = going[known], rows[known]
            if not len(going):
                break
            actions = rule.inside(rows, ranges[going])
        new = trees.add(step(trees.states[parents], last_actions))
        trees.children[parents, last_actions] = new
        rule.update(np.concatenate([trees.back_up(path), new]))
    actions, policies = rule.decide(trees.ranges()[:, None])
    values = (policies * trees.completed(everyone)).sum(1)
    return Found(actions, policies.astype(np.float32), values, trees.visits[everyone].astype(int))


class _Gumbel:
    """Sequential halving at the root. Below it, visits follow the improved policy,
    softmax(logits + (50 + most visits) * value_scale * q / range)."""

    def __init__(self, trees: Trees, settings: Search, rngs: Sequence[np.random.Generator]) -> None:
        self._trees, self._scale, self._roots = trees, settings.value_scale, slice(trees.count)
        # What the choice at a node needs, kept up to date so that going down is cheap.
        self._gains, self._shares = np.zeros((2, *trees.q.shape))
        self._leanings = trees.logits[self._roots].copy()
        if rngs:
            self._leanings += [rng.gumbel(size=trees.q.shape[1]) for rng in rngs]
        widths = np.minimum((self._leanings > -np.inf).sum(1), settings.considered).tolist()
        self._turns = np.array([halving(width, settings.simulations) for width in widths])

    def update(self, rows: np.ndarray) -> None:
        trees = self._trees
        visits, q = trees.visits[rows], trees.completed(rows)
        best = np.where(trees.priors[rows] > 0, q, -np.inf).max(1, keepdims=True)
        weight = (VISIT_OFFSET + visits.max(1, keepdims=True)) * self._scale
        self._gains[rows] = weight * np.minimum(q - best, 0)
        shares = visits / trees.passes[rows, None]
        self._shares[rows] = np.where(trees.priors[rows] > 0, shares, np.inf)

    def at_roots(self, simulation: int, ranges: np.ndarray) -> np.ndarray:
        return self._best_with(self._turns[:, simulation, None], ranges)

    def _best_with(self, visits: np.ndarray, ranges: np.ndarray) -> np.ndarray:
        scores = self._leanings + self._gains[self._roots] / ranges
        return np.where(self._trees.visits[self._roots] == visits, scores, -np.inf).argmax(1)

    def _improved(self, rows: np.ndarray | slice, ranges: np.ndarray) -> np.ndarray:
        odds = np.exp(self._trees.logits[rows] + self._gains[rows] / ranges)
        return odds / np.einsum("ra->r", odds)[:, None]

    def inside(self, rows: np.ndarray, ranges: np.ndarray) -> np.ndarray:
        return (self._improved(rows, ranges) - self._shares[rows]).argmax(1)

    def decide(self, ranges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        most = self._trees.visits[self._roots].max(1, keepdims=True)
        return self._best_with(most, ranges), self._improved(self._roots, ranges)


@cache
def halving(width: int, simulations: int) -> tuple[int, ...]:
    """For each simulation, how many visits the action that gets it must have had. Each phase
    shares an equal part of the simulations among half as many actions as the last."""
    phases, turns, level = max(math.ceil(math.log2(width)), 1), list[int](), 0
    while len(turns) < simulations:
        for _ in range(max(simulations // (phases * width), 1)):
            turns += [level] * width
            level += 1
        width = max(width // 2, min(width, 2))
    return tuple(turns[:simulations])


class _Puct:
    """At every node, the largest q / range + c * prior * sqrt(passes) / (1 + visits)."""

    def __init__(self, trees: Trees, settings: Search, rngs: Sequence[np.random.Generator]) -> None:
        self._trees, self._rngs, self._roots = trees, rngs, np.arange(trees.count)
        self._q, self._bonuses = np.zeros((2, *trees.q.shape))
        for priors, rng in zip(trees.priors, rngs, strict=False):
            noise = rng.dirichlet(np.full(np.count_nonzero(priors), settings.dirichlet))
            priors[priors > 0] += settings.noise * (noise - priors[priors > 0])

    def update(self, rows: np.ndarray) -> None:
        trees, passes = self._trees, self._trees.passes[rows, None]
        weight = np.sqrt(passes) * (PUCT_START + np.log((passes + PUCT_BASE + 1) / PUCT_BASE))
        bonuses = weight * trees.priors[rows] / (1 + trees.visits[rows])
        self._bonuses[rows] = np.where(trees.logits[rows] > -np.inf, bonuses, -np.inf)
        self._q[rows] = trees.completed(rows)

    def at_roots(self, simulation: int, ranges: np.ndarray) -> np.ndarray:
        return self.inside(self._roots, ranges)

    def inside(self, rows: np.ndarray, ranges: np.ndarray) -> np.ndarray:
        return (self._q[rows] / ranges + self._bonuses[rows]).argmax(1)

    def decide(self, ranges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        visits, priors = self._trees.visits[self._roots], self._trees.priors[self._roots]
        policies = visits / visits.sum(1, keepdims=True) if visits.any() else priors
        if not self._rngs:
            return (visits + priors / 2).argmax(1), policies
        drawn = [rng.choice(len(p), p=p) for rng, p in zip(self._rngs, policies, strict=True)]
        return np.array(drawn), policies
