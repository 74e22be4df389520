"""DINOv2's vision transformer (Oquab and others, 2023), from frames to a grid of patch features.

Its tensors have names of our own, so stored weights depend on no other library's version.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, interpolate, scaled_dot_product_attention

# ImageNet's, of red, green and blue from 0 to 1.
COLOUR_MEAN = (0.485, 0.456, 0.406)
COLOUR_STD = (0.229, 0.224, 0.225)


class Architecture(NamedTuple):
    width: int
    mlp_width: int
    heads: int
    layers: int  # those that are run
    patch_size: int
    norm_eps: float


class Block(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width = architecture.width
        self.heads = architecture.heads
        self.norm1 = nn.LayerNorm(width, architecture.norm_eps)
        self.qkv = nn.Linear(width, 3 * width)
        self.attended = nn.Linear(width, width)
        self.norm2 = nn.LayerNorm(width, architecture.norm_eps)
        self.fc1 = nn.Linear(width, architecture.mlp_width)
        self.fc2 = nn.Linear(architecture.mlp_width, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()
        mixed = scaled_dot_product_attention(query, key, value)
        x = x + self.attended(mixed.transpose(1, 2).flatten(2))
        return x + self.fc2(gelu(self.fc1(self.norm2(x))))


class Dinov2(nn.Module):
    """For frames of one size: `grid` patches down and across."""

    def __init__(self, architecture: Architecture, grid: tuple[int, int]) -> None:
        super().__init__()
        width = architecture.width
        self.grid = grid
        self.patch_size = architecture.patch_size
        self.patches = nn.Conv2d(3, width, self.patch_size, self.patch_size)
        self.class_token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.zeros(1, grid[0] * grid[1], width))
        self.blocks = nn.Sequential(*(Block(architecture) for _ in range(architecture.layers)))
        self.norm = nn.LayerNorm(width, architecture.norm_eps)

    def forward(self, frames: Tensor) -> Tensor:
        """From `[B, 3, height, width]`, from 0 to 1, to `[B, patches, features]`."""
        mean, std = (frames.new_tensor(x).view(3, 1, 1) for x in (COLOUR_MEAN, COLOUR_STD))
        x = self.patches((frames - mean) / std).flatten(2).transpose(1, 2) + self.positions
        x = torch.cat([self.class_token.expand(len(x), -1, -1), x], 1)
        return self.norm(self.blocks(x)[:, 1:])

    def load_published(self, arrays: Mapping[str, np.ndarray]) -> None:
        """From the tensors of a `model.safetensors` on the model hub."""

        def published(name: str) -> Tensor:
            return torch.tensor(arrays[name], dtype=torch.float32)

        positions = published("embeddings.position_embeddings")
        side = round((positions.shape[1] - 1) ** 0.5)
        square = positions[:, 1:].transpose(1, 2).unflatten(2, (side, side))
        state = {
            "class_token": published("embeddings.cls_token") + positions[:, :1],
            "positions": interpolate(square, self.grid, mode="bicubic").flatten(2).transpose(1, 2),
        }
        for part in "weight", "bias":
            state[f"patches.{part}"] = published(f"embeddings.patch_embeddings.projection.{part}")
            state[f"norm.{part}"] = published(f"layernorm.{part}")
            for index in range(len(self.blocks)):
                theirs = f"encoder.layer.{index}"
                block = {x: published(f"{theirs}.{x}.{part}") for x in ("norm1", "norm2")}
                block["fc1"] = published(f"{theirs}.mlp.fc1.{part}")
                inputs = (f"{theirs}.attention.attention.{x}" for x in ("query", "key", "value"))
                block["qkv"] = torch.cat([published(f"{x}.{part}") for x in inputs])
                # A layer scale is a gain on each output, so it folds into the layer before it.
                for ours, layer, scale in (
                    ("attended", "attention.output.dense", "layer_scale1"),
                    ("fc2", "mlp.fc2", "layer_scale2"),
                ):
                    gain = published(f"{theirs}.{scale}.lambda1")
                    gain = gain[:, None] if part == "weight" else gain
                    block[ours] = gain * published(f"{theirs}.{layer}.{part}")
                state |= {f"blocks.{index}.{name}.{part}": x for name, x in block.items()}
        self.load_state_dict(state)
