"""What an imagined trajectory is worth."""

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


def returns(trajectory: Trajectory, objective: Objective) -> Tensor:
    """sum_t r_t prod_{s<t} (1 - ended_s), `[B]`."""
    rewards = trajectory.reward
    if objective.reward_range is not None:
        rewards = rewards.clamp(*objective.reward_range)
    alive = (1 - trajectory.ended).cumprod(1)
    tail = (alive[:, -1:] * rewards[:, -1:]).expand(-1, objective.tail)
    rewards = torch.cat([rewards[:, :1], rewards[:, 1:] * alive[:, :-1], tail], 1)
    if objective.cap is None:
        return rewards.sum(1)
    windows = rewards.split(objective.cap_window, 1)
    capped = [part.sum(1).clamp(max=objective.cap * part.shape[1]) for part in windows]
    return torch.stack(capped).sum(0)
