"""The general method's V for images. It is trained by what M and the critic need of z."""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from scipy.fft import dct
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear, pad

from worldmodels.models.vae import EXACT_LOG_VAR, light_decoder
from worldmodels.models.vision import SquaredError, Vision

PATCH = 4
LARGEST_GRID = 10  # cells on a side, after the convolutions
WAVES = 4  # on a side
LEAST_MASS = 0.1  # a channel that is fainter than this has its centre in the middle
CONTRAST = 48.0  # of 255, the difference that the first layer takes as 1
DECODER_CHANNELS = 16


class Features(Vision):
    """It sees how a frame differs from the typical one, and from the one before it. So a still
    background is silent, and z holds speeds.

    z is read from where each channel of the first layer has its centre, and from the longest
    cosine waves of the last. Both change smoothly as things move, so M can predict them.

    The decoder learns from z and never changes it.
    """

    typical: Tensor  # [height, width, channels]
    moments: Tensor  # [3, cells of the first layer]
    waves: Tensor  # [waves, cells of the last layer]

    def __init__(self, state_shape: Sequence[int], latent_dim: int, channels: int) -> None:
        super().__init__(state_shape, latent_dim)
        if not self.pixels:
            raise ValueError("it needs images")
        self.register_buffer("typical", torch.zeros(self.state_shape))
        height, width = (math.ceil(side / PATCH) for side in self.state_shape[:2])
        self._grid = height, width
        self.register_buffer("moments", _moments(height, width), persistent=False)
        window = 2 * PATCH, 1
        self.patches = nn.Conv2d(PATCH * self.state_shape[2], channels, window, window)
        self.encoder = nn.Sequential(nn.Identity())  # stored weights count from 1
        while max(height, width) > LARGEST_GRID:
            self.encoder.extend([nn.Conv2d(channels, channels, 3, 2, 1), nn.ReLU(inplace=True)])
            height, width = math.ceil(height / 2), math.ceil(width / 2)
        self.encoder.extend([nn.Conv2d(channels, channels, 3, 1, 1), nn.ReLU(inplace=True)])
        self.register_buffer("waves", torch.kron(_cosines(height), _cosines(width)))
        self.project = nn.Linear(len(self.waves) * channels, latent_dim)
        self.locate = nn.Linear(3 * channels, latent_dim, bias=False)
        nn.init.kaiming_normal_(self.locate.weight, nonlinearity="linear")
        self.decoder = light_decoder(self.state_shape, latent_dim, DECODER_CHANNELS)
        # With biases, a few small sprites would move z by next to nothing.
        for layer in cast(list[Any], [self.patches, *list(self.encoder)[1::2], self.project]):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
            nn.init.zeros_(layer.bias)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """Some stored ones read every cell of the last layer, and no centres."""
        waves = state_dict.setdefault(f"{prefix}waves", torch.eye(self.waves.shape[1]))
        state_dict.setdefault(f"{prefix}locate.weight", torch.zeros_like(self.locate.weight))
        if waves.shape == (self.waves.shape[1],) * 2 != self.waves.shape:
            self.waves = torch.empty_like(waves)
            self.project = nn.Linear(len(waves) * self.patches.out_channels, self.latent_dim)
        super()._load_from_state_dict(state_dict, prefix, *others)

    def initialise_from_data(self, frames: Tensor) -> None:
        self.typical.copy_(frames.median(0).values)

    def learned_entries(self) -> Tensor:
        return torch.ones(self.latent_dim, dtype=torch.bool)

    def encode(self, states: Tensor, previous: Tensor | None = None) -> tuple[Tensor, Tensor]:
        z = self.encode_shifted(states, states if previous is None else previous, (0, 0))
        return z, torch.full_like(z, EXACT_LOG_VAR)

    def prepare(self, states: Tensor, previous: Tensor, shift: tuple[int, int]) -> list[Tensor]:
        # Whole numbers up to 255 are exact in bfloat16, which halves the memory to pass over.
        precision = torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32
        x = self._patches(states, previous, shift).to(precision)
        x -= self._patches(self.typical[None], self.typical[None], shift).to(precision)
        return [x]

    def encode_prepared(self, *prepared: Tensor) -> Tensor:
        cells = self._first_layer(*prepared)
        deep = self.encoder(cells.unflatten(1, self._grid).permute(0, 3, 1, 2))
        layout = self.waves @ deep.permute(0, 2, 3, 1).flatten(1, 2)
        z = self.project(layout.flatten(1)).float() + self.locate(self._centres(cells))
        return layer_norm(z, (self.latent_dim,))

    def _first_layer(self, x: Tensor) -> Tensor:
        """`[B, cells, channels]`. It is a convolution, but learns faster as one matrix product."""
        still, moved = (self.patches.weight / CONTRAST).permute(0, 2, 3, 1).flatten(1).chunk(2, 1)
        # The weights of `moved` are for the previous frame less this one.
        return linear(x, torch.cat([still - moved, moved], 1), self.patches.bias).relu()

    def _patches(self, states: Tensor, previous: Tensor, shift: tuple[int, int]) -> Tensor:
        """Of both, moved down and right, and filled out to whole patches: `[B, cells, pixels]`."""
        down, right = shift
        below, beside = (-side % PATCH for side in self.state_shape[:2])
        height, width = self._grid
        margins = 0, 0, right, beside - right, down, below - down
        strips = [pad(x, margins).reshape(len(x), height, -1) for x in (states, previous)]
        rows = torch.cat(strips, 2).reshape(-1, 2 * PATCH * width, PATCH * self.state_shape[2])
        # Selecting copies a patch's row at a time, where transposing would copy each byte.
        order = torch.arange(rows.shape[1], device=rows.device).view(-1, width).T.flatten()
        return rows.index_select(1, order).reshape(len(states), height * width, -1)

    def _centres(self, cells: Tensor) -> Tensor:
        """Each channel's row, column and strength, `[B, 3 channels]`, all of about size 1."""
        mass, place = (self.moments @ (cells * cells)).float().split([1, 2], 1)
        mass = mass + LEAST_MASS
        return torch.cat([3 * place / mass, 0.3 * (mass / LEAST_MASS).log()], 1).flatten(1)

    def posterior(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.encode(self.denormalise(x))

    def decode_normalised(self, z: Tensor) -> Tensor:
        painted = self.decoder(z)[:, :, : self.state_shape[0], : self.state_shape[1]]
        return self.normalise(self.typical[None]) + painted * (CONTRAST / 255)

    def decoder_error(self, z: Tensor, states: Tensor) -> Tensor:
        return SquaredError.apply(self.decode_normalised(z.detach()), self.normalise(states))

    def losses(
        self, states: Tensor, noise: Tensor, highlight_weight: float = 0
    ) -> tuple[Tensor, Tensor]:
        error = self.decoder_error(self.encode(states)[0], states)
        return error, torch.zeros_like(error)


def _moments(height: int, width: int) -> Tensor:
    """1, the row and the column of each cell, from -1 to 1."""
    row, column = torch.cartesian_prod(
        torch.linspace(-1, 1, height), torch.linspace(-1, 1, width)
    ).T
    return torch.stack([torch.ones_like(row), row, column])


def _cosines(size: int) -> Tensor:
    """The first rows of the orthonormal discrete cosine transform."""
    return torch.tensor(
        dct(np.eye(size), axis=0, norm="ortho")[:WAVES], dtype=torch.float32
    ).contiguous()
