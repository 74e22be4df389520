import shutil
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest

import worldmodels
from tests.learners.small import same_learner, shrunk
from tests.toy import FIXTURES, QUICK, ROOT, contents, printed_by, toy
from tests.toy_envs import Cue
from worldmodels import WorldModelsError
from worldmodels.agents.jobs import task_of
from worldmodels.agents.players import load_player
from worldmodels.agents.rollout import PolicyOptions
from worldmodels.learners.c51.algorithm import C51Algorithm
from worldmodels.replay.samples import Transitions
from worldmodels.runs.folder import RunFolder
from worldmodels.store import weights
from worldmodels.store.metrics import column, read_rows
from worldmodels.store.recording import Recording


def small(source="cartpole-c51", **changes):
    return shrunk(source, run__learner="c51", **changes)


@pytest.mark.slow
@pytest.mark.parametrize(("stack", "learns"), [(5, True), (1, False)])
def test_it_learns_from_pixels_a_task_that_needs_a_stack(stack, learns):
    settings = {"replay__stack": stack, "replay__n_step": 2, "c51__support": [-1, 1]}
    settings |= {"learning__frames": 1800, "learning__learning_rate": 3e-3, "c51__atoms": 5}
    settings |= {"learning__episodes": 8, "learning__validation_episodes": 0}
    worldmodels.train_c51(small(toy("Cue"), **settings), "run", **QUICK)
    assert (worldmodels.evaluate(None, "run", episodes=40, **QUICK)["mean"] > 0.9) == learns
    agent, env = worldmodels.load_agent("run"), Cue()
    assert agent.act(env.reset(seed=0)[0]) in (0, 1)


def test_clipped_rewards_are_learned_from_and_real_ones_are_recorded():
    config = small(c51__reward_clip=[-1, 0.25], c51__support=[0, 1], replay__n_step=1)
    worldmodels.train_c51(config, "run", overrides={"replay.discount": 0.0}, **QUICK)
    assert set(column(read_rows(Path("run/logs/learning.csv")), "value")) == {0.25}
    with Recording("run/rollouts.h5") as file:
        assert (file.rewards(0, file.transitions) == 1).all()


def test_a_batch_is_weighted_sets_priorities_and_the_target_follows_by_period():
    changes = {"learning__batch_size": 4, "learning__standardise": False, "c51__target_period": 3}
    run = RunFolder(Path("run"), small(replay__sampling="priority", **changes))
    learner, rng, updates = (
        C51Algorithm(run.config, task_of(run.env), run.compute),
        np.random.default_rng,
        [],
    )
    learner.build(None)
    states = rng(0).normal(size=(2, 4, 1, 4)).astype("f")
    parts = states[0], np.zeros((4, 1), int), np.ones(4, "f"), np.ones(4, "f"), states[1]

    def loss(*weights):
        batch = Transitions(*parts, np.arange(4), np.array(weights, "f"))
        buffer = SimpleNamespace(sample=lambda *_, **__: batch)
        buffer.update_priorities = lambda ids, errors: updates.append(errors)
        return learner.loss(buffer, rng(0))["loss"].item()

    assert loss(1, 1, 1, 1) == pytest.approx(2 * loss(0.5, 0.5, 0, 0) + loss(0, 0, 1, 1))
    assert len(updates) == 3 and (updates[0] > 0).all() and (updates[0] == updates[2]).all()
    online, target = (learner.networks[name].join.bias.data for name in ("online", "target"))
    online += 1
    for batches in 1, 2, 3:
        learner.after_batch(batches)
        assert online.equal(target) == (batches == 3)


@pytest.mark.slow
def test_a_run_on_views_and_levels_from_end_to_end():
    config = small(
        "hexagon-c51", learning__frames=3000, learning__replay_ratio=0.5, run__report=True
    )
    result = worldmodels.run(config, "run", **QUICK)
    assert "Play by level" in Path(result["report"]).read_text()
    games = read_rows(Path("run/logs/games.csv"))
    played = np.bincount(column(games, "level").astype(int), column(games, "steps"))
    assert len(played) == 6 and np.ptp(played) <= column(games, "steps").max()
    assert worldmodels.info("run/rollouts.h5")["replay"]["games_ever"] == len(games)

    agent, env = worldmodels.load_agent("run"), gym.make("worldmodels/Hexagon-v0")
    observation, total, ends = env.reset(seed=1)[0], 0, [False]
    while not any(ends):
        observation, reward, *ends, _ = env.step(agent.act(observation))
        total += reward
    assert total == pytest.approx(result["levels"][1])

    # Its play trains a world model that sees the game in another way.
    general = {"game_name": "worldmodels/Hexagon-v0", "observation_key": "field"}
    config = toy(general=general | {"generating_agent": "run"})
    worldmodels.run(config, "model", **QUICK)
    assert worldmodels.info("model/rollouts.h5")["replay"]["agents"][0]["games"] == 10
    for command in worldmodels.train_vae, worldmodels.dream:
        with pytest.raises(WorldModelsError, match="c51"):
            command(None, "run", **QUICK)


@pytest.mark.slow
def test_interruptions_and_workers_change_nothing(monkeypatch):
    config = small(replay__sampling="priority", replay__capacity=200, learning__episodes_per_job=2)
    worldmodels.train_c51(config, "unbroken", workers=2, quiet=True)
    failing = {30, 55, 90}

    def after_batch(self, batches, real=C51Algorithm.after_batch):
        if batches in failing:
            failing.remove(batches)
            raise KeyboardInterrupt
        real(self, batches)

    monkeypatch.setattr(C51Algorithm, "after_batch", after_batch)
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            worldmodels.train_c51(config, "run", **QUICK)
    worldmodels.train_c51(None, "run", **QUICK)
    assert same_learner("run", "unbroken")
    worldmodels.train_c51(config, "other", seed=1, **QUICK)
    assert not same_learner("other", "unbroken")


def test_limits_the_learning_rate_and_changes_of_settings():
    config = small(
        learning__games=12,
        learning__frames=None,
        learning__learning_rate=1e-3,
        learning__rate_decay=1e-20,
        learning__rate_floor=0.05,
    )
    worldmodels.train_c51(config, "run", **QUICK)
    assert worldmodels.info("run/rollouts.h5")["episodes"] == 12
    for change, message in [
        ({"learning.learning_rate": 0.1}, "this run is finished"),
        ({"learning.games": 99, "learning.hidden": [8]}, r"hidden = \[16\], not \[8\]"),
        ({"learning.games": 30, "es_training.sigma": 1}, "c51 does not use"),
    ]:
        with pytest.raises(WorldModelsError, match=message):
            worldmodels.train_c51(None, "run", overrides=change, **QUICK)
    worldmodels.train_c51(
        None, "run", overrides={"learning.games": 24, "replay.n_step": 2}, **QUICK
    )
    rows = read_rows(Path("run/logs/learning.csv"))
    expected = [1e-3 * max(10 ** (-20 * k / 1000), 0.05) for k in column(rows, "batches")]
    np.testing.assert_allclose(column(rows, "learning_rate"), expected, rtol=1e-5)
    assert expected[0] > expected[-1] == 5e-5 and rows[-1]["games"] == "24"


def test_a_warm_start_is_learned_from_once_and_counts_towards_no_limit():
    path = worldmodels.record(small(), output="random.h5", episodes=20, **QUICK)
    for _ in range(2):
        worldmodels.train_c51(small(learning__frames=0), "run", warm_start=path, **QUICK)
    last = read_rows(Path("run/logs/learning.csv"))[-1]
    assert (last["frames"], worldmodels.info("run/rollouts.h5")["episodes"]) == ("0", 20)
    assert int(last["batches"]) > worldmodels.info(path)["transitions"] / 4 - 30
    with pytest.raises(WorldModelsError, match="was recorded with env_id"):
        worldmodels.train_c51(small(), "b", warm_start=FIXTURES / "v1" / "rollouts.h5", **QUICK)


def test_a_world_models_features_are_the_same_in_play_and_in_training(finished):
    config = small(toy(), c51__world_model=str(finished), learning__frames=100)
    worldmodels.train_c51(config, "run", **QUICK)
    shutil.rmtree(finished)
    worldmodels.train_c51(None, "run", overrides={"learning.frames": 150}, **QUICK)
    run = RunFolder.read(Path("run"), None)
    learner = C51Algorithm(run.config, task_of(run.env), run.compute)
    learner.build(run.learning_state)
    with Recording(run.rollouts) as file:
        episode = file.episode(0)
    player = load_player(run.best_agent())
    policy, played = (
        player.policy(PolicyOptions([0], [SimpleNamespace(task=player.task, raw=None)])),
        [],
    )
    for state, action in zip(episode.states, episode.actions, strict=True):
        policy.act(state[None], np.arange(1))
        played.append(policy.history.frames[0, 0].copy())
        policy.history.chosen[0] = action[0]
    np.testing.assert_allclose(learner.prepare(episode).states, played, atol=1e-5)
    assert np.ptp(played, axis=0).min() > 0


def test_mistakes_are_named():
    continuous = toy(general={"env_kwargs": {"continuous": True}})
    for config, message in [
        (small(continuous), r"list some in c51\.actions"),
        (small(continuous, c51__actions=[0.5, 2]), r"has \[2.0\], which is not among"),
        (small(learning__frames=None), "Set a limit"),
        (small(learning__learning_rate=10), "diverged"),
    ]:
        shutil.rmtree("run", ignore_errors=True)
        with pytest.raises(WorldModelsError, match=message):
            worldmodels.train_c51(config, "run", **QUICK)


def test_a_stored_run_carries_on_from_the_command_line():
    shutil.copytree(ROOT / "tests" / "fixtures" / "v2" / "c51", "run")
    logged = weights.load(Path("run/agent.safetensors"), "agent").meta["validation"]
    agent, env = worldmodels.load_agent("run"), gym.make("CartPole-v1")
    observation, steps, ends = env.reset(seed=logged["seeds"][0])[0], 0, [False]
    while not any(ends):
        observation, _, *ends, _ = env.step(agent.act(observation))
        steps += 1
    assert steps == logged["returns"][0]
    printed = printed_by("train-c51", "-d", "run", "--set", "learning.frames=700", "--workers", 1)
    assert printed == "run/agent.safetensors\n"
    assert worldmodels.info("run/rollouts.h5")["transitions"] >= 700


def test_a_warm_start_that_does_not_fit_leaves_the_run_usable():
    path = worldmodels.record("hexagon-c51", output="six.h5", episodes=6, **QUICK)
    for change, message in ({"general__levels": 3}, "level"), ({"c51__actions": [0, 2]}, "choices"):
        config = small("hexagon-c51", learning__frames=0, **change)
        with pytest.raises(WorldModelsError, match=f"does not fit.*{message}"):
            worldmodels.train_c51(config, message, warm_start=path, **QUICK)
        assert worldmodels.train_c51(config, message, **QUICK).exists()


def test_a_run_goes_on_after_searched_episodes_join_its_recording():
    shutil.copytree(FIXTURES / "v2" / "c51", "run")
    worldmodels.train_muzero(shrunk("cartpole-muzero", learning__frames=1), "other", **QUICK)
    worldmodels.train_c51(None, "run", warm_start="other/rollouts.h5", **QUICK)
    assert "per_step/policy" in contents("run/rollouts.h5")
    assert read_rows(Path("run/logs/games.csv"))[-1]["version"] == "0"


def test_it_learns_from_the_shipped_world_model_with_a_table_of_actions():
    own = {"run.learner": "c51", "general.action_repeat": 3, "c51.world_model": "carracing"}
    own["c51.actions"] = [[0, 0.6, 0], [-0.2, 0.1, 0], [0.2, 0.1, 0], [0, 0, 0.5]]
    config = small(own, learning__frames=180, general__max_episode_steps=60)
    worldmodels.train_c51(config, "run", **QUICK)
    assert int(read_rows(Path("run/logs/learning.csv"))[-1]["batches"]) == 15
    actions = contents("run/rollouts.h5")["actions"]
    assert len(np.unique(actions, axis=0)) > 1
    assert (actions[:, None] == np.float32(config.c51.actions)).all(2).any(1).all()
