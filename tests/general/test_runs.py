"""`wm run ENV_ID`: its files, its budgets, and what it says."""

import itertools
import shutil
import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import worldmodels
from tests.general.tasks import BRIEF, Harvest, named
from tests.toy import FIXTURES, QUICK, same_contents, wm
from worldmodels import WorldModelsError
from worldmodels.replay.history import History
from worldmodels.runs.folder import RunFolder
from worldmodels.runs.starting import config_for_env
from worldmodels.store import atomic, metrics, weights
from worldmodels.store.recording import Recording

HARVEST = named("Harvest")
FILES = [f"{name}.safetensors" for name in ("vae", "memory", "controller", "agent")]
FILES += [f"logs/{name}.csv" for name in ("memory", "actor_critic", "rounds")]


def run(folder, steps=600, env=HARVEST, more=None, **options):
    overrides = BRIEF | (more or {})
    return worldmodels.run(env, folder, steps=steps, overrides=overrides, **QUICK | options)


def assert_same(first, second):
    for name in FILES:
        assert (Path(first) / name).read_bytes() == (Path(second) / name).read_bytes(), name
    for name in ("rollouts.h5", "latents.h5"):
        assert same_contents(Path(first) / name, Path(second) / name), name


@pytest.fixture(scope="module")
def _unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("general") / "run"
    run(folder)
    return folder


@pytest.fixture
def unbroken(_unbroken, tmp_path):
    return shutil.copytree(_unbroken, tmp_path / "unbroken")


def test_the_controllers_steps_are_marked_as_informed_and_the_explorers_are_not(unbroken):
    with Recording(unbroken / "rollouts.h5") as file:
        rounds = np.repeat(file.columns["round"], file.lengths)
        informed = file.per_step(0, file.transitions)["informed"]
    assert informed.tolist() == (rounds > 2).tolist()


def test_typing_the_stages_by_hand_gives_the_same_files(unbroken):
    stages = "record", "train_vae", "convert", "train_mem", "train_ac", "train_es"
    for _ in range(5):
        for stage in stages:
            getattr(worldmodels, stage)(unbroken / "config.toml", "typed", **QUICK)
    assert_same(unbroken, "typed")


@pytest.mark.slow
def test_the_workers_change_nothing(unbroken):
    run("two", workers=2)
    assert_same(unbroken, "two")


@pytest.fixture(scope="module")
def batch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("general") / "seeds"
    runs = run(folder, 400, seeds=[0, 2])["runs"]
    assert [each["run_dir"] for each in runs] == [f"{folder}/seed{n}" for n in (0, 2)]
    assert not same_contents(folder / "seed0/rollouts.h5", folder / "seed2/rollouts.h5")
    return folder


def test_a_batch_of_seeds_that_is_stopped_between_two_of_them_ends_the_same(batch):
    class Stop:
        def on_round_end(self, run_dir, figures):
            if (run_dir.name, figures["round"]) == ("seed2", 2):
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run("broken", 400, seeds=[2, 0], callbacks=[Stop()])
    run("broken", 400, seeds=[0, 2])
    for name in "seed0", "seed2":
        assert_same(batch / name, f"broken/{name}")


@pytest.mark.slow
def test_workers_share_a_batch_of_seeds_and_change_nothing(batch):
    run("two", 400, seeds=range(4), workers=2)
    for name in "seed0", "seed2":
        assert_same(batch / name, f"two/{name}")


def test_the_seeds_of_a_batch_share_simulators_and_name_themselves(monkeypatch, caplog):
    made = []
    make = Harvest.__init__
    monkeypatch.setattr(Harvest, "__init__", lambda *x, **y: made.append(make(*x, **y)))
    silent = {"general.env_kwargs": {"pays": 0, "costs": 0}, "run.eval_episodes": 0}
    run("seeds", 600, more=silent | {"es_training.validation_episodes": 0}, seeds=[0, 1])
    assert len(made) < 2 * 5  # which is one for each seed and round
    assert "Seed 1: " in caplog.text


def test_seeds_that_began_with_other_settings_keep_them():
    for seed, width in (0, 8), (1, 16):
        run(f"seeds/seed{seed}", 200, Harvest, {"ac_training.critic_layers": [width]}, seed=seed)
    runs = worldmodels.run(Harvest, "seeds", steps=300, seeds=[0, 1], **QUICK)["runs"]
    assert [each["env_steps"] for each in runs] == [300, 300]
    critics = [weights.load(Path(x["run_dir"], "agent.safetensors"), "agent") for x in runs]
    assert [each.meta["critic"]["model"]["critic_layers"] for each in critics] == [[8], [16]]


@pytest.mark.slow
def test_a_run_that_is_stopped_after_every_few_writes_ends_the_same(unbroken, monkeypatch):
    """A resumed run writes some files again, so each attempt is allowed a little more."""
    sync = atomic._sync_folder
    for attempt in itertools.count():
        writes = itertools.count()

        def stop_in_time(folder, writes=writes, allowed=3 + attempt):
            sync(folder)
            if next(writes) == allowed:
                raise KeyboardInterrupt

        monkeypatch.setattr(atomic, "_sync_folder", stop_in_time)
        try:
            run("broken")
            break
        except KeyboardInterrupt:
            continue
    assert attempt > 15
    assert_same(unbroken, "broken")


@pytest.mark.parametrize(("steps", "repeat"), [(630, 1), (900, 3), (30, 1)])
def test_the_budget_is_kept_and_validation_takes_at_most_a_fifth_more(steps, repeat, monkeypatch):
    played = itertools.count()
    step = Harvest.step
    monkeypatch.setattr(Harvest, "step", lambda *given: (next(played), step(*given))[1])
    result = run("run", steps, more={"general.action_repeat": repeat, "run.eval_episodes": 0})
    assert result["env_steps"] == steps
    assert result["validation_steps"] <= steps / 5
    # An episode's last decision may need fewer steps than it is counted for.
    assert 0.94 < next(played) / (steps + result["validation_steps"]) <= 1
    assert (result["validation_steps"] > 0) or steps < 100


def test_the_written_config_can_be_edited(unbroken):
    file = unbroken / "config.toml"
    assert "# The budget of environment steps" in file.read_text()
    file.write_text("# mine\r\n" + file.read_text().replace("steps = 600", "steps = 700"), "utf-16")
    assert worldmodels.run(None, unbroken, **QUICK)["env_steps"] == 700
    assert worldmodels.run(HARVEST, unbroken, steps=800, **QUICK)["env_steps"] == 800
    assert tomllib.loads(file.read_text())["run"]["steps"] == 800
    assert file.read_text().startswith("# mine")
    with pytest.raises(WorldModelsError, match=r"Cannot change run\.steps.*reached round 7"):
        worldmodels.run(HARVEST, unbroken, steps=300, **QUICK)
    file.write_text("[run]\nsteeps = 1")
    with pytest.raises(WorldModelsError, match=r"config\.toml: There is no setting run\.steeps"):
        worldmodels.evaluate(None, unbroken, **QUICK)


def test_the_written_config_is_a_handful_of_lines_and_a_shorter_one_means_the_same():
    written = worldmodels.init("CartPole-v1")
    assert tomllib.loads(written.read_text()) == {
        "general": {"game_name": "CartPole-v1", "state_shape": [4]},
        "run": {"steps": 100_000, "stop_at": 475},
    }
    worldmodels.record({"general.game_name": "CartPole-v1"}, "short", episodes=1, **QUICK)
    assert RunFolder.read(Path("short"), None).config == worldmodels.load_config(written)


def test_deleting_the_logs_changes_no_training(unbroken):
    other = shutil.copytree(unbroken, "other")
    shutil.rmtree("other/logs")
    results = [run(folder, 900) for folder in (unbroken, other)]
    assert results[0]["validation_steps"] == results[1]["validation_steps"] > 0
    for name in FILES[:4]:
        assert (unbroken / name).read_bytes() == Path(other, name).read_bytes()


def test_a_folder_whose_first_run_failed_is_not_given_to_the_default_preset():
    with pytest.raises(WorldModelsError, match="Cannot make the environment"):
        run("mine", env="CartPloe-v1")
    for command in worldmodels.run, worldmodels.record:
        with pytest.raises(WorldModelsError, match="mine holds no run to carry on"):
            command(None, "mine", **QUICK)


def test_tensorboard_counts_real_steps_and_training_returns_are_of_whole_episodes():
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    more = {"general.env_kwargs": {"pays": 0, "costs": 0}, "recording.steps": [45, 50]}
    run("run", 145, more=more | {"run.tensorboard": True})
    board = events.EventAccumulator("run/logs/tensorboard").Reload()
    rows = metrics.read_rows(Path("run/logs/rounds.csv"))
    assert rows[0]["train_return"] == ""  # round 1 cuts its episodes at 15 of their 20 steps
    axis = [point.step for point in board.Scalars("rounds/train_return")]
    assert axis == [int(row["env_steps"]) for row in rows[1:]]


def test_a_strangers_config_file_runs_no_code(unbroken):
    file = unbroken / "config.toml"
    file.write_text(file.read_text().replace(HARVEST, "stranger:make"))
    with pytest.raises(WorldModelsError, match="asks to run the code 'stranger:make'"):
        worldmodels.evaluate(None, unbroken, **QUICK)


def test_the_other_commands_take_its_folder(unbroken):
    score = worldmodels.evaluate(None, unbroken, episodes=1, **QUICK)
    agent = worldmodels.load_agent(unbroken)
    env = Harvest()
    observations = [env.reset(seed=0)[0]]
    actions, rewards = [], []
    for _ in range(20):
        actions.append(agent.act(observations[-1]))
        observation, reward, *_ = env.step(actions[-1])
        observations.append(observation)
        rewards.append(reward)
    assert sum(rewards) == pytest.approx(score["mean"])

    model = worldmodels.load_model(unbroken)
    np.testing.assert_allclose(
        model.decode(model.encode([observations]))[0], observations, atol=1e-4
    )
    state = model.observe([observations[:3]], [actions[:2]])
    assert model.imagine(state, [actions[2:7]]).reward.shape == (1, 5)
    dream = gym.make("worldmodels/Dream-v0", run=unbroken)
    dream.reset(seed=0)
    assert np.isfinite(dream.step(0)[1])
    assert worldmodels.dream(None, unbroken, steps=5, **QUICK).stat().st_size > 1000
    page = worldmodels.report(None, unbroken, **QUICK).read_text()
    assert "validation steps so far" in page and "Not shown" not in page


def test_a_stored_general_run_still_plays_and_carries_on(tmp_path):
    folder = shutil.copytree(FIXTURES / "general-run", tmp_path / "run")
    first = metrics.read_rows(folder / "logs/rounds.csv")
    assert worldmodels.load_agent(folder).act(np.zeros(4, "f")) in (0, 1)
    assert worldmodels.run("CartPole-v1", folder, steps=400, **QUICK)["env_steps"] == 400
    rows = metrics.read_rows(folder / "logs/rounds.csv")[: len(first)]
    assert [{name: row[name] for name in first[0]} for row in rows] == first
    state = weights.load(folder / "resume/actor_critic.safetensors", "actor and critic")
    assert "action_space" in state.meta["critic"]  # the stored one valued states alone
    assert "carry_on = true" in (folder / "config.toml").read_text()


def test_a_v_that_is_given_epochs_is_a_vae_and_trains_again_when_asked():
    more = {"general.state_shape": [16, 16, 3], "vae_training.steps_per_epoch": 2}
    more |= {"vae_training.epochs": [1, 0, 1, 0], "vae_training.pictures": False}
    assert run("run", env="tests.toy_envs:Square", more=more)["env_steps"] == 600
    assert [row["round"] for row in metrics.read_rows(Path("run/logs/vae.csv"))] == ["1", "3"]


def test_a_table_with_no_bounds_is_numbers_and_such_actions_get_a_warning(caplog):
    assert config_for_env(named("Table"), {}, None).general.state_shape == (600,)
    assert "Actions with no bounds" in caplog.text


def test_another_kind_of_v_is_trained():
    run("run", 200, more={"vae_training.kind": "dense", "vae_training.steps_per_epoch": 1})
    assert len(metrics.read_rows(Path("run/logs/vae.csv"))) == 4


def test_a_first_round_begins_with_short_episodes_and_an_unjudged_agent_is_named(caplog):
    run("run", 600, named("Endless"), {"recording.steps": [400, 200], "run.eval_episodes": 0})
    with Recording("run/rollouts.h5") as file:
        assert [len(file.episode(n)) for n in range(len(file))] == [80, 80, 133, 133, 174]
    assert "outlived the 120 decisions left for validation" in caplog.text


def test_a_budget_that_rises_by_less_than_a_round_says_so(caplog):
    run("run", 240)
    assert run("run", 280)["env_steps"] == 240
    assert "raise --steps by a round's 100" in caplog.text


def test_a_validation_that_reaches_the_goal_lets_the_next_one_stop_the_run(monkeypatch):
    monkeypatch.setattr(History, "returns", lambda _: np.array([-1000.0]))  # noise is costly
    more = BRIEF | {"run.steps": 3000, "run.stop_at": -1.0}
    assert worldmodels.run(HARVEST, "run", overrides=more, **QUICK)["stopped_early"]


def test_a_run_that_never_met_a_reward_says_so(caplog):
    barren = {"general.env_kwargs": {"pays": 0, "costs": 0}, "run.report": True}
    result = run("run", more=barren)
    assert "No reward has been met" in caplog.text and "more --steps" in caplog.text
    assert "No reward has been met" in Path(result["report"]).read_text()


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        (named("Talking"), {}, r"Text\(.*not an array of numbers.*Wrap"),
        (named("Masked"), {}, "illegal actions"),
        ("Nowhere-v0", {}, "Cannot make the environment 'Nowhere-v0'"),
        (HARVEST, {"observe": "pixels"}, "no rgb_array render mode"),
        (HARVEST, {"observe": "sound"}, "'pixels' or 'vector'"),
        (HARVEST, {"steps": 0}, "at least 1"),
        (HARVEST, {"seeds": [1], "seed": 2}, "not both"),
        ("tiny", {"steps": 100}, "wm run ENV_ID"),
        ("tiny", {"observe": "pixels"}, "needs an ENV_ID"),
    ],
)
def test_what_it_cannot_do_is_refused_before_anything_is_written(env, options, message):
    with pytest.raises(WorldModelsError, match=message):
        worldmodels.run(env, **QUICK | options)
    assert list(Path().iterdir()) == []


def test_the_settings_depend_on_the_spaces_and_not_on_the_name(monkeypatch):
    spec = gym.spec("CartPole-v1")
    renamed = gym.envs.registration.EnvSpec("Other-v3", spec.entry_point, reward_threshold=475)
    monkeypatch.setitem(gym.registry, renamed.id, renamed)
    first, second = (config_for_env(each.id, {}, None) for each in (spec, renamed))
    assert first.differences(second) == {"general.game_name": "CartPole-v1"}
    assert first.general.state_shape == (4,)
    assert config_for_env(spec.id, {}, "pixels").general.state_shape == (64, 64, 3)


@pytest.mark.slow
def test_the_command_prints_a_few_lines():
    options = [f"--set={key}={value}" for key, value in BRIEF.items()]
    result = wm("run", "CartPole-v1", "--steps", 500, "--seeds", "3-4", "--workers", 1, *options)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("It learned from 500 steps") == 2
    assert Path("data/runs/cartpole-v1/seed4/agent.safetensors").exists()
    assert len(result.stderr.splitlines()) <= 4
    assert "not like 0-4" in wm("run", "CartPole-v1", "--seeds", "4-0").stderr
