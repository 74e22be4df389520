"""Windows of recorded frames, on which V and M are trained together with the critic."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np
import torch
from scipy.signal import lfilter
from torch import Tensor, nn

from worldmodels.config.schema import Config
from worldmodels.episode import Ending
from worldmodels.models.devices import sent
from worldmodels.models.memory import Memory, features_of
from worldmodels.models.precision import mixed_precision
from worldmodels.models.train_state import TrainState
from worldmodels.models.vision import Vision
from worldmodels.replay.frames import Frames
from worldmodels.replay.history import History, Places
from worldmodels.training.joint_loss import JointLoss
from worldmodels.workers.allocator import keep_freed_memory

# Short windows are the most varied. The long ones teach M what to remember.
WINDOW_STEPS = (4, 4, 4, 4, 4, 4, 4, 15)
FRAMES = 80  # that V learns from in an update
# Encoding is most of a window's cost. So for each one that V sees, M and the critic see so many in
# all: the rest with the z that they had when the round began.
WINDOWS_PER_ENCODED = 4
SHIFT = 2  # pixels, at most
DECODED = 32  # frames, in one update of each cycle
PRIORITY_POWER = 0.5
LEAST_PRIORITY = 0.25  # of the mean error
AT_ONCE = 256

# From features [B, F] and the actions taken, to the values [B] of those actions and of C's own.
Appraise = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class LearnedLatents:
    """Windows of frames, which V encodes as it learns.

    A window is too short to hold M's state or a long return. So every row's are worked out when the
    round begins, and are renewed whenever the row is drawn.
    """

    def __init__(
        self,
        config: Config,
        vision: TrainState[Vision],
        memory: TrainState[Memory],
        history: History,
    ) -> None:
        keep_freed_memory()
        self.memory = memory.average
        self.networks: Sequence[TrainState[Any]] = vision, memory
        self.reader: nn.Module = JointLoss(config.rnn_training, vision.model, memory.model)
        self._recency = config.ac_training.recency
        self._vision = vision.model
        self._memory = memory.model
        self._frames = Frames(history.frames, self.memory.device)
        self._lengths = cycle(WINDOW_STEPS)
        z = self._encoded(len(history.actions))
        self.history = replace(history, z=z, variances=self._variances(history.frames[0]))

    @torch.no_grad()
    def _variances(self, frames: np.ndarray) -> np.ndarray:
        """`[1, Z]`, for the views that have a VAE."""
        _, log_var = self._vision.encode(torch.from_numpy(frames[:AT_ONCE]).to(self.memory.device))
        return log_var.clamp(max=0).exp().mean(0, keepdim=True).cpu().numpy()

    @torch.no_grad()
    def _encoded(self, count: int) -> np.ndarray:
        """The z of every row, in batches of one size: see `fast_products`."""
        z = np.empty((count, self._vision.latent_dim), np.float32)
        for first in range(0, count, AT_ONCE):
            rows = np.arange(first, first + AT_ONCE).clip(max=count - 1)
            with mixed_precision(self.memory.device):
                encoded = self._vision.encode_shifted(*self._frames.at(rows), (0, 0))
            z[rows] = encoded.cpu().numpy()
        return z

    @torch.no_grad()
    def appraise(self, appraise: Appraise, discount: float, trace: float) -> None:
        """Work out every row's state, return and priority."""
        history = self.history
        memory = self._memory
        z, actions = (torch.from_numpy(x).to(memory.device) for x in (history.z, history.actions))
        self._states = history.every_state(memory)
        parts = zip(*(x.split(8 * AT_ONCE) for x in (z, self._states, actions)), strict=True)
        found = [torch.stack(appraise(features_of(memory, z, s), a)) for z, s, a in parts]
        taken, values = torch.cat(found, 1).cpu().numpy()
        returns = _lambda_returns(history, values, discount, trace)
        self._returns = sent(returns, memory.device)
        errors = history.at_steps(np.abs(returns - taken))
        priorities = (errors + LEAST_PRIORITY * errors.mean() + 1e-12) ** PRIORITY_POWER
        ages = np.linspace(0, 1, len(errors) + 1)[1:] ** self._recency
        self._cumulative = np.cumsum(priorities * ages)

    def draw(self, dreams: int, rng: np.random.Generator) -> tuple[Tensor, ...]:
        """The arguments of `JointLoss`."""
        history = self.history
        device = self.memory.device
        length = next(self._lengths)
        fresh = FRAMES // (length + 1)
        places = self._places(fresh * WINDOWS_PER_ENCODED, length, rng)
        rows = history.rows(places, length)
        steps = history.windows(places, length, self._states[sent(rows[:, 0], device)])
        frames, previous = self._frames.at(rows[:fresh].ravel())
        down, right = rng.integers(-SHIFT, SHIFT + 1, 2).tolist()
        with mixed_precision(device):
            prepared = self._vision.prepare(frames, previous, (down, right))
        existing = np.flatnonzero(np.diff(rows))  # an episode's last row repeats
        # Windows may overlap, and threads would race to write a row twice.
        stepped_from, once = np.unique(rows[:, :-1].ravel()[existing], return_index=True)
        self._drawn = sent(stepped_from, device), sent(existing[once], device)
        return (
            sent(np.resize(rng.permutation(existing), dreams), device),
            self._returns[sent(rows[:, -1], device)],
            *self._for_decoder(frames, previous, is_due=length == max(WINDOW_STEPS)),
            *(part for part in steps if part is not None),
            *prepared,
        )

    def remember(self, returns: Tensor, states: Tensor) -> None:
        rows, steps = self._drawn
        self._returns[rows] = returns.flatten()[steps]
        self._states[rows + 1] = states[:, 1:].flatten(0, 1)[steps]

    def _places(self, count: int, length: int, rng: np.random.Generator) -> Places:
        """Of windows that each hold, somewhere, a step drawn by its priority."""
        lengths = self.history.lengths
        ends = np.cumsum(lengths)
        drawn = np.searchsorted(self._cumulative, rng.random(count) * self._cumulative[-1])
        episode = np.searchsorted(ends, drawn, "right")
        step = drawn - (ends - lengths)[episode] - rng.integers(length, size=count)
        return Places(episode, step.clip(0, np.maximum(lengths[episode] - length, 0)))

    @torch.no_grad()
    def _for_decoder(self, frames: Tensor, previous: Tensor, *, is_due: bool) -> tuple[Tensor, ...]:
        """Some of the frames, and their z with no shift."""
        if not is_due:
            return frames[:0], self._returns[:0]
        shown = slice(None, None, max(len(frames) // DECODED, 1))
        with mixed_precision(frames.device):
            z = self._vision.encode_shifted(frames[shown], previous[shown], (0, 0))
        return frames[shown], z


def _lambda_returns(
    history: History, values: np.ndarray, discount: float, trace: float
) -> np.ndarray:
    """From every row, `[R]`, given every row's value. An episode's final row keeps its value."""
    returns = values.copy()
    for first, length, ending in zip(history.firsts, history.lengths, history.endings, strict=True):
        last = first + length
        following = (1 - trace) * values[first + 1 : last + 1]
        following[-1] = 0 if ending == Ending.TERMINATED else values[last]
        own = history.rewards[first:last] + discount * following
        returns[first:last] = lfilter([1], [1, -discount * trace], own[::-1])[::-1]
    return returns
