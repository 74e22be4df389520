"""The public functions, as people call them from their own code."""

import inspect
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import worldmodels
from tests.learners.small import shrunk
from tests.toy import QUICK, toy
from worldmodels import WorldModelsError, api, cli
from worldmodels.config.arguments import checked

COMMANDS = [name for name in worldmodels.__all__ if hasattr(api, name) and name.islower()]


@pytest.mark.parametrize("name", [*COMMANDS, "load_config"])
def test_each_argument_refuses_a_wrong_kind_by_name(name):
    function = getattr(worldmodels, name)
    parameters = dict(inspect.signature(function).parameters)
    options = list(api.Options.__annotations__) if parameters.pop("options", None) else []
    required = {key: "x" for key, given in parameters.items() if given.default is given.empty}
    for key in [*parameters, *options]:
        with pytest.raises(WorldModelsError, match=rf"^{name}\(\): {key} must be"):
            function(**required | {key: object()})
    with pytest.raises(TypeError, match="unexpected keyword argument 'episode'"):
        function(**required, episode=1)
    assert list(Path().iterdir()) == []


@pytest.mark.parametrize(
    ("name", "key", "value", "rule"),
    [
        ("evaluate", "episodes", "3", "a whole number, not '3'"),
        ("evaluate", "latest", "no", "True or False"),
        ("evaluate", "seed", "3", "a whole number"),
        ("run", "workers", 1.5, "a whole number or None, not 1.5"),
        ("run", "overrides", ["run.rounds=1"], "a dict or None"),
        ("run", "overrides", {1: 2}, "a dict"),
        ("train_vae", "recordings", ["a.h5", 5], "text or a path or a list"),
        ("train_mem", "callbacks", [print], "a list"),
        ("load_agent", "run_dir", None, "text or a path, not None"),
        ("load_config", "source", 5, ".* not 5"),
    ],
)
def test_a_near_miss_is_named(name, key, value, rule):
    with pytest.raises(WorldModelsError, match=f"{key} must be {rule}"):
        getattr(worldmodels, name)(**{key: value})


class Place:
    def __init__(self, path):
        self._path = str(path)

    def __fspath__(self):
        return self._path


def test_other_spellings_of_an_argument_mean_the_same(finished):
    plain = worldmodels.evaluate(None, finished, episodes=2, seed=3, **QUICK)
    spelt = {"episodes": np.int64(2), "seed": np.uint8(3), "workers": np.int32(1), "latest": 0}
    spelt |= {"render": None, "quiet": np.True_, "device": torch.device("cpu")}
    assert json.dumps(worldmodels.evaluate(None, Place(finished), **spelt)) == json.dumps(plain)
    found = finished.glob("rollouts.h5")
    assert worldmodels.train_vae(toy(), "other", recordings=found, seed="4", **QUICK).exists()


def test_a_method_is_checked_and_gets_its_arrays_uncopied():
    class Holder:
        @checked
        def __init__(self, array: np.ndarray, scale: float = 1.0) -> None:
            self.held = array, scale

    array = np.ones(2)
    held, scale = Holder(array, np.float32(0.5)).held
    assert held is array and type(scale) is float
    with pytest.raises(WorldModelsError, match=r"Holder\(\): scale must be a number, not '1'"):
        Holder(array, "1")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_may_be_switched_off(mode, finished):
    with mode():
        worldmodels.run(toy(), "run", **QUICK)
        worldmodels.train_c51(shrunk("cartpole-c51", learning__frames=100), "c51", **QUICK)
        agent = worldmodels.load_agent("c51")
        assert not torch.is_grad_enabled()
    assert agent.act(np.zeros(4)) in (0, 1)
    trained = Path("run/agent.safetensors").read_bytes()
    assert trained == (finished / "agent.safetensors").read_bytes()


@pytest.mark.parametrize("command", [["eval"], ["info", "any.h5"]])
def test_json_has_no_nan_or_infinity(command, monkeypatch):
    result = {"warnings": [], "mean": np.nan, "returns": [np.inf, -np.inf, 0.5], "name": "NaN"}
    monkeypatch.setattr(cli, "_call", lambda *_, **__: result)
    printed = CliRunner().invoke(cli.wm, [*command, "--json"]).stdout
    assert json.loads(printed) == result | {"mean": None, "returns": [None, None, 0.5]}
