"""M as an environment: imagined episodes that start from recorded moments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from worldmodels import seeding
from worldmodels.models.actions import ActionCodec
from worldmodels.models.controller import controller_outputs
from worldmodels.models.mdn_rnn import Memory, State
from worldmodels.store.recording import Recording

STARTS_AT_ONCE = 512


class Starts(NamedTuple):
    """Moments to dream from: what is seen, and the memory of what came before."""

    z: Tensor  # [B, Z]
    h: Tensor  # [B, H]
    c: Tensor  # [B, H]
    surprises: Tensor  # [B, T, Z], M's errors on what really came next, in its own deviations

    @classmethod
    def plain(cls, z: Tensor, state: State) -> "Starts":
        """With no recorded future."""
        return cls(z, *state, z[:, None][:, :0])

    def take(self, rows: np.ndarray) -> "Starts":
        return Starts(*(part[torch.from_numpy(rows)] for part in self))


class Dream:
    """`copies` of each start run side by side and meet the same noise.

    Where a start carries surprises, they are its noise. They keep what independent draws lose:
    the rare, sustained events, such as a hairpin coming into view, at the rate they really occur.
    """

    def __init__(self, memory: Memory, temperature: float, sampling: str = "blend") -> None:
        self.memory, self.temperature, self._sampling = memory, temperature, sampling

    def reset(self, starts: Starts, rng: np.random.Generator, copies: int = 1) -> Tensor:
        """The first latents, `[copies, B, Z]`."""
        self.z, h, c = (part.expand(copies, -1, -1).contiguous() for part in starts[:3])
        self._surprises = list(starts.surprises.unbind(1))
        self.state, self._rng = State(h, c), rng
        return self.z

    def restart(self, rows: Tensor, starts: Starts) -> None:
        """Take these starts where the mask `rows` `[B]` is set, and dream on elsewhere."""
        pairs = zip(starts[:3], (self.z, *self.state), strict=True)
        self.z, h, c = (torch.where(rows[:, None], new, old) for new, old in pairs)
        self.state = State(h, c)

    @torch.inference_mode()
    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The next latents, the rewards, and the chances that the episodes ended."""
        self.state = self.memory.step(self.z, actions, self.state)
        mixture, reward, end_logit = self.memory.predict(self.z, self.state.h)
        shape = self.z.shape[1:]
        normal = self.noise(shape)
        # A plain linear head has no distribution to draw from.
        temperature = self.temperature if self.memory.n_gaussians else 0.0
        if self._sampling != "mixture":
            self.z = mixture.blend(temperature, normal)
        else:
            uniform = self._shared(self._rng.random(shape, np.float32))
            self.z = mixture.sample(temperature, normal, uniform)
        return self.z, reward, end_logit.sigmoid()

    def steering(self, population: Tensor) -> Callable[[], Tensor]:
        """For the outputs `[P, B, outputs]` of a controller for each copy, at any moment."""
        return lambda: controller_outputs(population, self.z, self.state.h)

    def noise(self, shape: Sequence[int]) -> Tensor:
        """The next standard deviates, `[B, Z]`."""
        normal = self._shared(self._rng.standard_normal(shape, np.float32))
        if not self._surprises:
            return normal
        recorded = self._surprises.pop(0)
        return torch.where(recorded.isnan(), normal, recorded)

    def _shared(self, noise: np.ndarray) -> Tensor:
        return torch.from_numpy(noise).to(self.z.device)


@dataclass(frozen=True)
class Trial:
    """How controllers are scored in the dream."""

    horizon: int
    action_noise: float = 0.0
    reward_range: tuple[float, float] | None = None
    # Mean reward over each window counts only up to the cap, so that a controller gains nothing
    # by leaving the region where M has seen data.
    cap: float | None = None
    cap_window: int = 1
    tail: int = 0  # steps past the horizon for which the last reward is taken to go on


@torch.inference_mode()
def dream_returns(
    dream: Dream,
    codec: ActionCodec,
    population: Tensor,
    starts: Starts,
    trial: Trial,
    rng: np.random.Generator,
) -> Tensor:
    """Imagined return of each controller from each start, `[P, B]`."""
    # Every controller meets the same starts and the same noise, so ranks reflect skill, not luck.
    dream.reset(starts, rng, len(population))
    drift = seeding.correlated_noise(rng, (len(starts.z), codec.n_outputs))
    outputs = dream.steering(population)

    def act(_: int) -> Tensor:
        noise = torch.from_numpy(trial.action_noise * next(drift)).float().to(population.device)
        return codec.actions(outputs(), noise)

    return _returns(dream, act, trial)


@torch.inference_mode()
def plan_returns(
    dream: Dream, plans: Tensor, starts: Starts, trial: Trial, rng: np.random.Generator
) -> Tensor:
    """Imagined return of each fixed sequence of actions `[P, T, A]` from each start, `[P, B]`."""
    dream.reset(starts, rng, len(plans))
    return _returns(dream, lambda t: plans[:, t, None].expand(-1, len(starts.z), -1), trial)


def _returns(dream: Dream, act: Callable[[int], Tensor], trial: Trial) -> Tensor:
    steps = [dream.step(act(t))[1:] for t in range(trial.horizon)]
    rewards, ended = map(torch.stack, zip(*steps, strict=True))
    rewards = rewards.clamp(*trial.reward_range) if trial.reward_range else rewards
    alive = (1 - ended).cumprod(0)
    tail = (alive[-1] * rewards[-1]).expand(trial.tail, -1, -1)
    rewards = torch.cat([rewards[:1], rewards[1:] * alive[:-1], tail])
    if trial.cap is None:
        return rewards.sum(0)
    windows = rewards.split(trial.cap_window)
    return torch.stack([part.sum(0).clamp(max=trial.cap * len(part)) for part in windows]).sum(0)


@torch.inference_mode()
def starts_at(
    memory: Memory, moments: Sequence[tuple[Recording, int]], warm_up: int, ahead: int = 0
) -> Starts:
    """The starts at rows of latent files, after up to `warm_up` steps of the same episode, with
    the surprises of the `ahead` steps that followed. Past an episode's end those are NaN."""
    if len(moments) > STARTS_AT_ONCE:
        firsts = range(0, len(moments), STARTS_AT_ONCE)
        parts = [starts_at(memory, moments[i : i + STARTS_AT_ONCE], warm_up, ahead) for i in firsts]
        return Starts(*map(torch.cat, zip(*parts, strict=True)))
    length = warm_up + 1 + ahead
    z = np.zeros((len(moments), length, memory.latent_dim), np.float32)
    actions = np.zeros((len(moments), length, memory.codec.space.dim), np.float32)
    known = np.zeros((len(moments), length, 1), bool)
    for place, (file, row) in enumerate(moments):
        start, stop = _episode_around(file, row)
        start, stop = max(start, row - warm_up), min(stop, row + 1 + ahead)
        steps = slice(warm_up + start - row, warm_up + stop - row)
        z[place, steps] = file.states(start, stop)[:, 0]
        actions[place, steps], known[place, steps] = file.actions(start, stop), True
    zs, acts, mask = (torch.from_numpy(x).to(memory.skip.device) for x in (z, actions, known))
    state = memory.initial_state(len(moments))
    for t in range(warm_up):
        state = State(*(part * mask[:, t] for part in memory.step(zs[:, t], acts[:, t], state)))
    starts = Starts(zs[:, warm_up].clone(), *state, torch.empty_like(zs[:, :ahead]))
    for t in range(warm_up, warm_up + ahead):
        state = memory.step(zs[:, t], acts[:, t], state)
        mean, std = memory.predict(zs[:, t], state.h).z.summary()
        surprise = (zs[:, t + 1] - mean) / std
        starts.surprises[:, t - warm_up] = torch.where(mask[:, t + 1], surprise, torch.nan)
    return starts


def random_moments(
    files: Sequence[Recording], count: int, skip_stalled: int, rng: np.random.Generator
) -> list[tuple[Recording, int]]:
    """Recorded steps, leaving out those with no positive reward in the `skip_stalled` before."""
    ends = np.cumsum([file.transitions for file in files])
    moments: list[tuple[Recording, int]] = []
    stalled: list[tuple[Recording, int]] = []
    for position in rng.integers(ends[-1], size=4 * count).tolist():
        number = int(np.searchsorted(ends, position, "right"))
        file = files[number]
        row = position - int(ends[number]) + file.transitions
        # An episode's opening is never stalled: the agent must learn to get going.
        opening = not skip_stalled or row - _episode_around(file, row)[0] < 4 * skip_stalled
        moving = opening or file.rewards(row - skip_stalled, row).max() > 0
        (moments if moving else stalled).append((file, row))
        if len(moments) == count:
            break
    return moments or stalled[:count]


def _episode_around(file: Recording, row: int) -> tuple[int, int]:
    return file.span(int(np.searchsorted(file.bounds, row, "right")) - 1)
