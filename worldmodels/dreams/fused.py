"""An ensemble's mean forecast under given continuous actions, ten times as fast as its `step`.

A few rows of a small model cost calls, not arithmetic. So its linear maps are joined beforehand,
and a step is some twenty NumPy calls. Arrays have the batch last. line.py has the shapes.
"""

import time

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from worldmodels.dreams.dream import Starts
from worldmodels.models.ensemble import CEILING, Ensemble


class FusedEnsemble:
    @torch.no_grad()
    def __init__(self, model: Ensemble) -> None:
        self._model = model
        line, network = model.line, model.dynamics
        inputs = len(model.whitening)
        self._is_predicted = torch.ones(model.latent_dim)
        self._is_predicted[list(model.disturbances)] = 0
        gain = model.gain * self._is_predicted
        # Hidden layers are halved, as `_silu` takes them.
        first = model.whitening @ network.first
        biases = network.first_bias + model.order_bias - model.window_centre[None] @ first
        self._from_window = []  # for each order: to the first layers, and to the next z
        for number, weights in enumerate(
            line.weights.mean(0).split([x.shape[1] for x in line.lines])
        ):
            slope = pad(weights[:-1], (0, 0, 0, inputs + 1 - len(weights)))
            slope = (slope + torch.eye(inputs, model.latent_dim)) * self._is_predicted
            intercept = weights[-1] * self._is_predicted + network.last_bias.mean((0, 1)) * gain
            matrix = torch.cat([first.mT.flatten(0, 1) / 2, slope.T])
            bias = torch.cat([biases[:, number].flatten() / 2, intercept])
            self._from_window.append((matrix.numpy(), bias[:, None].numpy()))
        self._from_own = torch.block_diag(*network.first_further.mT / 2).numpy()
        layers = zip(network.weights, network.biases, strict=True)
        self._middle = [((w.mT / 2).contiguous().numpy(), (b.mT / 2).numpy()) for w, b in layers]
        correction = (network.last * gain / model.members).flatten(0, 1).T
        renewal = torch.block_diag(*(model.renewal * model._rates).mT)
        self._from_top = torch.cat([correction, renewal]).numpy()
        self._kept = (1 - model._rates).repeat(model.members)[:, None].numpy()

    def run(
        self,
        now: Starts,
        actions: Tensor,
        offset: Tensor,
        known: Tensor | None,
        stop: float,
        every: int = 1,
    ) -> tuple[Tensor, Tensor]:
        """z `[B, T, Z]` with the `offset` added at each step, and the one-step deviations of one in
        `every` rows. All rows have seen equally many steps. It ends when the clock is at `stop`."""
        model = self._model
        line = model.line
        size, context, members = model.latent_dim, model.context, model.members
        batch, steps, _ = actions.shape
        seen = int(now.state[0, 0])
        # Row `steps` is the present, and lower rows come later. Each holds what is given so far.
        given = now.z[:, None].expand(-1, steps, -1) if known is None else known[:, :steps]
        z = torch.cat([now.z[:, None], given], 1)
        ahead = line.columns(z, pad(actions, (0, 0, 0, 1)))
        ahead[:, 1:, :size].lerp_((offset / line.z_scale)[:, None], self._is_predicted)
        past = now.state[:, 1:].split([len(model.whitening), len(self._kept)], 1)
        window = past[0].view(batch, context, -1) if seen else ahead[:, :1].expand(-1, context, -1)
        rows = torch.cat([ahead.flip(1), window], 1).permute(1, 2, 0).contiguous().numpy()
        own = past[1].T.numpy()
        numbers = [line.number_for(seen + t + 1) for t in range(steps)]
        tops = []
        for t, number in enumerate(numbers):
            matrix, bias = self._from_window[number]
            sums = matrix @ rows[steps - t : steps - t + context].reshape(-1, batch) + bias
            hidden = _silu(sums[:-size] + self._from_own @ own).reshape(members, -1, batch)
            for weight, bias in self._middle:
                hidden = _silu(weight @ hidden + bias)
            tops.append(np.minimum(hidden, CEILING))  # a SiLU is never far below 0
            outputs = self._from_top @ tops[-1].reshape(-1, batch)
            rows[steps - t - 1, :size] += sums[-size:] + outputs[:size]
            own = self._kept * own + outputs[size:]
            if time.perf_counter() > stop:
                break
        done = len(tops)
        found = torch.from_numpy(rows[steps - done : steps, :size]).flip(0).permute(2, 0, 1)
        top = torch.from_numpy(np.concatenate([x[..., ::every] for x in tops], -1)).mT
        of_line = line.spreads[numbers[:done]].repeat_interleave(batch // every, 0)
        _, spreads = model.mean_and_deviation(top, of_line)
        spreads = spreads.view(done, -1, size).transpose(0, 1)
        return line.columns.centre[:size] + found * line.z_scale, spreads * line.z_scale


def _silu(halves: np.ndarray) -> np.ndarray:
    """Of twice the `halves`."""
    return halves + halves * np.tanh(halves)
