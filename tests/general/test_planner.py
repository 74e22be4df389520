"""The planner, in models whose equations are known."""

import itertools
import math
import time

import numpy as np
import pytest
import torch
from scipy.optimize import LinearConstraint, minimize

from worldmodels import Memory, Mixture, Prediction, WorldModelsError
from worldmodels.config.control_section import Control
from worldmodels.config.model_sections import Plan
from worldmodels.dreams.aims import Aims, Column
from worldmodels.dreams.cross_entropy import Guides
from worldmodels.dreams.dream import Starts
from worldmodels.dreams.fused import FusedEnsemble
from worldmodels.dreams.outlook import Errors, Outlook
from worldmodels.dreams.planner import Planner, Planning
from worldmodels.dreams.returns import Objective, mean_over_depths
from worldmodels.models.critic import DiscreteCritic
from worldmodels.models.ensemble import Ensemble
from worldmodels.task import ActionSpace, Task

BOX = ActionSpace.between("box", (1,), "float32", [-1], [1])
SWITCH = ActionSpace.between("discrete", (), "int64", 0, 1)
COLUMNS = {"y": Column("observation", 0), "u": Column("action", 0)}


class Lag(Memory):
    """y' = 0.8 y + 0.4 u, which is also the reward."""

    def __init__(self, space=BOX):
        super().__init__(1, space)

    def initial(self, batch):
        return torch.zeros(batch, 1)

    def features(self, state):
        return state

    def step(self, state, z, action):
        mean = 0.8 * z + 0.4 * action
        mixture = Mixture.normal(mean, torch.full_like(mean, math.log(0.01)))
        return state, Prediction(mixture, mean[:, 0], mean[:, 0] * 0 - 30)


def task_of(space):
    return Task(env_id="", action_space=space, state_shape=(1,))


def planner_of(memory=None, guides=None, cost=None, plan=None, episodes=1, **control):
    memory = memory or Lag()
    planning = Planning(
        Plan(**{"horizon": 6} | (plan or {})), cost, Control(**control), bool(guides)
    )
    task = task_of(memory.codec.space)
    return Planner(memory, guides or Guides(memory.codec), planning, COLUMNS, task, episodes)


def decide(planner, *levels):
    rows = np.arange(len(levels))
    now = Starts(torch.tensor(levels)[:, None].float(), planner._memory.initial(len(levels)))
    actions = planner.decide(now, rows)
    planner.remember(now, actions, rows)
    planner.steps += 1
    return actions[:, 0].tolist()


def closed_loop(planner, steps, y=0.0, plant=lambda y, u: 0.8 * y + 0.4 * u):
    levels, inputs = [], []
    for _ in range(steps):
        inputs += decide(planner, y)
        levels.append(y := plant(y, inputs[-1]))
    return np.array(levels), np.array(inputs)


@pytest.mark.parametrize("seed", range(6))
def test_a_plan_is_the_optimum_that_scipy_finds(seed):
    rng = np.random.default_rng(seed)
    y, last, wanted = rng.uniform([-0.3, -0.2, -2], [0.1, 0.2, 2])
    limits = {"y": {"max": 0.4}, "u": {"min": -0.6, "rate": 0.5}}
    # With 3 steps, every one is a knot.
    planner = planner_of(plan={"horizon": 3}, track={"y": wanted}, limits=limits, weights={"y": 2})
    planner.follow(torch.tensor([[last]]).float(), np.arange(1))
    free = y * 0.8 ** np.arange(1, 4)
    forced = np.tril(0.4 * 0.8 ** np.subtract.outer(range(3), range(3)))
    band = 2 * 1.6449 * 0.01 * np.sqrt([1, 2, 3])
    moves, before = np.eye(3) - np.eye(3, k=-1), np.array([last, 0, 0])
    best = minimize(
        lambda u: (
            2 * sum((free + forced @ u - wanted) ** 2) + 0.3 * sum((moves @ u - before) ** 2) / 4
        ),
        np.zeros(3),
        bounds=[(-0.6, 1)] * 3,
        constraints=[
            LinearConstraint(forced, ub=0.4 - band - free),
            LinearConstraint(moves, before - 0.5, before + 0.5),
        ],
        tol=1e-10,
    )
    assert decide(planner, y) == pytest.approx(best.x[:1], abs=2e-3)
    assert not planner.decisions[0].violations


def test_a_wrong_model_leaves_no_offset():
    levels, _ = closed_loop(
        planner_of(track={"y": 0.5}), 130, plant=lambda y, u: 0.7 * y + 0.3 * u - 0.1
    )
    assert abs(levels[8] - 0.5) > 0.1 and abs(levels[-1] - 0.5) < 0.005


def test_the_band_widens_when_the_machine_is_noisier_than_the_model_knows():
    rng = np.random.default_rng(0)
    planner = planner_of(track={"y": 2}, limits={"y": {"max": 1}})
    levels, _ = closed_loop(
        planner, 100, plant=lambda y, u: 0.8 * y + 0.4 * u + rng.normal(0, 0.05)
    )
    assert 0.8 < levels[20:].max() < 1


def test_one_wild_reading_is_soon_forgotten():
    planner = planner_of(track={"y": 0.5}, limits={"y": {"max": 1}})
    closed_loop(planner, 2)
    assert decide(planner, 9999.0) == [-1]
    assert closed_loop(planner, 10)[0][-1] == pytest.approx(0.5, abs=0.05)


def test_a_schedule_is_met_on_time():
    levels, _ = closed_loop(planner_of(track={"y": [(0, 0), (5, 0.3)]}, smoothing=0), 7)
    assert levels == pytest.approx([0, 0, 0, 0, 0.3, 0.3, 0.3], abs=0.01)


@pytest.mark.parametrize("cost", [None, lambda future, _: -future.z[..., 0]])
def test_a_limit_that_no_plan_keeps_is_reported_and_broken_least(cost, caplog):
    aim = {"cost": cost} if cost else {"track": {"y": 2}}
    planner = planner_of(limits={"y": {"max": 0.5}}, **aim)
    assert decide(planner, 2.0) == [-1]
    assert planner.decisions[0].violations == {"y": pytest.approx(1.2 - 0.5 + 0.033, abs=1e-3)}
    assert "No plan is sure to keep y" in caplog.text
    levels, _ = closed_loop(planner, 15, y=1.2)
    assert 0.25 < levels[3:].max() < 0.5 and not planner.decisions[0].violations


def test_with_limits_alone_the_inputs_move_only_to_keep_them():
    planner = planner_of(limits={"y": {"max": 1}})
    planner.follow(torch.tensor([[0.25]]), np.arange(1))
    assert closed_loop(planner, 3)[1] == pytest.approx(0.25)
    planner.follow(torch.tensor([[0.9]]), np.arange(1))
    assert 0.9 < closed_loop(planner, 20, y=0.244)[0].max() < 1


def test_a_switch_tracks_a_set_point_under_a_limit():
    planner = planner_of(Lag(SWITCH), track={"y": 1.5}, limits={"y": {"max": 1.3}})
    levels, inputs = closed_loop(planner, 25)
    assert set(inputs) == {0, 1} and levels.max() < 1.3 and levels[10:].mean() > 0.9


def test_inputs_keep_their_limits_after_rounding():
    rng = np.random.default_rng(0)
    for low, high, rate in rng.uniform([-1, 0, 0.01], [0, 1, 0.5], (30, 3)):
        control = Control(limits={"u": {"min": low, "max": high, "rate": rate}})
        last = torch.tensor(rng.uniform(low, high, (50, 1))).float()
        wanted = torch.tensor(rng.normal(size=(50, 1)))
        taken = Aims(control, COLUMNS, task_of(BOX)).allowed_exactly(wanted, last).double()
        assert low <= taken.min() and taken.max() <= high and (taken - last).abs().max() <= rate


def test_an_input_outside_its_limits_returns_at_its_rate():
    planner = planner_of(track={"y": 2}, limits={"u": {"max": 0.2, "rate": 0.25}})
    planner.follow(torch.ones(1, 1), np.arange(1))
    assert closed_loop(planner, 1)[1] == [0.75]
    assert planner.decisions[0].violations == {"u": pytest.approx(0.55)}
    assert closed_loop(planner, 4, y=0.3)[1] == pytest.approx([0.5, 0.25, 0.2, 0.2])


def test_an_infinite_cost_is_never_passed_in_silence(caplog):
    def too_high(future, _):
        return torch.where(future.z[..., 0] > 0.6, math.inf, -future.z[..., 0])

    planner = planner_of(cost=too_high)
    assert decide(planner, 2.0)[0] < -0.5
    assert planner.decisions[0].violations == {"cost": 1} and "infinite" in caplog.text
    with pytest.raises(WorldModelsError, match="infinite for every plan"):
        decide(planner_of(cost=lambda *x: too_high(*x).sum(1)), 2.0)


@pytest.mark.parametrize("aim", [{"track": {"y": 1}}, {"cost": lambda x, _: -x.z[:, 29, 0]}])
def test_a_decision_ends_within_its_time(aim, monkeypatch, caplog):
    ticks = itertools.count(1)
    clock = [0.0]

    class Slow(Lag):
        def step(self, *inputs):
            clock[0] = next(ticks) / 1000
            return super().step(*inputs)

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    planner = planner_of(Slow(), plan={"horizon": 30, "milliseconds": 10}, **aim)
    assert decide(planner, 0.0)[0] > 0
    assert clock[0] <= 0.01 and 3 < planner.decisions[0].horizon < 10
    assert "plan.milliseconds lets the planner look only" in caplog.text


class Steep(torch.nn.Module):
    """A critic whose value is y."""

    scale = torch.ones(())

    def forward(self, features, actions):
        return features[..., 0]


def test_the_planner_leaves_c_only_by_what_outweighs_the_models_error():
    guides = Guides(Lag().codec, lambda x: x[:, :1] * 0, Steep(), Objective(discount=0.9))
    planner = planner_of(guides=guides, episodes=2)
    alone = planner_of(guides=guides)
    exact, taken = 0.0, []
    for step in range(12):
        taken.append(decide(planner, exact, 30.0 * (-1) ** step))
        assert decide(alone, exact) == pytest.approx(taken[-1][:1], abs=1e-6)
        exact = 0.8 * exact + 0.4 * taken[-1][0]
    trusted, doubted = np.mean(taken[1:], 0)
    assert trusted > 0.15 and abs(doubted) < 0.03


def test_the_look_ahead_overrules_c_only_where_the_model_has_been_right():
    memory = Lag(SWITCH)
    critic = DiscreteCritic(2, [], memory.codec).requires_grad_(False)
    critic.head.weight.copy_(torch.tensor([[1.0, 0], [0, 0], [0, 0]]))
    guides = Guides(memory.codec, lambda x: x[:, :1] * 0 - 2, critic, Objective(discount=0.9))
    planner = planner_of(memory, guides, episodes=2)
    assert decide(planner, 0.0, 0.0) == [1, 1]
    assert decide(planner, 0.4, 4.0) == [1, 0]


def test_the_mean_over_depths_is_that_of_each_return():
    rewards, discounts = torch.tensor([[1.0, 2.0]]), torch.tensor([[0.5, 0.2]])
    found = mean_over_depths(rewards, discounts, torch.tensor([[10.0], [20.0], [30.0]]).unbind())
    assert found.item() == pytest.approx((10 + (1 + 10) + (1 + 1 + 3)) / 3)
    capped = Objective((0, 5), cap=2, cap_window=2).counted(torch.tensor([[9.0, 1, -1, 3]]))
    assert capped.tolist() == [[4, 0, 0, 3]]


def random_ensemble(layers):
    torch.manual_seed(0)
    space = ActionSpace.between("box", (2,), "float32", [0, 0], [1, 1])
    model = Ensemble(3, space, input_layers=layers, context=6).requires_grad_(False)
    for tensor in *model.parameters(), model.whitening, model.window_centre, model.gain:
        tensor += 0.1 * torch.randn_like(tensor)
    model.line.weights.normal_(0, 0.05)
    model.line.spreads.uniform_(0.1, 0.2)
    model.line.columns.centre.normal_()
    model.line.columns.scale.uniform_(1, 2)
    model.disturbances = (1,)
    return model


@pytest.mark.parametrize(("seen", "layers"), [(0, [8]), (1, [8, 7]), (3, [8, 7, 9]), (9, [8, 7])])
def test_the_fused_ensemble_agrees_with_its_steps(seen, layers):
    model = random_ensemble(layers)
    state = model.initial(2)
    for _ in range(seen):
        state = model.advance(state, torch.randn(2, 3), torch.rand(2, 2))
    errors = Errors(torch.randn(2, 3) * torch.tensor([0.1, 0, 0.1]), torch.rand(2, 3) + 1, None)
    known = torch.randn(2, 11, 3) if seen % 2 else None
    now, actions = Starts(torch.randn(2, 3), state), torch.rand(8, 11, 2)
    plain, fused = (
        Outlook(model, now, torch.zeros(2, 2), 0, known, errors, [0], 11).respond(actions, path)
        for path in (None, FusedEnsemble(model))
    )
    torch.testing.assert_close(fused, plain, atol=1e-5, rtol=1e-5)


def blank_ensemble():
    """y' = y + u, and its band is as wide as one deviation."""
    model = Ensemble(1, BOX, input_layers=[1], context=1).requires_grad_(False)
    model.line.weights[:, 1] = 1
    model.line.spreads.fill_(0.1)
    model.calibration.multiples.fill_(1)
    model.calibration.horizon.fill_(100)
    return model


def test_the_horizon_ends_where_the_held_out_error_says(caplog):
    model = blank_ensemble()
    for measured, useless_from, horizon in (100, 100, 6), (100, 4, 4), (2, 100, 2):
        model.calibration.horizon.fill_(measured)
        model.calibration.multiples.fill_(1)[useless_from:] = 17
        decide(planner := planner_of(model, track={"y": 1}), 0.0)
        assert planner.decisions[0].horizon == horizon
    assert "held-out error lets the planner look only 4 steps" in caplog.text


def test_a_plan_on_which_the_members_disagree_ranks_lower():
    def pushed(disagreement):
        model = blank_ensemble()
        # Two members part ways where u is over 0, and their mean stays the same.
        network = model.dynamics
        network.first.zero_()[:, 1] = 8
        network.first_further.zero_()
        network.first_bias.fill_(-4)
        network.last[:2, 0, 0] = torch.tensor([disagreement, -disagreement])
        planner = planner_of(model, cost=lambda x, _: -x.z[:, 0, 0], plan={"horizon": 1})
        return decide(planner, 0.0)[0]

    assert pushed(0.0) == 1 and 0 < pushed(0.5) < 0.7
