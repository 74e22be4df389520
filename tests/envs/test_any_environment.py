import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import worldmodels
from tests.toy import QUICK, contents, toy, wm
from tests.toy_envs import Shapes
from worldmodels import WorldModelsError, load_config
from worldmodels.config.schema import General
from worldmodels.envs.making import DEFAULT_STEP_LIMIT
from worldmodels.envs.observation import Preprocessor
from worldmodels.envs.simulator import Simulator
from worldmodels.store.metrics import read_rows


def shapes(state_shape=(12, 20, 3), general=None, **kwargs):
    return toy(
        "Shapes", general={"env_kwargs": kwargs, "state_shape": state_shape} | (general or {})
    )


@pytest.mark.parametrize("sees", ["colour", "grey", "first", "alpha", "float", "dict", "vector"])
@pytest.mark.parametrize("channels", [1, 3])
def test_every_form_of_image_gives_the_same_state(sees, channels):
    with Simulator(shapes((12, 20, channels), sees=sees).general) as simulator:
        state = simulator.reset(0)
    expected = np.zeros((12, 20, channels), np.uint8)
    expected[:, :5] = 204
    assert state.dtype == np.uint8
    assert np.array_equal(state, expected)


def test_a_stack_of_frames_keeps_its_newest():
    with Simulator(shapes((8, 8, 3)).general) as simulator:
        stack = np.arange(4, dtype=np.uint8)[:, None, None] + np.zeros((30, 40), np.uint8)
        assert Preprocessor(simulator.task)(stack)[0, 0].tolist() == [1, 2, 3]


def test_an_agent_that_was_never_validated_still_knows_its_observations():
    skip = {"es_training.validation_episodes": 0, "run.eval_episodes": 0}
    worldmodels.run(shapes(sees="dict"), "run", overrides=skip, **QUICK)
    assert worldmodels.load_agent("run").act(Shapes("dict").reset()[0]) in (-1, 0, 1)


def test_crop_and_key_choose_what_is_seen():
    general = {"observation_key": "rear", "crop_range": "[:, 5:15]"}
    with Simulator(shapes((8, 8, 1), general, sees="two").general) as simulator:
        assert simulator.reset(0)[0, :, 0].tolist() == [51] * 4 + [255] * 4
    with Simulator(shapes((3,), {"observation_key": "speed"}, sees="dict").general) as simulator:
        assert simulator.reset(0).tolist() == [0, 50, -2]


@pytest.mark.parametrize(
    ("sees", "state_shape", "takes"),
    [
        ("dict", (12, 20, 3), "discrete"),
        ("float", (9, 9, 1), "box"),
        ("vector", (3,), "multi_discrete"),
        ("vector", (16, 16, 3), "multi_binary"),
    ],
)
def test_the_pipeline_runs_and_the_agent_fits_the_users_loop(sees, state_shape, takes):
    pictures = {"vae_training.pictures": True, "rnn_training.pictures": True, "run.rounds": 2}
    worldmodels.run(shapes(state_shape, sees=sees, takes=takes), "run", overrides=pictures, **QUICK)
    env, agent = Shapes(sees, takes, render_mode="rgb_array"), worldmodels.load_agent("run")
    observation, _ = env.reset()
    if (sees, len(state_shape)) == ("vector", 3):
        with pytest.raises(WorldModelsError, match=r"pass it env.render\(\)"):
            agent.act(observation)
        observation = env.render()
    assert env.action_space.contains(agent.act(observation))


def test_the_dense_encoder_learns_vectors():
    general = {"game_name": "CartPole-v1", "state_shape": [4]}
    config = toy(general=general, recording={"episodes": 60}, vae_training={"steps_per_epoch": 300})
    worldmodels.record(config, "run", **QUICK)
    worldmodels.train_vae(None, "run", **QUICK)
    # Each of the 4 numbers has variance 1 and weight 100.
    assert float(read_rows(Path("run/logs/vae.csv"))[-1]["val_error"]) < 0.02 * 400


def test_an_endless_environment_stops_at_the_default_limit():
    config = shapes((3,), sees="vector", ends=False)
    data = contents(worldmodels.record(config, "run", episodes=1, **QUICK))
    assert len(data["rewards"]) == DEFAULT_STEP_LIMIT


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (shapes(takes="text"), "not supported"),
        (shapes(sees="two"), r"several images \(front, rear\)"),
        (shapes(general={"observation_key": "ears"}, sees="dict"), "which has .*eyes/front"),
        (shapes(general={"crop_range": "[50:60]"}), "leaves"),
        (shapes((5,), sees="vector"), r"Set it to \[3\]"),
        (shapes(colour="red"), "unexpected keyword argument 'colour'"),
        (toy("Blind"), r"state_shape = \[3\]"),
        (toy(general={"game_name": "nowhere:make"}), "No module named 'nowhere'"),
    ],
)
def test_what_cannot_work_says_why(config, message):
    with pytest.raises(WorldModelsError, match=message):
        worldmodels.record(config, "run", **QUICK)


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(WorldModelsError, match=r'pip install "\.\[atari\]"'):
        Simulator(General(game_name="ALE/NotInstalled-v5"))


@pytest.mark.slow
def test_a_factory_in_the_working_directory_needs_only_its_name_once():
    Path("mine.py").write_text(
        "import gymnasium\n\ndef make(pull):\n    print('hello')\n"
        "    return gymnasium.make('Pendulum-v1', g=pull)\n"
    )
    options = ["--set", "general.env_kwargs.pull=2.5", "--set", "general.state_shape=[3]"]
    assert wm("init", "mine:make", *options).stdout == "mine-make.toml\n"
    assert load_config("mine-make.toml").general.env_kwargs == {"pull": 2.5}
    assert wm("record", "-c", "mine-make.toml", "-n", 1).returncode == 0
    result = wm("record", "-d", "data/runs/mine-make", "-n", 1, "--workers", 2)
    assert result.stdout == "data/runs/mine-make/rollouts.h5\n"


@pytest.mark.parametrize(
    ("env_id", "shape"), [("CartPole-v1", (4,)), ("tests.toy_envs:Blind", (3,))]
)
def test_init_writes_a_config_that_works_and_a_picture(env_id, shape):
    path = worldmodels.init(env_id, "mine.toml")
    assert load_config(path).general.state_shape == shape
    assert path.read_text().count("\n# ") >= 3
    assert np.array(Image.open("mine.png")).std() > 10
    assert worldmodels.info(worldmodels.record(path, episodes=2, **QUICK))["episodes"] == 2
    with pytest.raises(WorldModelsError, match="exists already"):
        worldmodels.init(env_id, "mine.toml")


@pytest.mark.parametrize("preset", ["pendulum", "takecover"])
def test_presets_record_lively_frames(preset):
    limit = {"general.max_episode_steps": 30}
    found = worldmodels.info(worldmodels.record(preset, episodes=2, overrides=limit, **QUICK))
    assert (found["episodes"], found["warnings"]) == (2, [])
