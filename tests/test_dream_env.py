import shutil
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env

import worldmodels
from tests.toy import FIXTURES, QUICK, contents, toy
from tests.toy_envs import Shapes
from worldmodels import WorldModelsError
from worldmodels.models import checkpoints
from worldmodels.store import weights

DREAM = "worldmodels/Dream-v0"


def rewrite_end_logit(run, logit):
    agent = weights.load(run / "agent.safetensors", "agent")
    agent.arrays["memory.outcome_head.2.bias"][1] = logit
    weights.save(run / "agent.safetensors", agent)


@pytest.mark.parametrize("order", ["worldmodels, gymnasium", "gymnasium, worldmodels"])
def test_importing_the_package_registers_it_in_either_order(order):
    code = f"import {order}; gymnasium.spec('{DREAM}'); gymnasium.make('worldmodels/Sokoban-v0')"
    subprocess.run([sys.executable, "-W", "error", "-c", code], check=True)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("observation", "shape"), [("latent", (4,)), ("latent+memory", (16,)), ("pixels", (16, 16, 3))]
)
def test_gymnasiums_checker_passes(finished, observation, shape):
    env = gym.make(DREAM, run=finished, observation=observation, render_mode="rgb_array")
    check_env(env.unwrapped)
    assert env.observation_space.shape == shape


@pytest.mark.filterwarnings("ignore:.*Box action space")
@pytest.mark.parametrize("takes", ["discrete", "box", "multi_discrete", "multi_binary"])
def test_it_takes_the_real_environments_actions(takes):
    general = {"env_kwargs": {"takes": takes, "sees": "vector"}, "state_shape": [3]}
    worldmodels.run(toy("Shapes", general=general), "run", **QUICK)
    env = gym.make(DREAM, run="run", observation="pixels")
    assert env.action_space == Shapes(takes=takes).action_space
    check_env(env.unwrapped)


def test_a_cold_dream_is_the_mean_of_the_sequence_path(finished):
    rewrite_end_logit(finished, -99)
    env = gym.make(DREAM, run=finished, temperature=0)
    actions, z, rewards = [0, 3, 1, 1, 2], [env.reset(seed=0)[0]], []
    for action in actions:
        latent, reward, *_ = env.step(action)
        z, rewards = [*z, latent], [*rewards, reward]
    data = contents(finished / "latents.h5")
    assert z[0].tolist() in data["states"][data["episodes"][:-1], 0].tolist()
    memory = checkpoints.memory_from(weights.load(finished / "memory.safetensors", "memory"))
    with torch.no_grad():
        _, whole = memory.unroll(
            memory.initial(1),
            torch.tensor(np.array([z[:-1]])),
            torch.tensor([actions])[..., None].float(),
        )
    np.testing.assert_allclose(z[1:], whole.z.summary()[0][0], atol=1e-5)
    np.testing.assert_allclose(rewards, whole.reward[0], atol=1e-4)


def test_temperature_scales_the_noise(finished):
    def first_step(temperature):
        env = gym.make(DREAM, run=finished, temperature=temperature)
        env.reset(seed=3)
        return env.step(0)[0]

    cold, mild, hot = map(first_step, (0, 1, 4))
    assert np.abs(mild - cold).max() > 0.01
    np.testing.assert_allclose(hot - cold, 2 * (mild - cold), atol=1e-5)


def test_a_batch_ends_episodes_at_the_predicted_rate_and_resets_on_the_next_step(finished):
    rewrite_end_logit(finished, 5)  # cancels the prior, for odds near even
    envs = gym.make_vec(DREAM, 400, run=finished, observation="latent+memory", horizon=2)
    assert type(envs).__name__ == "DreamVectorEnv"
    first, _ = envs.reset(seed=0)
    _, _, ended, late, _ = envs.step(np.zeros(400, int))
    assert 0.35 < ended.mean() < 0.65 and not late.any()
    after, rewards, again, late, _ = envs.step(np.zeros(400, int))
    assert envs.observation_space.contains(after)
    fresh = ~after[:, 4:].any(1)  # an opening has an empty memory
    assert (fresh == ended).all() and (late == ~ended).all()
    assert not rewards[ended].any() and not again[ended].any() and rewards[~ended].all()
    np.testing.assert_array_equal(envs.reset(seed=0)[0], first)


def test_episodes_are_as_long_as_the_recorded_ones(finished):
    rewrite_end_logit(finished, -99)
    env = gym.make(DREAM, run=finished, start="anywhere", observation="latent+memory")
    assert any(env.reset(seed=seed)[0][4:].any() for seed in range(5))
    assert [env.step(0)[3] for _ in range(14)] == [False] * 13 + [True]


@pytest.mark.parametrize("lost", [["latents.h5"], ["latents.h5", "rollouts.h5"]])
def test_starts_come_from_whatever_is_left(finished, lost):
    for name in lost:
        (finished / name).unlink()
    before = sorted(finished.rglob("*"))
    env = gym.make(DREAM, run=finished)
    assert env.observation_space.contains(env.reset(seed=0)[0])
    assert sorted(finished.rglob("*")) == before


def test_a_version_1_run_can_be_dreamt_in(tmp_path):
    env = gym.make(DREAM, run=shutil.copytree(FIXTURES / "v1", tmp_path / "v1"))
    env.reset(seed=0)
    assert np.isfinite(env.step(env.action_space.sample())[1])


def test_mistakes_are_named(finished):
    for options, message in [
        ({"run": "nowhere"}, "neither a run folder nor a pretrained agent"),
        ({"temperature": -1}, "temperature must be 0 or more"),
        ({"observation": "pixel"}, "observation is one of"),
        ({"start": "middle"}, '"opening" or "anywhere"'),
    ]:
        with pytest.raises(WorldModelsError, match=message):
            gym.make(DREAM, **{"run": finished} | options)
    env = gym.make(DREAM, run=finished).unwrapped
    env.reset(seed=0)
    for action in (4, 0.5, [0, 1], np.nan):
        with pytest.raises(WorldModelsError, match="takes discrete actions"):
            env.step(action)
