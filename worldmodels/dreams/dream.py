"""The dream: M as the environment. Everything that imagines calls `imagine`, or its step."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from worldmodels.models.devices import sent
from worldmodels.models.memory import Expectation, Memory, Mixture, features_of

Policy = Callable[[int, Tensor], Tensor]  # from the step's number and [B, F] to actions [B, A]


class Starts(NamedTuple):
    """Moments to dream from: what is seen, and M's state from before it."""

    z: Tensor  # [B, Z]
    state: Tensor  # [B, ...]

    def take(self, rows: Tensor | np.ndarray | slice) -> "Starts":
        return Starts(self.z[rows], self.state[rows])


class Trajectory(NamedTuple):
    z: Tensor  # [B, T, Z], after each action
    reward: Tensor  # [B, T]
    ended: Tensor  # [B, T], the chance that the action ends the episode, if it is still running
    state: Starts  # to dream on from


class DreamNoise(NamedTuple):
    """All the chance in a dream, drawn before it begins."""

    normal: Tensor  # [B, T, Z]
    uniform: Tensor | None  # [B, T, Z] picks a mixture's component; with none they are blended
    temperature: float

    def repeat(self, copies: int) -> "DreamNoise":
        uniform = None if self.uniform is None else self.uniform.repeat(copies, 1, 1)
        return DreamNoise(self.normal.repeat(copies, 1, 1), uniform, self.temperature)

    def next_z(self, mixture: Mixture, t: int) -> Tensor:
        if self.uniform is None:
            return mixture.blend(self.temperature, self.normal[:, t])
        return mixture.sample(self.temperature, self.normal[:, t], self.uniform[:, t])


class Sampling(NamedTuple):
    """`rnn_training.temperature` and `es_training.sampling`."""

    temperature: float
    method: str = "blend"

    def noise(self, memory: Memory, batch: int, steps: int, rng: np.random.Generator) -> DreamNoise:
        shape = batch, steps, memory.latent_dim
        normal = sent(rng.standard_normal(shape, np.float32), memory.device)
        uniform = None
        if self.method == "mixture":
            uniform = sent(rng.random(shape, np.float32), memory.device)
        return DreamNoise(normal, uniform, self.temperature if memory.stochastic else 0.0)


def imagine(
    memory: Memory, policy: Policy, starts: Starts, noise: DreamNoise, known: Tensor | None = None
) -> Trajectory:
    """Dream for as many steps as there is noise. Gradients pass through it.

    Disturbances are inputs, so M's prediction of them is not used. They are read from `known`
    `[B, up to T, Z]`, the z after each action, and past its end they keep their last value.
    """
    now = starts
    latents = []
    expectations = []
    for t in range(noise.normal.shape[1]):
        action = policy(t, features_of(memory, *now))
        now, expected = dream_step(memory, now, action, noise, t, known)
        latents.append(now.z)
        expectations.append(expected)
    dreamt = torch.stack(latents, 1)
    rewards, end_logits = expected.along(expectations).outcome(dreamt)
    return Trajectory(dreamt, rewards, end_logits.sigmoid(), now)


def dream_step(
    memory: Memory, now: Starts, action: Tensor, noise: DreamNoise, t: int, known: Tensor | None
) -> tuple[Starts, Expectation]:
    """Step `t` of `imagine`."""
    state, expected = memory.step(now.state, now.z, action)
    source = known[:, t] if known is not None and t < known.shape[1] else now.z
    return Starts(_with_disturbances(memory, noise.next_z(expected.z, t), source), state), expected


def imagine_actions(
    memory: Memory,
    starts: Starts,
    actions: Tensor,
    sampling: Sampling,
    rng: np.random.Generator,
    known: Tensor | None = None,
) -> Trajectory:
    """`imagine`, under fixed `actions` `[B, T, A]`."""
    noise = sampling.noise(memory, len(actions), actions.shape[1], rng)
    return imagine(memory, lambda t, _: actions[:, t], starts, noise, known)


def _with_disturbances(memory: Memory, z: Tensor, source: Tensor) -> Tensor:
    if not (entries := list(memory.disturbances)):
        return z
    z = z.clone()
    z[:, entries] = source[:, entries]
    return z
