"""V's networks as plain matrix products over square patches, a fifth of the convolutions' work."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from worldmodels.models.patch_loss import PatchLoss
from worldmodels.models.vision import Vision

WIDTH = 256


def to_patches(frames: Tensor, size: int) -> Tensor:
    """`[B, height, width, channels]` as `[B, patches, size * size * channels]`."""
    count, height, width, channels = frames.shape
    grid = frames.reshape(count, height // size, size, width // size, size * channels)
    return grid.transpose(2, 3).reshape(count, -1, size * size * channels)


def from_patches(patches: Tensor, shape: Sequence[int]) -> Tensor:
    height, width, channels = shape
    size = math.isqrt(patches.shape[-1] // channels)
    grid = patches.reshape(len(patches), height // size, width // size, size, size * channels)
    return grid.transpose(2, 3).reshape(len(patches), *shape)


class PatchVae(Vision):
    """All patches share one layer between their pixels and their `channels` features."""

    def __init__(
        self, state_shape: Sequence[int], latent_dim: int, channels: int, patch_size: int
    ) -> None:
        super().__init__(state_shape, latent_dim)
        self.patch_size = patch_size
        count = state_shape[0] * state_shape[1] // patch_size**2
        pixels = patch_size**2 * state_shape[2]
        self.encoder = nn.Sequential(
            nn.Linear(pixels, channels),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(count * channels, WIDTH),
            nn.ReLU(inplace=True),
            nn.Linear(WIDTH, WIDTH),
            nn.ReLU(inplace=True),
            nn.Linear(WIDTH, 2 * latent_dim),
        )
        self.decoder = nn.Sequential(
            nn.Linear(latent_dim, WIDTH),
            nn.ReLU(inplace=True),
            nn.Linear(WIDTH, WIDTH),
            nn.ReLU(inplace=True),
            nn.Linear(WIDTH, count * channels),
            nn.ReLU(inplace=True),
            nn.Unflatten(1, (count, channels)),
            nn.Linear(channels, pixels),
        )

    def normalise(self, states: Tensor) -> Tensor:
        return self._centred(states).div_(self.scale)

    def denormalise(self, x: Tensor) -> Tensor:
        return from_patches(x, self.state_shape) * self.scale + self.offset

    def losses(
        self, states: Tensor, noise: Tensor, highlight_weight: float = 0
    ) -> tuple[Tensor, Tensor]:
        if highlight_weight:
            return super().losses(states, noise, highlight_weight)
        return PatchLoss.apply(self._centred(states), 1 / self.scale, noise, *self.parameters())

    def _centred(self, states: Tensor) -> Tensor:
        return to_patches(states, self.patch_size).to(self.scale.dtype, copy=True).sub_(self.offset)
