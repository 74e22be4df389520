"""What a replay buffer returns.

`states` end in `[stack, *state_shape]`, oldest frame first, with zeros before an episode's start.
With views they are a dict of such arrays.
"""

from typing import Any, NamedTuple

import numpy as np


class Transitions(NamedTuple):
    """The target for a value V is `returns + discounts * V(next_states)`."""

    states: Any  # [B, stack, ...]
    actions: np.ndarray  # [B, A]
    returns: np.ndarray  # [B], of the next m = min(n_step, steps left) rewards
    discounts: np.ndarray  # [B], discount^m; 0 at termination, negative if another player moves
    next_states: Any  # [B, stack, ...], m steps on
    ids: np.ndarray  # [B]
    weights: np.ndarray  # [B], undo sampling by priority; the largest is 1


class Unrolls(NamedTuple):
    """K actions from a sampled step, and the K + 1 positions around them.

    After termination come absorbing steps: no reward, no value, a uniform policy, random actions.
    After truncation, steps are masked.
    """

    states: Any  # [B, K + 1, stack, ...]
    past_actions: np.ndarray  # [B, K + 1, stack], the action that led to each frame, or -1
    actions: np.ndarray  # [B, K]
    rewards: np.ndarray  # [B, K], for whoever took the action
    signs: np.ndarray  # [B, K + 1], 1 where the sampled step's player moves, else -1
    values: np.ndarray  # [B, K + 1], n-step targets, for whoever moves
    policies: np.ndarray  # [B, K + 1, choices], NaN where nothing was searched
    mask: np.ndarray  # [B, K + 1], this position has targets, and so has the action taken in it
    observed: np.ndarray  # [B, K + 1], this position's states are real
    ids: np.ndarray  # [B]
    weights: np.ndarray  # [B]
