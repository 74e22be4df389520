"""The distribution of each action's return, and its target."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from worldmodels.learners.towers import Towers


class NoisyLinear(nn.Module):
    """y = (W + S * E) x + b + s * e. Factorised noise is an outer product of two small draws."""

    def __init__(self, inputs: int, outputs: int, noise: str, scale: float) -> None:
        super().__init__()
        self._factorised = noise == "factorised"
        self.mean = nn.Linear(inputs, outputs)
        self.weight_spread = nn.Parameter(torch.full((outputs, inputs), scale / math.sqrt(inputs)))
        self.bias_spread = nn.Parameter(torch.full((outputs,), scale / math.sqrt(inputs)))

    def forward(self, x: Tensor, generator: torch.Generator | None) -> Tensor:
        """With no generator, the mean weights."""
        if generator is None:
            return self.mean(x)
        outputs, inputs = self.weight_spread.shape
        if self._factorised:
            draws = torch.randn(inputs + outputs, generator=generator).to(x.device)
            before, after = (draws.sign() * draws.abs().sqrt()).split([inputs, outputs])
            weight_noise = torch.outer(after, before)
        else:
            draws = torch.randn(outputs, inputs + 1, generator=generator).to(x.device)
            weight_noise = draws[:, :-1]
            after = draws[:, -1]
        weight = torch.addcmul(self.mean.weight, self.weight_spread, weight_noise)
        return nn.functional.linear(x, weight, self.mean.bias + self.bias_spread * after)


class QNetwork(nn.Module):
    def __init__(
        self,
        views: Sequence[Any],
        stack: int,
        channels: int,
        hidden: Sequence[int],
        choices: int,
        atoms: int,
        support: Sequence[float],
        noise: str,
        noise_scale: float,
        board_window: int = 0,
    ) -> None:
        super().__init__()
        self.towers = Towers(views, stack, channels, window=board_window)
        self._support = (*support, atoms)
        self.join = nn.Linear(self.towers.width, hidden[0])
        self.norm = nn.LayerNorm(hidden[0])
        # A row for what all actions share, and one for each action's difference from it.
        sizes = pairwise([*hidden, (1 + choices) * atoms])
        self.layers = nn.ModuleList(NoisyLinear(*size, noise, noise_scale) for size in sizes)

    @property
    def atoms(self) -> Tensor:
        low, high, count = self._support
        return torch.linspace(low, high, int(count), device=self.join.weight.device)

    def forward(
        self, states: Mapping[str, Tensor], generator: torch.Generator | None = None
    ) -> Tensor:
        """Logits `[B, choices, atoms]`."""
        x = self.norm(self.join(self.towers(states)))
        for layer in self.layers:
            x = layer(x.relu(), generator)
        x = x.unflatten(1, (-1, int(self._support[2])))
        return x[:, 1:] + (x[:, :1] - x[:, 1:].mean(1, keepdim=True))

    def values(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1) @ self.atoms


def project(chances: Tensor, returns: Tensor, discounts: Tensor, atoms: Tensor) -> Tensor:
    """The distribution of `returns + discounts * atom` `[B, atoms]`, back on the atoms: each one's
    chance is split between the two atoms around where it lands."""
    landed = (returns[:, None] + discounts[:, None] * atoms - atoms[0]) / (atoms[1] - atoms[0])
    landed = landed.clamp(0, len(atoms) - 1)
    below = landed.floor().clamp(max=len(atoms) - 2)
    upper = chances * (landed - below)
    target = torch.zeros_like(chances).scatter_add_(1, below.long(), chances - upper)
    return target.scatter_add_(1, below.long() + 1, upper)
