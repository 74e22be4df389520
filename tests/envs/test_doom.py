import sys

import gymnasium as gym
import numpy as np
import psutil
import pytest

import worldmodels
from tests.toy import QUICK
from worldmodels import WorldModelsError, load_config
from worldmodels.agents.jobs import Play, play_here
from worldmodels.envs.simulator import Simulator
from worldmodels.episode import Ending


def episodes(fast, limit):
    general = load_config("takecover", {"general.max_episode_steps": limit}).general
    with Simulator(general, fast=fast) as simulator:
        jobs = (Play(general, "random", [seed], hold=8, keep_states=True) for seed in (1, 2))
        return [play_here([simulator], job)[0] for job in jobs]


@pytest.mark.parametrize(
    ("limit", "ending"), [(2100, Ending.TERMINATED), (40, Ending.TRUNCATED), (42, Ending.TRUNCATED)]
)
def test_the_fast_path_gives_the_stock_episodes(limit, ending):
    for fast, stock in zip(episodes(True, limit), episodes(False, limit), strict=True):
        assert fast.ending == stock.ending == ending
        assert ending == Ending.TERMINATED or fast.rewards.sum() == limit
        np.testing.assert_array_equal(fast.rewards, stock.rewards)
        np.testing.assert_array_equal(fast.states, stock.states)
        assert fast.states.any((1, 2, 3)).all()  # the black frame after death is not a state


def test_the_engine_leaves_no_file_and_no_process(tmp_path):
    worldmodels.record("takecover", "run", episodes=2, **QUICK)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
    assert "vizdoom" not in [child.name() for child in psutil.Process().children()]


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "vizdoom.gymnasium_wrapper", None)
    monkeypatch.delitem(gym.registry, "VizdoomTakeCover-v1", raising=False)
    with pytest.raises(WorldModelsError, match=r'pip install "\.\[doom\]"'):
        worldmodels.record("takecover", episodes=1, **QUICK)
