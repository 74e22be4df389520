"""V: from one state to a latent vector z, and back."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from worldmodels.models.layers import deviations

# A vector has few numbers, so unweighted its error would lose to the KL and z would be noise.
VECTOR_ERROR_WEIGHT = 100
# Past this many deviations from zero, float32 rounds a number by a hundredth of one.
FLOAT32_REACH = 1e5
AT_ONCE = 64


class Vision(nn.Module):
    """A variational autoencoder. A kind sets `encoder` and `decoder`.

    States are uint8 frames `[B, height, width, channels]` or vectors `[B, length]`. The networks
    work on their normalised form: channels first from -0.5 to 0.5, or standardised.
    """

    encoder: nn.Module  # from normalised states to the mean and log variance of z, [B, 2 Z]
    decoder: nn.Module  # from z to normalised states
    offset: Tensor
    scale: Tensor
    _frozen: tuple[str, ...] = ()  # the names of modules

    def __init__(self, state_shape: Sequence[int], latent_dim: int) -> None:
        super().__init__()
        self.state_shape = tuple(state_shape)
        self.latent_dim = latent_dim
        self.pixels = len(state_shape) == 3
        size = () if self.pixels else self.state_shape
        self.register_buffer("offset", torch.full(size, 127.5 if self.pixels else 0.0))
        self.register_buffer("scale", torch.full(size, 255.0 if self.pixels else 1.0))

    def note_frozen_parts(self) -> None:
        """Once it is built: the modules that were left in eval mode, or have no weight to train."""

        def is_frozen(module: nn.Module) -> bool:
            trains = [weight.requires_grad for weight in module.parameters()]
            return not module.training or (bool(trains) and not any(trains))

        self._frozen = tuple(name for name, x in self.named_modules() if name and is_frozen(x))

    def train(self, mode: bool = True) -> Self:
        """Frozen parts stay in eval mode. Their batch norms would otherwise follow the data, and
        their dropout would give the rest other features in training than in use."""
        super().train(mode)
        for name in self._frozen:
            self.get_submodule(name).eval()
        return self

    def standardise(self, vectors: Tensor) -> None:
        """Measure each number of a vector from its mean, in its deviations."""
        mean = vectors.mean(0, dtype=torch.float64)
        self.scale.copy_(deviations(vectors))
        is_far = bool((mean.abs() > FLOAT32_REACH * self.scale).any())
        self.offset = mean.to(vectors.dtype if is_far else torch.float32)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """The offset keeps the precision that it was stored in."""
        self.offset = self.offset.to(state_dict.get(f"{prefix}offset", self.offset).dtype)
        super()._load_from_state_dict(state_dict, prefix, *others)

    def initialise_from_data(self, frames: Tensor) -> None:
        """Before any training, an image's V is shown a sample of frames."""

    def normalise(self, states: Tensor) -> Tensor:
        # The offset comes off first, since 1e9 ± 1 is all one value in float32.
        x = states.to(self.offset.dtype, copy=True).sub_(self.offset).float().div_(self.scale)
        return x.permute(0, 3, 1, 2) if self.pixels else x

    def denormalise(self, x: Tensor) -> Tensor:
        return (x.permute(0, 2, 3, 1) if self.pixels else x) * self.scale + self.offset

    def posterior(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_var = self.encoder(x).chunk(2, -1)
        return mean, log_var

    def decode_normalised(self, z: Tensor) -> Tensor:
        return self.decoder(z)

    def encode(self, states: Tensor, previous: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Mean and log variance of z, `[B, Z]` each. A kind may look at the `previous` states too,
        which for an episode's first, or if none are given, are the states themselves."""
        return self.posterior(self.normalise(states))

    def encode_sequence(self, states: Tensor, previous: Tensor | None = None) -> Tensor:
        """The mean z of any number of states, `[T, ...]` to `[T, Z]`. They are one episode's, from
        its start, unless the `previous` state of each is given."""
        previous = previous_in(states) if previous is None else previous
        parts = zip(states.split(AT_ONCE), previous.split(AT_ONCE), strict=True)
        return torch.cat([self.encode(*pair)[0] for pair in parts])

    def encode_once(self, states: Tensor, previous: Tensor | None = None) -> Tensor:
        """`encode_sequence`, for states that will come again. A slow kind keeps their z."""
        return self.encode_sequence(states, previous)

    def learned_entries(self) -> Tensor:
        """Which numbers of z are learned together with M and the critic, `[Z]`."""
        return torch.zeros(self.latent_dim, dtype=torch.bool)

    def encode_shifted(self, states: Tensor, previous: Tensor, shift: tuple[int, int]) -> Tensor:
        """z for that training. Only the learned entries have a gradient, and see the images moved
        by `shift` pixels."""
        return self.encode_prepared(*self.prepare(states, previous, shift))

    def prepare(self, states: Tensor, previous: Tensor, shift: tuple[int, int]) -> list[Tensor]:
        """The part of `encode_shifted` in which no weight learns: one tensor for each view."""
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return [self.encode(states, previous)[0]]

    def encode_prepared(self, *prepared: Tensor) -> Tensor:
        return prepared[0]

    def decoder_error(self, z: Tensor, states: Tensor) -> Tensor:
        """What trains the decoder of the learned entries, `[B]`."""
        return z.new_zeros(len(z))

    def decode(self, z: Tensor) -> Tensor:
        """States like those that `encode` takes."""
        states = self.denormalise(self.decode_normalised(z))
        return states.round().clamp(0, 255).byte() if self.pixels else states

    def losses(
        self, states: Tensor, noise: Tensor, highlight_weight: float = 0
    ) -> tuple[Tensor, Tensor]:
        """Summed squared error and KL of each state, `[B]` each, for standard `noise` `[B, Z]`.

        The error in the brighter half of the scale is added again, times `highlight_weight`.
        """
        x = self.normalise(states)
        mean, log_var = self.posterior(x)
        decoded = self.decode_normalised(mean + (log_var / 2).exp() * noise)
        error = self.error(decoded, x, mean)
        if highlight_weight:
            error = error + highlight_weight * SquaredError.apply(decoded.relu(), x.relu())
        return error, kl_divergence(mean, log_var)

    def error(self, decoded: Tensor, x: Tensor, mean: Tensor) -> Tensor:
        error = SquaredError.apply(decoded, x)
        return error if self.pixels else error * VECTOR_ERROR_WEIGHT


def previous_in(episode: Tensor) -> Tensor:
    """The state before each of an episode's `[T, ...]`."""
    return torch.cat([episode[:1], episode[:-1]])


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
