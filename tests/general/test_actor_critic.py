"""The general learner's targets and its look-ahead, against plain loops."""

from itertools import product

import numpy as np
import pytest
import torch
from gymnasium import spaces

from worldmodels.config.model_sections import AcTraining
from worldmodels.dreams.dream import Sampling, Starts
from worldmodels.dreams.look_ahead import LookAhead, Looking
from worldmodels.episode import Ending, Episode
from worldmodels.models import kinds
from worldmodels.models.critic import new_critic
from worldmodels.models.layers import Units
from worldmodels.models.memory import features_of, observe
from worldmodels.models.train_state import Averaging, Optimiser, TrainState
from worldmodels.replay import history as histories
from worldmodels.replay.frames import Frames
from worldmodels.replay.history import History
from worldmodels.task import ActionSpace, Task
from worldmodels.training.actor_critic import ActorCritic, update_alone
from worldmodels.training.actor_critic_loss import Goal
from worldmodels.training.experience import FixedLatents
from worldmodels.training.joint import _lambda_returns

TWO = ActionSpace.of(spaces.Discrete(2))
TASK = Task(env_id="", action_space=TWO, state_shape=(8, 8, 1))


def networks(space):
    torch.manual_seed(0)
    sizes = {"latent_dim": 3, "action_space": space, "hidden_units": 4, "n_gaussians": 1}
    memory = kinds.new_memory(sizes | {"kind": "change_lstm", "input_layers": [8]})
    critic = new_critic({"n_features": 7, "critic_layers": [8], "action_space": space})
    for weight in (*memory.parameters(), *critic.parameters()):
        torch.nn.init.normal_(weight, std=0.4)
    return memory.requires_grad_(False), critic.requires_grad_(False)


@pytest.mark.parametrize(
    ("space", "choices"),
    [
        (spaces.Discrete(3, start=-1), [(-1, 0, 1)]),
        (spaces.MultiDiscrete([2, 3]), [(0, 1), (0, 1, 2)]),
    ],
)
def test_looking_ahead_averages_the_values_seen_from_each_depth(space, choices):
    memory, critic = networks(ActionSpace.of(space))
    every = torch.tensor(list(product(*choices))).float()

    def greedy(z, state):
        values = critic(features_of(memory, z, state).expand(len(every), -1), every)
        return every[values.argmax()][None].clone(), values.max()

    def worth(z, state, action):
        seen = [critic(features_of(memory, z, state), action)[0]]
        earned, reached = 0, 1
        for _ in range(2):
            state, expected = memory.step(state, z, action)
            z = expected.z.average()
            reward, end_logit = expected.outcome(z)
            earned += reached * reward[0]
            reached *= 0.9 * (1 - end_logit[0].sigmoid())
            action, value = greedy(z, state)
            seen.append(earned + reached * value)
        return sum(seen) / 3

    now = Starts(torch.randn(2, 3), torch.randn(2, 8))
    wanted = []
    for row in range(2):
        one = now.take(slice(row, row + 1))
        for place, options in enumerate(choices):
            for option in options:
                action, _ = greedy(*one)
                action[0, place] = option
                wanted.append(worth(*one, action))
    found = LookAhead(memory, critic, Looking(2, 0.9, 1.0, True)).values(now)
    torch.testing.assert_close(found.flatten(), torch.stack(wanted))


def test_where_no_episode_ends_an_offset_does_not_change_the_look_ahead():
    memory, critic = networks(ActionSpace.of(spaces.Discrete(3)))
    look_ahead = LookAhead(memory, critic, Looking(3, 0.9, 1.0, False))
    now = Starts(torch.randn(20, 3), torch.randn(20, 8))
    plain = look_ahead.values(now)
    memory.reward_mean += 100
    critic.centre += 1000
    torch.testing.assert_close(look_ahead.values(now) - 1000, plain, rtol=0, atol=1e-3)


@pytest.mark.parametrize("horizon", [0, 2])
def test_the_critic_learns_from_m_what_actions_that_were_never_taken_are_worth(horizon):
    space = ActionSpace.of(spaces.Discrete(4))
    memory, _ = networks(space)
    rng = np.random.default_rng(0)
    only_the_first = Episode(np.ones((20, 2, 3)), np.zeros((20, 1)), np.zeros(20))
    history = History.of(TASK, "", [only_the_first])
    sizes = {"n_features": 7, "n_outputs": 4, "critic_layers": [16], "action_space": space}
    controller, critic = (
        TrainState(model, Optimiser(0.01, averaging=Averaging(0.5)), torch.device("cpu"))
        for model in (kinds.new_controller(sizes | {"kind": "linear"}), new_critic(sizes))
    )
    experience = FixedLatents(memory, history, 0)
    now = experience.reader(*experience.draw(1, rng)).starts
    every = torch.arange(4.0)[:, None]
    _, expected = memory.step(now.state.expand(4, -1), now.z.expand(4, -1), every)
    rewards = expected.outcome(expected.z.average()).reward
    settings = AcTraining(horizon=horizon, look_ahead=1, dreams=16)
    goal = Goal(discount=0.0, entropy_gap=1.0, least_scale=float(rewards.std()), can_end=False)
    critic.model.scale.fill_(goal.least_scale)
    learner = ActorCritic(
        settings, goal, experience, Sampling(0), controller, critic, None, torch.zeros(()), rng
    )
    update_alone(learner, 80, graphed=False)
    values = critic.average(features_of(memory, *now).expand(4, -1), every)
    assert ((values - rewards).std() < 0.3 * rewards.std()) == bool(horizon)


def test_the_expected_value_weighs_every_action_by_its_chance():
    _, critic = networks(ActionSpace.of(spaces.MultiDiscrete([2, 3])))
    features = torch.randn(1, 7)
    first, second = torch.tensor([0.3, 0.7]), torch.tensor([0.1, 0.5, 0.4])
    wanted = sum(
        first[i] * second[j] * critic(features, torch.tensor([[i, j]]).float())
        for i, j in product(range(2), range(3))
    )
    torch.testing.assert_close(critic.expected(features, torch.cat([first, second])), wanted)


def test_watching_gives_every_state_and_the_predictions_of_unrolling():
    memory, _ = networks(TWO)
    z, actions = torch.randn(3, 6, 3), torch.randint(2, (3, 5, 1)).float()
    states, watched = memory.watch(memory.initial(3), z[:, :-1], actions)
    _, unrolled = memory.unroll(memory.initial(3), z[:, :-1], actions)
    torch.testing.assert_close(states, observe(memory, z, actions))
    torch.testing.assert_close(watched.z.mean, unrolled.z.mean)


def test_an_offset_on_every_reward_costs_m_no_precision():
    rewards = torch.randn(50, generator=torch.Generator().manual_seed(0))
    found = []
    for offset in 0, 100:
        memory, _ = networks(TWO)
        units = Units(torch.zeros(3), torch.ones(3), torch.ones(3), rewards + offset)
        memory.fit_units(units, trained=False)
        z = torch.ones(50, 3)
        _, expected = memory.step(memory.initial(50), z, torch.zeros(50, 1))
        loss, _ = expected.reward_loss(z, rewards + offset, memory.reward_std)
        found.append([loss, expected.outcome(z).reward - offset])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


def episode(length, ending=Ending.TRUNCATED):
    rng = np.random.default_rng(length)
    frames = np.full((length + 1, 8, 8, 1), length, np.uint8)
    actions = np.zeros((length, 1))
    return Episode(frames[:-1], actions, rng.normal(size=length), ending, frames[-1])


def test_every_rows_return_is_the_lambda_return_within_its_episode():
    episodes = [episode(4, Ending.TERMINATED), episode(1), episode(6, Ending.CUT_SHORT)]
    history = History.of_frames(TASK, episodes)
    values = np.random.default_rng(0).normal(size=14).astype(np.float32)
    found = _lambda_returns(history, values, 0.9, 0.7)
    for first, each in zip((0, 5, 7), episodes, strict=True):
        ahead = values[first + 1 : first + len(each) + 1].copy()
        ahead[-1] *= each.ending != Ending.TERMINATED
        for t in range(len(each)):
            left = len(each) - t
            n_step = [
                each.rewards[t : t + n] @ 0.9 ** np.arange(n) + 0.9**n * ahead[t + n - 1]
                for n in range(1, left + 1)
            ]
            shares = [0.3 * 0.7**n for n in range(left - 1)] + [0.7 ** (left - 1)]
            assert found[first + t] == pytest.approx(np.dot(shares, n_step), abs=1e-5)


def test_only_the_newest_frames_stay_in_memory(monkeypatch):
    monkeypatch.setattr(histories, "FRAME_BYTES", 64 * 10)
    episodes = [episode(length) for length in (6, 2, 3, 4)]
    history = History.of_frames(TASK, episodes[:1]).extended(episodes[1:])
    newest = history.with_frames()
    assert history.lengths.tolist() == [6, 2, 3, 4]
    assert newest.lengths.tolist() == [frames[0, 0, 0, 0] for frames in newest.frames] == [3, 4]
    rewards = np.concatenate([each.rewards for each in episodes[2:]])
    np.testing.assert_allclose(newest.at_steps(newest.rewards), rewards, rtol=1e-6)


def test_the_frame_before_an_episodes_first_is_itself():
    numbered = np.split(np.arange(9, dtype=np.uint8), [4, 6])
    rows = np.array([2, 3, 4, 5, 5, 0, 1, 8, 6])
    frames, previous = Frames(numbered, torch.device("cpu")).at(rows)
    assert frames.tolist() == rows.tolist()
    assert previous.tolist() == [1, 2, 4, 4, 4, 0, 0, 7, 6]
