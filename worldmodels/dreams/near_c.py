"""Improves C's continuous action by a small step, since a critic is right only around its own C.

A gait suffers from any jitter, and the best of random candidates is mostly that. So the changes
that are tried lie in opposite pairs on perpendicular axes, where all but their slope cancels.
"""

import math

import numpy as np
import torch
from torch import Tensor

from worldmodels.dreams.cross_entropy import CORRELATION, CrossEntropy
from worldmodels.dreams.outlook import Choice, Outlook

RADIUS = 0.2  # of a change, in halves of each action's range
# A candidate counts e times as much for a gain of so many times the error that M has lately caused
# in the critic's value.
TEMPERATURE = 2.0


class NearC(CrossEntropy):
    def choose(self, outlook: Outlook, plans: Tensor) -> Choice:
        assert self._guides.critic is not None
        error = self._guides.critic.scale * outlook.errors.value.clamp(min=1e-6)
        centre = plans
        for iteration in range(self._settings.iterations or 1):
            tried = centre[:, None] + 0.6**iteration * self._changes()
            dreamt, features = self._dream(outlook, tried.flatten(0, 1))
            scores, _ = self._scores(outlook, dreamt, features, tried.flatten(0, 1))
            weights = (scores.view(len(plans), -1) / (TEMPERATURE * error[:, None])).softmax(1)
            centre = torch.einsum("ec,ectn->etn", weights, tried)
            if not outlook.has_time():
                break
        actions = self._actions(features[0][:: tried.shape[1]], centre[:, 0])
        return Choice(actions, plans, torch.zeros(len(plans), 1, 0))

    def _changes(self) -> Tensor:
        """`[candidates, T, N]`: none, and then the pairs. Each fades along the horizon."""
        size = self.blank.shape[1]
        pairs = (self._settings.candidates or 2 * size) // 2
        frames, _ = np.linalg.qr(self._rng.standard_normal((math.ceil(pairs / size), size, size)))
        axes = RADIUS * size**0.5 * frames.reshape(-1, size)[:pairs]
        first = np.concatenate([np.zeros((1, size)), axes, -axes])
        fading = CORRELATION ** np.arange(self.horizon)
        return torch.from_numpy(first[:, None] * fading[:, None]).float()
