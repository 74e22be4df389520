"""The general method's M: an MDN-RNN that predicts how z changes, in units that it fits itself."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from worldmodels.models.layers import Standardise, Units, dense, linear
from worldmodels.models.memory import Expectation, Memory, Mixture, Outcome
from worldmodels.models.two_hot import SYMLOG_REACH, TwoHot
from worldmodels.task import ActionSpace

INPUT_LAYERS = (128, 128)
HEAD_WIDTH = 64
LOG_STD_RANGE = (-5.0, 1.0)  # in deviations of the change
END_PRIOR = -4.0


class ChangeLstm(Memory):
    """Dense layers on [z, action], an LSTM, and a dense layer on both. Its state is h beside c.

    Reward and termination are read from that layer and from the next z. So a dream's reward agrees
    with the z that was drawn: the walker that falls is the one that is punished.
    """

    change_std: Tensor
    extra_inputs = 0  # for each latent

    def __init__(
        self,
        latent_dim: int,
        action_space: ActionSpace,
        hidden_units: int,
        n_gaussians: int,
        input_layers: Sequence[int] = (),
    ) -> None:
        super().__init__(latent_dim, action_space)
        if n_gaussians < 1:
            raise ValueError("rnn_training.n_gaussians must be at least 1")
        input_layers = input_layers or INPUT_LAYERS  # it cannot do without any
        width = input_layers[-1]
        self.hidden_units = hidden_units
        self.n_gaussians = n_gaussians
        self.register_buffer("change_std", torch.ones(latent_dim))
        self.standardise = Standardise(latent_dim)
        self.dense = dense(self.n_inputs + self.extra_inputs * latent_dim, input_layers)
        self.lstm = nn.LSTM(width, hidden_units, batch_first=True)
        self.lstm.get_parameter("bias_ih_l0").data[hidden_units : 2 * hidden_units] += 1
        self.joint = dense(width + hidden_units, [width])
        # One Gaussian needs no weights.
        parts = 2 if n_gaussians == 1 else 3
        self.latent_head = linear(width, parts * n_gaussians * latent_dim, gain=0.01)
        self.bins = TwoHot.symlog()
        self.outcome_head = dense(width + latent_dim, [HEAD_WIDTH])
        self.outcome_head.append(linear(HEAD_WIDTH, len(self.bins) + 1, gain=0.01))
        self.outcome_head[-1].get_parameter("bias").data[-1] = END_PRIOR

    def initial(self, batch: int) -> Tensor:
        return self.change_std.new_zeros(batch, 2 * self.hidden_units)

    def features(self, state: Tensor) -> Tensor:
        return state[:, : self.hidden_units]

    def step(self, state: Tensor, z: Tensor, action: Tensor) -> tuple[Tensor, Expectation]:
        x = self._embed(state, z, action)
        h, c = self._cell(x, state)
        return self._state(h, c, z), self._predict(z, x, h)

    def advance(self, state: Tensor, z: Tensor, action: Tensor) -> Tensor:
        x = self._embed(state, z, action)
        h, c = self._cell(x, state)
        return self._state(h, c, z)

    def unroll(self, state: Tensor, z: Tensor, actions: Tensor) -> tuple[Tensor, Expectation]:
        x = self._embed(state, z, actions)
        each, (h, c) = self.lstm(x, tuple(half[None].contiguous() for half in self._cells(state)))
        return self._state(h[0], c[0], z[:, -1]), self._predict(z, x, each)

    def watch(self, state: Tensor, z: Tensor, actions: Tensor) -> tuple[Tensor, Expectation]:
        x = self._embed(state, z, actions)
        states = [state]
        for step, latent in zip(x.unbind(1), z.unbind(1), strict=True):
            h, c = self._cell(step, states[-1])
            states.append(self._state(h, c, latent))
        each = torch.stack(states, 1)
        return each, self._predict(z, x, each[:, 1:, : self.hidden_units])

    @torch.no_grad()
    def fit_units(self, units: Units, *, trained: bool) -> None:
        """Rewards are measured from their first median. Their unit is their first mean distance
        from it, and grows only if the bins would overflow."""
        self.standardise.fit(units)
        self.change_std.copy_(units.change_std)
        if not trained:
            self.reward_mean.copy_(units.rewards.median())
        sizes = (units.rewards - self.reward_mean).abs()
        unit = float(self.reward_std if trained else sizes.mean())
        self.reward_std.fill_(max(unit, float(sizes.max()) / SYMLOG_REACH, 1e-8))

    def _cell(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The LSTM's next h and c. `torch.lstm_cell` is the same, but `vmap` refuses it."""
        lstm: Any = self.lstm
        h, c = self._cells(state)
        from_h = nn.functional.linear(h, lstm.weight_hh_l0, lstm.bias_hh_l0)
        gates = from_h + nn.functional.linear(x, lstm.weight_ih_l0, lstm.bias_ih_l0)
        write, keep, new, show = gates.chunk(4, -1)
        c = keep.sigmoid() * c + write.sigmoid() * new.tanh()
        return show.sigmoid() * c.tanh(), c

    def _cells(self, state: Tensor) -> tuple[Tensor, ...]:
        return state.chunk(2, -1)

    def _state(self, h: Tensor, c: Tensor, z: Tensor) -> Tensor:
        return torch.cat([h, c], -1)

    def _embed(self, state: Tensor, z: Tensor, actions: Tensor) -> Tensor:
        """Of one step `[B, ...]`, or of several `[B, T, ...]`."""
        return self.dense(self.inputs(self.standardise(z), actions))

    def _predict(self, z: Tensor, x: Tensor, h: Tensor) -> Expectation:
        hidden = self.joint(torch.cat([x, h], -1))
        head = self.latent_head(hidden).float().unflatten(-1, (-1, self.n_gaussians, z.shape[-1]))
        change, spread, *logits = head.unbind(-3)
        low, high = LOG_STD_RANGE
        # The shift makes a new model's deviation that of the changes.
        share = (spread + math.log(-low / high)).sigmoid()
        mixture = Mixture(
            logits[0] if logits else torch.zeros_like(change),
            torch.addcmul(z.unsqueeze(-2), change, self.change_std),
            torch.add(self.change_std.log() + low, share, alpha=high - low),
        )
        return _Pending(mixture, hidden, self)


class _Pending(NamedTuple):
    """An expectation whose outcome waits for the next z."""

    z: Mixture
    hidden: Tensor
    model: ChangeLstm

    @classmethod
    def along(cls, steps: Sequence["_Pending"]) -> "_Pending":
        mixtures, hidden, (model, *_) = zip(*steps, strict=True)
        return cls(Mixture.along(mixtures), torch.stack(hidden, 1), model)

    def outcome(self, next_z: Tensor) -> Outcome:
        logits, end_logit = self._heads(next_z)
        model = self.model
        return Outcome(model.reward_mean + model.bins.mean(logits) * model.reward_std, end_logit)

    def reward_loss(self, next_z: Tensor, rewards: Tensor, unit: Tensor) -> tuple[Tensor, Tensor]:
        logits, end_logit = self._heads(next_z)
        return self.model.bins.loss(logits, (rewards - self.model.reward_mean) / unit), end_logit

    def _heads(self, next_z: Tensor) -> tuple[Tensor, Tensor]:
        seen = torch.cat([self.hidden, self.model.standardise(next_z)], -1)
        outputs = self.model.outcome_head(seen).float()
        logits, end_logit = outputs.split([len(self.model.bins), 1], -1)
        return logits, end_logit.squeeze(-1)
