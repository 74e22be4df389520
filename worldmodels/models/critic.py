"""The critic: from the features [z, h] to the discounted return that is still to come."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from worldmodels.models.layers import Standardise, dense, linear


class Critic(nn.Module):
    """Its network works in units of `scale` around `centre`, which follow the returns."""

    centre: Tensor
    scale: Tensor

    def __init__(self, n_features: int, critic_layers: Sequence[int]) -> None:
        super().__init__()
        self.hidden = nn.Sequential(
            Standardise(n_features), *dense(n_features, critic_layers, norm=True)
        )
        self.head = linear([n_features, *critic_layers][-1], 1, gain=0.01)
        self.register_buffer("centre", torch.zeros(()))
        self.register_buffer("scale", torch.ones(()))

    def forward(self, features: Tensor) -> Tensor:
        """`[..., F]` to `[...]`"""
        return torch.addcmul(self.centre, self.head(self.hidden(features)).squeeze(-1), self.scale)

    @torch.no_grad()
    def rescale(self, centre: Tensor, scale: Tensor) -> None:
        """Change units, and keep every prediction (PopArt: van Hasselt et al. 2016)."""
        self.head.weight.mul_(self.scale / scale)
        self.head.bias.copy_((self.head.bias * self.scale + self.centre - centre) / scale)
        self.centre.copy_(centre)
        self.scale.copy_(scale)
