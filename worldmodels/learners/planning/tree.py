"""A batch of search trees in arrays.

Simulation s adds node s + 1 to every tree, and node n of tree b lies in row n * B + b. A value is
always for whoever moves at its node.
"""

from typing import NamedTuple

import numpy as np

# Values closer than this are not stretched to fill the scale: their differences are noise.
SMALLEST_RANGE = 0.01
SMALLEST_PRIOR = 1e-200
# The row of a child that does not exist yet. It leads to itself, and passes a return on unchanged.
NOWHERE = -1
LOGITS, PRIORS, VISITS, Q = EDGE_FIELDS = range(4)  # what a node holds for each of its actions


class Positions(NamedTuple):
    """What a model says of one position in each tree."""

    states: np.ndarray  # [B, ...], of any type: the search only hands them back
    logits: np.ndarray  # [B, A], -inf where an action is illegal
    values: np.ndarray  # [B]
    rewards: np.ndarray  # [B], of the action that led here, for whoever took it
    discounts: np.ndarray  # [B], negative if another player now moves, 0 at the end


class Nodes(NamedTuple):
    """Some rows. Actions come first, since NumPy is slow to reduce a short last axis."""

    logits: np.ndarray  # [A, rows]
    priors: np.ndarray  # [A, rows]
    visits: np.ndarray  # [A, rows]
    q: np.ndarray  # [A, rows]
    passes: np.ndarray  # [rows], simulations that reached the node


class Trees:
    """Each node holds the action that it would try next, so going down only follows rows."""

    def __init__(self, roots: Positions, simulations: int) -> None:
        self.count, self._choices = roots.logits.shape
        rows = self.count * (simulations + 1) + 1
        self.states = np.empty((rows, *roots.states.shape[1:]), roots.states.dtype)
        self._edges = np.zeros((rows, len(EDGE_FIELDS), self._choices))
        self.priors = self._edges[:, PRIORS]
        self._children = np.full(rows * self._choices, NOWHERE)
        self.favourites = np.zeros(rows, int)
        self._next = np.full(rows, NOWHERE)
        self._places = np.zeros(rows, int)  # where in the flat `_edges` a node's visits are
        self._estimates, self._totals, self._rewards = np.zeros((3, rows))
        self._discounts, self.passes = np.ones((2, rows))
        # The q of the action that leads to each node. At a root, the model's value.
        self._worths = np.zeros(rows)
        self._worths[: self.count] = roots.values
        self.rows = np.arange(rows - 1).reshape(-1, self.count)
        self.size = 0
        self._add(roots)

    def _add(self, found: Positions) -> slice:
        rows = slice(self.size, self.size + self.count)
        logits = found.logits.T.astype(float, order="C")
        self._edges[rows, LOGITS] = found.logits
        self.priors[rows] = softmax(logits).T + SMALLEST_PRIOR
        self.states[rows] = found.states
        self._estimates[rows] = self._totals[rows] = found.values
        self._rewards[rows] = found.rewards
        self._discounts[rows] = found.discounts
        self.size = rows.stop
        return rows

    def favour(self, rows: np.ndarray, actions: np.ndarray) -> None:
        self.favourites[rows] = actions
        self._next[rows] = self._children[rows * self._choices + actions]

    def descend(self) -> np.ndarray:
        """The rows from each root to a node whose favourite is untried, then NOWHERE:
        `[depth, B]`. A child's row is larger than its parent's."""
        path = [self.rows[0]]
        # This is the innermost loop, and comparing bytes spares NumPy's overhead for each call.
        ended = np.full(self.count, NOWHERE).tobytes()
        while (rows := self._next[path[-1]]).tobytes() != ended:
            path.append(rows)
        return np.array(path)

    def grow(self, path: np.ndarray, leaves: np.ndarray, found: Positions) -> np.ndarray:
        """Add the leaves' children, and count their values along the path. Returns the rows that
        have changed, roots first."""
        new = self._add(found)
        actions = self.favourites[leaves]
        newest = self._children[leaves * self._choices + actions] = self.rows.ravel()[new]
        self._places[new] = (len(EDGE_FIELDS) * leaves + VISITS) * self._choices + actions
        gains = [self._rewards[new] + self._discounts[new] * self._estimates[new]]
        upwards = path[:0:-1]
        for reward, discount in zip(self._rewards[upwards], self._discounts[upwards], strict=True):
            gains.append(reward + discount * gains[-1])
        real = path != NOWHERE
        rows = path[real]
        self._totals[rows] += np.array(gains[::-1])[real]
        self.passes[rows] += 1

        changed = np.concatenate([rows, newest])
        below = changed[self.count :]
        edges = self._edges.ravel()
        places = self._places[below]
        passes = self.passes[below]
        worths = self._rewards[below] + self._discounts[below] * (self._totals[below] / passes)
        edges[places] = passes
        edges[places + (Q - VISITS) * self._choices] = self._worths[below] = worths
        return changed

    def ranges(self) -> np.ndarray:
        """The distance from each tree's lowest value to its highest, `[B]`."""
        worths = self._worths[: self.size].reshape(-1, self.count)
        return np.maximum(_most(worths) - _least(worths), SMALLEST_RANGE)

    def nodes(self, rows: np.ndarray) -> Nodes:
        """The q of an untried action is a blend of the model's value for the node and the prior's
        mean over the tried actions."""
        logits, priors, visits, q = self._edges.take(rows, 0).transpose(1, 2, 0).copy()
        tried = np.minimum(visits, 1)
        passes = self.passes[rows]
        weights = priors * tried
        mean = _total(weights * q) / (_total(weights) + 1e-300)
        q += (1 - tried) * ((self._estimates[rows] + (passes - 1) * mean) / passes)
        return Nodes(logits, priors, visits, q, passes)


_most = np.maximum.reduce
_least = np.minimum.reduce
_total = np.add.reduce


def softmax(logits: np.ndarray) -> np.ndarray:
    """Over the first axis."""
    odds = np.exp(logits - _most(logits))
    odds /= _total(odds)
    return odds
