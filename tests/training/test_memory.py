"""M's training by both methods, on logs and on the folders of earlier releases."""

import itertools
import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import worldmodels
from tests.toy import FIXTURES, QUICK, toy
from worldmodels import WorldModelsError
from worldmodels.episode import Episode
from worldmodels.runs.folder import RunFolder
from worldmodels.runs.history import load_history
from worldmodels.runs.trained import TrainedRun
from worldmodels.stages.train_mem import plan_memory, save_memory, train_mem
from worldmodels.store import metrics, weights
from worldmodels.store.recording import Recording
from worldmodels.store.writer import EpisodeWriter
from worldmodels.training import dynamics

CARRIED = {"carry_on": True, "kind": "change_lstm", "input_layers": [8], "n_gaussians": 1}
BOTH = pytest.mark.parametrize("method", [{}, CARRIED], ids=["from files", "carried"])


def add_log(steps, seed=0, reach=1.0):
    """A tank's level, and a clock."""
    valve = np.random.default_rng(seed).uniform(-reach, reach, (steps, 1)).astype("f")
    valve[:2, 0] = -reach, reach
    level = np.convolve(valve[:, 0], [0, 0.5, 0.4, 0.3])[:steps]
    states = np.stack([level, np.arange(steps)], 1).astype("f")
    with EpisodeWriter("run/rollouts.h5") as writer:
        writer.add([Episode(states, valve, level)])


def prepared(steps, **memory):
    Path("run").mkdir()
    add_log(steps)
    vae = {"kind": "numbers", "latent_space_dim": 2, "epochs": 0}
    config = toy(
        general={"game_name": "", "state_shape": [2]}, vae_training=vae, rnn_training=memory
    )
    worldmodels.train_vae(config, "run", **QUICK)
    worldmodels.convert(None, "run", **QUICK)


def train(folder="run", **options):
    return weights.load(worldmodels.train_mem(None, folder, **QUICK, **options), "memory")


def rows(folder="run"):
    return metrics.read_rows(Path(folder, "logs/memory.csv"))


def train_rounds(folder, rounds):
    for number in rounds:
        run = RunFolder.read(Path(folder), None)
        job = pickle.loads(pickle.dumps(plan_memory(run, number)))
        save_memory(run, job(load_history(run)))
    return weights.load(run.memory, "memory")


@BOTH
def test_one_episode_of_40_rows_trains_and_has_a_held_out_loss(method):
    prepared(40, **method)
    names = []
    callback = SimpleNamespace(on_epoch_end=lambda _, name: names.append(name))
    run = RunFolder.read(Path("run"), None)
    run.callbacks = [callback]
    train_mem(run)
    assert names == ["round1_epoch1", "round1_epoch2"]
    assert np.isfinite(metrics.column(rows(), "val_loss")).tolist() == [True, True]


def test_the_minimum_is_stated():
    with pytest.raises(WorldModelsError, match=r"one of at least 16 steps.*has one of 15 steps"):
        prepared(15)


def test_the_history_and_the_report_agree_on_what_is_held_out():
    prepared(200, **CARRIED)
    train()
    run = RunFolder.read(Path("run"), None)
    history = load_history(run)
    model = TrainedRun(run)

    def clock(z):
        return model.vae.decode(torch.from_numpy(z))[:, 1].round().int().tolist()

    assert clock(history.at_steps(history.z)) == [*range(85), *range(115, 200)]
    assert clock(history.held_out.at_steps(history.held_out.z)) == [*range(90, 110)]
    with model.latents(unseen=True) as (file, episodes):
        assert clock(file.episode(*episodes).states[:, 0]) == [*range(90, 110)]
    assert [len(episode) for episode in model.samples()] == [20]


def test_rounds_keep_the_best_weights_and_stop_when_patience_is_spent(monkeypatch):
    prepared(200, epochs=1, patience=2, **CARRIED)
    shutil.copytree("run", "two")
    scripted = iter([5.0, 3.0, 5.0, 3.0, 4.0, 3.5, 1.0])
    monkeypatch.setattr(dynamics, "_validate", lambda *_: {"val_loss": next(scripted)})
    two = train_rounds("two", [1, 2])
    kept = train_rounds("run", range(1, 8))
    assert kept.identity == two.identity
    assert [(row["epoch"], row["val_loss"]) for row in rows()] == [
        ("1", "5"), ("2", "3"), ("3", "4"), ("4", "3.5"),
    ]  # fmt: skip

    add_log(30, seed=1)
    worldmodels.convert(None, "run", **QUICK)
    scripted = iter([9.0])
    assert train_rounds("run", [8]).identity != kept.identity


def test_a_planned_round_gives_the_same_files_as_the_stage():
    prepared(200, **CARRIED)
    shutil.copytree("run", "planned")
    train()
    train_rounds("planned", [1])
    for name in "memory.safetensors", "resume/memory.safetensors", "logs/memory.csv":
        assert Path("run", name).read_bytes() == Path("planned", name).read_bytes()


@pytest.mark.parametrize("writes", [1, 2, 3, 4])
def test_a_first_round_that_is_stopped_while_it_is_saved_ends_the_same(writes, monkeypatch):
    prepared(40, **CARRIED)
    shutil.copytree("run", "whole")
    save = weights.save
    done = itertools.count(1)

    def save_and_stop(*arguments):
        save(*arguments)
        if next(done) == writes:
            raise KeyboardInterrupt

    monkeypatch.setattr(weights, "save", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        train_rounds("run", [1])
    assert train_rounds("run", [1, 2]).key == train_rounds("whole", [1, 2]).key


@BOTH
def test_finished_work_is_left_and_new_logs_or_settings_are_trained_on(method):
    prepared(200, **method)
    first = train()
    assert (train().key, len(rows())) == (first.key, 2)
    train(overrides={"rnn_training.open_loop_steps": 2})
    assert metrics.column(rows(), "val_drift").astype(bool).tolist() == [False, False, True, True]
    add_log(200, seed=1, reach=2.0)
    worldmodels.convert(None, "run", **QUICK)
    wider = train()
    assert wider.meta["model"]["action_space"]["high"] == [2.0]
    assert len(rows()) == 6


@pytest.mark.parametrize("name", ["general-run", "views-run", "v1", "v1-settings"])
def test_a_folder_of_an_earlier_release_is_finished_and_can_be_extended(name):
    folder = shutil.copytree(FIXTURES / name, Path(name))
    run = RunFolder.read(folder, None)
    named = {"general.game_name": run.config.general.game_name}
    files = [path for path in folder.rglob("*") if path.suffix in (".safetensors", ".csv")]
    before = {path: path.read_bytes() for path in files if path.name != "timing.csv"}
    worldmodels.train_vae(None, folder, overrides=named, **QUICK)
    first = train(folder, overrides=named)
    if run.config.has_critic_stage:
        worldmodels.train_ac(None, folder, overrides=named, **QUICK)
    unchanged = [run.vae, run.memory, run.logs.path("memory"), *folder.glob("resume/*mem*")]
    assert all(path.read_bytes() == before[path] for path in unchanged)

    settings = run.config.rnn_training
    more = {"rnn_training.epochs": settings.epochs[-1] + 1}
    train(folder, overrides=named | more)
    logged = run.logs.rows("memory")
    assert [logged[-1][key] for key in ("job", "epoch")] == [
        first.meta["job"],
        str(settings.epochs[-1] + 1),
    ]
    state = weights.load(folder / "resume/memory.safetensors", "training")
    steps = {int(x) for key, x in state.arrays.items() if key.endswith(".step")}
    assert steps == {(run.round * settings.epochs[-1] + 1) * settings.steps_per_epoch}


def test_new_episodes_in_a_folder_of_an_earlier_release_are_trained_on():
    folder = shutil.copytree(FIXTURES / "general-run", Path("run"))
    first = weights.load(folder / "memory.safetensors", "memory")
    with Recording(folder / "rollouts.h5") as file:
        episode = file.episode(0)
    with EpisodeWriter(folder / "rollouts.h5") as writer:
        writer.add([episode])
    worldmodels.convert(None, folder, **QUICK)
    assert train().identity != first.identity
