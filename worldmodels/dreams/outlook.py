"""What one decision can see in M: dreams that end where M's skill or the time does.

E episodes decide together. Each has the same number of candidates, in successive rows of B.
"""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from worldmodels.dreams.dream import DreamNoise, Starts, Trajectory, dream_step
from worldmodels.dreams.forecast import TAIL, calibrated_half_widths, is_calibrated
from worldmodels.dreams.fused import FusedEnsemble
from worldmodels.models.ensemble import Ensemble
from worldmodels.models.memory import Expectation, Memory, Mixture

BAND_DEVIATIONS = NormalDist().inv_cdf(1 - TAIL)
LEAST_SKILL = 0.1  # the share of the signals' variance that a forecast must explain
ADAPTATION = 0.05  # the share of an error that enters a running mean


class Errors(NamedTuple):
    """Running means of how M has missed in each episode, whose steps it was not trained on."""

    offset: Tensor  # [E, Z], of the next z
    surprise: Tensor  # [E, Z], its squared error over what the band allows for
    value: Tensor  # [E], the size of the error in the critic's value of that z, in its scale

    @classmethod
    def at_first(cls, count: int, memory: Memory) -> "Errors":
        zeros = torch.zeros(count, memory.latent_dim)
        return cls(zeros, zeros + 1, torch.full((count,), 0.1))


class Dreamt(NamedTuple):
    states: list[Starts]  # T + 1, from the present on
    expectations: list[Expectation]  # T
    z: Tensor  # [B, T, Z], after each action
    actions: Tensor  # [B, T, A]
    half_widths: Tensor  # [B, T, Z], of the 90% band, or [B, T, 0] where there is no use for it

    def first(self, steps: int) -> "Dreamt":
        states, expectations, *tensors = self
        return Dreamt(states[: steps + 1], expectations[:steps], *(x[:, :steps] for x in tensors))

    def trajectory(self) -> Trajectory:
        rewards, end_logits = self.expectations[0].along(self.expectations).outcome(self.z)
        return Trajectory(self.z, rewards, end_logits.sigmoid(), self.states[-1])


class Choice(NamedTuple):
    """What a search has found."""

    actions: Tensor  # [E, A], to take now
    plans: Tensor  # [E, T, ...], from which the next search starts
    excess: Tensor  # [E, T, limits], as `Aims.excess`
    infinite: Tensor | None = None  # [E], the steps at which the plan's cost is infinite


@dataclass
class Outlook:
    memory: Memory
    now: Starts  # [E, ...]
    last: Tensor  # [E, A], the action before, or NaN
    step: int  # decisions so far
    known: Tensor | None  # [E, T, Z], with the disturbances after each action
    errors: Errors
    watched: list[int]  # the entries of z that matter
    horizon: int  # it falls to what the first dream reached
    has_limits: bool = False  # on z
    stop: float = math.inf  # when dreaming must end
    distrusted: bool = False  # M's error is what shortened the horizon
    dreamt_at: float | None = None  # when the last dream ended
    _began: float = 0.0

    def dream(self, policy: Callable[[int, Starts], Tensor], candidates: int) -> Dreamt:
        """M's mean prediction, plus the offset by which it has lately been wrong."""
        now, offset, known, stop = self._begin(candidates)
        noise = DreamNoise(now.z.new_zeros(1, self.horizon, 1), None, 0.0)
        states, expectations, actions = [now], [], []
        for t in range(self.horizon):
            actions.append(policy(t, states[-1]))
            (z, state), expected = dream_step(self.memory, states[-1], actions[-1], noise, t, known)
            states.append(Starts(z + offset, state))
            expectations.append(expected)
            if time.perf_counter() > stop:
                break
        z = torch.stack([x.z for x in states[1:]], 1)
        if self.has_limits or isinstance(self.memory, Ensemble):
            _, spreads = Mixture.along([x.z for x in expectations]).summary()
        else:  # nothing reads the band, and z may be wide
            spreads = z[..., :0]
        bands = self._end(spreads, candidates)
        return Dreamt(states, expectations, z, torch.stack(actions, 1), bands).first(self.horizon)

    def respond(self, actions: Tensor, fused: FusedEnsemble | None) -> tuple[Tensor, Tensor]:
        """z under `actions` `[B, T, A]`, and the half widths `[E, T, Z]` of each first one."""
        candidates = len(actions) // len(self.last)
        if fused is None:
            dreamt = self.dream(lambda t, _: actions[:, t], candidates)
            return dreamt.z, dreamt.half_widths[::candidates]
        now, offset, known, stop = self._begin(candidates)
        z, spreads = fused.run(now, actions[:, : self.horizon], offset, known, stop, candidates)
        bands = self._end(spreads, 1)
        return z[:, : self.horizon], bands[:, : self.horizon]

    def _begin(self, candidates: int) -> tuple[Starts, Tensor, Tensor | None, float]:
        """A dream's starts, offsets and disturbances, and when it must stop."""
        self._began = time.perf_counter()
        rows = torch.arange(len(self.last) * candidates) // candidates
        known = None if self.known is None else self.known[rows]
        stop = self.stop if self.dreamt_at is None else math.inf
        return self.now.take(rows), self.errors.offset[rows], known, stop

    def _end(self, spreads: Tensor, candidates: int) -> Tensor:
        """The bands. They widen if this episode's errors have been larger than they allow for."""
        is_first = self.dreamt_at is None
        self.dreamt_at = time.perf_counter()
        bands = half_widths(self.memory, spreads)
        if is_first:
            self.horizon = self._trusted_steps(bands[::candidates])
            self.distrusted = self.horizon < bands.shape[1]
        widening = self.errors.surprise[:, : bands.shape[2]].clamp(min=1).sqrt()
        return bands * widening.repeat_interleave(candidates, 0)[:, None]

    def has_time(self) -> bool:
        """For another iteration like the last."""
        now = time.perf_counter()
        return now + (now - self._began) < self.stop

    def _trusted_steps(self, bands: Tensor) -> int:
        """As far as M's held-out error was measured, and is less than that of guessing the mean."""
        memory = self.memory
        if not (isinstance(memory, Ensemble) and is_calibrated(memory)):
            return bands.shape[1]
        errors = (bands / (BAND_DEVIATIONS * memory.line.z_scale))[..., self.watched]
        skill = (1 - errors.square()).relu().mean(-1).amin(0)
        steps = int((skill > LEAST_SKILL).cumprod(0).sum())
        return max(min(steps, int(memory.calibration.horizon)), 1)


def half_widths(memory: Memory, spreads: Tensor) -> Tensor:
    """From M's one-step deviations `[B, T, Z]`. With no held-out errors, they add up as in a
    random walk."""
    if isinstance(memory, Ensemble) and is_calibrated(memory):
        return calibrated_half_widths(memory, spreads)
    return BAND_DEVIATIONS * spreads.square().cumsum(1).sqrt()
