"""Values each discrete choice by a few greedy steps in M."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from worldmodels.dreams.dream import DreamNoise, Starts, imagine
from worldmodels.dreams.returns import mean_over_depths
from worldmodels.models.critic import DiscreteCritic
from worldmodels.models.memory import Memory, features_of

MOST_OPTIONS = 64  # each is dreamt, so with more a decision would take too long


def has_few_options(memory: Memory) -> bool:
    """Whether its actions are discrete, and few enough to look ahead from each."""
    return 0 < sum(memory.codec.choices) <= MOST_OPTIONS


class Looking(NamedTuple):
    depth: int
    discount: float
    temperature: float  # in units of the critic's scale
    can_end: bool  # or else M's small chance of an end is only noise


class LookAhead(nn.Module):
    """A choice is worth the mean of its values as seen from 0 to `depth` steps ahead. Their errors
    partly cancel, and unlike the deepest alone, the mean cannot stray far from the critic."""

    def __init__(self, memory: Memory, critic: DiscreteCritic, settings: Looking) -> None:
        super().__init__()
        self.memory = memory
        self.critic = critic
        self._settings = settings
        self._choices = memory.codec.choices

    def forward(self, now: Starts) -> Tensor:
        """Outputs as C would give them, `[B, outputs]`."""
        logits = self.values(now) / (self.critic.scale * self._settings.temperature)
        return self._as_outputs(logits)

    def values(self, now: Starts) -> Tensor:
        """Of every option of every choice, `[B, options]`, with the other choices greedy."""
        memory = self.memory
        options = sum(self._choices)
        starts = Starts(*(x.repeat_interleave(options, 0) for x in now))
        value, advantages = self.critic.parts(features_of(memory, *now))
        first = self._each_option(advantages)
        own = value[:, None], advantages[:, None]
        seen = [self.critic.join(*own, first).flatten()]

        def policy(t: int, features: Tensor) -> Tensor:
            if t == 0:
                return first.flatten(0, 1)
            value, advantages = self.critic.parts(features)
            seen.append(self.critic.join(value, advantages))
            return self.greedy(advantages)

        noise = DreamNoise(starts.z.new_zeros(len(starts.z), self._settings.depth, 1), None, 0.0)
        future = imagine(memory, policy, starts, noise)
        seen.append(self.critic(features_of(memory, *future.state)))
        discounts = self._settings.discount * (1 - future.ended * self._settings.can_end)
        return mean_over_depths(future.reward, discounts, seen).view(-1, options)

    def _each_option(self, advantages: Tensor) -> Tensor:
        """The greedy action with one choice set to each option in turn, `[B, options, A]`."""
        options = torch.eye(sum(self._choices), device=advantages.device).split(self._choices, -1)
        parts = zip(advantages[:, None].split(self._choices, -1), options, strict=True)
        scores = [torch.where(own.sum(-1, keepdim=True) > 0, own, part) for part, own in parts]
        return self.greedy(torch.cat(scores, -1))

    def greedy(self, scores: Tensor) -> Tensor:
        """The action that takes each choice's best option, from `[..., options]`."""
        return self.memory.codec.actions(self._as_outputs(scores))

    def _as_outputs(self, scores: Tensor) -> Tensor:
        """A choice between two has one output."""
        parts = scores.split(self._choices, -1)
        return torch.cat([x[..., 1:] - x[..., :1] if x.shape[-1] == 2 else x for x in parts], -1)
