"""A user's own V, M and C, with the habits that users' modules have."""

import math

import torch
from torch import nn

from worldmodels import Controller, Memory, Mixture, Prediction, Vision


class Normed(Vision):
    def __init__(self, state_shape, latent_dim):
        super().__init__(state_shape, latent_dim)
        size, (height, width, channels) = math.prod(state_shape), state_shape
        hidden = nn.Linear(size, 16), nn.BatchNorm1d(16), nn.Dropout(0.2)
        self.encoder = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(16, 2 * latent_dim))
        self.decoder = nn.Sequential(
            nn.Linear(latent_dim, size), nn.Unflatten(1, (channels, height, width))
        )


class Stacked(Memory):
    """Its state is `[B, 2, H]`, and it holds a tensor that is not stored."""

    def __init__(self, latent_dim, action_space, width=5, reward_axis=False):
        super().__init__(latent_dim, action_space)
        self.cell = nn.LSTMCell(self.n_inputs, width)
        self.head = nn.Linear(width, latent_dim + 2)
        self.register_buffer("empty", torch.zeros(1, 2, width), persistent=False)
        self.reward_axis = reward_axis

    def initial(self, batch):
        return self.empty.expand(batch, -1, -1)

    def step(self, state, z, action):
        h, c = self.cell(self.inputs(z, action), state.unbind(1))
        y = self.head(h)
        mixture = Mixture.normal(z + y[:, 2:], torch.zeros_like(z))
        reward = y[:, :1] if self.reward_axis else y[:, 0]
        return torch.stack([h, c], 1), Prediction(mixture, reward, y[:, 1])

    def features(self, state):
        return state[:, 0]


class Plain(Memory):
    """Its state comes straight from a dense layer, in whatever precision that computes."""

    def __init__(self, latent_dim, action_space):
        super().__init__(latent_dim, action_space)
        self.cell = nn.Linear(self.n_inputs + 5, 5)
        self.head = nn.Linear(5, 2 * latent_dim + 2)

    def initial(self, batch):
        return torch.zeros(batch, 5, device=self.device)

    def step(self, state, z, action):
        state = self.cell(torch.cat([self.inputs(z, action), state], 1)).tanh()
        y = self.head(state)
        return state, Prediction(Mixture.normal(*y[:, 2:].chunk(2, 1)), y[:, 0], y[:, 1])

    def features(self, state):
        return state


class Layered(Controller):
    def __init__(self, n_features, n_outputs):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(n_features, 6), nn.Tanh(), nn.Linear(6, n_outputs))

    def forward(self, features):
        return self.layers(features)


class PartlyFrozen(Normed):
    """Its first batch norm is frozen with its layer, the second by eval mode, and the third not."""

    def __init__(self, state_shape, latent_dim):
        torch.manual_seed(0)
        super().__init__(state_shape, latent_dim)
        backbone = nn.Sequential(nn.Linear(math.prod(state_shape), 16), nn.BatchNorm1d(16))
        self.encoder = nn.Sequential(
            nn.Flatten(),
            backbone.requires_grad_(False),
            nn.BatchNorm1d(16, affine=False).eval(),
            nn.BatchNorm1d(16, affine=False),
            nn.Linear(16, 2 * latent_dim),
        )


class WhollyFrozen(PartlyFrozen):
    def __init__(self, state_shape, latent_dim):
        super().__init__(state_shape, latent_dim)
        self.requires_grad_(False)
