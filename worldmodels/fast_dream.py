"""The dream that evolution runs on a CPU: equal to `Dream`, in far fewer passes over memory.

Everything is held as `[features, dreams]`, so that each gate is one contiguous block. A step is two
matrix products into buffers that are made once. NumPy does the products, since its BLAS is as fast
as torch's on Intel and faster on AMD.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from worldmodels.dreaming import Dream, Starts
from worldmodels.models.mdn_rnn import END_PRIOR, MIN_LOG_STD, Memory, State


def _with_bias(layer: nn.Module) -> Tensor:
    return torch.cat([layer.get_parameter("weight"), layer.get_parameter("bias")[:, None]], 1)


class FastDream(Dream):
    """For `blend` and `recorded` sampling. A step overwrites `z` and `state`. No `restart`."""

    @torch.no_grad()
    def __init__(self, memory: Memory, temperature: float) -> None:
        super().__init__(memory, temperature if memory.n_gaussians else 0.0)
        from_input, from_h, *biases = memory.lstm.parameters()
        gates = torch.cat([from_input, from_h, (biases[0] + biases[1])[:, None]], 1)
        # tanh(x) = 2 sigmoid(2x) - 1, so one sigmoid serves all gates. The cell is held doubled.
        gates.unflatten(0, (4, -1))[2] *= 2
        self._gates = gates.numpy()
        self._layers = [_with_bias(layer) for layer in list(memory.dense)[::2]]
        latent, self._blends = _with_bias(memory.latent_head), memory.n_gaussians > 1
        if memory.n_gaussians:
            logits, change, log_std = latent.chunk(3)
            parts = [change, *[log_std] * bool(self.temperature), *[logits] * self._blends]
            latent = torch.cat(parts)
        self._heads = torch.cat([latent, _with_bias(memory.outcome_head[0])]).numpy()
        outcome = _with_bias(memory.outcome_head[2])
        outcome[0] *= memory.reward_std
        outcome[:, -1] += torch.tensor([float(memory.reward_mean), END_PRIOR])
        self._outcome, self._latent_rows = outcome, len(latent)

    def reset(self, starts: Starts, rng: np.random.Generator, copies: int = 1) -> Tensor:
        self._shape, hidden = (copies, len(starts.z)), self.memory.hidden_units
        self._x, self._opened, self._predicted = (
            torch.ones(rows, math.prod(self._shape))
            for rows in (*self._gates.shape[::-1], len(self._heads))
        )
        self._cell = 2 * starts.c.T.repeat(1, copies)
        self.z = self._as_batch(self._x[: self.memory.latent_dim]).copy_(starts.z)
        h = self._as_batch(self._x[-hidden - 1 : -1]).copy_(starts.h)
        self.state = State(h, h[..., :0])  # nothing outside reads the cell
        self._surprises, self._rng = list(starts.surprises.unbind(1)), rng
        return self.z

    def _as_batch(self, rows: Tensor) -> Tensor:
        return rows.view(-1, *self._shape).permute(1, 2, 0)

    @torch.inference_mode()
    def step(self, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        memory, x = self.memory, self._x
        size, hidden = memory.latent_dim, memory.hidden_units
        inputs = size + memory.codec.n_features
        self._as_batch(x[size:inputs]).copy_(memory.codec.features(actions))
        if self._layers:
            found = x[:inputs]
            for layer in self._layers:
                found = torch.addmm(layer[:, -1:], layer[:, :-1], found).relu_()
            x[inputs : -hidden - 1] = found

        np.matmul(self._gates, x.numpy(), out=self._opened.numpy())
        write, keep, new, show = self._opened.sigmoid_().chunk(4)
        self._cell.mul_(keep).addcmul_(write, new.sub_(0.5), value=4)
        torch.sigmoid(self._cell, out=x[-hidden - 1 : -1]).sub_(0.5).mul_(show.mul_(2))

        np.matmul(self._heads, x[-hidden - 1 :].numpy(), out=self._predicted.numpy())
        latent, outcome = self._predicted[: self._latent_rows], self._predicted[self._latent_rows :]
        reward, end = torch.addmm(self._outcome[:, -1:], self._outcome[:, :-1], outcome.relu_())
        self._move(latent.view(-1, max(memory.n_gaussians, 1), size, *self._shape))
        return self.z, reward.view(self._shape), end.sigmoid_().view(self._shape)

    def _move(self, mixture: Tensor) -> None:
        """From the changes, then any log deviations, then any logits: `[parts, K, Z, P, B]`."""
        change = mixture[0]
        if self.temperature:
            normal = self.noise(self.z.shape[1:]).T[:, None] * math.sqrt(self.temperature)
            change.addcmul_(mixture[1].clamp_(min=MIN_LOG_STD).exp_(), normal.contiguous())
        moved = change.mul_(mixture[-1].softmax(0)).sum(0) if self._blends else change[0]
        self.z.permute(2, 0, 1).mul_(self.memory.skip[:, None, None]).add_(moved)
