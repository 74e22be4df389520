"""Small parts that M, C and the critic share."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

CLIP = 10.0  # deviations


class Units(NamedTuple):
    """How large things are in the data."""

    z_mean: Tensor  # [Z]
    z_std: Tensor  # [Z]
    change_std: Tensor  # [Z], the root mean square from one step to the next
    rewards: Tensor  # [N], all of them


class Standardise(nn.Module):
    """Measures z, which comes first in its input, from its mean and in its deviations."""

    shift: Tensor
    scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("shift", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))

    def fit(self, units: Units) -> None:
        size = len(units.z_mean)
        self.scale[:size] = 1 / units.z_std
        self.shift[:size] = -units.z_mean / units.z_std

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.hardtanh(torch.addcmul(self.shift, x, self.scale), -CLIP, CLIP)


def standardise_inputs(model: nn.Module, units: Units) -> None:
    for module in model.modules():
        if isinstance(module, Standardise):
            module.fit(units)


def dense(inputs: int, widths: Sequence[int], *, norm: bool = False) -> nn.Sequential:
    """SiLU layers, the first with a layer `norm` if asked."""
    layers = nn.Sequential()
    for before, after in pairwise([inputs, *widths]):
        first = not len(layers)
        layers.append(linear(before, after))
        if norm and first:
            layers.append(nn.LayerNorm(after, elementwise_affine=False))
        layers.append(nn.SiLU())
    return layers


def linear(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    """It keeps its input's variance, times the square of the `gain`."""
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=gain / inputs**0.5)
    nn.init.zeros_(layer.bias)
    return layer
