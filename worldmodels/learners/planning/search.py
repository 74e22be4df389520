"""Tree search over a batch of positions. The model runs once a simulation, for all of them."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from worldmodels.config.schema import Search
from worldmodels.learners.planning.tree import Nodes, Positions, Trees, softmax

# The positions after one action `[B]` in each of some states `[B, ...]`.
Step = Callable[[np.ndarray, np.ndarray], Positions]

VISIT_OFFSET = 50  # Gumbel: values weigh as if an action had had this many more visits
PUCT_START = 1.25
PUCT_BASE = 19652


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
    rule = (_Gumbel if settings.kind == "gumbel" else _Puct)(trees, roots, settings, rngs)
    changed = trees.rows[0]
    ranges = trees.ranges()
    for simulation in range(settings.simulations):
        nodes = trees.nodes(changed)
        trees.favour(changed, rule.choose(nodes, ranges[changed % trees.count], simulation))
        path = trees.descend()
        leaves = np.maximum.reduce(path)
        changed = trees.grow(path, leaves, step(trees.states[leaves], trees.favourites[leaves]))
        before = ranges
        ranges = trees.ranges()
        if len(stretched := (before != ranges).nonzero()[0]):
            # A node with no children has one q for all actions, so its choice stays.
            others = trees.rows[1 : simulation + 1, stretched].ravel()
            changed = np.concatenate([changed, others[trees.passes[others] > 1]])
    nodes = trees.nodes(trees.rows[0])
    actions, policies = rule.decide(nodes, ranges)
    values = (policies * nodes.q).sum(0)
    visits = nodes.visits.T.astype(int)
    return Found(actions, policies.T.astype(np.float32, order="C"), values, visits)


class _Gumbel:
    """Sequential halving at the root. Below it, visits follow the improved policy,
    softmax(logits + (50 + most visits) * value_scale * q / range)."""

    def __init__(
        self, trees: Trees, roots: Positions, settings: Search, rngs: Sequence[np.random.Generator]
    ) -> None:
        self._scale = settings.value_scale
        self._roots = slice(trees.count)
        count, choices = roots.logits.shape
        self._noise = np.zeros((choices, count))
        if rngs:
            self._noise.T[:] = [rng.gumbel(size=choices) for rng in rngs]
        widths = np.minimum((roots.logits > -np.inf).sum(1), settings.considered).tolist()
        self._turns = np.array([halving(width, settings.simulations) for width in widths]).T

    def _improved(self, nodes: Nodes, ranges: np.ndarray) -> np.ndarray:
        weight = (VISIT_OFFSET + np.maximum.reduce(nodes.visits)) * (self._scale / ranges)
        return nodes.logits + weight * nodes.q

    def _at_roots(self, nodes: Nodes, logits: np.ndarray, visits: np.ndarray) -> np.ndarray:
        due = nodes.visits[:, self._roots] == visits
        return np.where(due, logits[:, self._roots] + self._noise, -np.inf)

    def choose(self, nodes: Nodes, ranges: np.ndarray, simulation: int) -> np.ndarray:
        """For nodes that begin with the roots."""
        logits = self._improved(nodes, ranges)
        # These sum to more than 0, so an illegal action's 0 is never the largest.
        scores = softmax(logits) - nodes.visits / nodes.passes
        scores[:, self._roots] = self._at_roots(nodes, logits, self._turns[simulation])
        return scores.argmax(0)

    def decide(self, roots: Nodes, ranges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        logits = self._improved(roots, ranges)
        return self._at_roots(roots, logits, roots.visits.max(0)).argmax(0), softmax(logits)


@cache
def halving(width: int, simulations: int) -> tuple[int, ...]:
    """For each simulation, how many visits the action that gets it must have had. Each phase
    shares an equal part of the simulations among half as many actions as the last."""
    phases = max(math.ceil(math.log2(width)), 1)
    turns: list[int] = []
    level = 0
    while len(turns) < simulations:
        for _ in range(max(simulations // (phases * width), 1)):
            turns += [level] * width
            level += 1
        width = max(width // 2, min(width, 2))
    return tuple(turns[:simulations])


class _Puct:
    """At every node, the largest q / range + c * prior * sqrt(passes) / (1 + visits)."""

    def __init__(
        self, trees: Trees, roots: Positions, settings: Search, rngs: Sequence[np.random.Generator]
    ) -> None:
        self._rngs = rngs
        for priors, legal, rng in zip(trees.priors, roots.logits > -np.inf, rngs, strict=False):
            noise = rng.dirichlet(np.full(np.count_nonzero(legal), settings.dirichlet))
            priors[legal] += settings.noise * (noise - priors[legal])

    def choose(self, nodes: Nodes, ranges: np.ndarray, simulation: int) -> np.ndarray:
        passes = nodes.passes
        weight = np.sqrt(passes) * (PUCT_START + np.log((passes + (PUCT_BASE + 1)) / PUCT_BASE))
        scores = nodes.q / ranges + weight * nodes.priors / (1 + nodes.visits)
        return np.where(nodes.logits > -np.inf, scores, -np.inf).argmax(0)

    def decide(self, roots: Nodes, ranges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        visits = roots.visits
        priors = roots.priors * (roots.logits > -np.inf)
        policies = visits / visits.sum(0) if visits.any() else priors
        if not self._rngs:
            return (visits + priors / 2).argmax(0), policies
        drawn = [rng.choice(len(p), p=p) for rng, p in zip(self._rngs, policies.T, strict=True)]
        return np.array(drawn), policies
