import numpy as np
import pytest
import torch

from tests.toy import write_numbered
from worldmodels.dreams.cpu import FastDream
from worldmodels.dreams.dream import Dream, Starts, Trial, dream_returns, random_moments, starts_at
from worldmodels.episode import Episode
from worldmodels.models.mdn_rnn import END_PRIOR, Memory
from worldmodels.runs.validation import horizon_return, is_exploited
from worldmodels.store.recording import Recording
from worldmodels.store.writer import EpisodeWriter
from worldmodels.task import ActionSpace
from worldmodels.training.fitness import shortfall_shares

SPACE = ActionSpace.spanning(np.array([-1.0]), np.array([1.0]))


@pytest.fixture
def memory():
    torch.manual_seed(0)
    return Memory(3, SPACE, 8, 2)


def returns(memory, population, trial, sampling="blend"):
    starts = Starts(
        *torch.randn(4, 19, generator=torch.Generator().manual_seed(0)).split([3, 8, 8], 1),
        torch.zeros(4, 0, 3),
    )
    rng = np.random.default_rng(0)
    return dream_returns(Dream(memory, 1.0, sampling), memory.codec, population, starts, trial, rng)


@pytest.mark.parametrize("sampling", ["blend", "mixture"])
def test_a_population_in_one_batch_equals_its_members_alone(memory, sampling):
    population, trial = torch.randn(5, 12, 1), Trial(6, action_noise=0.1)
    together = returns(memory, population, trial, sampling)
    alone = torch.cat([returns(memory, member[None], trial, sampling) for member in population])
    torch.testing.assert_close(together, alone, atol=1e-5, rtol=0)
    assert together.std(0).min() > 1e-4


@pytest.mark.parametrize(
    ("trial", "expected"),
    [
        (Trial(4), 8 + 4 + 2 + 1),
        (Trial(4, reward_range=(0, 4)), 4 + 2 + 1 + 0.5),
        (Trial(4, cap=2, cap_window=2), 4 + 3),
        (Trial(3, cap=1, cap_window=2), 2 + 1),
    ],
)
def test_returns_by_hand_for_reward_8_and_even_odds_of_ending(memory, trial, expected):
    with torch.no_grad():
        memory.outcome_head[2].weight.zero_()
        memory.outcome_head[2].bias.copy_(torch.tensor([8, -END_PRIOR]))
    np.testing.assert_allclose(returns(memory, torch.zeros(1, 12, 1), trial), expected, rtol=1e-6)


@pytest.mark.parametrize("temperature", [0.0, 1.3])
@pytest.mark.parametrize(("n_gaussians", "layers"), [(0, []), (1, [9, 6]), (2, []), (4, [6])])
def test_the_fast_dream_equals_the_plain_one(n_gaussians, layers, temperature):
    torch.manual_seed(0)
    memory = Memory(3, SPACE, 8, n_gaussians, layers)
    memory.rescale_rewards(2.0, 3.0, keep_predictions=False)
    starts = Starts(*torch.randn(5, 19).split([3, 8, 8], 1), torch.randn(5, 3, 3))
    starts.surprises[0, 1:] = torch.nan
    plain, fast = Dream(memory, temperature), FastDream(memory, temperature)
    for copies in 7, 1:
        for dream in plain, fast:
            dream.reset(starts, np.random.default_rng(0), copies)
        for actions in torch.randn(6, copies, 5, 1):
            population = torch.randn(copies, 12, 2)
            found = [
                (*dream.step(actions), *dream.state, dream.steering(population)())
                for dream in (plain, fast)
            ]
            torch.testing.assert_close(*found, atol=1e-5, rtol=0)
            torch.testing.assert_close(*(step[2] for step in found), atol=0, rtol=1e-4)


def test_a_start_remembers_only_earlier_steps_of_its_own_episode(memory, tmp_path):
    with Recording(write_numbered(tmp_path / "a.h5", [5, 9], latent=True)) as file:
        starts = starts_at(memory, [(file, 5), (file, 7), (file, 13)], warm_up=4)
    assert starts.z[:, :2].tolist() == [[1, 0], [1, 2], [1, 8]]
    assert not starts.h[0].any()
    for row, steps in (1, [0, 1]), (2, [4, 5, 6, 7]):
        inputs = torch.tensor([[[1.0, t, 0, t] for t in steps]])
        torch.testing.assert_close(starts.h[row], memory.lstm(inputs)[0][0, -1], atol=1e-5, rtol=0)


def test_recorded_surprises_and_recorded_actions_give_back_the_recording(memory, tmp_path):
    with Recording(write_numbered(tmp_path / "a.h5", [9, 5], latent=True)) as file:
        starts = starts_at(memory, [(file, 4)], warm_up=2, ahead=6)
    dream = Dream(memory, 1.0, "recorded")
    dream.reset(starts, np.random.default_rng(0))
    z = torch.cat([dream.step(torch.full((1, 1, 1), float(t)))[0][0] for t in range(4, 10)])
    np.testing.assert_allclose(z[:4], [[0, t, 0] for t in range(5, 9)], atol=1e-4)
    assert starts.surprises[0, 4:].isnan().all() and z.isfinite().all()


def test_hard_starts_are_drawn_by_how_far_they_fall_short():
    np.testing.assert_allclose(shortfall_shares(np.array([5.0, 9, 2, 4, 7])), [0, 0, 0.75, 0.25, 0])
    np.testing.assert_allclose(shortfall_shares(np.ones(4)), 0.25)


def test_stalled_moments_are_left_out(tmp_path):
    with EpisodeWriter(tmp_path / "a.h5", latent=True) as writer:
        writer.add([Episode(np.zeros((40, 2, 3)), np.zeros((40, 1)), np.arange(40) == 20)])
    with Recording(tmp_path / "a.h5") as file:
        rows = {row for _, row in random_moments([file], 500, 2, np.random.default_rng(0))}
    assert rows == {*range(8), 21, 22}


def test_the_real_score_measures_what_the_dream_does():
    rewards = [np.array([1.0, 2, 4, 8]), np.array([16.0])]
    episodes = [Episode(r, r, r) for r in rewards]
    assert horizon_return(episodes, 2) == pytest.approx(np.mean([3, 6, 12, 8, 16]))
    assert is_exploited(30, 9, episodes, 2)
    assert not is_exploited(11, 9, episodes, 2)
