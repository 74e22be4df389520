"""C: from the features [z, h] to outputs, which an `ActionCodec` turns into actions."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, jacrev, vmap

from worldmodels.models.layers import Standardise, dense, linear

SENSITIVITY_SAMPLES = 256


class Controller(nn.Module):
    """A kind defines `forward`, from `[B, n_features]` to `[B, n_outputs]`.

    A search sees only flat vectors of its parameters.
    """

    def with_spread(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs, and for each the logit of how widely it is sampled in training."""
        outputs = self(features)
        return outputs, torch.zeros_like(outputs)

    def flat(self) -> np.ndarray:
        """Its own parameters, `[N]`."""
        return nn.utils.parameters_to_vector(self.parameters()).detach().cpu().numpy()

    def set_flat(self, parameters: np.ndarray) -> None:
        nn.utils.vector_to_parameters(torch.tensor(parameters), self.parameters())

    def population(self, parameters: Tensor, features: Tensor) -> Tensor:
        """Outputs `[P, B, outputs]` of `parameters` `[P, N]` on `features` `[P or 1, B, F]`."""
        return vmap(self._outputs)(parameters, features.expand(len(parameters), -1, -1))

    def directions(self, parameters: np.ndarray, features: np.ndarray, count: int) -> np.ndarray:
        """The changes `[N, n]` of `parameters` that move the outputs most, `count` for each."""
        sample = torch.tensor(features[:: max(len(features) // SENSITIVITY_SAMPLES, 1), None])
        slopes = vmap(jacrev(self._outputs), (None, 0))(torch.tensor(parameters), sample)
        _, sizes, axes = torch.linalg.svd(slopes.flatten(0, -2).double(), full_matrices=False)
        kept = count * slopes.shape[-2]
        return _half_whitened(axes[:kept].T.numpy(), sizes[:kept].numpy() ** 2 / len(sample))

    def _outputs(self, parameters: Tensor, features: Tensor) -> Tensor:
        own = dict(self.named_parameters())
        parts = parameters.split([weight.numel() for weight in own.values()])
        given = {name: part.view_as(own[name]) for name, part in zip(own, parts, strict=True)}
        return functional_call(self, given, features)


class LinearController(Controller):
    """The paper's. The last row of `weights` is the bias."""

    def __init__(self, n_features: int, n_outputs: int) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(n_features + 1, n_outputs))

    def forward(self, features: Tensor) -> Tensor:
        return torch.addmm(self.weights[-1], features, self.weights[:-1])

    def population(self, parameters: Tensor, features: Tensor) -> Tensor:
        weights = parameters.view(-1, *self.weights.shape)
        return torch.einsum("pbf,pfo->pbo", features, weights[:, :-1]) + weights[:, -1:]

    def directions(self, parameters: np.ndarray, features: np.ndarray, count: int) -> np.ndarray:
        """The principal components of the features, and the bias: `[F + 1, count + 1]`. Every
        output has the same ones."""
        centre = features.mean(0, np.float64)
        centred = features - centre
        variances, axes = np.linalg.eigh(centred.T @ centred / len(features))
        scaled = _half_whitened(axes[:, ::-1][:, :count], variances[::-1][:count])
        return np.block([[scaled, np.zeros((len(scaled), 1))], [-centre @ scaled, 1]])


class MlpController(Controller):
    """Hidden layers, which `train-ac` trains, under a linear read-out, which a search sees."""

    def __init__(self, n_features: int, n_outputs: int, hidden_layers: Sequence[int] = ()) -> None:
        super().__init__()
        width = [n_features, *hidden_layers][-1]
        self.hidden = nn.Sequential(
            Standardise(n_features), *dense(n_features, hidden_layers, norm=True)
        )
        self.read_out = LinearController(width, n_outputs)
        self.spread = linear(width, n_outputs, gain=0.01)

    def forward(self, features: Tensor) -> Tensor:
        return self.read_out(self.hidden(features))

    def with_spread(self, features: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.hidden(features)
        return self.read_out(hidden), self.spread(hidden)

    def flat(self) -> np.ndarray:
        return self.read_out.flat()

    def set_flat(self, parameters: np.ndarray) -> None:
        self.read_out.set_flat(parameters)

    def population(self, parameters: Tensor, features: Tensor) -> Tensor:
        return self.read_out.population(parameters, self.hidden(features))

    @torch.no_grad()
    def directions(self, parameters: np.ndarray, features: np.ndarray, count: int) -> np.ndarray:
        hidden = self.hidden(torch.from_numpy(features)).numpy()
        return self.read_out.directions(parameters, hidden, count)


def _half_whitened(axes: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Scaled by variance^-1/4, so that faint axes get a say without their noise taking over."""
    return axes / np.maximum(variances, 1e-4 * variances[0] + 1e-12) ** 0.25
