import json
import sys

import gymnasium as gym
import numpy as np
import pytest

import worldmodels
from tests.toy import FIXTURES, QUICK, wm
from worldmodels import WorldModelsError
from worldmodels.runs.lookup import pretrained_folder, pretrained_names


def listing(name):
    return {path.name: path.stat().st_size for path in pretrained_folder(name).iterdir()}


@pytest.mark.parametrize("name", ["carracing", "takecover"])
def test_each_is_small_and_dreams_without_writing_to_its_folder(name):
    before = listing(name)
    assert sum(before.values()) < 10e6
    assert worldmodels.dream(pretrained=name, steps=4, **QUICK).as_posix() == "dream.gif"
    assert listing(name) == before


def test_carracing_drives():
    agent, env = worldmodels.load_agent("carracing"), gym.make("CarRacing-v3")
    observation, total = env.reset(seed=0)[0], 0
    for _ in range(200):
        observation, reward, *_ = env.step(agent.act(observation))
        total += reward
    assert total > 120  # a car that goes straight on leaves the road with under 60


@pytest.mark.slow
def test_takecover_dodges():
    options = ["eval", "--pretrained", "takecover", "-n", 4, "--json", "--workers", 2]
    result = wm(*options, "--quiet")
    assert json.loads(result.stdout)["mean"] > 500  # random play lasts about 300
    assert result.stderr == ""


def test_the_dream_of_doom_needs_no_doom(monkeypatch):
    monkeypatch.setitem(sys.modules, "vizdoom.gymnasium_wrapper", None)
    monkeypatch.delitem(gym.registry, "VizdoomTakeCover-v1", raising=False)
    env = gym.make("worldmodels/Dream-v0", run="takecover", observation="pixels")
    assert env.reset(seed=0)[0].std() > 5
    assert env.step(1)[1] == pytest.approx(4, abs=0.5)


def test_a_run_folder_of_the_same_name_wins(finished):
    finished.rename("carracing")
    assert gym.make("worldmodels/Dream-v0", run="carracing").action_space == gym.spaces.Discrete(4)


def test_an_unknown_name_lists_the_known():
    with pytest.raises(WorldModelsError, match=", ".join(pretrained_names())):
        worldmodels.evaluate(pretrained="pong")


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (np.full((96, 96, 3), np.nan), "NaN"),
        (np.zeros((64, 64, 3), np.uint8), r"shape \(96, 96, 3\)"),
        (np.zeros((1, 96, 96, 3), np.uint8), "shape"),
        (None, "array of numbers"),
    ],
)
def test_a_refused_observation_leaves_the_agent_as_it_was(bad, cause):
    frames = np.load(FIXTURES / "released-agents" / "carracing_actions.npz")["frames"]
    calm, disturbed = (worldmodels.load_agent("carracing") for _ in range(2))
    for frame in frames:
        with pytest.raises(WorldModelsError, match=cause):
            disturbed.act(bad)
        assert np.array_equal(disturbed.act(frame), calm.act(frame))
