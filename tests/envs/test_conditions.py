"""Step limits, displays and missing libraries, and what a score says of them."""

import json
import subprocess
import sys
from importlib.metadata import version

import pytest

import worldmodels
from tests.envs.unruly import unruly
from tests.toy import QUICK, ROOT, TOY, toy
from worldmodels.config.schema import General
from worldmodels.envs.libraries import simulator_versions
from worldmodels.envs.simulator import Simulator


def score(**general):
    result = worldmodels.evaluate(toy(general=general), agent="random", episodes=2, **QUICK)
    return json.loads(json.dumps(result, allow_nan=False))


def test_a_score_says_what_it_was_measured_on():
    found = score(game_name="Pendulum-v1", state_shape=[3], env_kwargs={"g": 1.625})
    assert found["env_kwargs"] == {"g": 1.625}
    assert (found["max_episode_steps"], found["step_limit"], found["truncated"]) == (None, 200, 2)
    assert found["versions"]["gymnasium"] == version("gymnasium")
    assert found["versions"]["worldmodels"] == worldmodels.__version__


@pytest.mark.parametrize(("ends", "truncated"), [(True, 0), (False, 2)])
def test_a_score_says_when_the_default_limit_cut_it(ends, truncated, monkeypatch):
    monkeypatch.setattr("worldmodels.envs.making.DEFAULT_STEP_LIMIT", 300)
    kwargs = {"sees": "vector", "ends": ends}
    found = score(game_name="tests.toy_envs:Shapes", state_shape=[3], env_kwargs=kwargs)
    assert (found["step_limit"], found["truncated"]) == (300, truncated)


@pytest.mark.parametrize(
    ("general", "library", "limit"),
    [
        (General(game_name="ALE/Pong-v5"), "ale-py", 27_000),
        (General(game_name="PongNoFrameskip-v4"), "ale-py", 108_000),
        (General(game_name="ALE/Pong-v5", max_episode_steps=50_000), "ale-py", 27_000),
        (General(game_name="VizdoomBasic-v1"), "vizdoom", 300),
        (General(game_name="CarRacing-v3"), "Box2D", 1000),
        (General(game_name="worldmodels/Game-v0", views=["board"]), "open-spiel", 10_000),
    ],
)
def test_each_game_has_its_stock_limit_and_names_its_library(general, library, limit):
    with Simulator(general) as simulator:
        assert simulator.env.limit == simulator.env.spec.max_episode_steps == limit
        assert simulator_versions(simulator.env)[library] == version(library)


def test_with_no_display_an_environment_is_still_asked_to_draw(monkeypatch):
    for name in "DISPLAY", "WAYLAND_DISPLAY", "SDL_VIDEODRIVER":
        monkeypatch.setenv(name, "")
    with Simulator(unruly("0", sees="drawing").general) as simulator:
        assert simulator.reset(0).min() == 255


WITHOUT_BOX2D = f"""
import sys
sys.modules["Box2D"] = None
sys.path.append({str(ROOT)!r})
import gymnasium, numpy, worldmodels

worldmodels.run({str(TOY)!r}, "run", workers=1, quiet=True)
dream = gymnasium.make("worldmodels/Dream-v0", run="carracing")
dream.reset(seed=0)
dream.step(worldmodels.CarRacingAgent(dream.action_space).act())
worldmodels.load_agent("carracing").act(numpy.zeros((96, 96, 3), "uint8"))
for name in "CarRacing-v3", "LunarLander-v3":
    try:
        worldmodels.record("carracing", name, overrides={{"general.game_name": name}}, workers=1)
    except worldmodels.WorldModelsError as error:
        print(error)
"""


@pytest.mark.slow
def test_without_box2d_only_its_environments_are_missing():
    result = subprocess.run([sys.executable, "-c", WITHOUT_BOX2D], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count('needs Box2D: pip install ".[box2d]"') == 2
