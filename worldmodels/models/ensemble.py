"""The M for numbers: a line on the last few steps, and recurrent networks on what it leaves.

line.py has the shapes. K is the width of a network's last hidden layer.
"""

import copy
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from worldmodels.models.calibration import HORIZON, Calibration
from worldmodels.models.line import Line, Options, Runs
from worldmodels.models.memory import Expectation, Memory, Mixture, Outcome
from worldmodels.task import ActionSpace

MEMBERS = 5
BASELINE_CONTEXT = 4
RATES = (0.02, 0.3)  # the share of itself that the slowest and the fastest state renews in a step
# Of the last hidden layer. Far from the data, the network adds no more than a constant to the line.
CEILING = 8.0
LOG_SPREAD_RANGE = (-6.0, 3.0)  # around the line's error
END_PRIOR = -4.0
# Directions in which the windows vary by less than this are not magnified in full.
DAMPING = 0.003
INPUT_SIZE = 0.7


class Network(nn.Module):
    """An MLP for each member, on a whitened window and some further inputs. It starts at 0."""

    def __init__(
        self, members: int, inputs: int, further: int, widths: Sequence[int], outputs: int
    ) -> None:
        super().__init__()

        def drawn(before: int, after: int, gain: float = 1.0) -> nn.Parameter:
            return nn.Parameter(torch.randn(members, before, after) * gain / math.sqrt(before))

        self.first = drawn(inputs, widths[0])
        self.first_further = drawn(further, widths[0], 0.5)
        self.first_bias = drawn(1, widths[0], 0.3)
        self.weights = nn.ParameterList(drawn(*sizes) for sizes in pairwise(widths))
        self.biases = nn.ParameterList(drawn(1, width, 0.0) for width in widths[1:])
        # A ParameterList takes longer to go through than a small layer takes to compute.
        self._middle = list(zip(self.weights, self.biases, strict=True))
        self.last = drawn(widths[-1], outputs, 0.0)
        self.last_bias = drawn(1, outputs, 0.0)

    def top(self, sums: Tensor, further: Tensor) -> Tensor:
        """The last hidden layer `[M, B, K]`, from the first layer's sums over the window."""
        x = nn.functional.silu(torch.baddbmm(sums, further, self.first_further))
        for weight, bias in self._middle:
            x = nn.functional.silu(torch.baddbmm(bias, x, weight))
        return nn.functional.hardtanh(x, -CEILING, CEILING)

    def sums(self, whitened: Tensor) -> Tensor:
        """From `[B, L N]` or `[M, B, L N]`."""
        return whitened @ self.first + self.first_bias

    def output(self, top: Tensor) -> Tensor:
        return torch.baddbmm(self.last_bias, top, self.last)


class Ensemble(Memory):
    """Each member is a line and a network, which has a small state of its own. A step gives their
    mean, and a deviation made of their own deviations and of their disagreement.

    The state is the line's, and then each member's. Reward and termination are read from the window
    and the next z, so that a dream's reward agrees with the z that was drawn.
    """

    gain: Tensor  # [Z], the unit of the networks' output: 0 where there is nothing to predict
    change_std: Tensor  # [Z]
    window_centre: Tensor  # [L N]
    whitening: Tensor  # [L N, L N]
    line_errors: Tensor  # [orders, HORIZON], of the line alone: the unit of the training loss
    _rates: Tensor

    def __init__(
        self,
        latent_dim: int,
        action_space: ActionSpace,
        hidden_units: int = 4,
        input_layers: Sequence[int] = (),
        context: int = 4,
        width: int = 64,
        options: Options = (),
        members: int = MEMBERS,
    ) -> None:
        super().__init__(latent_dim, action_space)
        if min(context, width, members) < 1:
            raise ValueError("context, width and members must be at least 1")
        self.context = context
        self.line = Line(latent_dim, action_space, context, options, members)
        inputs = context * self.line.columns.count
        orders = len(self.line.orders)
        widths = list(input_layers or (width, width))
        self.dynamics = Network(members, inputs, hidden_units, widths, latent_dim)
        self.order_bias = nn.Parameter(torch.zeros(members, orders, widths[0]))
        self.renewal = nn.Parameter(torch.randn(members, widths[-1], hidden_units))
        self.renewal.data /= math.sqrt(widths[-1])
        self.spread = nn.Parameter(torch.zeros(members, widths[-1], latent_dim))
        self.spread_bias = nn.Parameter(torch.zeros(members, 1, latent_dim))
        self.outcomes = Network(members, inputs, 2 * latent_dim, widths, 2)
        slowest, fastest = map(math.log10, RATES)
        rates = torch.logspace(slowest, fastest, hidden_units)
        self.register_buffer("_rates", rates, persistent=False)
        self.register_buffer("gain", torch.ones(latent_dim))
        self.register_buffer("change_std", torch.ones(latent_dim))
        self.register_buffer("window_centre", torch.zeros(inputs))
        self.register_buffer("whitening", torch.eye(inputs))
        self.register_buffer("line_errors", torch.ones(orders, HORIZON))
        self.calibration = Calibration(latent_dim, self.line.columns.count)
        baseline_context = min(context, BASELINE_CONTEXT)
        self.baseline = Line(latent_dim, action_space, baseline_context, options)
        # The same, fitted only to the rows that each member was trained on.
        self.member_baselines = Line(latent_dim, action_space, baseline_context, options, members)

    @property
    def members(self) -> int:
        return self.renewal.shape[0]

    def initial(self, batch: int) -> Tensor:
        own = self.gain.new_zeros(batch, self.members * len(self._rates))
        return torch.cat([self.line.initial(batch), own], -1)

    def features(self, state: Tensor) -> Tensor:
        return torch.cat([self.line.features(state), self._own_part(state)], -1)

    def _seen(self, z: Tensor, state: Tensor) -> Tensor:
        """With the last change of z, which is too small to be read from two values of it."""
        size = self.latent_dim
        change = self._standardised(z) - self.line.features(state)[:, :size]
        change = torch.where(state[:, :1] > 0, change / self.change_std, 0)
        seen = torch.cat([change, self.features(state)], -1)
        return torch.cat([z, seen.clamp(-CEILING, CEILING)], -1)

    def advance(self, state: Tensor, z: Tensor, action: Tensor) -> Tensor:
        return self._advanced(state, z, action).state

    def step(self, state: Tensor, z: Tensor, action: Tensor) -> tuple[Tensor, Expectation]:
        state, windows, whitened, in_use, top = self._advanced(state, z, action)
        correction, deviation = self.mean_and_deviation(top, in_use @ self.line.spreads)
        change = self.line.change(windows, in_use) + correction
        mixture = self.line.following(z, change, deviation)
        return state, _Pending(mixture, whitened, self._standardised(z), self)

    def mean_and_deviation(self, top: Tensor, of_line: Tensor) -> tuple[Tensor, Tensor]:
        """The networks' correction to the line, and a step's deviation: standardised `[B, Z]`."""
        corrections = self.dynamics.output(top) * self.gain
        correction = corrections.mean(0)
        own = self.spreads(top, of_line).square()
        return correction, (own + (corrections - correction).square()).mean(0).sqrt()

    def run(self, runs: Runs) -> tuple[Tensor, list[Tensor]]:
        """`Line.run` with the networks, and their last hidden layer at each step."""
        network = self.dynamics
        # Whitening is linear, so it is done once to the weights and not to every window.
        first = self.whitening @ network.first
        biases = network.first_bias + self.order_bias - self.window_centre[None] @ first
        bias_of = biases.split(1, 1)
        last = network.last * self.gain
        last_bias = network.last_bias * self.gain
        own = runs.past.new_zeros(*runs.past.shape[:2], len(self._rates))
        tops = []

        def correction(windows: Tensor, number: int) -> Tensor:
            nonlocal own
            top = network.top(torch.baddbmm(bias_of[number], windows, first), own)
            own = self._renewed(own, top)
            tops.append(top)
            return torch.baddbmm(last_bias, top, last)

        self.line.disturbances = self.disturbances
        return self.line.run(runs, correction), tops[runs.taught :]

    def spreads(self, top: Tensor, of_line: Tensor) -> Tensor:
        """Each member's standardised deviation after one step, `[M, B, Z]`."""
        low, high = LOG_SPREAD_RANGE
        # The shift makes a new model's deviation that of its line.
        logits = torch.baddbmm(self.spread_bias, top, self.spread) + math.log(-low / high)
        return of_line * (low + (high - low) * logits.sigmoid()).exp()

    def whitened(self, windows: Tensor) -> Tensor:
        return (windows - self.window_centre) @ self.whitening

    def outcomes_of(self, whitened: Tensor, z: Tensor, next_z: Tensor) -> Outcome:
        """Each member's `[M, B]`, from standardised z. Rewards are standardised too."""
        further = torch.cat([next_z, (next_z - z) / self.change_std], -1)
        further = further.expand(self.members, -1, -1)
        top = self.outcomes.top(self.outcomes.sums(whitened), further)
        reward, end_logit = self.outcomes.output(top).unbind(-1)
        return Outcome(reward, end_logit + END_PRIOR)

    @torch.no_grad()
    def fit_whitening(self, windows: Tensor, *, trained: bool) -> None:
        """To `[R, L N]`, on the CPU. Successive steps are nearly alike, and what tells them apart
        would otherwise be learned very slowly. A trained model's predictions stay as they are."""
        centre = windows.mean(0)
        centred = (windows - centre).double()
        variances, axes = torch.linalg.eigh(centred.T @ centred / len(centred))
        variances = variances.clamp(min=0)
        size = (variances / (variances + DAMPING)).mean().clamp(min=1e-6).sqrt()
        whitening = (axes * (variances + DAMPING).rsqrt()) @ axes.T * (INPUT_SIZE / size)
        # An input that never varied must have no effect, even by rounding.
        varied = self.line.columns.varied.repeat(self.context).cpu()
        whitening = whitening * varied * varied[:, None] + (1 - varied).diag()
        for network in self.dynamics, self.outcomes:
            if trained:
                direct = self.whitening @ network.first
                network.first_bias.add_((centre.to(direct) - self.window_centre)[None] @ direct)
                network.first.copy_(torch.linalg.solve(whitening, direct.cpu().double()))
            else:
                network.first.mul_(varied[:, None])
        self.window_centre.copy_(centre)
        self.whitening.copy_(whitening)

    @torch.no_grad()
    def set_gain(self, gain: Tensor) -> None:
        """The predictions stay as they are."""
        ratio = torch.where(gain > 0, self.gain / gain, 0)
        self.dynamics.last.mul_(ratio)
        self.dynamics.last_bias.mul_(ratio)
        self.gain.copy_(gain)

    @torch.no_grad()
    def rescale_rewards(self, mean: float, std: float, *, trained: bool) -> None:
        if trained:
            self.outcomes.last[..., 0] *= self.reward_std / std
            bias = self.outcomes.last_bias[..., 0]
            bias.copy_((bias * self.reward_std + self.reward_mean - mean) / std)
        super().rescale_rewards(mean, std, trained=False)

    def member(self, number: int) -> Self:
        """That member alone, with a baseline that has not seen its held-out rows either."""
        alone = copy.deepcopy(self)
        for weight in alone.parameters():
            weight.data = weight.data[[number]]
        alone.line.weights = self.line.weights[[number]]
        alone.baseline.weights = self.member_baselines.weights[[number]]
        vars(alone).pop("hidden_units", None)
        return alone

    def _advanced(self, state: Tensor, z: Tensor, action: Tensor) -> "_Advanced":
        of_line = self.line.advance(state, z, action)
        windows = of_line[:, 1:]
        whitened = self.whitened(windows)
        in_use = self.line.in_use(of_line)
        own = self._own_part(state).unflatten(1, (self.members, len(self._rates))).transpose(0, 1)
        top = self.dynamics.top(self.dynamics.sums(whitened) + in_use @ self.order_bias, own)
        own = self._renewed(own, top).transpose(0, 1).flatten(1)
        return _Advanced(torch.cat([of_line, own], -1), windows, whitened, in_use, top)

    def _renewed(self, own: Tensor, top: Tensor) -> Tensor:
        return torch.lerp(own, torch.bmm(top, self.renewal), self._rates)

    def _own_part(self, state: Tensor) -> Tensor:
        return state[:, 1 + self.context * self.line.columns.count :]

    def _standardised(self, z: Tensor) -> Tensor:
        return (z - self.line.columns.centre[: self.latent_dim]) / self.line.z_scale


class _Advanced(NamedTuple):
    state: Tensor
    windows: Tensor  # [B, L N]
    whitened: Tensor  # [B, L N]
    in_use: Tensor  # [B, orders]
    top: Tensor  # [M, B, K]


class _Pending(NamedTuple):
    """An expectation whose outcome waits for the next z."""

    z: Mixture
    whitened: Tensor  # [..., L N]
    before: Tensor  # [..., Z], standardised
    model: Ensemble

    @classmethod
    def along(cls, steps: Sequence["_Pending"]) -> "_Pending":
        mixtures, whitened, before, (model, *_) = zip(*steps, strict=True)
        return cls(Mixture.along(mixtures), torch.stack(whitened, 1), torch.stack(before, 1), model)

    def outcome(self, next_z: Tensor) -> Outcome:
        model = self.model
        parts = self.whitened, self.before, model._standardised(next_z)
        each = model.outcomes_of(*(part.flatten(0, -2) for part in parts))
        reward, end_logit = (part.mean(0).reshape(next_z.shape[:-1]) for part in each)
        return Outcome(model.reward_mean + model.reward_std * reward, end_logit)

    def reward_loss(self, next_z: Tensor, rewards: Tensor, unit: Tensor) -> tuple[Tensor, Tensor]:
        reward, end_logit = self.outcome(next_z)
        return ((reward - rewards) / unit).square(), end_logit
