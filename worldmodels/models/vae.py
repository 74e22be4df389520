"""V: a variational autoencoder from one state to a latent vector z."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from worldmodels.models.keypoints import keypoint_networks, stray_loss
from worldmodels.models.patch_loss import PatchLoss
from worldmodels.models.patches import from_patches, patch_networks, to_patches

DENSE_WIDTH = 256
# A vector has few numbers, so unweighted its error would lose to the KL and z would be noise.
VECTOR_ERROR_WEIGHT = 100


class VAE(nn.Module):
    """Convolutional for uint8 frames `[height, width, channels]`, dense for vectors.

    `channels` is the first layer's width: 32 with the "paper" decoder is the paper's network.
    """

    offset: Tensor
    scale: Tensor

    def __init__(
        self,
        state_shape: Sequence[int],
        latent_dim: int,
        channels: int,
        decoder: str,
        keypoints: int = 0,
        patch_size: int = 0,
    ) -> None:
        super().__init__()
        self.state_shape, self.latent_dim = tuple(state_shape), latent_dim
        self.pixels, self.keypoints = len(state_shape) == 3, keypoints
        self.patch_size = patch_size
        if patch_size:
            self.encoder, self.decoder = patch_networks(
                self.state_shape, latent_dim, channels, patch_size
            )
        elif keypoints:
            self.encoder, self.decoder = keypoint_networks(
                self.state_shape, latent_dim, channels, keypoints
            )
        elif self.pixels:
            self.encoder = _conv_encoder(self.state_shape, latent_dim, channels)
            make = _paper_decoder if decoder == "paper" else _light_decoder
            self.decoder = make(self.state_shape, latent_dim, channels)
        else:
            self.encoder = _dense(state_shape[0], 2 * latent_dim)
            self.decoder = _dense(latent_dim, state_shape[0])
        # Brings frames to [-0.5, 0.5]; `standardise` sets them for vectors.
        size = () if self.pixels else self.state_shape
        self.register_buffer("offset", torch.full(size, 127.5 if self.pixels else 0.0))
        self.register_buffer("scale", torch.full(size, 255.0 if self.pixels else 1.0))

    def standardise(self, vectors: Tensor) -> None:
        """Measure each number of a vector from its mean, in its deviations."""
        deviation = vectors.std(0, correction=0)
        self.offset.copy_(vectors.mean(0))
        self.scale.copy_(torch.where(deviation > 1e-6, deviation, 1.0))

    def _normalise(self, states: Tensor) -> Tensor:
        states = to_patches(states, self.patch_size) if self.patch_size else states
        x = states.to(torch.float32, copy=True).sub_(self.offset).div_(self.scale)
        return x.permute(0, 3, 1, 2) if self._convolves else x

    @property
    def _convolves(self) -> bool:
        return self.pixels and not self.patch_size

    def _encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_var = self.encoder(x * 2 if self._convolves else x).chunk(2, -1)
        return mean, log_var

    def _decode(self, z: Tensor) -> Tensor:
        x = self.decoder(z)
        return x[:, :, : self.state_shape[0], : self.state_shape[1]] if self._convolves else x

    def encode(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Mean and log variance of z, `[B, Z]` each."""
        return self._encode(self._normalise(states))

    def decode(self, z: Tensor) -> Tensor:
        """States like those that `encode` takes."""
        x = self._decode(z)
        if not self.pixels:
            return x * self.scale + self.offset
        x = from_patches(x, self.state_shape) if self.patch_size else x.permute(0, 2, 3, 1)
        return (x * self.scale + self.offset).round().clamp(0, 255).byte()

    def losses(
        self, states: Tensor, noise: Tensor, highlight_weight: float = 0
    ) -> tuple[Tensor, Tensor]:
        """Summed squared error and KL of each state, `[B]` each, for standard `noise` `[B, Z]`.

        The error in the brighter half of the scale is added again, times `highlight_weight`.
        """
        if self.patch_size and not highlight_weight:
            patches = to_patches(states, self.patch_size).to(self.scale.dtype, copy=True)
            return PatchLoss.apply(
                patches.sub_(self.offset), 1 / self.scale, noise, *self.parameters()
            )
        x = self._normalise(states)
        mean, log_var = self._encode(x)
        z = mean + (log_var / 2).exp() * noise
        reconstruction = self._decode(z)
        error = SquaredError.apply(reconstruction, x)
        if highlight_weight:
            error = error + highlight_weight * SquaredError.apply(reconstruction.relu(), x.relu())
        if self.keypoints:
            error = error + stray_loss(x, mean, self.keypoints)
        return error if self.pixels else error * VECTOR_ERROR_WEIGHT, kl_divergence(mean, log_var)


class SquaredError(torch.autograd.Function):
    """Summed over all but the first axis, in half the passes over memory that autograd makes."""

    @staticmethod
    def forward(context: Any, found: Tensor, wanted: Tensor) -> Tensor:
        difference = found - wanted
        context.save_for_backward(difference)
        return difference.square().sum(tuple(range(1, found.ndim)))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (difference,) = context.saved_tensors
        return difference * (2 * gradient).view(-1, *[1] * (difference.ndim - 1)), None


def kl_divergence(mean: Tensor, log_var: Tensor) -> Tensor:
    """KL(N(mean, var) || N(0, 1)) = sum of (mean^2 + var - log var - 1) / 2."""
    return (mean.square() + log_var.exp() - log_var - 1).sum(-1) / 2


def _dense(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(inputs, DENSE_WIDTH),
        nn.ReLU(),
        nn.Linear(DENSE_WIDTH, DENSE_WIDTH),
        nn.ReLU(),
        nn.Linear(DENSE_WIDTH, outputs),
    )


def _conv_encoder(shape: tuple[int, ...], latent_dim: int, channels: int) -> nn.Sequential:
    """The paper's four 4x4 convolutions of stride 2, or as many as a smaller frame allows."""
    height, width, depth = shape
    layers: list[nn.Module] = []
    for level in range(4):
        if min(height, width) < 6:
            break
        # The paper's size needs no padding; at other sizes the last rows would go unseen.
        pad = 0 if shape[:2] == (64, 64) else 2 if height % 2 or width % 2 else 1
        layers += [nn.Conv2d(depth, channels << level, 4, 2, pad), nn.ReLU(inplace=True)]
        height, width = ((side + 2 * pad - 4) // 2 + 1 for side in (height, width))
        depth = channels << level
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(depth * height * width, 2 * latent_dim))


class Grid(nn.Module):
    """Rows of features as a channels-last image, the layout in which CPUs convolve fastest."""

    def __init__(self, height: int, width: int) -> None:
        super().__init__()
        self.size = height, width

    def forward(self, x: Tensor) -> Tensor:
        return x.view(len(x), *self.size, -1).permute(0, 3, 1, 2)


def _light_decoder(shape: tuple[int, ...], latent_dim: int, channels: int) -> nn.Sequential:
    """Works at a quarter of the frame's size, and paints a 4x4 patch from each place."""
    height, width = (math.ceil(side / 8) for side in shape[:2])
    depth = 2 * channels
    return nn.Sequential(
        nn.Linear(latent_dim, DENSE_WIDTH),
        nn.ReLU(inplace=True),
        nn.Linear(DENSE_WIDTH, height * width * depth),
        nn.ReLU(inplace=True),
        Grid(height, width),
        nn.ConvTranspose2d(depth, depth, 4, 2, 1),
        nn.ReLU(inplace=True),
        nn.Conv2d(depth, 16 * shape[2], 3, 1, 1),
        nn.PixelShuffle(4),
    )


class CentredSigmoid(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.sigmoid() - 0.5


def _paper_decoder(shape: tuple[int, ...], latent_dim: int, channels: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Linear(latent_dim, 32 * channels),
        Grid(1, 1),
        nn.ConvTranspose2d(32 * channels, 4 * channels, 5, 2),
        nn.ReLU(inplace=True),
        nn.ConvTranspose2d(4 * channels, 2 * channels, 5, 2),
        nn.ReLU(inplace=True),
        nn.ConvTranspose2d(2 * channels, channels, 6, 2),
        nn.ReLU(inplace=True),
        nn.ConvTranspose2d(channels, shape[2], 6, 2),
        CentredSigmoid(),
    )
