"""C and the critic, trained on real and imagined steps. docs/method.md has the equations."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import huber_loss, pad

from worldmodels.config.model_sections import AcTraining
from worldmodels.dreams.dream import Sampling, Starts, imagine
from worldmodels.dreams.look_ahead import LookAhead, Looking, has_few_options
from worldmodels.dreams.out_of_distribution import OutOfDistributionPenalty
from worldmodels.dreams.returns import lambda_returns
from worldmodels.models.controller import Controller
from worldmodels.models.critic import Critic, DiscreteCritic
from worldmodels.models.exploration import Categorical, exploration_for
from worldmodels.models.memory import features_of
from worldmodels.models.precision import mixed_precision
from worldmodels.models.train_state import TrainState, step_together
from worldmodels.training.experience import Experience, RealSteps

REAL_TRACE = 0.75  # less than in the dream, since older controllers took these steps
HUBER_DELTA = 3.0  # in units of the critic's scale
# A continuous C seeks out whatever is overrated, so its critic fits an expectile under the mean.
EXPECTILE = 0.4
# Where the critic learns the look-ahead's advantages: their weight, and the options for each dream.
ADVANTAGE_WEIGHT = 16.0
OPTIONS_PER_DREAM = 6
FIRST_LOG_TEMPERATURE = -3.0
LOG_TEMPERATURES = (-9.0, 1.0)
TEMPERATURE_ADAPTATION = 0.02
UNIT_ADAPTATION = 0.01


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


class ActorCritic:
    def __init__(
        self,
        settings: AcTraining,
        goal: Goal,
        experience: Experience,
        sampling: Sampling,
        controller: TrainState[Controller],
        critic: TrainState[Critic],
        caution: OutOfDistributionPenalty | None,
        log_temperature: Tensor,
    ) -> None:
        """`log_temperature` is updated in place. It is in units of the critic's scale."""
        self._settings = settings
        self._goal = goal
        self._experience = experience
        self._memory = experience.memory
        self._sampling = sampling
        self._controller = controller
        self._critic = critic
        self._caution = caution
        self._log_temperature = log_temperature
        self._exploration = exploration_for(self._memory.codec)
        self._is_discrete = isinstance(self._exploration, Categorical)
        # With no dream, or where it only looks ahead, the critic chooses and C follows it.
        self._is_greedy = self._is_discrete and bool(settings.look_ahead or not settings.horizon)
        self._horizon = settings.horizon
        self._look_ahead = None
        looks_ahead = settings.look_ahead and has_few_options(self._memory)
        if looks_ahead and settings.horizon and caution is None:  # which only dreams can charge
            assert isinstance(critic.average, DiscreteCritic)
            looking = Looking(settings.look_ahead, goal.discount, 1.0, goal.can_end)
            self._look_ahead = LookAhead(self._memory, critic.average, looking)
            self._horizon = 0  # it takes the place of the dreams

    def update(self, rng: np.random.Generator, further: Tensor | float = 0.0) -> Tensor:
        """One step for every network. Gives the mean of the critic's targets, and C's entropy.
        A `further` loss is added to C's."""
        real = self._experience.draw(self._settings.dreams, rng)
        dreamt = self._dream(real.starts, rng)
        reached = pad(dreamt.discounts.detach().cumprod(1), (1, 0), value=1)
        improve = self._imitate_critic if self._is_greedy else self._ascend_returns
        returns, entropy, loss = improve(dreamt, reached / reached.sum())
        self._controller.step(loss + further)
        shortfall = self._exploration.target_entropy(self._goal.entropy_gap) - entropy
        self._log_temperature.add_(TEMPERATURE_ADAPTATION * shortfall.clamp(-1, 1))
        self._log_temperature.clamp_(*LOG_TEMPERATURES)

        targets = self._real_targets(real)
        if self._horizon:
            # A dream's steps are so alike that every other one tells as much.
            imagined = dreamt.features, dreamt.actions, returns, reached
            targets.append(Targets.of(*(x.detach()[:, :-1:2] for x in imagined)))
        mean = self._fit_critic(Targets(*map(torch.cat, zip(*targets, strict=True))), real)
        return torch.stack([mean, entropy])

    def appraise(self, features: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """The values of those `actions`, and of C's own."""
        return self._value(features, actions), self._own_value(features)

    def cloning_loss(self, real: RealSteps) -> Tensor:
        """The cross-entropy of the recorded choices, or the squared error in [-1, 1]."""
        codec = self._memory.codec
        mask = real.steps.mask
        outputs = self._controller.model(real.features[:, :-1][mask])
        actions = real.steps.actions[mask]
        if isinstance(self._exploration, Categorical):
            return -self._exploration.log_prob(outputs, actions).mean() / len(codec.choices)
        return (codec.features(codec.actions(outputs)) - codec.features(actions)).square().mean()

    def _value(self, features: Tensor, actions: Tensor | None) -> Tensor:
        with mixed_precision(features.device):
            return self._critic.average(features, actions)

    def _own_value(self, features: Tensor) -> Tensor:
        """Of what the agent would do there."""
        if self._is_greedy:
            return self._value(features, None)
        outputs = self._controller.average(features.flatten(0, -2))
        outputs = outputs.unflatten(0, features.shape[:-1])
        if self._is_discrete:
            return self._expected_value(features, outputs)
        return self._value(features, self._memory.codec.actions(outputs))

    def _expected_value(self, features: Tensor, outputs: Tensor) -> Tensor:
        """Over the discrete actions that C would draw."""
        critic = self._critic.average
        assert isinstance(critic, DiscreteCritic) and isinstance(self._exploration, Categorical)
        with mixed_precision(features.device):
            return critic.expected(features, self._exploration.log_chances(outputs).exp())

    def _dream(self, starts: Starts, rng: np.random.Generator) -> Dreamt:
        memory = self._memory
        exploration = self._exploration
        count, horizon = len(starts.z), self._horizon
        noise = torch.from_numpy(exploration.noise(rng, count, horizon + 1)).to(memory.device)
        taken = []

        def policy(t: int, features: Tensor) -> Tensor:
            outputs, spread = self._controller.model.with_spread(features)
            action = memory.codec.actions(exploration.perturb(outputs, spread, noise[:, t]))
            taken.append((features, outputs, spread, action))
            return action

        rewards = ended = starts.z[:, :0]
        if horizon:
            chance = self._sampling.noise(memory, count, horizon, rng)
            _, rewards, ended, starts = imagine(memory, policy, starts, chance)
        policy(horizon, features_of(memory, *starts))
        features, outputs, spread, actions = (torch.stack(x, 1) for x in zip(*taken, strict=True))
        if self._caution is not None:
            z = features[:, :-1, : memory.latent_dim]
            rewards = rewards - self._caution.cost(memory.inputs(z, actions[:, :-1]))
        discounts = self._goal.discount * (1 - ended * self._goal.can_end)
        return Dreamt(features, outputs, spread, noise, actions, rewards, discounts)

    def _returns(self, dreamt: Dreamt, values: Tensor) -> Tensor:
        """From each decision on, `[B, T + 1]`. The last is the critic's own."""
        if not self._horizon:
            return values
        ahead = lambda_returns(
            dreamt.rewards, dreamt.discounts, values[:, 1:], self._settings.trace
        )
        return torch.cat([ahead, values[:, -1:]], 1)

    def _ascend_returns(self, dreamt: Dreamt, weights: Tensor) -> Improvement:
        """By the score function if actions are discrete, or else by the gradient through M. The
        critic's own slope in the action is far rougher, and is used only with no dream."""
        if isinstance(self._exploration, Categorical):
            values = self._expected_value(dreamt.features, dreamt.outputs.detach())
            returns = self._returns(dreamt, values)
            log_prob = self._exploration.log_prob(dreamt.outputs, dreamt.actions)
            gain = (weights * log_prob * (returns - values)).sum()
        else:
            actions = dreamt.actions.detach() if self._horizon else dreamt.actions
            returns = self._returns(dreamt, self._value(dreamt.features, actions))
            gain = returns[:, 0].mean()
        entropies = self._exploration.entropy(dreamt.outputs, dreamt.spread, dreamt.noise)
        entropy = (weights * entropies).sum()
        bonus = self._log_temperature.exp() * entropy
        return Improvement(returns, entropy.detach(), -gain / self._critic.average.scale - bonus)

    def _imitate_critic(self, dreamt: Dreamt, weights: Tensor) -> Improvement:
        """A discrete C learns the softmax of the critic's advantages."""
        critic = self._critic.average
        exploration = self._exploration
        assert isinstance(critic, DiscreteCritic) and isinstance(exploration, Categorical)
        with mixed_precision(weights.device):
            value, advantages = critic.parts(dreamt.features)
        choices = (advantages / self._log_temperature.exp()).split(self._memory.codec.choices, -1)
        wanted = torch.cat([logits.softmax(-1) for logits in choices], -1)
        missed = -(wanted * exploration.log_chances(dreamt.outputs)).sum(-1)
        entropy = (weights * torch.special.entr(wanted).sum(-1)).sum() / len(choices)
        returns = self._returns(dreamt, critic.join(value, advantages))
        return Improvement(returns, entropy, (weights * missed).sum())

    def _real_targets(self, real: RealSteps) -> list[Targets]:
        steps = real.steps
        usable = steps.next_mask | steps.terminated
        with torch.no_grad():
            values = self._own_value(real.features[:, 1:])
            if real.beyond is not None:
                values[:, -1].lerp_(real.beyond, REAL_TRACE)
            traces = REAL_TRACE * pad(usable[:, 1:], (0, 1))
            discounts = self._goal.discount * ~steps.terminated
            returns = lambda_returns(steps.rewards, discounts, values, traces)
        self._experience.remember(returns)
        targets = [Targets.of(real.features[:, :-1], steps.actions, returns, usable)]
        if real.predicted is not None:
            # Where M expects to be is worth what really came of it.
            later = steps.actions[:, 1:], returns[:, 1:], usable[:, 1:]
            targets.append(Targets.of(real.predicted[:, :-1], *later))
        return targets

    def _advantage_loss(self, look_ahead: LookAhead, starts: Starts) -> Tensor:
        """A real return shows one action, through all the luck that followed. M compares every
        action from one moment, so the luck cancels."""
        critic = self._critic.model
        assert isinstance(critic, DiscreteCritic)
        choices = self._memory.codec.choices
        count = math.ceil(OPTIONS_PER_DREAM * self._settings.dreams / sum(choices))
        starts = starts.take(slice(count))
        with mixed_precision(starts.z.device):
            _, advantages = critic.parts(features_of(self._memory, *starts))
        with torch.no_grad():  # in bfloat16, a large value would swamp its advantages
            values = look_ahead.values(starts) / critic.scale
        wanted = torch.cat([x - x.mean(-1, keepdim=True) for x in values.split(choices, -1)], -1)
        return huber_loss(advantages, wanted, delta=HUBER_DELTA)

    def _fit_critic(self, targets: Targets, real: RealSteps) -> Tensor:
        critic = self._critic.model
        weights = targets.weights / targets.weights.sum().clamp(min=1)
        with mixed_precision(weights.device):
            errors = (critic(targets.features, targets.actions) - targets.returns) / critic.scale
        losses = huber_loss(errors, torch.zeros_like(errors), "none", delta=HUBER_DELTA)
        if not self._is_discrete:
            losses = 2 * losses * torch.where(errors > 0, 1 - EXPECTILE, EXPECTILE)
        loss = targets.weights @ losses
        if self._look_ahead is not None:
            loss = loss + ADVANTAGE_WEIGHT * self._advantage_loss(self._look_ahead, real.starts)
        step_together([self._critic, *self._experience.networks], loss + real.model_loss)
        mean = weights @ targets.returns
        std = (weights @ (targets.returns - mean).square()).sqrt()
        centre = critic.centre.lerp(mean, UNIT_ADAPTATION)
        scale = critic.scale.lerp(std, UNIT_ADAPTATION).clamp(min=self._goal.least_scale)
        for each in self._critic.both:
            each.rescale(centre, scale)
        return mean
