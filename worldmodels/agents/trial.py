"""An agent plays whole episodes in models that stand in for its environment."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from worldmodels.agents.networks import AgentPolicy
from worldmodels.dreams.dream import Sampling, Starts, imagine_actions
from worldmodels.models.memory import Memory, features_of
from worldmodels.progress import bar

Act = Callable[[np.ndarray, np.ndarray], np.ndarray]  # as `Policy.act`, but from z


class World(NamedTuple):
    """A model, and where its B episodes begin."""

    memory: Memory
    starts: Starts
    known: Tensor | None  # [B, T, Z], the disturbances after each step


class Played(NamedTuple):
    """B episodes of up to T steps in each of W worlds."""

    z: Tensor  # [W, B, T + 1, Z]
    actions: Tensor  # [W, B, T, A]
    rewards: Tensor  # [W, B, T]
    running: Tensor  # [W, B, T], the episode had not ended before the step


class LatentPolicy(AgentPolicy):
    """For an agent whose own V made the z that it is shown."""

    def features(self, states: np.ndarray, rows: np.ndarray) -> Tensor:
        return features_of(self._networks.memory, torch.from_numpy(states), self._state[rows])


@torch.inference_mode()
def play_in(
    worlds: Sequence[World], act: Act, steps: int, can_end: bool, rng: np.random.Generator
) -> Played:
    """The agent sees only z, and keeps its own memory. Its rows are the worlds' end to end."""
    now = [world.starts for world in worlds]
    z = torch.cat([each.z for each in now])
    running = torch.ones(len(z), dtype=torch.bool)
    latents = [z]
    taken = []
    with bar("check", steps, "steps") as progress:
        for t in range(steps):
            actions = torch.zeros(len(z), worlds[0].memory.codec.space.dim)
            chosen = act(z[running].numpy(), np.flatnonzero(running.numpy()))
            actions[running] = torch.from_numpy(chosen).float()
            dreams = [
                imagine_actions(
                    memory, starts, own, Sampling(1.0), rng, None if known is None else known[:, t:]
                )
                for (memory, _, known), starts, own in zip(
                    worlds, now, actions[:, None].chunk(len(worlds)), strict=True
                )
            ]
            now = [dream.state for dream in dreams]
            z = torch.cat([each.z for each in now])
            latents.append(z)
            taken.append((actions, torch.cat([dream.reward[:, 0] for dream in dreams]), running))
            if can_end:
                chances = torch.cat([dream.ended[:, 0] for dream in dreams])
                running = running & (chances < torch.from_numpy(rng.random(len(z))))
            progress.update()
            if not running.any():
                break
    parts = latents, *zip(*taken, strict=True)
    return Played(*(torch.stack(list(part), 1).unflatten(0, (len(worlds), -1)) for part in parts))
