"""What an imagined trajectory is worth."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from worldmodels.dreams.dream import Trajectory


@dataclass(frozen=True)
class Objective:
    reward_range: tuple[float, float] | None = None
    # Mean reward over each window counts only up to the cap, so that a controller gains nothing
    # by leaving the region where M has seen data.
    cap: float | None = None
    cap_window: int = 1
    tail: int = 0  # steps past the horizon for which the last reward is taken to go on
    discount: float = 1.0

    def counted(self, rewards: Tensor) -> Tensor:
        """`[B, T]` within their range, and with each window's mean brought down to the cap."""
        if self.reward_range is not None:
            rewards = rewards.clamp(*self.reward_range)
        if self.cap is None:
            return rewards
        windows = rewards.split(self.cap_window, 1)
        return torch.cat([x - (x.mean(1, keepdim=True) - self.cap).relu() for x in windows], 1)


def returns(trajectory: Trajectory, objective: Objective, value: Tensor | float = 0.0) -> Tensor:
    """sum_t r_t prod_{s<t} discount (1 - ended_s), `[B]`, with the last state's `value` as one
    more reward."""
    rewards = trajectory.reward
    if objective.reward_range is not None:
        rewards = rewards.clamp(*objective.reward_range)
    alive = (objective.discount * (1 - trajectory.ended)).cumprod(1)
    beyond = alive[:, -1] * value
    tail = (alive[:, -1:] * rewards[:, -1:]).expand(-1, objective.tail)
    rewards = torch.cat([rewards[:, :1], rewards[:, 1:] * alive[:, :-1], tail], 1)
    if objective.cap is None:
        return rewards.sum(1) + beyond
    windows = rewards.split(objective.cap_window, 1)
    capped = [part.sum(1).clamp(max=objective.cap * part.shape[1]) for part in windows]
    return torch.stack(capped).sum(0) + beyond


def mean_over_depths(rewards: Tensor, discounts: Tensor, values: Sequence[Tensor]) -> Tensor:
    """The mean of the returns over 0 to T steps `[B, T]`, each ending on one of the T + 1 `values`
    `[B]`. Their errors partly cancel, and the mean cannot stray far from the first value."""
    total, *later = values
    earned = torch.zeros_like(total)
    reached = torch.ones_like(total)
    for t, value in enumerate(later):
        earned = earned + reached * rewards[:, t]
        reached = reached * discounts[:, t]
        total = total + earned + reached * value
    return total / len(values)


def lambda_returns(
    rewards: Tensor, discounts: Tensor, next_values: Tensor, lambda_: Tensor | float
) -> Tensor:
    """G_t = r_t + d_t ((1 - lambda_t) v_t + lambda_t G_{t+1}), and G_T = v_{T-1}. All `[B, T]`.

    v_t is the value of what follows step t, and d_t is the discount times the chance that the
    episode goes on.
    """
    shares = discounts * lambda_  # of G_{t+1} in G_t
    immediate = rewards + (discounts - shares) * next_values
    steps = list(zip(immediate.unbind(1), shares.unbind(1), strict=True))
    following = next_values[:, -1]
    backwards = []
    for own, share in reversed(steps):
        following = torch.addcmul(own, share, following)
        backwards.append(following)
    return torch.stack(backwards[::-1], 1)
