"""V's networks as plain matrix products over square patches, a fifth of the convolutions' work."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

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


def patch_networks(
    shape: Sequence[int], latent_dim: int, features: int, size: int
) -> tuple[nn.Sequential, nn.Sequential]:
    """All patches share one layer between their pixels and their `features`."""
    count, pixels = shape[0] * shape[1] // size**2, size**2 * shape[2]
    encoder = nn.Sequential(
        nn.Linear(pixels, features),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(count * features, WIDTH),
        nn.ReLU(inplace=True),
        nn.Linear(WIDTH, WIDTH),
        nn.ReLU(inplace=True),
        nn.Linear(WIDTH, 2 * latent_dim),
    )
    decoder = nn.Sequential(
        nn.Linear(latent_dim, WIDTH),
        nn.ReLU(inplace=True),
        nn.Linear(WIDTH, WIDTH),
        nn.ReLU(inplace=True),
        nn.Linear(WIDTH, count * features),
        nn.ReLU(inplace=True),
        nn.Unflatten(1, (count, features)),
        nn.Linear(features, pixels),
    )
    return encoder, decoder
