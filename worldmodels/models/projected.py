"""The kinds of V whose encoder is frozen: z is a fixed projection of fixed features."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from worldmodels.episode import digest
from worldmodels.models import colour_moments
from worldmodels.models.broadcast_decoder import BroadcastDecoder
from worldmodels.models.dinov2 import Architecture, Dinov2
from worldmodels.models.layers import deviations
from worldmodels.models.precision import mixed_precision
from worldmodels.models.slow_features import principal_axes, slow_axes
from worldmodels.models.vae import EXACT_LOG_VAR
from worldmodels.models.vision import AT_ONCE, SquaredError, Vision

LEAST_PATCHES = 7  # along a frame's longer side; a smaller frame is enlarged
GRID = 3  # cells on a side, over which patch features are pooled
COMPONENTS = 512  # of the pooled features, from which the slow ones are chosen
FRAMES_PER_COMPONENT = 8
LEAST_DEVIATION = 1e-4  # of a moment that is taken to vary
CONTRAST = 0.25  # what the decoder paints as 1, where white less black is 1


class Colours(Vision):
    """Its features are the moments of a few colours. Only the decoder trains."""

    centre: Tensor  # [F]
    projection: Tensor  # [F, Z]
    z_std: Tensor  # [Z]
    to_moments: Tensor  # [Z, moments], by least squares
    typical: Tensor  # [height, width, channels]

    def __init__(self, state_shape: Sequence[int], latent_dim: int, channels: int) -> None:
        super().__init__(state_shape, latent_dim)
        if not self.pixels:
            raise ValueError("it needs images")
        if latent_dim > (size := self._feature_count()):
            raise ValueError(f"it has {size} features, so z cannot have {latent_dim} numbers")
        self.moments = colour_moments.ColourMoments(self.state_shape[2])
        self.register_buffer("centre", torch.zeros(size))
        self.register_buffer("projection", torch.zeros(size, latent_dim))
        self.register_buffer("z_std", torch.ones(latent_dim))
        self.register_buffer("typical", torch.zeros(self.state_shape))
        self.register_buffer("to_moments", torch.zeros(latent_dim, colour_moments.SIZE))
        anchors = colour_moments.COLOURS
        self.decoder = BroadcastDecoder(self.state_shape, latent_dim, anchors, 4 * channels)
        self._known: dict[int, Tensor] = {}  # z, by the frame's digest

    def _feature_count(self) -> int:
        return colour_moments.SIZE

    def features(self, x: Tensor) -> Tensor:
        """`[B, F]` of normalised frames."""
        return self.moments(x + 0.5)

    def _basis(self, features: Tensor) -> Tensor:
        """From centred features `[N, F]` to those among which the slow ones are sought."""
        return _balanced(features, torch.diag(1 / deviations(features, LEAST_DEVIATION)))

    @torch.no_grad()
    def fit(self, frames: Tensor, actions: Tensor, stretches: Tensor) -> None:
        """Fix the encoder, from a sample as `slow_axes` takes it."""
        self.moments.fit(frames)
        self.typical.copy_(frames[:: math.ceil(len(frames) / 256)].median(0).values)
        self._known.clear()
        keys = _keys(frames)
        batches = [
            (names, self.features(self.normalise(batch)))
            for names, batch in self._new_batches(frames, keys)
        ]
        by_key = {key: row for names, own in batches for key, row in zip(names, own, strict=True)}
        features = torch.stack([by_key[key] for key in keys])
        self.centre.copy_(features.mean(0))
        features -= self.centre
        basis = self._basis(features)
        self.projection.copy_(
            basis @ slow_axes(features @ basis, actions, stretches, self.latent_dim)
        )
        z = features @ self.projection
        self.z_std.copy_(deviations(z, LEAST_DEVIATION))
        self.to_moments.copy_(torch.linalg.pinv(z) @ features[:, : colour_moments.SIZE])
        for names, own in batches:
            self._known.update(zip(names, (own - self.centre) @ self.projection, strict=True))

    def posterior(self, x: Tensor) -> tuple[Tensor, Tensor]:
        z = (self.features(x) - self.centre) @ self.projection
        return z, torch.full_like(z, EXACT_LOG_VAR)

    @torch.no_grad()
    def encode_once(self, states: Tensor, previous: Tensor | None = None) -> Tensor:
        keys = _keys(states)
        for names, batch in self._new_batches(states, keys):
            z = self.encode(batch.to(self.scale.device))[0]
            self._known.update(zip(names, z.cpu(), strict=True))
        return torch.stack([self._known[key] for key in keys]).to(self.scale.device)

    def _new_batches(self, frames: Tensor, keys: list[int]) -> Iterator[tuple[list[int], Tensor]]:
        """Each frame that has no z yet, once, with its key."""
        rows = {key: row for row, key in enumerate(keys) if key not in self._known}
        new = list(rows)
        for first in range(0, len(new), AT_ONCE):
            names = new[first : first + AT_ONCE]
            yield names, frames[[rows[name] for name in names]]

    def decode_normalised(self, z: Tensor) -> Tensor:
        moments = self.centre[: colour_moments.SIZE] + z @ self.to_moments
        painted = self.decoder(z / self.z_std, colour_moments.centroids_in(moments))
        return self.normalise(self.typical[None]) + CONTRAST * painted

    def losses(
        self, states: Tensor, noise: Tensor, highlight_weight: float = 0
    ) -> tuple[Tensor, Tensor]:
        z = self.encode_once(states)
        with mixed_precision(z.device):
            decoded = self.decode_normalised(z)
        error = SquaredError.apply(decoded, self.normalise(states))
        return error, torch.zeros_like(error)


class Pretrained(Colours):
    """It adds DINOv2's patch features, pooled over a coarse grid. They say what is where, and the
    colours place it more finely than a patch can."""

    def __init__(
        self,
        state_shape: Sequence[int],
        latent_dim: int,
        channels: int,
        architecture: Mapping[str, Any],
    ) -> None:
        self._architecture = Architecture(**architecture)
        super().__init__(state_shape, latent_dim, channels)
        sides = self.state_shape[:2]
        patch = min(self._architecture.patch_size, max(sides) / LEAST_PATCHES)
        rows, columns = (math.ceil(round(side / patch, 6)) for side in sides)
        self.backbone = Dinov2(self._architecture, (rows, columns)).requires_grad_(False)

    def _feature_count(self) -> int:
        return colour_moments.SIZE + GRID**2 * self._architecture.width

    def features(self, x: Tensor) -> Tensor:
        backbone = self.backbone
        size = [count * backbone.patch_size for count in backbone.grid]
        frames = interpolate(x + 0.5, size, mode="bilinear").expand(-1, 3, -1, -1)
        # bfloat16 is three times as fast, but ONNX runtimes lack it.
        with nullcontext() if torch.compiler.is_exporting() else mixed_precision(x.device):
            patches = backbone(frames)
        down, across = (_tents(count, x.device) for count in backbone.grid)
        pooling = (down[:, None, :, None] * across[None, :, None, :]).reshape(GRID**2, -1)
        return torch.cat([super().features(x), (pooling @ patches.float()).flatten(1)], 1)

    def _basis(self, features: Tensor) -> Tensor:
        moments, patches = features.tensor_split([colour_moments.SIZE], 1)
        count = max(min(COMPONENTS, len(features) // FRAMES_PER_COMPONENT), self.latent_dim)
        axes = _balanced(patches, principal_axes(patches, count))
        return torch.block_diag(super()._basis(moments), axes)


def _balanced(features: Tensor, axes: Tensor) -> Tensor:
    """Scaled to a variance of 1 in all, so that each family of features counts alike."""
    spread = (features @ axes).square().sum(1).mean().sqrt()
    return axes / spread if spread > LEAST_DEVIATION else torch.zeros_like(axes)


def _tents(patches: int, device: torch.device) -> Tensor:
    """The share `[GRID, patches]` of each patch in each cell. Shares fall off linearly, so the
    cells keep a feature's centroid, and change smoothly as it moves."""
    places = (torch.arange(patches, device=device) + 0.5) * (GRID - 1) / patches
    return (1 - (places - torch.arange(GRID, device=device)[:, None]).abs()).clamp(min=0)


def _keys(frames: Tensor) -> list[int]:
    return [digest([frame]) for frame in frames.cpu().numpy()]
