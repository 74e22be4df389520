"""A batch of search trees in arrays.

Simulation s adds node s + 1 to every tree, and node n of tree b lies in row n * B + b. A value is
always for whoever moves at its node.
"""

from typing import NamedTuple

import numpy as np

# Values closer than this are not stretched to fill the scale: their differences are noise.
SMALLEST_RANGE = 0.01
LOWEST_LOGIT = -500.0  # its exponential is still above zero


class Positions(NamedTuple):
    """What a model says of one position in each tree."""

    states: np.ndarray  # [B, ...], of any type: the search only hands them back
    logits: np.ndarray  # [B, A], -inf where an action is illegal
    values: np.ndarray  # [B]
    rewards: np.ndarray  # [B], of the action that led here, for whoever took it
    discounts: np.ndarray  # [B], negative if another player now moves, 0 at the end


class Trees:
    def __init__(self, roots: Positions, simulations: int) -> None:
        self.count, choices = roots.logits.shape
        rows = self.count * (simulations + 1)
        self.states = np.empty((rows, *roots.states.shape[1:]), roots.states.dtype)
        self.logits, self.priors, self.visits, self.q = np.zeros((4, rows, choices))
        self.children = np.full((rows, choices), -1)
        self.estimates, self.totals, self.rewards, self.discounts = np.zeros((4, rows))
        self.passes = np.zeros(rows)  # simulations that reached a node
        # The q of the action that leads to each node. At a root, the model's value.
        self._worths = np.zeros(rows)
        self._worths[: self.count] = roots.values
        self.size = 0
        self.add(roots)

    def add(self, found: Positions) -> np.ndarray:
        """One new node in each tree. Returns their rows."""
        rows = slice(self.size, self.size + self.count)
        logits = found.logits - found.logits.max(1, keepdims=True)
        logits = np.where(logits > -np.inf, np.maximum(logits, LOWEST_LOGIT), logits)
        odds = np.exp(logits, dtype=float)
        self.logits[rows], self.priors[rows] = logits, odds / odds.sum(1, keepdims=True)
        self.states[rows], self.passes[rows] = found.states, 1
        self.estimates[rows] = self.totals[rows] = found.values
        self.rewards[rows], self.discounts[rows] = found.rewards, found.discounts
        self.size += self.count
        return np.arange(rows.start, rows.stop)

    def back_up(self, path: list[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> np.ndarray:
        """Count the newest nodes' values along a path of (trees, rows, actions), one for each
        depth. Returns the rows on it."""
        returns, gains = self.estimates[self.size - self.count : self.size].copy(), []
        below = [self.children[rows, actions] for _, rows, actions in path]
        for (trees, _, _), child in zip(path[::-1], below[::-1], strict=True):
            gains.append(self.rewards[child] + self.discounts[child] * returns[trees])
            returns[trees] = gains[-1]
        rows, actions = (np.concatenate([level[i] for level in path]) for i in (1, 2))
        child = np.concatenate(below)
        self.totals[rows] += np.concatenate(gains[::-1])
        self.passes[rows] += 1
        self.visits[rows, actions] += 1
        means = self.totals[child] / self.passes[child]
        self._worths[child] = self.rewards[child] + self.discounts[child] * means
        self.q[rows, actions] = self._worths[child]
        return rows

    def ranges(self) -> np.ndarray:
        """The distance from each tree's lowest value to its highest, `[B]`."""
        worths = self._worths[: self.size].reshape(-1, self.count)
        return np.maximum(worths.max(0) - worths.min(0), SMALLEST_RANGE)

    def completed(self, rows: np.ndarray) -> np.ndarray:
        """q `[rows, A]`. An untried action gets a blend of the model's value for the node and the
        prior's mean over the tried actions."""
        tried, q, passes = self.visits[rows] > 0, self.q[rows], self.passes[rows]
        weights = self.priors[rows] * tried
        mean = np.einsum("ra,ra->r", weights, q) / (np.einsum("ra->r", weights) + 1e-300)
        blend = (self.estimates[rows] + (passes - 1) * mean) / passes
        return np.where(tried, q, blend[:, None])
