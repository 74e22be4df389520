"""V and M, trained together with the critic on recorded frames. docs/method.md has the loss."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np
import torch
from scipy.signal import lfilter
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from worldmodels.config.schema import Config
from worldmodels.dreams.dream import Starts
from worldmodels.episode import Ending
from worldmodels.models.change_lstm import ChangeLstm
from worldmodels.models.memory import Expectation, Memory, Mixture, features_of
from worldmodels.models.memory_loss import Batch, masked_mean
from worldmodels.models.precision import mixed_precision
from worldmodels.models.train_state import TrainState
from worldmodels.models.vision import Vision
from worldmodels.replay.history import History, Places
from worldmodels.training.experience import RealSteps
from worldmodels.training.loss_term import own_loss
from worldmodels.workers.allocator import keep_freed_memory

# Short windows are the most varied. The long ones teach M what to remember.
WINDOW_STEPS = (4, 4, 4, 4, 4, 4, 4, 15)
FRAMES = 80  # that V learns from in an update
# Encoding is most of a window's cost. So for each one that V sees, M and the critic see so many in
# all: the rest with the z that they had when the round began.
WINDOWS_PER_ENCODED = 4
SHIFT = 2  # pixels, at most
CONSISTENCY = 1.0
SPREAD_WEIGHT = 0.05
LEAST_STD = 0.5  # of each learned number in z
LEAST_UNIT = 0.01  # of a squared error
DECORRELATION = 0.02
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
        self._config = config
        self._vision = vision.model
        self._memory = memory.model
        self._learned = vision.model.learned_entries().to(self.memory.device)
        self._lengths = cycle(WINDOW_STEPS)
        self._drawn = np.zeros((0, 0), int), np.zeros((0, 0), bool)
        z = self._encoded(history)
        self.history = replace(history, z=z, variances=self._variances(history.frames[0]))

    @torch.no_grad()
    def _variances(self, frames: np.ndarray) -> np.ndarray:
        """`[1, Z]`, for the views that have a VAE."""
        _, log_var = self._vision.encode(torch.from_numpy(frames[:AT_ONCE]).to(self.memory.device))
        return log_var.clamp(max=0).exp().mean(0, keepdim=True).cpu().numpy()

    @torch.no_grad()
    def _encoded(self, history: History) -> np.ndarray:
        """The z of every row, in batches of one size: see `fast_products`."""
        count = len(history.actions)
        z = np.empty((count, self._vision.latent_dim), np.float32)
        for first in range(0, count, AT_ONCE):
            rows = np.arange(first, first + AT_ONCE).clip(max=count - 1)
            with mixed_precision(self.memory.device):
                encoded = self._vision.encode_shifted(*self._frames(history, rows), (0, 0))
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
        self._returns = _lambda_returns(history, values, discount, trace)
        errors = history.at_steps(np.abs(self._returns - taken))
        priorities = (errors + LEAST_PRIORITY * errors.mean() + 1e-12) ** PRIORITY_POWER
        ages = np.linspace(0, 1, len(errors) + 1)[1:] ** self._config.ac_training.recency
        self._cumulative = np.cumsum(priorities * ages)

    def draw(self, dreams: int, rng: np.random.Generator) -> RealSteps:
        history = self.history
        memory = self._memory
        length = next(self._lengths)
        fresh = FRAMES // (length + 1)
        places = self._places(fresh * WINDOWS_PER_ENCODED, length, rng)
        rows = history.rows(places, length)
        steps = history.windows(places, length, self._states[rows[:, 0]])
        frames, previous = self._frames(history, rows[:fresh].ravel())
        down, right = rng.integers(-SHIFT, SHIFT + 1, 2).tolist()
        with mixed_precision(memory.device):
            encoded = self._vision.encode_shifted(frames, previous, (down, right))
            decoder_loss = (
                self._decoder_loss(frames, previous) if length == max(WINDOW_STEPS) else 0
            )
        z = torch.cat([encoded.unflatten(0, (fresh, -1)), steps.z[fresh:]])
        # Another kind might give its rewards in bfloat16, which rounds 100.2 to 100.
        with mixed_precision(memory.device) if isinstance(memory, ChangeLstm) else nullcontext():
            states, expected = memory.watch(self._states[rows[:, 0]], z[:, :-1], steps.actions)
            loss = self._model_loss(steps._replace(z=z), expected) + decoder_loss
            loss = loss + _collapse(encoded[:, self._learned]) / WINDOWS_PER_ENCODED
        loss = loss + own_loss(self._config.rnn_training, memory, steps._replace(z=z))
        mask = steps.mask.cpu().numpy()
        self._drawn = rows[:, :-1], mask
        # Windows may overlap, and threads would race to write a row twice.
        renewed, once = np.unique(rows[:, 1:][mask], return_index=True)
        self._states[renewed] = states[:, 1:].detach()[steps.mask][once]
        features = features_of(memory, z.flatten(0, 1), states.flatten(0, 1))
        predicted = features_of(
            memory, expected.z.average().flatten(0, 1), states[:, 1:].flatten(0, 1)
        )
        starts = Starts(z[:, :-1].detach()[steps.mask], states[:, :-1].detach()[steps.mask])
        return RealSteps(
            steps,
            features.unflatten(0, rows.shape),
            starts.take(rng.permutation(len(starts.z))[:dreams]),
            predicted.unflatten(0, mask.shape),
            torch.from_numpy(self._returns[rows[:, -1]]).to(memory.device),
            loss,
        )

    def remember(self, returns: Tensor) -> None:
        rows, mask = self._drawn
        self._returns[rows[mask]] = returns.cpu().numpy()[mask]

    def _places(self, count: int, length: int, rng: np.random.Generator) -> Places:
        """Of windows that each hold, somewhere, a step drawn by its priority."""
        lengths = self.history.lengths
        ends = np.cumsum(lengths)
        drawn = np.searchsorted(self._cumulative, rng.random(count) * self._cumulative[-1])
        episode = np.searchsorted(ends, drawn, "right")
        step = drawn - (ends - lengths)[episode] - rng.integers(length, size=count)
        return Places(episode, step.clip(0, np.maximum(lengths[episode] - length, 0)))

    def _frames(self, history: History, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        frames, previous = (torch.from_numpy(x) for x in history.frames_at(rows))
        return frames.to(self.memory.device), previous.to(self.memory.device)

    def _decoder_loss(self, frames: Tensor, previous: Tensor) -> Tensor:
        shown = slice(None, None, max(len(frames) // DECODED, 1))
        with torch.no_grad():
            z = self._vision.encode_shifted(frames[shown], previous[shown], (0, 0))
        return self._vision.decoder_error(z, frames[shown]).mean()

    def _model_loss(self, steps: Batch, expected: Expectation) -> Tensor:
        """V gets no gradient as the target, or it would make z easy to predict by emptying it."""
        settings = self._config.rnn_training
        following = steps.z[:, 1:].detach()
        predicted = expected.z.average()
        # The gradient passes through the unit, so that shrinking a number gains nothing.
        unit = torch.where(self._learned, steps.z.flatten(0, 1).var(0), 1.0) + LEAST_UNIT
        missed = ((predicted - following).square() / unit).mean(-1)
        # The likelihood only sets the spread: its gradient would grow as z got easier.
        logits, mean, log_std = expected.z
        nll = -Mixture(logits, mean.detach(), log_std).log_prob(following).mean(-1)
        # The real next frame would give the reward away, by its score.
        reward, end_logit = expected.reward_loss(predicted, steps.rewards, self._memory.reward_std)
        ended = binary_cross_entropy_with_logits(
            end_logit.float(), steps.terminated.float(), reduction="none"
        )
        outcomes = settings.reward_weight * reward + settings.termination_weight * ended
        latents = masked_mean(CONSISTENCY * missed + SPREAD_WEIGHT * nll, steps.next_mask)
        return latents + masked_mean(outcomes, steps.mask)


def _collapse(z: Tensor) -> Tensor:
    """The cost of numbers that hardly vary, or vary together (VICReg: Bardes et al. 2022)."""
    centred = z - z.mean(0)
    covariance = (centred.T @ centred).float() / len(z)
    variance = covariance.diagonal()
    shared = covariance.square().sum(1) - variance.square()
    return ((LEAST_STD - (variance + 1e-4).sqrt()).relu() + DECORRELATION * shared).mean()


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
