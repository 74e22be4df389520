"""Finds actions for any aim by the cross-entropy method, over changes to what C would do.

A plan is `[T, N]`: for continuous actions, what is added to C's; for discrete ones, the choice that
replaces C's, or NaN. A plan that changes nothing is C itself, and is always among the candidates.
So a task that needs feedback at every step still gets it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from worldmodels import seeding
from worldmodels.config.model_sections import Plan
from worldmodels.dreams.aims import TOLERANCE, Aims
from worldmodels.dreams.dream import Starts, Trajectory
from worldmodels.dreams.look_ahead import Looking
from worldmodels.dreams.outlook import Choice, Dreamt, Outlook
from worldmodels.dreams.returns import Objective, mean_over_depths, returns
from worldmodels.errors import WorldModelsError
from worldmodels.models.actions import ActionCodec
from worldmodels.models.controller import Controller
from worldmodels.models.critic import Critic
from worldmodels.models.ensemble import Ensemble
from worldmodels.models.memory import features_of

HORIZON = 16
CRITIC_DEPTH = 3
CANDIDATES = 128
ITERATIONS = 2
ELITE_SHARE = 1 / 12
SCALES = (0.1, 1.2)  # of a candidate's changes, in halves of an action's range
CARRY = 0.8  # of the last decision's plan
CORRELATION = 0.8  # of a candidate's changes from one step to the next
FOLLOW_CHANCES = (0.3, 0.95)  # that a discrete candidate keeps the plan's choice at a step
# The best of many candidates is often only the largest error. So a change to C, squared, must
# promise this many times the error that M has lately caused in the critic's value.
CHANGE_PENALTY = 2.0

# From what is imagined and the actions [B, T, A] that lead to it, to [B] or [B, T].
Cost = Callable[[Trajectory, Tensor], Tensor]


@dataclass(frozen=True)
class Guides:
    """What a search has to go on, beside M."""

    codec: ActionCodec
    controller: Controller | None = None
    critic: Critic | None = None
    objective: Objective = field(default_factory=Objective)
    looking: Looking | None = None  # of an agent that was trained with a look-ahead

    def outputs(self, features: Tensor) -> Tensor:
        if self.controller is None:
            return features.new_zeros(len(features), self.codec.n_outputs)
        return self.controller(features)

    def value(self, features: Tensor) -> Tensor:
        """Of what C would do there."""
        assert self.critic is not None
        return self.critic(features, self.codec.actions(self.outputs(features)))


class CrossEntropy:
    """Candidates that keep the limits come first, and then those with the best score."""

    def __init__(self, guides: Guides, aims: Aims, cost: Cost | None, settings: Plan) -> None:
        self._guides = guides
        self._aims = aims
        self._cost = cost
        self._settings = settings
        self._continuous = guides.codec.space.continuous
        self._rng = seeding.generator("plan")
        sees_far = guides.critic is None or aims.output_limits
        self.horizon = settings.horizon or (HORIZON if sees_far else CRITIC_DEPTH)
        size = guides.codec.n_outputs if self._continuous else guides.codec.space.dim
        self.blank = torch.full((self.horizon, size), 0.0 if self._continuous else torch.nan)

    def choose(self, outlook: Outlook, plans: Tensor) -> Choice:
        episodes = torch.arange(len(plans))
        count = self._settings.candidates or CANDIDATES
        elites = max(round(ELITE_SHARE * count), 2)
        best = centre = plans
        for iteration in range(self._settings.iterations or ITERATIONS):
            tried = self._around(centre, count, 0.6**iteration)
            tried[:, :3] = torch.stack([self.blank.expand_as(best), best, centre], 1)
            dreamt, features = self._dream(outlook, tried.flatten(0, 1))
            scores, infinite = self._scores(outlook, dreamt, features, tried.flatten(0, 1))
            excess = self._aims.excess(dreamt.z, dreamt.half_widths)
            violation = (excess - TOLERANCE).relu().square().sum((1, 2))
            order = _ranked(len(plans), violation, infinite, -scores)
            best = tried[episodes, order[:, 0]]
            elite = tried[episodes[:, None], order[:, :elites]]
            centre = elite.mean(1) if self._continuous else best
            if not outlook.has_time():
                break
        rows = episodes * count + order[:, 0]
        if (infinite[rows] == self.horizon).any():
            raise WorldModelsError(
                "cost is infinite for every plan, so none can be preferred. Let it grow with the "
                "harm, or state the limit with load_agent(..., limits=...)."
            )
        carried = best[:, 1:] * (CARRY if self._continuous else 1)
        following = torch.cat([carried, self.blank[:1].expand(len(plans), -1, -1)], 1)
        return Choice(dreamt.actions[rows, 0], following, excess[rows], infinite[rows])

    def _around(self, plans: Tensor, count: int, reach: float) -> Tensor:
        """Candidates `[E, candidates, T, N]`, from timid ones to bold ones."""
        rng = self._rng
        shape = count, *self.blank.shape
        if self._continuous:
            noise = rng.standard_normal(shape, np.float32)
            for t in range(1, self.horizon):
                noise[:, t] = (
                    CORRELATION * noise[:, t - 1] + (1 - CORRELATION**2) ** 0.5 * noise[:, t]
                )
            if self._aims.output_limits:  # a slow machine answers only to a steady change
                noise[::4] = noise[::4, :1]
            scales = reach * np.geomspace(*SCALES, count, dtype=np.float32)
            noise *= scales[:, None, None]
            return (plans[:, None] + torch.from_numpy(noise)).clamp(-2, 2)
        low, high = (bound.astype(int) for bound in self._guides.codec.space.bounds)
        choices = rng.integers(low, high, shape, endpoint=True).astype(np.float32)
        kept = rng.random(shape) < np.linspace(*FOLLOW_CHANCES, count)[:, None, None]
        for t in range(1, self.horizon):
            held = rng.random((count, 1)) < CORRELATION - 0.2
            choices[:, t] = np.where(held, choices[:, t - 1], choices[:, t])
            kept[:, t] = np.where(held, kept[:, t - 1], kept[:, t])
        # Only the first action will be taken, so some differ from the plan in that alone.
        kept[: count // 4] = np.arange(self.horizon)[:, None] > 0
        if self._aims.output_limits:
            choices[-count // 8 :] = choices[-count // 8 :, :1]
            kept[-count // 8 :] = False
        return plans[:, None].where(torch.from_numpy(kept), torch.from_numpy(choices))

    def _dream(self, outlook: Outlook, plans: Tensor) -> tuple[Dreamt, list[Tensor]]:
        """And the features before each action."""
        features = []
        count = len(plans) // len(outlook.last)
        last = outlook.last.repeat_interleave(count, 0)

        def policy(t: int, now: Starts) -> Tensor:
            nonlocal last
            features.append(features_of(outlook.memory, *now))
            actions = self._actions(features[-1], plans[:, t])
            if self._aims.control.limits:
                allowed = self._aims.allowed(actions.numpy(), last.numpy())
                last = actions = torch.from_numpy(allowed).float()
            return actions

        return outlook.dream(policy, count), features

    def _actions(self, features: Tensor, changes: Tensor) -> Tensor:
        codec = self._guides.codec
        outputs = self._guides.outputs(features)
        if self._continuous:
            return codec.actions(outputs, changes)
        return torch.where(changes.isnan(), codec.actions(outputs), changes)

    def _scores(
        self, outlook: Outlook, dreamt: Dreamt, features: list[Tensor], plans: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`[B]`, and the count of steps that each leaves out because their cost is infinite."""
        guides = self._guides
        count = len(plans) // len(outlook.last)
        infinite = torch.zeros(len(plans))
        if self._cost is not None:
            costs = _costs(self._cost, dreamt, self.horizon)
            infinite = costs.isinf().sum(1) * (self.horizon // costs.shape[1])
            scores = -costs.nan_to_num(posinf=0).sum(1)
        elif guides.controller is None:
            last = outlook.last.repeat_interleave(count, 0)
            residuals = self._aims.residuals(dreamt.z, dreamt.actions, last, outlook.step)
            scores = -residuals.square().sum(1)
        elif guides.critic is None:
            scores = returns(dreamt.trajectory(), guides.objective)
        else:
            scores = self._values(outlook, dreamt, features, plans)
        if isinstance(outlook.memory, Ensemble):
            scores = _doubted(scores, dreamt.half_widths[..., outlook.watched], count)
        return scores, infinite

    def _values(
        self, outlook: Outlook, dreamt: Dreamt, features: list[Tensor], plans: Tensor
    ) -> Tensor:
        """As the look-ahead values a choice, less the penalty for changing C's actions."""
        guides = self._guides
        assert guides.critic is not None
        depth = min(outlook.horizon, CRITIC_DEPTH) if self._aims.output_limits else outlook.horizon
        future = dreamt.first(depth).trajectory()
        values = guides.critic(torch.stack(features[:depth], 1), dreamt.actions[:, :depth])
        beyond = guides.value(features_of(outlook.memory, *future.state))
        discounts = guides.objective.discount * (1 - future.ended)
        rewards = guides.objective.counted(future.reward)
        worth = mean_over_depths(rewards, discounts, [*values.unbind(1), beyond])
        changes = plans.square() if self._continuous else plans.isfinite().float()
        count = len(plans) // len(outlook.last)
        error = guides.critic.scale * outlook.errors.value.repeat_interleave(count)
        return worth - CHANGE_PENALTY * error * changes[:, :depth].mean(2).sum(1)


def distance_to(goal: Tensor) -> Cost:
    """From the z `[1, Z]` of a goal. Later steps count for more."""

    def cost(future: Trajectory, _: Tensor) -> Tensor:
        return (future.z - goal).norm(dim=-1) * torch.arange(1, future.z.shape[1] + 1)

    return cost


def _ranked(episodes: int, *keys: Tensor) -> Tensor:
    """`[E, candidates]`, by the least of each key `[B]` in turn. A tie goes to the earlier
    candidate, and so to C."""
    return torch.from_numpy(np.lexsort([key.view(episodes, -1).numpy() for key in keys[::-1]]))


def _doubted(scores: Tensor, half_widths: Tensor, candidates: int) -> Tensor:
    """The band widens where the members disagree. A plan loses the scores' usual spread for each
    doubling of its band over the usual one."""
    scores = scores.view(-1, candidates)
    widths = half_widths.log2().nan_to_num(neginf=0).mean((1, 2)).view_as(scores)
    doubt = (widths - widths.median(1, keepdim=True).values).relu()
    spread = (scores - scores.median(1, keepdim=True).values).abs().median(1, keepdim=True).values
    return (scores - spread * doubt).flatten()


def _costs(cost: Cost, dreamt: Dreamt, horizon: int) -> Tensor:
    """`[B, T]` or `[B, 1]`. Past the steps that were dreamt, the last one is repeated, so that a
    user's function always gets the same shapes."""
    held = torch.arange(horizon).clamp(max=dreamt.z.shape[1] - 1)
    z, reward, ended, state = dreamt.trajectory()
    future = Trajectory(z[:, held], reward[:, held], ended[:, held], state)
    costs = cost(future, dreamt.actions[:, held])
    shapes = (len(z),), (len(z), horizon)
    given = torch.as_tensor(costs) if isinstance(costs, Tensor | np.ndarray) else None
    if given is None or given.shape not in shapes:
        found = type(costs).__name__ if given is None else list(given.shape)
        raise WorldModelsError(
            f"cost must return an array of {list(shapes[0])} or {list(shapes[1])}, not {found}."
        )
    if given.isnan().any() or given.isneginf().any():
        raise WorldModelsError("cost returned NaN or minus infinity.")
    return given.reshape(len(z), -1).double()
