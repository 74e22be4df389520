"""The shipped viewers. How long their dreams last is measured in benchmarks/dreams.py."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from PIL import Image

import worldmodels
from tests.toy import QUICK, printed_by
from worldmodels.dreams.dream import Sampling, Starts, imagine_actions
from worldmodels.envs.simulator import Simulator
from worldmodels.models.viewer import CHANGE, CONTEXT, ViewerMemory
from worldmodels.runs.lookup import find_run
from worldmodels.runs.viewer import Viewer, whole_frames
from worldmodels.task import ActionSpace


def small_memory(passes):
    return ViewerMemory((32, 32, 3), ActionSpace.of(spaces.Discrete(2)), 12, passes, 0.1)


def dream(memory, z, actions, temperature=1.0):
    starts = Starts(z, memory.initial(len(z)))
    return imagine_actions(memory, starts, actions, Sampling(temperature), np.random.default_rng(0))


@pytest.mark.parametrize("temperature", [1.0, 0.25])
def test_an_ideal_denoiser_draws_from_its_distribution(temperature):
    """Given a normal change and normal noise, the best guess has a closed form."""
    mean, std = 0.4, 0.3
    memory = small_memory(passes=200)

    def ideal(noisy, time, *_):
        gain = time * std**2 / ((time * std) ** 2 + (1 - time) ** 2)
        return mean + gain * (noisy - time * mean), None

    memory.denoise = ideal
    z = torch.full((200, memory.latent_dim), -0.2)
    change = (dream(memory, z, torch.zeros(200, 1, 1), temperature).z[:, 0] - z) / CHANGE
    assert float(change.mean()) == pytest.approx(mean, abs=0.01)
    assert float(change.std()) == pytest.approx(std * temperature**0.5, rel=0.03)


def test_m_sees_the_last_frames_and_actions_and_a_first_frame_stands_still():
    memory = small_memory(passes=1)
    shown = []

    def count_up(noisy, time, seen, actions, doubt):
        shown.append((seen[0, :, 0].tolist(), actions[0].tolist()))
        return torch.full_like(noisy, 0.125 / CHANGE), None

    memory.denoise = count_up
    dream(
        memory,
        torch.full((1, memory.latent_dim), 0.125),
        torch.tensor([[1.0, 0, 0, 1, 1]]).mT[None],
    )
    assert CONTEXT == 4
    assert shown[1] == ([0.125, 0.125, 0.125, 0.25], [[0, 0], [0, 0], [0, 1], [1, 0]])
    assert shown[4] == ([0.25, 0.375, 0.5, 0.625], [[1, 0], [1, 0], [0, 1], [0, 1]])


def frames_under(name, actions, steps, first=()):
    """From the same opening and with the same noise, for each action that is held."""
    viewer = Viewer(find_run(name))
    episodes = viewer.dream_episodes(None)
    for action in actions:
        episodes.reset(1, np.random.default_rng(0))
        for each in [*first, *[action] * steps]:
            episodes.step([each])
        yield viewer.decode(episodes.now.z)[0].astype(float)


def middle_of(mask):
    return np.nonzero(mask)[1].mean() / mask.shape[1]


def test_steering_left_swings_the_road_to_the_right():
    frames = frames_under("carracing", [[-1, 0.2, 0], [1, 0.2, 0]], 4, first=[[0, 1, 0]] * 12)
    left, right = (middle_of(np.ptp(frame[10:40], axis=2) < 12) for frame in frames)
    assert left > right + 0.15


def test_doom_shows_the_wall_that_the_player_walks_to():
    """A side wall reaches above the far one, where there is otherwise grey ceiling."""
    frames = frames_under("takecover", [2, 1], 20)
    left, right = (middle_of(frame[:28, :, 0] > frame[:28, :, 2] + 15) for frame in frames)
    assert left < 0.3 and right > 0.7


@pytest.mark.parametrize("name", ["carracing", "takecover"])
def test_the_agent_sees_in_a_whole_frame_what_it_would_in_the_game(name):
    viewer = Viewer(find_run(name))
    own = viewer.run.env
    with Simulator(own) as game, Simulator(whole_frames(own, viewer.vae.state_shape)) as whole:
        wanted, frame = game.reset(3), whole.reset(3)
    (found,) = viewer.onlooker(1).states(frame[None])
    assert np.abs(found - wanted.astype(float)).mean() < 3


def test_the_agents_own_dream_can_still_be_filmed():
    worldmodels.dream(pretrained="takecover", output="whole.gif", steps=3, **QUICK)
    printed_by("dream", "strip.gif", "--pretrained", "takecover", "--no-viewer", "--steps", 3)
    with Image.open("whole.gif") as whole, Image.open("strip.gif") as strip:
        assert whole.height > 2 * strip.height
