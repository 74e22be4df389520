"""What earlier releases stored still opens, resumes and acts."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import worldmodels
from tests.surface import surface
from tests.toy import FIXTURES, QUICK
from worldmodels import WorldModelsError
from worldmodels.config.loading import flattened
from worldmodels.config.unused import RETIRED
from worldmodels.models import checkpoints
from worldmodels.runs.folder import RunFolder
from worldmodels.store import weights

COUNTING = {"general.game_name": "tests.toy_envs:Counting"}


def test_every_documented_name_argument_and_flag_is_still_there():
    documented = (FIXTURES / "surface.txt").read_text().splitlines()
    assert sorted(set(documented) - set(surface())) == []


def identities(folder):
    run = RunFolder.read(folder, None)
    networks = [run.load(kind).identity for kind in ("vae", "memory", "controller")]
    return [*networks, weights.load(run.best, "agent").identity]


@pytest.mark.parametrize("name", ["v1", "v1-settings", "general-run", "views-run", "sprites-run"])
def test_a_finished_run_of_an_earlier_release_trains_nothing_again(name):
    folder = shutil.copytree(FIXTURES / name, Path("run"))
    stored = json.loads((folder / "run.json").read_text())
    game = {"general.game_name": stored["config"]["general"]["game_name"]}
    before = identities(folder)
    worldmodels.run(None, folder, overrides=game | {"run.eval_episodes": 1}, **QUICK)
    assert identities(folder) == before
    migrated = json.loads((folder / "run.json").read_text())
    assert (migrated["format_version"], migrated["round"]) == (2, stored["round"])
    before, after = (flattened(each["config"]) for each in (stored, migrated))
    if before.get("ac_training.world") == "real":
        before["ac_training.horizon"] = 0
    for key in before.keys() - RETIRED.keys():
        if not key.endswith((".kind", ".learner", ".eval_episodes")):
            assert after[key] == before[key], key
    assert RunFolder.read(folder, None).changes == {}


def test_a_run_from_pixels_opens_unchanged_and_carries_on_with_its_v_frozen():
    """Its config file names retired keys, and would have V trained again in round 3."""
    folder = shutil.copytree(FIXTURES / "sprites-run", Path("run"))
    square = {"general.game_name": "tests.toy_envs:Square"}
    text = (folder / "config.toml").read_text()
    before = identities(folder)
    worldmodels.evaluate(
        None, folder, episodes=1, latest=True, plan=True, overrides=square, **QUICK
    )
    assert (folder / "config.toml").read_text() == text

    assert worldmodels.run(None, folder, steps=240, **QUICK)["env_steps"] == 240
    worldmodels.train_vae(None, folder, **QUICK)
    is_same = [old == new for old, new in zip(before, identities(folder), strict=True)]
    assert is_same[:3] == [True, False, False]
    assert "# The size of z.\nlatent_space_dim = 5" in (folder / "config.toml").read_text()
    with pytest.raises(WorldModelsError, match=r"epochs has no effect.*no longer trained"):
        worldmodels.train_vae(None, folder, overrides={"vae_training.epochs": 3}, **QUICK)
    with pytest.raises(WorldModelsError, match="'sprites', which cannot be trained on logs"):
        worldmodels.run(folder / "rollouts.h5", "tuned", from_run=folder, **QUICK)


def test_its_finished_stages_are_not_repeated_when_they_are_typed():
    """That run sets nearly every key of V, M and C to something but its default."""
    folder = shutil.copytree(FIXTURES / "v1-settings", Path("run"))
    before = identities(folder)
    for stage in worldmodels.train_vae, worldmodels.train_mem, worldmodels.train_es:
        stage(None, folder, overrides=COUNTING, **QUICK)
    assert identities(folder)[:2] == before[:2]
    assert (folder / "c/controller.csv").read_text().count("\n") == 6


def test_what_an_earlier_run_spent_on_validation_still_counts():
    run = RunFolder.read(FIXTURES / "general-run", None)
    assert [(each.round, each.steps) for each in run.state.validations] == [(2, 53)]
    assert (run.config.run.learner, run.finished) == ("general", True)


def test_a_run_file_of_version_2_opens():
    run = RunFolder.read(FIXTURES / "run-file-2", None)
    assert (run.round, run.config.general.game_name) == (2, "CartPole-v1")
    assert run.config.stated()["run.steps"] == 400
    assert run.state.validations[0].steps > 0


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


def test_features_that_read_every_cell_act_as_they_did_and_can_be_stored_again():
    with np.load(FIXTURES / "released-agents" / "features_actions.npz") as file:
        fixed = dict(file)
    path = FIXTURES / "released-agents" / "features.safetensors"
    agent = worldmodels.load_agent(path)
    seen = [(agent.features(frame), agent.act(frame)) for frame in fixed["frames"]]
    features, actions = zip(*seen, strict=True)
    np.testing.assert_allclose(features, fixed["features"], atol=1e-4)
    np.testing.assert_allclose(actions, fixed["actions"], atol=1e-4)
    stored = checkpoints.unbundle(weights.load(path, "agent"))[0]
    again = replace(stored, arrays=checkpoints.arrays_of(checkpoints.vae_from(stored)))
    frames = torch.from_numpy(fixed["frames"])
    torch.testing.assert_close(*(checkpoints.vae_from(x).encode(frames) for x in (stored, again)))


@pytest.mark.parametrize(
    ("name", "path"),
    [("sprites", "sprites-run/agent.safetensors"), ("scene", "released-agents/scene.safetensors")],
)
def test_a_v_that_is_no_longer_trained_encodes_and_decodes_as_it_did(name, path):
    with np.load(FIXTURES / "released-agents" / f"{name}_actions.npz") as file:
        fixed = dict(file)
    agent = worldmodels.load_agent(FIXTURES / path)
    seen = [(agent.features(frame), agent.act(frame)) for frame in fixed["frames"]]
    features, actions = zip(*seen, strict=True)
    np.testing.assert_allclose(features, fixed["features"], atol=1e-4)
    assert list(actions) == fixed["actions"][:, 0].tolist() and len(set(actions)) > 1
    model = worldmodels.load_model(FIXTURES / path)
    decoded = model.decode(model.encode(fixed["frames"][None, :2]))[0]
    np.testing.assert_allclose(decoded, fixed["decoded"], atol=1e-2)
