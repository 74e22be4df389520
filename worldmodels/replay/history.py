"""All of a run's episodes as latents, in memory, for M and C to draw windows from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from worldmodels.episode import Ending, Episode, digest
from worldmodels.models.devices import sent
from worldmodels.models.layers import Units
from worldmodels.models.memory import Memory
from worldmodels.models.memory_loss import Batch
from worldmodels.models.precision import fast_products
from worldmodels.store.windows import Windows, windows_at
from worldmodels.task import Task

RECENT_EPISODES = 5
MIN_STD = 1e-3
SEGMENT = 256
FRAME_BYTES = 2_000_000_000


class Places(NamedTuple):
    episode: np.ndarray  # [B]
    step: np.ndarray  # [B], within it

    def take(self, rows: slice) -> "Places":
        return Places(self.episode[rows], self.step[rows])


@dataclass(frozen=True)
class History:
    """An episode of T steps takes T + 1 of the R rows: the last holds its final z."""

    task: Task
    vae: str  # the identity of the V that made z
    z: np.ndarray  # [R, Z]
    actions: np.ndarray  # [R, A]
    rewards: np.ndarray  # [R]
    informed: np.ndarray  # [R], the action was chosen by looking at z
    lengths: np.ndarray  # [E]
    endings: np.ndarray  # [E]
    has_final: np.ndarray  # [E]
    variances: np.ndarray  # [E, Z], of V's posterior, and at most the prior's 1
    held_out: "History | None" = None  # other steps, which nothing is trained on
    # While V learns, Z is 0. The newest episodes keep their states instead, `[T + 1, ...]` each.
    frames: tuple[np.ndarray, ...] = ()

    @classmethod
    def of(cls, task: Task, vae: str, episodes: Sequence[Episode]) -> "History":
        """Their states are latents, `[T, 2, Z]`, of which the means are kept."""
        z, actions, rewards, informed = [], [], [], []
        for episode in episodes:
            final = episode.states[-1] if episode.final_state is None else episode.final_state
            z += [episode.states[:, 0], final[:1]]
            actions += [episode.actions, episode.actions[-1:]]
            rewards += [episode.rewards, np.zeros(1)]
            flags = episode.per_step.get("informed", np.zeros(len(episode), bool))
            informed += [flags, np.zeros(1, bool)]
        return cls(
            task,
            vae,
            np.concatenate(z, dtype=np.float32),
            np.concatenate(actions, dtype=np.float32),
            np.concatenate(rewards, dtype=np.float32),
            np.concatenate(informed).astype(bool),
            np.array([len(episode) for episode in episodes]),
            np.array([episode.ending for episode in episodes]),
            np.array([episode.final_state is not None for episode in episodes]),
            np.array([np.exp(x.states[:, 1].clip(max=0)).mean(0) for x in episodes], np.float32),
        )

    @classmethod
    def of_frames(cls, task: Task, episodes: Sequence[Episode]) -> "History":
        """Their states are as recorded."""
        bare = [
            replace(
                each,
                states=np.zeros((len(each), 2, 0)),
                final_state=None if each.final_state is None else np.zeros((2, 0)),
            )
            for each in episodes
        ]
        return replace(cls.of(task, "", bare), frames=tuple(map(_frames_of, episodes)))

    def extended(self, episodes: Sequence[Episode]) -> "History":
        """By latents, or by recorded states if it keeps those."""
        if not episodes:
            return self
        if self.frames:
            new = vars(History.of_frames(self.task, episodes))
        else:
            new = vars(History.of(self.task, self.vae, episodes))
        arrays = {name: getattr(self, name) for name, x in new.items() if isinstance(x, np.ndarray)}
        joined: dict[str, Any] = {
            name: np.concatenate([x, new[name]]) for name, x in arrays.items()
        }
        return replace(self, **joined, frames=_newest((*self.frames, *new["frames"])))

    def with_frames(self) -> "History":
        """Only the episodes whose frames it still has."""
        first = len(self.lengths) - len(self.frames)
        by_row = "z", "actions", "rewards", "informed"
        by_episode = "lengths", "endings", "has_final", "variances"
        kept: dict[str, Any] = {name: getattr(self, name)[self.firsts[first] :] for name in by_row}
        return replace(self, **kept, **{name: getattr(self, name)[first:] for name in by_episode})

    def with_rewards_clipped(self, ends: tuple[float, float] | None) -> "History":
        if ends is None:
            return self
        held_out = self.held_out and self.held_out.with_rewards_clipped(ends)
        return replace(self, rewards=self.rewards.clip(*ends), held_out=held_out)

    @cached_property
    def identity(self) -> str:
        """A hash of its steps, the held-out ones included."""
        parts = [self] if self.held_out is None else [self, self.held_out]
        arrays = (x for part in parts for x in (part.z, part.actions, part.rewards, part.lengths))
        return f"{digest(arrays):016x}"

    @property
    def steps(self) -> int:
        """Decisions"""
        return int(self.lengths.sum())

    @property
    def env_steps(self) -> int:
        return self.steps * self.task.action_repeat

    @cached_property
    def firsts(self) -> np.ndarray:
        """Each episode's first row, `[E]`."""
        return np.cumsum(self.lengths + 1) - self.lengths - 1

    def at_steps(self, rows: np.ndarray) -> np.ndarray:
        """Without each episode's final row."""
        return np.delete(rows, self.firsts + self.lengths, axis=0)

    def returns(self) -> np.ndarray:
        """Of the episodes that the environment ended."""
        sums = np.add.reduceat(self.rewards, self.firsts, dtype=np.float64)
        return sums[np.isin(self.endings, [Ending.TERMINATED, Ending.TRUNCATED])]

    def recent_return(self) -> float | None:
        recent = self.returns()[-RECENT_EPISODES:]
        return float(recent.mean()) if len(recent) else None

    @property
    def can_end(self) -> bool:
        """Whether any episode has terminated."""
        return bool((self.endings == Ending.TERMINATED).any())

    def has_signal(self) -> bool:
        return has_signal(self.at_steps(self.rewards), self.endings)

    def units(self, device: torch.device) -> Units:
        z = torch.from_numpy(self.z)
        std, mean = torch.std_mean(z, 0, correction=0)
        # Or a latent that V does not use would be magnified to look like any other.
        noise = torch.from_numpy(np.sqrt(self.variances.mean(0)))
        std = std.clamp(min=MIN_STD).maximum(noise)
        changes = z.diff(dim=0)
        changes[self.firsts[1:] - 1] = 0  # from one episode into the next
        # Measured from 0, not from their mean: a clock's change never varies, but must be learned.
        change_std = (changes.norm(dim=0) / self.steps**0.5).clamp(min=MIN_STD * std)
        change_std = change_std.maximum(noise / 2)
        rewards = torch.from_numpy(self.at_steps(self.rewards))
        return Units(*(x.to(device) for x in (mean, std, change_std, rewards)))

    def places(self, shares: np.ndarray, length: int) -> Places:
        """Where windows begin that lie those `shares` of the way through the history."""
        # A window may overhang either end of its episode, and is then moved inside. Otherwise the
        # last step, where an episode is won or lost, would be the rarest.
        ends = np.cumsum(self.lengths + length - 1)
        place = np.minimum((shares * ends[-1]).astype(int), ends[-1] - 1)
        episode = np.searchsorted(ends, place, "right")
        size = self.lengths[episode]
        return Places(episode, (place - ends[episode] + size).clip(0, np.maximum(size - length, 0)))

    def rows(self, places: Places, length: int) -> np.ndarray:
        """Of each window's steps and of the one after, `[B, T + 1]`. An episode's last repeats."""
        return self._windows(places, length).rows

    def windows(self, places: Places, length: int, state: Tensor) -> Batch:
        """From those places, at which M has that `state`. None spans two episodes."""
        windows = self._windows(places, length)
        steps = windows.rows[:, :-1]
        arrays = (
            self.z[windows.rows],
            self.actions[steps],
            self.rewards[steps],
            windows.terminated,
            windows.mask,
            windows.next_mask,
            self.informed[steps],
        )
        return Batch(*(sent(x, state.device) for x in arrays))._replace(state=state)

    def _windows(self, places: Places, length: int) -> Windows:
        episode, step = places
        return windows_at(
            self.firsts[episode] + step,
            self.lengths[episode] - step,
            length,
            self.endings[episode] == Ending.TERMINATED,
            self.has_final[episode],
        )

    @torch.no_grad()
    @fast_products(False)  # its batches have many sizes
    def states(self, memory: Memory, places: Places) -> Tensor:
        """M's state at each place, having watched its episode from the last multiple of `SEGMENT`.

        An agent's M runs for far longer than a window. If windows began from a blank state, its
        cells would drift to values that neither M nor C had met in training.
        """
        ages = places.step % SEGMENT
        begins, segment = np.unique(
            self.firsts[places.episode] + places.step - ages, return_inverse=True
        )
        needed = np.zeros(len(begins), int)
        np.maximum.at(needed, segment, ages)
        # Longest first, so that those still running are always the first rows.
        order = np.argsort(-needed, kind="stable")
        rank = np.argsort(order)[segment]
        state = memory.initial(len(begins))
        found = memory.initial(len(ages)).clone()
        for age in range(needed.max()):
            rows = begins[order[: np.count_nonzero(needed > age)]] + age
            z, actions = (
                torch.from_numpy(x[rows]).to(memory.device) for x in (self.z, self.actions)
            )
            state = memory.advance(state[: len(rows)], z, actions)
            due = np.flatnonzero(ages == age + 1)
            found[due] = state[rank[due]]
        return found

    @torch.no_grad()
    @fast_products(False)  # its batches have many sizes
    def every_state(self, memory: Memory) -> Tensor:
        """M's state in every row, `[R, ...]`, as `states` gives it."""
        each = zip(self.firsts, self.firsts + self.lengths + 1, strict=True)
        begins = np.concatenate([np.arange(first, end, SEGMENT) for first, end in each])
        sizes = np.diff(begins, append=len(self.z))
        begins = begins[np.argsort(-sizes, kind="stable")]
        z, actions = (torch.from_numpy(x).to(memory.device) for x in (self.z, self.actions))
        state = memory.initial(len(begins))
        found = state.new_empty(len(z), *state.shape[1:])
        for age in range(sizes.max()):
            rows = begins[: np.count_nonzero(sizes > age)] + age
            state = state[: len(rows)]
            found[rows] = state
            state = memory.advance(state, z[rows], actions[rows])
        return found


def _frames_of(episode: Episode) -> np.ndarray:
    states = episode.states[:]
    final = states[-1] if episode.final_state is None else episode.final_state
    return np.concatenate([states, final[None]])


def _newest(frames: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
    """As many episodes as fit in `FRAME_BYTES`, and at least one."""
    sizes = np.cumsum([each.nbytes for each in reversed(frames)])
    return frames[-max(int((sizes <= FRAME_BYTES).sum()), 1) :]


def has_signal(rewards: np.ndarray, endings: np.ndarray) -> bool:
    """Whether any action could have been better than another: rewards vary, or they are not 0 and
    can be ended."""
    ended = (endings == Ending.TERMINATED).any()
    return bool(len(rewards) and (np.ptp(rewards) > 0 or (rewards[0] != 0 and ended)))
