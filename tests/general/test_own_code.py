"""A user's loss term, callbacks and notebook classes, in the general method."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import worldmodels
from tests.general.tasks import BRIEF, BRIEF_PIXELS, named
from tests.test_docs import blocks
from tests.toy import QUICK, toy
from worldmodels import WorldModelsError
from worldmodels.config import trust
from worldmodels.models import checkpoints
from worldmodels.store import metrics, weights

TWO_ROUNDS = {"recording.steps": [60, 40], "run.eval_episodes": 0}
NUMBERS = named("Ledge"), BRIEF | TWO_ROUNDS
PIXELS = "tests.toy_envs:Square", BRIEF_PIXELS | TWO_ROUNDS
TERM = "rnn_training.loss_term"


def run(folder, more=None, task=NUMBERS, **options):
    env, settings = task
    overrides = settings | (more or {})
    return worldmodels.run(env, folder, steps=100, overrides=overrides, **QUICK | options)


def arrays(folder, kind):
    return weights.load(Path(folder, f"{kind}.safetensors"), kind).arrays


def same(first, second):
    return all(np.array_equal(first[name], second[name]) for name in first)


@pytest.fixture
def notebook(monkeypatch):
    """The manual's examples, as if they had been typed into cells."""
    main = sys.modules["__main__"]
    names = {"__name__": "__main__"}
    for block in blocks("python.md", "python"):
        if block.startswith(("# gru.py", "# terms.py")):
            exec(block, names)
    for name in "GRU", "two_steps_ahead":
        monkeypatch.setattr(main, name, names[name], raising=False)
    return main


def raise_weights(memory, batch):
    assert batch.z.shape[1] == batch.mask.shape[1] + 1 and len(batch.state) == len(batch.z)
    return -1e6 * sum(weight.sum() for weight in memory.parameters())


def shrink_z(memory, batch, weight):
    return weight * batch.z.square().mean()


def per_step(memory, batch):
    return batch.rewards


class Watcher:
    def __init__(self):
        self.epochs = {}
        self.rounds = []

    def on_epoch_end(self, model, name):
        self.epochs[name] = checkpoints.arrays_of(model)
        torch.rand(3)

    def on_round_end(self, run_dir, figures):
        assert same(arrays(run_dir, "memory"), self.epochs[f"round{figures['round']}_epoch1"])
        worldmodels.load_model(run_dir, latest=True)
        self.rounds.append(figures)


@pytest.mark.parametrize("task", [NUMBERS, pytest.param(PIXELS, marks=pytest.mark.slow)])
def test_callbacks_see_each_rounds_m_and_only_a_term_changes_it(task):
    plain = Watcher()
    run("watched", task=task, callbacks=[plain])
    rows = metrics.read_rows(Path("watched/logs/rounds.csv"))
    assert [str(x["env_steps"]) for x in plain.rounds] == [row["env_steps"] for row in rows]
    assert list(plain.epochs) == ["round1_epoch1", "round2_epoch1"]
    run("plain", task=task)
    assert same(arrays("plain", "memory"), arrays("watched", "memory"))

    pushed = Watcher()
    run("pushed", {TERM: raise_weights}, task, callbacks=[pushed])
    for name, before in plain.epochs.items():
        key = max(before, key=lambda key: before[key].size)
        assert (pushed.epochs[name][key] >= before[key] - 1e-7).mean() > 0.95
        assert (pushed.epochs[name][key] > before[key]).mean() > 0.4


def test_from_pixels_a_term_trains_v():
    for weight in 0, 1000:
        term = {TERM: shrink_z, f"{TERM}_kwargs": {"weight": weight}, "run.rounds": 1}
        run(f"run{weight}", term, PIXELS)
    assert not same(arrays("run0", "vae"), arrays("run1000", "vae"))


def test_a_callback_that_raises_stops_a_run_that_then_resumes():
    class Stop:
        def on_round_end(self, run_dir, figures):
            raise StopIteration(figures["round"])

    for number in 1, 2:
        with pytest.raises(StopIteration, match=str(number)):
            run("run", callbacks=[Stop()])
    assert run("run", callbacks=[Stop()])["env_steps"] == 100
    with pytest.raises(WorldModelsError, match="callbacks must be"):
        run("run", callbacks=[print])


def test_a_notebooks_class_and_term_train_with_no_workers(notebook, monkeypatch, caplog):
    own = {"rnn_training.kind": notebook.GRU, TERM: notebook.two_steps_ahead}
    settings = {key: x for key, x in NUMBERS[1].items() if key != "rnn_training.input_layers"}
    task = NUMBERS[0], settings
    with pytest.raises(WorldModelsError, match="Worker processes cannot import __main__:GRU"):
        run("run", own, task, workers=2)
    assert not Path("run").exists()
    run("run", own, task, workers=None)
    assert "cell.weight_ih" in arrays("run", "memory")
    assert worldmodels.evaluate(None, "run", episodes=1, quiet=True)["episodes"] == 1
    monkeypatch.delattr(notebook, "GRU")
    with pytest.raises(WorldModelsError, match="Define or import GRU there again"):
        worldmodels.load_agent("run")


def test_the_papers_method_takes_a_term_and_both_callbacks(notebook):
    watcher = Watcher()
    watcher.on_round_end = lambda _, figures: watcher.rounds.append(figures["round"])
    config = toy(rnn_training={"loss_term": notebook.two_steps_ahead, "epochs": 2})
    worldmodels.run(config, "run", callbacks=[watcher], **QUICK)
    assert (list(watcher.epochs), watcher.rounds) == (["round1_epoch1", "round1_epoch2"], [1])


@pytest.mark.parametrize(
    ("settings", "message", "is_early"),
    [
        ({TERM: "shrink_z"}, 'must be "module:function"', True),
        ({TERM: "nowhere:term"}, "No module named 'nowhere'", True),
        ({TERM: shrink_z}, "missing a required argument: 'weight'", True),
        ({TERM: lambda memory, batch: 0}, "from the top level", True),
        ({f"{TERM}_kwargs": {"weight": 1}}, "has no effect", True),
        ({TERM: per_step}, r"one number, not the shape \[32, 4\]", False),
        ({TERM: shrink_z, f"{TERM}_kwargs": {"weight": 1}}, "has no gradient", False),
    ],
)
def test_a_wrong_term_is_explained(settings, message, is_early):
    with pytest.raises(WorldModelsError, match=message):
        run("run", settings)
    assert Path("run/rollouts.h5").exists() != is_early


@pytest.mark.slow
def test_a_strangers_term_is_not_run_until_it_is_named(monkeypatch):
    run("run", {TERM: raise_weights, "run.rounds": 1})
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("another-user").resolve()))
    monkeypatch.setattr(trust, "_granted", set())
    env = {"general.game_name": NUMBERS[0], "run.rounds": 2}
    with pytest.raises(WorldModelsError, match=r"asks to run the code '.*raise_weights'"):
        worldmodels.run(None, "run", overrides=env, **QUICK)
    worldmodels.load_agent("run")
    worldmodels.run(None, "run", overrides=env | {TERM: raise_weights}, **QUICK)
