"""Where each of a few colours is in a frame, and in what shape."""

import warnings

import torch
from torch import Tensor, nn

COLOURS = 8
TOLERANCE = 0.08  # a pixel counts towards a colour by a Gaussian of this deviation; white is 1
# The powers of the row and the column. The third order tells a shape from its half turn.
POWERS = ((2, 0), (1, 1), (0, 2), (3, 0), (2, 1), (1, 2), (0, 3))
SIZE = COLOURS * (3 + len(POWERS))
LEAST_AREA = 1e-3  # pixels, so that a colour that is absent has moments too
LEAST_SPREAD = 1e-3  # a variance, where the frame runs from -1 to 1
FITTED_FRAMES = 256
FITTED_PIXELS = 4000


class ColourMoments(nn.Module):
    """Each colour's area, centroid and central moments. They follow a small object to a fraction
    of a pixel, and change smoothly as it moves and turns."""

    palette: Tensor  # [colours, channels], from 0 to 1

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("palette", torch.zeros(COLOURS, channels))

    def fit(self, frames: Tensor) -> None:
        """k-means on the pixels of uint8 `[N, height, width, channels]`, each drawn by how far it
        is from what is usually there. So the colours are those of things that move."""
        from scipy.cluster.vq import kmeans2  # only training waits for it

        pixels = frames[torch.randperm(len(frames))[:FITTED_FRAMES]] / 255
        unusual = (pixels - pixels.median(0).values).square().sum(-1).flatten()
        shares = (unusual.double() + 1e-12).cumsum(0)
        drawn = torch.searchsorted(shares, shares[-1] * torch.rand(FITTED_PIXELS).double())
        points = pixels.flatten(0, 2)[drawn]
        # A drawing may have fewer colours than the palette, which k-means cannot start from.
        points += (torch.rand_like(points) - 0.5) / 255
        with warnings.catch_warnings(action="ignore"):  # a colour that loses its pixels stays put
            centres, _ = kmeans2(points.numpy(), COLOURS, minit="++", seed=0)
        self.palette.copy_(torch.from_numpy(centres))

    def forward(self, frames: Tensor) -> Tensor:
        """From `[B, channels, height, width]`, from 0 to 1, to `[B, SIZE]`."""
        height, width = frames.shape[2:]
        pixels = frames.flatten(2)
        distances = pixels.square().sum(1, keepdim=True) - 2 * self.palette @ pixels
        distances = distances + self.palette.square().sum(1, keepdim=True)
        # Smaller numbers than these would be slow to multiply.
        weights = (distances / (-2 * TOLERANCE**2)).clamp(min=-30).exp()
        weights = weights.unflatten(2, (height, width))
        area = weights.sum((2, 3)) + LEAST_AREA
        row, down = _centred_powers(weights.sum(3) / area[..., None])
        column, across = _centred_powers(weights.sum(2) / area[..., None])
        moments = down.transpose(2, 3) @ weights @ across / area[..., None, None]
        radius = (moments[..., 2, 0] + moments[..., 0, 2] + LEAST_SPREAD).sqrt()
        # As lengths, so that a colour's few stray pixels do not swamp the rest.
        shape = [moments[..., i, j] / radius ** (i + j - 1) for i, j in POWERS]
        return torch.stack([(area / (height * width)).sqrt(), row, column, *shape], 2).flatten(1)


def centroids_in(moments: Tensor) -> Tensor:
    """Each colour's row and column, `[B, colours, 2]` of `[B, SIZE]`."""
    return moments.unflatten(1, (COLOURS, -1))[..., 1:3]


def _centred_powers(shares: Tensor) -> tuple[Tensor, Tensor]:
    """For `[..., L]` along one side: the centroid, and powers 0 to 3 of each place's distance from
    it, `[..., L, 4]`."""
    places = torch.linspace(-1, 1, shares.shape[-1], device=shares.device)
    centroid = (shares * places).sum(-1)
    offsets = places - centroid[..., None]
    return centroid, torch.stack([torch.ones_like(offsets), offsets, offsets**2, offsets**3], -1)
