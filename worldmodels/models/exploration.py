"""How a controller's outputs are sampled while it learns.

Noise is added to the outputs, and the codec turns the sum into an action as usual. That makes a
tanh Gaussian for continuous actions, and a softmax for each discrete one.
"""

import math

import numpy as np
import torch
from torch import Tensor

from worldmodels.models.actions import ActionCodec

MIN_STD = 0.1
# Of a uniform action, less the constant that `Gaussian.entropy` leaves out.
MAX_ENTROPY = math.log(2) - math.log(2 * math.pi * math.e) / 2
SATURATION_COST = 0.01
DISCRETE_STEEPNESS = 0.9


class Gaussian:
    """For continuous actions, through which gradients pass."""

    def __init__(self, codec: ActionCodec) -> None:
        self._size = codec.n_outputs
        self._codec = codec
        self._is_bounded = np.isfinite(codec.space.bounds).all()

    def noise(self, rng: np.random.Generator, *batch: int) -> np.ndarray:
        return rng.standard_normal((*batch, self._size), np.float32)

    def perturb(self, outputs: Tensor, spread: Tensor, noise: Tensor) -> Tensor:
        return torch.addcmul(outputs, _std(spread), noise)

    def entropy(self, outputs: Tensor, spread: Tensor, noise: Tensor) -> Tensor:
        """A one-sample estimate for an action's mean dimension, `[...]`. Far out on the tanh it
        has no slope left, so a small cost on the outputs draws them back."""
        drawn = self.perturb(outputs, spread, noise)
        if not self._is_bounded:  # a number with no bounds has no tanh
            drawn, outputs = (x * self._codec.bounded(x) for x in (drawn, outputs))
        slope = 1.001 - drawn.tanh().square()
        return ((_std(spread) * slope).log() - SATURATION_COST * outputs.square()).mean(-1)

    def target_entropy(self, gap: float) -> float:
        return MAX_ENTROPY - gap


class Categorical:
    """For discrete actions. A choice between two has one output: the log odds of the second."""

    def __init__(self, codec: ActionCodec) -> None:
        self._codec = codec
        self._two_way = np.repeat(np.array(codec.choices) == 2, codec.widths)

    def noise(self, rng: np.random.Generator, *batch: int) -> np.ndarray:
        shape = *batch, self._codec.n_outputs
        drawn = np.where(self._two_way, rng.logistic(size=shape), rng.gumbel(size=shape))
        return drawn.astype(np.float32)

    def perturb(self, outputs: Tensor, spread: Tensor, noise: Tensor) -> Tensor:
        return outputs + noise

    def entropy(self, outputs: Tensor, spread: Tensor, noise: Tensor) -> Tensor:
        """Of an action's mean choice, `[...]`."""
        logs = self.log_chances(outputs)
        return -(logs.exp() * logs).sum(-1) / len(self._codec.choices)

    def target_entropy(self, gap: float) -> float:
        return float(np.log(self._codec.choices).mean()) * math.exp(-DISCRETE_STEEPNESS * gap)

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        return (self.log_chances(outputs) * self._codec.features(actions)).sum(-1)

    def log_chances(self, outputs: Tensor) -> Tensor:
        """Of every option of every choice, side by side."""
        parts = zip(outputs.split(self._codec.widths, -1), self._codec.choices, strict=True)
        padded = (torch.nn.functional.pad(part, (size - part.shape[-1], 0)) for part, size in parts)
        return torch.cat([logits.log_softmax(-1) for logits in padded], -1)


def exploration_for(codec: ActionCodec) -> Gaussian | Categorical:
    return Gaussian(codec) if codec.space.continuous else Categorical(codec)


def _std(spread: Tensor) -> Tensor:
    return MIN_STD + (1 - MIN_STD) * spread.sigmoid()
