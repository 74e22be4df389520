"""A decoder that paints every part of a frame with the same small network."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import pixel_shuffle

from worldmodels.models.layers import dense

CELL = 4  # pixels on a side
PLACE_GAIN = 3.0  # so that a cell's place counts as much as z does
NEAR = 0.2  # how far an anchor is felt, where the frame runs from -1 to 1
GAIN = 4.0  # of what is felt of the anchors, which is 0 in most cells


class BroadcastDecoder(nn.Module):
    """Each cell gets z and its own place (Watters and others, 2019), and where it lies from each
    of some anchors. So a thing that was learned in one place can be painted in another."""

    def __init__(
        self, state_shape: Sequence[int], latent_dim: int, anchors: int, width: int
    ) -> None:
        super().__init__()
        self.size = tuple(state_shape[:2])
        self.from_z = dense(latent_dim, [4 * width], width)
        self.from_place = dense(2, [width], width)
        self.from_anchors = nn.Linear(3 * anchors, width)
        self.paint = dense(width, [width, width], CELL**2 * state_shape[2], activation="relu")

    def forward(self, z: Tensor, anchors: Tensor) -> Tensor:
        """From `[B, Z]` and places `[B, anchors, 2]` to `[B, channels, height, width]`."""
        rows, columns = (_centres(side, z.device) for side in self.size)
        down = (rows[:, None, None] - anchors[:, None, None, :, 0]) / NEAR
        across = (columns[:, None] - anchors[:, None, None, :, 1]) / NEAR
        near = GAIN * _bell(down) * _bell(across)  # [B, rows, columns, anchors]
        cells = self.from_anchors(torch.cat([near, near * down, near * across], -1))
        places = torch.stack(torch.meshgrid(rows, columns, indexing="ij"), -1)
        cells = cells + self.from_z(z)[:, None, None] + self.from_place(PLACE_GAIN * places)
        frames = pixel_shuffle(self.paint(cells.relu()).permute(0, 3, 1, 2), CELL)
        return frames[:, :, : self.size[0], : self.size[1]]


def _centres(side: int, device: torch.device) -> Tensor:
    return (torch.arange(math.ceil(side / CELL), device=device) + 0.5) * (2 * CELL / side) - 1


def _bell(offsets: Tensor) -> Tensor:
    # Smaller numbers than these would be slow to multiply.
    return (-offsets.square() / 2).clamp(min=-10).exp()
