"""What follows given actions, and how far that can be trusted."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from worldmodels.dreams.dream import Sampling, Starts, Trajectory, imagine_actions
from worldmodels.models.calibration import COVERAGE
from worldmodels.models.ensemble import Ensemble
from worldmodels.models.memory import Memory

DREAMS = 64  # the fewest from which a spread is measured
DREAMS_AT_ONCE = 4096
TAIL = (1 - COVERAGE) / 2
PLAIN_SAMPLING = Sampling(1.0)


class Forecast(NamedTuple):
    mean: Trajectory
    low: Tensor  # [B, T, Z], the 90% band
    high: Tensor  # [B, T, Z]
    samples: Tensor  # [S, B, T, Z]
    # Of each action and the z before it: 1 at the edge of what M has seen. None if not calibrated.
    novelty: Tensor | None  # [B, T]
    outside: Tensor | None  # [B, T], the novelty is over 1


class ConstantInputs(NamedTuple):
    """Those that never varied in M's data, so that it cannot know what they do."""

    actions: list[int]  # entries of the action
    disturbances: list[int]  # entries of z


def forecast(
    memory: Memory,
    starts: Starts,
    actions: Tensor,
    *,
    known: Tensor | None = None,
    samples: int = 0,
    sampling: Sampling = PLAIN_SAMPLING,
    rng: np.random.Generator | None = None,
) -> Forecast:
    """Under `actions` `[B, T, A]`, and the disturbances in `known`, as `imagine` takes them.

    A calibrated M's band is from its held-out errors. Any other's is from its own dreams.
    """
    rng = rng or np.random.default_rng()
    mean = imagine_actions(memory, starts, actions, Sampling(0.0), np.random.default_rng(0), known)
    with torch.no_grad():
        if not (isinstance(memory, Ensemble) and is_calibrated(memory)):
            dreams = _dreams(memory, starts, actions, known, max(samples, DREAMS), sampling, rng)
            ordered = dreams.sort(0).values
            # Of n draws, the k-th lowest is above the next one by a chance of k / (n + 1).
            k = round(TAIL * (len(dreams) + 1))
            return Forecast(mean, ordered[k - 1], ordered[-k], dreams[:samples], None, None)

        before = torch.cat([starts.z[:, None], mean.z[:, :-1]], 1)
        half = _half_widths(memory, starts.state, before, actions)
        novelty = memory.calibration.novelty(memory.line.columns(before, actions))
        drawn = mean.z[None][:0]
        if samples:
            # The dreams give the shape of an error over time, and the band gives its size.
            count = max(samples, DREAMS)
            dreams = _dreams(memory, starts, actions, known, count, PLAIN_SAMPLING, rng)
            std, centre = torch.std_mean(dreams, 0)
            shapes = ((dreams[:samples] - centre) / std).nan_to_num(0.0, 0.0, 0.0)
            drawn = mean.z + shapes * half / NormalDist().inv_cdf(1 - TAIL)
        return Forecast(mean, mean.z - half, mean.z + half, drawn, novelty, novelty > 1)


def is_calibrated(memory: Memory) -> bool:
    return isinstance(memory, Ensemble) and bool(memory.calibration.horizon)


def constant_inputs(memory: Memory) -> ConstantInputs:
    if not isinstance(memory, Ensemble):
        return ConstantInputs([], [])
    varied = memory.line.columns.varied.tolist()
    of_actions = varied[memory.latent_dim :][: memory.codec.space.dim]
    return ConstantInputs(
        [entry for entry, has_varied in enumerate(of_actions) if not has_varied],
        [entry for entry in memory.disturbances if not varied[entry]],
    )


def baseline_of(memory: Memory) -> Memory | None:
    """Ridge regression on the last 4 steps, fitted to the rows that M was."""
    if not (isinstance(memory, Ensemble) and is_calibrated(memory)):
        return None
    memory.baseline.disturbances = memory.disturbances
    return memory.baseline


def _half_widths(memory: Ensemble, state: Tensor, z: Tensor, actions: Tensor) -> Tensor:
    _, expected = memory.unroll(state, z, actions)
    return calibrated_half_widths(memory, expected.z.summary()[1])


def calibrated_half_widths(memory: Ensemble, spreads: Tensor) -> Tensor:
    """Of the band, from M's one-step deviations along a forecast, `[B, T, Z]`."""
    scale = memory.line.z_scale
    half = memory.calibration.half_widths(spreads / scale) * scale
    half[..., list(memory.disturbances)] = 0
    return half


def _dreams(
    memory: Memory,
    starts: Starts,
    actions: Tensor,
    known: Tensor | None,
    count: int,
    sampling: Sampling,
    rng: np.random.Generator,
) -> Tensor:
    """`[count, B, T, Z]`"""
    parts = []
    for rows in torch.arange(len(actions)).repeat(count).split(DREAMS_AT_ONCE):
        given = None if known is None else known[rows]
        dream = imagine_actions(memory, starts.take(rows), actions[rows], sampling, rng, given)
        parts.append(dream.z)
    return torch.cat(parts).unflatten(0, (count, len(actions)))
