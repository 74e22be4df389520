"""Real windows as M lives through them: where dreams start, and what the critic is held to."""

from typing import NamedTuple

import torch
from torch import Tensor

from worldmodels.dreams.dream import Starts
from worldmodels.models.memory import Memory, features_of, watch
from worldmodels.models.memory_loss import Batch


class Replayed(NamedTuple):
    steps: Batch
    features: Tensor  # [B, T + 1, F]
    starts: Starts  # every step that exists


@torch.no_grad()
def replayed(memory: Memory, steps: Batch) -> Replayed:
    states = watch(memory, steps.z, steps.actions, steps.state)
    features = features_of(memory, steps.z.flatten(0, 1), states.flatten(0, 1))
    starts = Starts(steps.z[:, :-1][steps.mask], states[:, :-1][steps.mask])
    return Replayed(steps, features.unflatten(0, steps.z.shape[:2]), starts)
