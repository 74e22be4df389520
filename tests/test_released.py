"""What earlier releases promised. The literal values here never change."""

import shutil

import numpy as np
import pytest

import worldmodels
from tests.surface import surface
from tests.toy import FIXTURES, QUICK
from worldmodels.store import metrics, weights

JOBS = ["b24dd444f1f8cc8e", "0442fea7939ab43f", "b3aadb78c51e855a", "1e7d960de2b22246"]
VALIDATION = "f68dbe30463df647"


def test_every_released_name_argument_flag_and_default_is_still_there():
    released = (FIXTURES / "surface.txt").read_text().splitlines()
    assert sorted(set(released) - set(surface())) == []


def jobs(folder):
    tables = [folder / name for name in ("v/vae.csv", "m/memory.csv", "c/rounds.csv")]
    return [row["job"] for table in tables for row in metrics.read_rows(table)]


def test_finished_work_keeps_its_job_hash(tmp_path):
    """That run sets nearly every key of V, M, C and the finish to something but its default."""
    folder = shutil.copytree(FIXTURES / "v1-settings", tmp_path / "run")
    named = {"general.game_name": "tests.toy_envs:Counting"}
    for stage in worldmodels.train_vae, worldmodels.train_mem, worldmodels.train_es:
        stage(None, folder, overrides=named, **QUICK)
    assert jobs(folder) == JOBS
    shutil.copy(FIXTURES / "v1-settings" / "agent.safetensors", folder)
    worldmodels.run(None, folder, **QUICK)
    assert jobs(folder) == JOBS
    best = weights.load(folder / "agent.safetensors", "agent")
    assert best.meta["validation"]["exam"] == VALIDATION


@pytest.mark.parametrize("name", ["carracing", "takecover"])
def test_an_agent_that_a_release_shipped_takes_the_same_actions_on_fixed_frames(name):
    with np.load(FIXTURES / "released-agents" / f"{name}_actions.npz") as fixed:
        frames, expected = fixed["frames"], fixed["actions"]
    agent = worldmodels.load_agent(FIXTURES / "released-agents" / f"{name}.safetensors")
    actions = []
    for frame in frames:
        observation = frame if name == "carracing" else {"screen": frame}
        actions.append([agent.act(observation) for _ in range(expected.shape[1])])
    assert len(np.unique(expected)) > 1
    np.testing.assert_allclose(actions, expected, atol=1e-3)
