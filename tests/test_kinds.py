import re
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest

import worldmodels
from tests.test_pipeline import CUE, play
from tests.toy import QUICK, ROOT, toy
from tests.toy_envs import Counting
from worldmodels import WorldModelsError
from worldmodels.config import trust
from worldmodels.store import weights
from worldmodels.store.metrics import column, read_rows

SECTIONS = {"vae_training": "Normed", "rnn_training": "Stacked", "es_training": "Layered"}
OWN = {f"{section}.kind": f"tests.toy_kinds:{name}" for section, name in SECTIONS.items()}


@pytest.fixture
def gru(monkeypatch):
    code = re.search(r"```python\n(# gru.py.*?)```", (ROOT / "docs/python.md").read_text(), re.S)[1]
    assert len(code.splitlines()) < 40
    Path("gru.py").write_text(code)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield {"rnn_training.kind": "gru:GRU"}
    sys.modules.pop("gru", None)


@pytest.mark.slow
def test_the_docs_gru_learns_a_task_that_needs_memory(gru):
    assert worldmodels.run(CUE, "run", overrides=gru, **QUICK)["mean"] > 0.9


def test_a_strangers_files_import_nothing_until_their_class_is_named(gru, monkeypatch):
    worldmodels.run(toy(), "run", overrides=gru, **QUICK)
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("another-user").resolve()))
    monkeypatch.setattr(trust, "_granted", set())
    del sys.modules["gru"]

    agent = "run/agent.safetensors"
    loads = [
        partial(load, path)
        for load in (worldmodels.load_agent, worldmodels.load_model)
        for path in ("run", agent)
    ]
    for attempt in [
        *loads,
        *(partial(load, trust="gru:Other") for load in loads),
        partial(gym.make, "worldmodels/Dream-v0", run="run"),
        partial(worldmodels.train_mem, None, "run", **QUICK),
        # Here the config is the user's own, and only the weights name the class.
        partial(worldmodels.evaluate, toy(), "mine", agent=agent, episodes=1, **QUICK),
    ]:
        with pytest.raises(WorldModelsError, match="asks to run the code 'gru:GRU'"):
            attempt()
        assert "gru" not in sys.modules

    for user, load in enumerate(loads):
        monkeypatch.setenv("XDG_CACHE_HOME", str(Path(f"user-{user}").resolve()))
        load(trust="gru:GRU")
        assert sys.modules.pop("gru")


@pytest.mark.slow
def test_own_kinds_go_through_every_stage_and_resume_whatever_the_workers():
    finish = {"epochs": 2, "popsize": 4, "components": 2}
    config = toy(rnn_training={"open_loop_steps": 2}, run={"rounds": 2, "report": True})
    config = worldmodels.load_config(config, OWN | {"rnn_training.kind_kwargs": {"width": 7}})
    finished = {f"finish.{key}": value for key, value in finish.items()}
    result = worldmodels.run(config, "whole", overrides=finished, workers=2, quiet=True)
    assert "Not shown" not in Path(result["report"]).read_text()

    class Stop:
        def on_epoch_end(self, model, name):
            if name.endswith("epoch2"):
                raise KeyboardInterrupt

    worldmodels.record(config, "broken", overrides={"run.report": False}, **QUICK)
    worldmodels.train_vae(None, "broken", overrides={"vae_training.epochs": [1, 1, 0]}, **QUICK)
    worldmodels.train_vae(None, "broken", overrides={"vae_training.epochs": [2, 1, 0]}, **QUICK)
    worldmodels.convert(None, "broken", **QUICK)
    with pytest.raises(KeyboardInterrupt):
        worldmodels.train_mem(None, "broken", callbacks=[Stop()], **QUICK)
    worldmodels.run(None, "broken", overrides=finished, **QUICK)
    whole, broken = (
        weights.load(Path(f, "agent.safetensors"), "agent") for f in ("whole", "broken")
    )
    assert whole.identity == broken.identity
    assert whole.arrays["vae.encoder.2.running_mean"].any()

    assert play(worldmodels.load_agent("whole"), Counting(), 1) == result["returns"][1]
    env = gym.make("worldmodels/Dream-v0", run="whole", observation="latent+memory")
    assert env.reset(seed=0)[0].shape == env.step(0)[0].shape == (4 + 7,)
    assert worldmodels.dream(None, "whole", steps=3, **QUICK).exists()
    with pytest.raises(WorldModelsError, match="Only the built-in kinds"):
        worldmodels.export_keras(None, "whole", **QUICK)


@pytest.mark.parametrize("components", [0, 4])
def test_an_own_controller_is_evolved(finished, components):
    (finished / "controller.safetensors").unlink()
    search = {"kind": OWN["es_training.kind"], "epochs": 15, "sigma": 0.5, "components": components}
    overrides = {f"es_training.{key}": value for key, value in search.items()}
    worldmodels.train_es(None, finished, world="real", overrides=overrides, **QUICK)
    means = column(read_rows(finished / "logs" / "controller.csv")[-15:], "mean")
    best = worldmodels.evaluate(None, finished, episodes=1, latest=True, **QUICK)["mean"]
    assert len(set(means)) > 1 and best >= sum(range(12)) + 12 * 0.75 - 0.5


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("deep", "Choose from linear, mlp"),
        ("__main__:Layered", "Define or import Layered there again"),
        ("nowhere:Layered", "No module named 'nowhere'"),
        ("os:mkdir", r"must be a subclass of worldmodels\.Controller"),
    ],
)
def test_a_wrong_name_is_refused_before_anything_is_recorded(kind, message):
    with pytest.raises(WorldModelsError, match=message):
        worldmodels.run(toy(es_training={"kind": kind}), "run", **QUICK)
    assert not Path("run/rollouts.h5").exists()


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({"reward_axis": True}, r"reward, must give the shape \[3\], not \[3, 1\]"),
        ({"widht": 2}, "unexpected keyword argument 'widht'"),
    ],
)
def test_a_wrong_class_is_explained(finished, kwargs, message):
    (finished / "memory.safetensors").unlink()
    own = {"rnn_training.kind": OWN["rnn_training.kind"], "rnn_training.kind_kwargs": kwargs}
    with pytest.raises(WorldModelsError, match=message):
        worldmodels.train_mem(None, finished, overrides=own, **QUICK)
