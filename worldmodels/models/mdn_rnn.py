"""M: an LSTM that predicts the next latent, the reward, and whether the episode ends."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from worldmodels.models.actions import ActionCodec
from worldmodels.task import ActionSpace

HEAD_WIDTH = 64
MIN_LOG_STD = -7.0
# Most steps end nothing, so the termination head starts out saying so.
END_PRIOR = -5.0


class Mixture(NamedTuple):
    """One Gaussian mixture for each latent dimension. Z is last, where sums over K are fast."""

    logits: Tensor  # [..., K, Z]
    mean: Tensor  # [..., K, Z]
    log_std: Tensor  # [..., K, Z]

    def log_prob(self, z: Tensor) -> Tensor:
        """log sum_k pi_k N(z | mean_k, std_k) for each dimension, `[..., Z]`."""
        deviations = (z.unsqueeze(-2) - self.mean) * (-self.log_std).exp()
        joint = self.logits.log_softmax(-2) - deviations.square() / 2 - self.log_std
        return joint.logsumexp(-2) - math.log(2 * math.pi) / 2

    def sample(self, temperature: float, normal: Tensor, uniform: Tensor) -> Tensor:
        """The paper's draw: logits over the temperature, and variance times it."""
        cumulative = (self.logits / max(temperature, 1e-6)).softmax(-2).cumsum(-2)
        chosen = (cumulative[..., :-1, :] < uniform.unsqueeze(-2)).sum(-2, keepdim=True)
        mean, log_std = (x.gather(-2, chosen).squeeze(-2) for x in (self.mean, self.log_std))
        return mean + math.sqrt(temperature) * log_std.exp() * normal

    def blend(self, temperature: float, normal: Tensor) -> Tensor:
        """The mixture's mean plus noise at its mean deviation. Smooth in its inputs, so that
        similar controllers get similar dreams."""
        mean, std = self.summary()
        return mean + math.sqrt(temperature) * std * normal

    def average(self) -> Tensor:
        """The mean, `[..., Z]`."""
        if self.mean.shape[-2] == 1:
            return self.mean.squeeze(-2)
        return (self.logits.softmax(-2) * self.mean).sum(-2)

    def summary(self) -> tuple[Tensor, Tensor]:
        """The mean, and the components' mean deviation, `[..., Z]` each."""
        weights = self.logits.softmax(-2)
        return (weights * self.mean).sum(-2), (weights * self.log_std.exp()).sum(-2)


class Prediction(NamedTuple):
    """What follows an action."""

    z: Mixture
    reward: Tensor  # [...]
    end_logit: Tensor  # [...]


class State(NamedTuple):
    h: Tensor  # [..., H]
    c: Tensor  # [..., H]


class Memory(nn.Module):
    """With `n_gaussians = 0` the head is plain linear: one mean, fitted by squared error."""

    reward_mean: Tensor
    reward_std: Tensor

    def __init__(
        self,
        latent_dim: int,
        action_space: ActionSpace,
        hidden_units: int,
        n_gaussians: int,
        input_layers: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.latent_dim, self.hidden_units, self.n_gaussians = latent_dim, hidden_units, n_gaussians
        self.codec = ActionCodec(action_space)
        inputs = latent_dim + self.codec.n_features
        self.dense = nn.Sequential()
        for before, after in pairwise([inputs, *input_layers]):
            self.dense.extend([nn.Linear(before, after), nn.ReLU(inplace=True)])
        self.lstm = nn.LSTM(inputs + sum(input_layers[-1:]), hidden_units, batch_first=True)
        # With the forget gate mostly open, early steps reach later ones before anything is learned.
        self.lstm.get_parameter("bias_ih_l0").data[hidden_units : 2 * hidden_units] += 1
        self.latent_head = nn.Linear(hidden_units, (3 * n_gaussians or 1) * latent_dim)
        # The next latent is mostly this one, so the LSTM is left to learn only the change.
        self.skip = nn.Parameter(torch.full((latent_dim,), 0.5))
        self.outcome_head = nn.Sequential(
            nn.Linear(hidden_units, HEAD_WIDTH), nn.ReLU(), nn.Linear(HEAD_WIDTH, 2)
        )
        self.register_buffer("reward_mean", torch.zeros(()))
        self.register_buffer("reward_std", torch.ones(()))

    @torch.no_grad()
    def rescale_rewards(self, mean: float, std: float, *, keep_predictions: bool) -> None:
        """Have the reward head work in these units."""
        if keep_predictions:
            weight, bias = (self.get_parameter(f"outcome_head.2.{n}") for n in ("weight", "bias"))
            weight[0] *= self.reward_std / std
            bias[0] = (bias[0] * self.reward_std + self.reward_mean - mean) / std
        self.reward_mean.fill_(mean)
        self.reward_std.fill_(std)

    def initial_state(self, *batch: int) -> State:
        zeros = self.skip.new_zeros(*batch, self.hidden_units)
        return State(zeros, zeros.clone())

    def _inputs(self, z: Tensor, actions: Tensor) -> Tensor:
        x = torch.cat([z, self.codec.features(actions)], -1)
        return torch.cat([x, self.dense(x)], -1) if len(self.dense) else x

    def forward(self, z: Tensor, actions: Tensor) -> Prediction:
        """Predictions after each step of `[B, T, Z]` and `[B, T, A]`, from an empty memory."""
        return self.predict(z, self.remember(z, actions))

    def remember(self, z: Tensor, actions: Tensor) -> Tensor:
        """h after each step, `[B, T, H]`."""
        return self.lstm(self._inputs(z, actions))[0]

    def open_loop(self, z: Tensor, actions: Tensor, seen: int, shown: Tensor) -> Prediction:
        """As `forward` for `seen` steps. After those M's own mean stands in for each latent,
        except where `shown` `[B, T]` is set."""
        watched, (h, c) = self.lstm(self._inputs(z[:, :seen], actions[:, :seen]))
        latents, memories, state = [z[:, :seen]], [watched], (h[0], c[0])
        latest, weights = z[:, seen - 1], list(self.lstm.parameters())
        for t in range(seen, actions.shape[1]):
            dreamt = self._mixture(latest, state[0]).average()
            latest = torch.where(shown[:, t, None], z[:, t], dreamt)
            state = torch.lstm_cell(self._inputs(latest, actions[:, t]), state, *weights)
            latents.append(latest[:, None])
            memories.append(state[0][:, None])
        return self.predict(torch.cat(latents, 1), torch.cat(memories, 1))

    def step(self, z: Tensor, actions: Tensor, state: State) -> State:
        """Take in one latent `[..., Z]` and the action `[..., A]` that followed it."""
        lstm: Any = self.lstm
        x = self._inputs(z, actions).flatten(0, -2)
        gates = torch.addmm(lstm.bias_ih_l0 + lstm.bias_hh_l0, x, lstm.weight_ih_l0.T)
        gates.addmm_(state.h.flatten(0, -2), lstm.weight_hh_l0.T)
        gates = gates.view(*z.shape[:-1], 4, -1)
        # tanh(x) = 2 sigmoid(2x) - 1, and on CPUs the sigmoid is three times as fast.
        gates[..., 2, :] *= 2
        write, keep, new, show = gates.sigmoid().unbind(-2)
        c = torch.addcmul(keep * state.c, write, 2 * new - 1)
        return State(show * (2 * (2 * c).sigmoid() - 1), c)

    def predict(self, z: Tensor, h: Tensor) -> Prediction:
        """From the latent and the memory that has just taken it in."""
        mixture, (reward, end) = self._mixture(z, h), self.outcome_head(h).unbind(-1)
        return Prediction(mixture, reward * self.reward_std + self.reward_mean, end + END_PRIOR)

    def _mixture(self, z: Tensor, h: Tensor) -> Mixture:
        head, carried = self.latent_head(h), (self.skip * z).unsqueeze(-2)
        if self.n_gaussians:
            logits, change, log_std = head.unflatten(-1, (3, self.n_gaussians, -1)).unbind(-3)
            return Mixture(logits, carried + change, log_std.clamp(min=MIN_LOG_STD))
        mean = carried + head.unsqueeze(-2)
        return Mixture(torch.zeros_like(mean), mean, torch.zeros_like(mean))
