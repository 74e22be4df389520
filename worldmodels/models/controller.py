"""C: a linear map from [z, h] to outputs."""

import torch
from torch import Tensor


def controller_outputs(weights: Tensor, z: Tensor, h: Tensor) -> Tensor:
    """Outputs `[P, B, outputs]` of controllers `[P, Z + H + 1, outputs]`, whose last row is the
    bias, each on its own batch of `z` `[P, B, Z]` and `h` `[P, B, H]`."""
    latent_dim = z.shape[-1]
    from_z = torch.baddbmm(weights[:, -1:], z, weights[:, :latent_dim])
    return torch.baddbmm(from_z, h, weights[:, latent_dim:-1])
