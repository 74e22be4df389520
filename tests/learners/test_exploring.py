from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import worldmodels
from tests.learners.small import shrunk
from tests.toy import QUICK
from worldmodels.agents.players import load_player
from worldmodels.agents.rollout import PolicyOptions
from worldmodels.runs.folder import RunFolder


@pytest.mark.parametrize("preset", ["cartpole-c51", "cartpole-muzero"])
@pytest.mark.parametrize("hold", [1, 4])
def test_in_one_state_an_explorer_changes_its_mind_only_when_its_noise_does(preset, hold):
    untrained = {"learning__frames": 0, "learning__validation_episodes": 0, "run__eval_episodes": 0}
    worldmodels.run(shrunk(preset, learning__hold_noise=hold, **untrained), "run", **QUICK)
    player = load_player(RunFolder.read(Path("run"), None).best_agent())
    worlds = [SimpleNamespace(task=player.task, raw=None)]
    policy = player.policy(PolicyOptions([0], worlds, exploring=True))
    actions = [policy.act(np.ones((1, 4), np.float32), np.arange(1)).item() for _ in range(80)]
    changes = np.flatnonzero(np.diff(actions)) + 1
    assert np.gcd.reduce(changes) == hold
