"""The dream that evolution runs on a CPU: equal to `Dream`, in far fewer passes over memory.

Everything is held as `[features, dreams]`, so that each gate is one contiguous block. A step is two
matrix products into buffers that are made once. NumPy does the products, since its BLAS is as fast
as torch's on Intel and faster on AMD, and the arithmetic, since a call costs it less. torch has the
faster sigmoid and exponential.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from worldmodels.dreams.dream import Dream, Starts
from worldmodels.models.mdn_rnn import END_PRIOR, MIN_LOG_STD, Memory, State

LOG2_E = math.log2(math.e)


def _with_bias(layer: nn.Module) -> np.ndarray:
    weight, bias = layer.get_parameter("weight"), layer.get_parameter("bias")
    return torch.cat([weight, bias[:, None]], 1).numpy()


class FastDream(Dream):
    """For `blend` and `recorded` sampling. A step overwrites `z` and `state`. No `restart`.

    tanh(x) = 2 (sigmoid(2x) - 1/2), so one sigmoid serves all gates. The factors are in the
    weights: the buffers hold h / 2 and c / 2.
    """

    @torch.no_grad()
    def __init__(self, memory: Memory, temperature: float) -> None:
        super().__init__(memory, temperature if memory.n_gaussians else 0.0)
        from_input, from_h, *biases = memory.lstm.parameters()
        gates = torch.cat([from_input, 2 * from_h, (biases[0] + biases[1])[:, None]], 1)
        gates.unflatten(0, (4, -1))[2] *= 2
        self._gates, self._skip = gates.numpy(), memory.skip.detach().numpy()[:, None]
        self._layers = [_with_bias(layer) for layer in list(memory.dense)[::2]]
        latent, self._blends = _with_bias(memory.latent_head), memory.n_gaussians > 1
        if memory.n_gaussians:
            logits, change, log_std = np.split(latent, 3)
            powers = [*[log_std] * bool(self.temperature), *[logits] * self._blends]
            latent = np.concatenate([change, *(LOG2_E * part for part in powers)])
        self._heads = np.concatenate([latent, _with_bias(memory.outcome_head[0])])
        self._heads[:, :-1] *= 2
        outcome = _with_bias(memory.outcome_head[2])
        outcome[0] *= float(memory.reward_std)
        outcome[:, -1] += [float(memory.reward_mean), END_PRIOR]
        self._outcome, self._latent_rows = outcome, len(latent)

    def reset(self, starts: Starts, rng: np.random.Generator, copies: int = 1) -> Tensor:
        self._shape, memory = (copies, len(starts.z)), self.memory
        size, hidden = memory.latent_dim, memory.hidden_units
        # The predictions end with a row of ones, for the outcome's bias.
        self._x, self._opened, self._predicted = (
            np.ones((rows, math.prod(self._shape)), np.float32)
            for rows in (*self._gates.shape[::-1], len(self._heads) + 1)
        )
        self._cell = (starts.c.T.repeat(1, copies) / 2).numpy()
        self.z = self._as_batch(self._x[:size]).copy_(starts.z)
        self._action = self._as_batch(self._x[size : size + memory.codec.n_features])
        self._half_h = self._as_batch(self._x[-hidden - 1 : -1]).copy_(starts.h / 2)
        self._surprises, self._rng = list(starts.surprises.unbind(1)), rng
        return self.z

    @property
    def state(self) -> State:  # type: ignore[override]
        return State(2 * self._half_h, 2 * self._as_batch(self._cell))

    def _as_batch(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(rows.reshape(-1, *self._shape).transpose(1, 2, 0))

    def steering(self, population: Tensor) -> Callable[[], Tensor]:
        size, given = self.memory.latent_dim, population.numpy().transpose(0, 2, 1)
        weights = np.zeros((*given.shape[:2], len(self._x)), np.float32)
        weights[..., :size], weights[..., size - given.shape[2] :] = np.split(given, [size], 2)
        weights[..., size - given.shape[2] : -1] *= 2
        inputs = self._x.reshape(-1, *self._shape).transpose(1, 0, 2)
        found = np.empty((given.shape[1], math.prod(self._shape)), np.float32)
        into, outputs = found.reshape(-1, *self._shape).transpose(1, 0, 2), self._as_batch(found)

        def steer() -> Tensor:
            np.matmul(weights, inputs, out=into)
            return outputs

        return steer

    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        memory, x, cell = self.memory, self._x, self._cell
        size, hidden = memory.latent_dim, memory.hidden_units
        self._action.copy_(memory.codec.features(actions))
        if self._layers:
            inputs = size + memory.codec.n_features
            found = x[:inputs]
            for layer in self._layers:
                found = np.maximum(layer[:, :-1] @ found + layer[:, -1:], 0)
            x[inputs : -hidden - 1] = found

        torch.from_numpy(np.matmul(self._gates, x, out=self._opened)).sigmoid_()
        write, keep, new, show = self._opened.reshape(4, hidden, -1)
        new -= 0.5
        new *= write
        cell *= keep
        cell += new
        torch.from_numpy(np.multiply(cell, 4, out=new)).sigmoid_()
        new -= 0.5
        np.multiply(new, show, out=x[-hidden - 1 : -1])

        np.matmul(self._heads, x[-hidden - 1 :], out=self._predicted[:-1])
        latent, outcome = self._predicted[: self._latent_rows], self._predicted[self._latent_rows :]
        torch.from_numpy(outcome).relu_()
        reward, end = map(torch.from_numpy, (self._outcome @ outcome).reshape(2, *self._shape))
        self._move(latent.reshape(-1, max(memory.n_gaussians, 1), size, x.shape[1]))
        return self.z, reward, end.sigmoid_()

    def _move(self, mixture: np.ndarray) -> None:
        """From the changes, then any log deviations, then any logits, both to base 2:
        `[parts, K, Z, dreams]`."""
        change, z = mixture[0], self._x[: len(self._skip)]
        if self._blends:
            mixture[-1] -= mixture[-1].max(0)
        if self.temperature:
            torch.from_numpy(mixture[1]).clamp_(min=LOG2_E * MIN_LOG_STD)
        torch.from_numpy(mixture[1:]).exp2_()
        if self.temperature:
            normal = self.noise(self.z.shape[1:]).numpy().T * math.sqrt(self.temperature)
            mixture[1] *= np.tile(normal, self._shape[0])
            change += mixture[1]
        z *= self._skip
        if self._blends:
            change *= mixture[-1]
            z += change.sum(0) / mixture[-1].sum(0)
        else:
            z += change[0]
