"""What C and the critic learn from real and imagined steps. docs/method.md has the equations."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import huber_loss, pad

from worldmodels.config.model_sections import AcTraining
from worldmodels.dreams.dream import DreamNoise, Starts, imagine
from worldmodels.dreams.look_ahead import LookAhead, Looking, has_few_options
from worldmodels.dreams.out_of_distribution import OutOfDistributionPenalty
from worldmodels.dreams.returns import lambda_returns
from worldmodels.models.controller import Controller
from worldmodels.models.critic import Critic, DiscreteCritic
from worldmodels.models.exploration import Categorical, exploration_for
from worldmodels.models.memory import features_of
from worldmodels.models.precision import mixed_precision
from worldmodels.models.train_state import TrainState
from worldmodels.training.experience import Experience, RealSteps

REAL_TRACE = 0.75  # less than in the dream, since older controllers took these steps
HUBER_DELTA = 3.0  # in units of the critic's scale
# A continuous C seeks out whatever is overrated, so its critic fits an expectile under the mean.
EXPECTILE = 0.4
# Where the critic learns the look-ahead's advantages: their weight, and the options for each dream.
ADVANTAGE_WEIGHT = 16.0
OPTIONS_PER_DREAM = 6


class Goal(NamedTuple):
    """What a round's updates aim for."""

    discount: float
    entropy_gap: float
    least_scale: float  # of the critic
    can_end: bool  # or else no recorded episode has, and M's small chance of it is only noise


class Targets(NamedTuple):
    """For the critic."""

    features: Tensor  # [N, F]
    actions: Tensor  # [N, A]
    returns: Tensor  # [N]
    weights: Tensor  # [N], with a sum of 1

    @classmethod
    def of(cls, features: Tensor, actions: Tensor, returns: Tensor, weights: Tensor) -> "Targets":
        """From `[B, T, ...]` each."""
        weights = weights / weights.sum().clamp(min=1)
        return cls(*(x.flatten(0, 1) for x in (features, actions, returns, weights)))


class Dreamt(NamedTuple):
    """T imagined steps, and so T + 1 decisions."""

    features: Tensor  # [B, T + 1, F]
    outputs: Tensor  # [B, T + 1, outputs], C's
    spread: Tensor  # [B, T + 1, outputs]
    noise: Tensor  # [B, T + 1, outputs]
    actions: Tensor  # [B, T + 1, A]
    rewards: Tensor  # [B, T]
    discounts: Tensor  # [B, T]


class Improvement(NamedTuple):
    returns: Tensor  # [B, T + 1]
    entropy: Tensor
    loss: Tensor  # C's


class Found(NamedTuple):
    loss: Tensor
    mean: Tensor  # of the critic's targets
    std: Tensor
    entropy: Tensor  # C's
    returns: Tensor  # [B, T], of the real steps
    states: Tensor  # as in `RealSteps`


class ActorCriticLoss(nn.Module):
    """One loss for every network that learns.

    It changes nothing, draws nothing and reads no tensor's value in Python. So a GPU can replay it
    as a graph, and `vmap` can work it out for several seeds at once.
    """

    log_temperature: Tensor  # in units of the critic's scale

    def __init__(
        self,
        settings: AcTraining,
        goal: Goal,
        experience: Experience,
        dream_temperature: float,
        controller: TrainState[Controller],
        critic: TrainState[Critic],
        caution: OutOfDistributionPenalty | None,
        log_temperature: Tensor,
    ) -> None:
        super().__init__()
        self._settings = settings
        self._goal = goal
        self._dream_temperature = dream_temperature
        self._caution = caution
        self._read = experience.reader
        self._memory = experience.memory
        self._controller, self._average_controller = controller.both
        self._critic, self._average_critic = critic.both
        self.register_buffer("log_temperature", log_temperature)
        self.exploration = exploration_for(self._memory.codec)
        self._is_discrete = isinstance(self.exploration, Categorical)
        # With no dream, or where it only looks ahead, the critic chooses and C follows it.
        self._is_greedy = self._is_discrete and bool(settings.look_ahead or not settings.horizon)
        looks_ahead = settings.look_ahead and has_few_options(self._memory)
        # Only dreams can charge the caution.
        self._looks_ahead = bool(looks_ahead and settings.horizon and caution is None)
        self.dream_steps = 0 if self._looks_ahead else settings.horizon

    def forward(
        self, action_noise: Tensor, normal: Tensor, uniform: Tensor, *drawn: Tensor
    ) -> Found:
        """`normal` and `uniform` are a `DreamNoise`'s, and the rest is the experience's draw."""
        real: RealSteps = self._read(*drawn)
        chance = DreamNoise(normal, uniform if len(uniform) else None, self._dream_temperature)
        dreamt = self._dream(real.starts, action_noise, chance)
        reached = pad(dreamt.discounts.detach().cumprod(1), (1, 0), value=1)
        improve = self._imitate_critic if self._is_greedy else self._ascend_returns
        returns, entropy, controller_loss = improve(dreamt, reached / reached.sum())

        real_returns, parts = self._real_targets(real)
        if self.dream_steps:
            # A dream's steps are so alike that every other one tells as much.
            imagined = dreamt.features, dreamt.actions, returns, reached
            parts.append(Targets.of(*(x.detach()[:, :-1:2] for x in imagined)))
        targets = Targets(*map(torch.cat, zip(*parts, strict=True)))
        loss = controller_loss + self._critic_loss(targets) + real.model_loss
        if self._looks_ahead:
            loss = loss + ADVANTAGE_WEIGHT * self._advantage_loss(real.starts)
        weights = targets.weights / targets.weights.sum().clamp(min=1)
        mean = (weights * targets.returns).sum()
        std = (weights * (targets.returns - mean).square()).sum().sqrt()
        return Found(loss, mean, std, entropy, real_returns, real.states)

    def appraise(self, features: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The values of those `actions`, and of C's own."""
        return self._value(features, actions), self._own_value(features)

    def _value(self, features: Tensor, actions: Tensor | None) -> Tensor:
        with mixed_precision(features.device):
            return self._average_critic(features, actions)

    def _own_value(self, features: Tensor) -> Tensor:
        """Of what the agent would do there."""
        if self._is_greedy:
            return self._value(features, None)
        outputs = self._average_controller(features.flatten(0, -2))
        outputs = outputs.unflatten(0, features.shape[:-1])
        if self._is_discrete:
            return self._expected_value(features, outputs)
        return self._value(features, self._memory.codec.actions(outputs))

    def _expected_value(self, features: Tensor, outputs: Tensor) -> Tensor:
        """Over the discrete actions that C would draw."""
        critic = self._average_critic
        assert isinstance(critic, DiscreteCritic) and isinstance(self.exploration, Categorical)
        with mixed_precision(features.device):
            return critic.expected(features, self.exploration.log_chances(outputs).exp())

    def _dream(self, starts: Starts, noise: Tensor, chance: DreamNoise) -> Dreamt:
        memory = self._memory
        exploration = self.exploration
        taken = []

        def policy(t: int, features: Tensor) -> Tensor:
            outputs, spread = self._controller.with_spread(features)
            action = memory.codec.actions(exploration.perturb(outputs, spread, noise[:, t]))
            taken.append((features, outputs, spread, action))
            return action

        rewards = ended = starts.z[:, :0]
        if self.dream_steps:
            _, rewards, ended, starts = imagine(memory, policy, starts, chance)
        policy(self.dream_steps, features_of(memory, *starts))
        features, outputs, spread, actions = (torch.stack(x, 1) for x in zip(*taken, strict=True))
        if self._caution is not None:
            z = features[:, :-1, : memory.latent_dim]
            rewards = rewards - self._caution.cost(memory.inputs(z, actions[:, :-1]))
        discounts = self._goal.discount * (1 - ended * self._goal.can_end)
        return Dreamt(features, outputs, spread, noise, actions, rewards, discounts)

    def _returns(self, dreamt: Dreamt, values: Tensor) -> Tensor:
        """From each decision on, `[B, T + 1]`. The last is the critic's own."""
        if not self.dream_steps:
            return values
        ahead = lambda_returns(
            dreamt.rewards, dreamt.discounts, values[:, 1:], self._settings.trace
        )
        return torch.cat([ahead, values[:, -1:]], 1)

    def _ascend_returns(self, dreamt: Dreamt, weights: Tensor) -> Improvement:
        """By the score function if actions are discrete, or else by the gradient through M. The
        critic's own slope in the action is far rougher, and is used only with no dream."""
        if isinstance(self.exploration, Categorical):
            values = self._expected_value(dreamt.features, dreamt.outputs.detach())
            returns = self._returns(dreamt, values)
            log_prob = self.exploration.log_prob(dreamt.outputs, dreamt.actions)
            gain = (weights * log_prob * (returns - values)).sum()
        else:
            actions = dreamt.actions.detach() if self.dream_steps else dreamt.actions
            returns = self._returns(dreamt, self._value(dreamt.features, actions))
            gain = returns[:, 0].mean()
        entropies = self.exploration.entropy(dreamt.outputs, dreamt.spread, dreamt.noise)
        entropy = (weights * entropies).sum()
        bonus = self.log_temperature.exp() * entropy
        return Improvement(returns, entropy.detach(), -gain / self._average_critic.scale - bonus)

    def _imitate_critic(self, dreamt: Dreamt, weights: Tensor) -> Improvement:
        """A discrete C learns the softmax of the critic's advantages."""
        critic = self._average_critic
        exploration = self.exploration
        assert isinstance(critic, DiscreteCritic) and isinstance(exploration, Categorical)
        with mixed_precision(weights.device):
            value, advantages = critic.parts(dreamt.features)
        choices = (advantages / self.log_temperature.exp()).split(self._memory.codec.choices, -1)
        wanted = torch.cat([logits.softmax(-1) for logits in choices], -1)
        missed = -(wanted * exploration.log_chances(dreamt.outputs)).sum(-1)
        entropy = (weights * torch.special.entr(wanted).sum(-1)).sum() / len(choices)
        returns = self._returns(dreamt, critic.join(value, advantages))
        return Improvement(returns, entropy, (weights * missed).sum())

    def _real_targets(self, real: RealSteps) -> tuple[Tensor, list[Targets]]:
        """After the returns `[B, T]` that they hold."""
        steps = real.steps
        usable = steps.next_mask | steps.terminated
        with torch.no_grad():
            values = self._own_value(real.features[:, 1:])
            if real.beyond is not None:
                values[:, -1].lerp_(real.beyond, REAL_TRACE)
            traces = REAL_TRACE * pad(usable[:, 1:], (0, 1))
            discounts = self._goal.discount * ~steps.terminated
            returns = lambda_returns(steps.rewards, discounts, values, traces)
        targets = [Targets.of(real.features[:, :-1], steps.actions, returns, usable)]
        if real.predicted is not None:
            # Where M expects to be is worth what really came of it.
            later = steps.actions[:, 1:], returns[:, 1:], usable[:, 1:]
            targets.append(Targets.of(real.predicted[:, :-1], *later))
        return returns, targets

    def _advantage_loss(self, starts: Starts) -> Tensor:
        """A real return shows one action, through all the luck that followed. M compares every
        action from one moment, so the luck cancels."""
        critic, average = self._critic, self._average_critic
        assert isinstance(critic, DiscreteCritic) and isinstance(average, DiscreteCritic)
        looking = Looking(self._settings.look_ahead, self._goal.discount, 1.0, self._goal.can_end)
        look_ahead = LookAhead(self._memory, average, looking)
        choices = self._memory.codec.choices
        count = math.ceil(OPTIONS_PER_DREAM * self._settings.dreams / sum(choices))
        starts = starts.take(slice(count))
        with mixed_precision(starts.z.device):
            _, advantages = critic.parts(features_of(self._memory, *starts))
        with torch.no_grad():  # in bfloat16, a large value would swamp its advantages
            values = look_ahead.values(starts) / critic.scale
        wanted = torch.cat([x - x.mean(-1, keepdim=True) for x in values.split(choices, -1)], -1)
        return _huber(advantages - wanted).mean()

    def _critic_loss(self, targets: Targets) -> Tensor:
        critic = self._critic
        with mixed_precision(targets.weights.device):
            errors = (critic(targets.features, targets.actions) - targets.returns) / critic.scale
        losses = _huber(errors)
        if not self._is_discrete:
            losses = 2 * losses * torch.where(errors > 0, 1 - EXPECTILE, EXPECTILE)
        return (targets.weights * losses).sum()


def _huber(errors: Tensor) -> Tensor:
    return huber_loss(errors, torch.zeros_like(errors), "none", delta=HUBER_DELTA)
