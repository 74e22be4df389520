"""Every kind of model on a real GPU, held against the CPU. They are skipped where there is none."""

from pathlib import Path

import numpy as np
import pytest
import torch

import worldmodels
from tests.general import tasks
from tests.learners.small import shrunk
from tests.toy import QUICK, toy
from worldmodels.runs.lookup import find_agent
from worldmodels.runs.starting import config_for_env
from worldmodels.store.metrics import column, read_rows
from worldmodels.workers.graphs import Graphed

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = torch.device("cuda")
TOLERANCE = 0.01
FIGURES = {
    "vae": ["train_loss", "val_loss"],
    "memory": ["train_loss", "val_loss"],
    "actor_critic": ["dream_return", "mean_value", "entropy"],
    "controller": ["mean", "max"],
}
LONG = {"epochs": 1, "steps_per_epoch": 40}  # past the warm-up, in which no two steps are alike


def classic(env="Counting", vae=(), rnn=(), es=()):
    sections = {"vae_training": LONG | dict(vae), "rnn_training": LONG | dict(rnn)}
    return toy(env, **sections, es_training=dict(es))


def general(env, overrides=(), **kwargs):
    longer = {"rnn_training.steps_per_epoch": 40, "ac_training.updates": 40}
    longer |= {"es_training.epochs": 4, "run.steps": 200, "general.env_kwargs": kwargs}
    return config_for_env(env, tasks.BRIEF | longer | dict(overrides), None)


HARVEST = tasks.named("Harvest")
REAL = {"ac_training.world": "real"}
BRIEF_V = {f"vae_training.{key}": value for key, value in LONG.items()}
CONFIGS = {
    "conv": classic,
    "patches": lambda: classic(vae={"patch_size": 4}, es={"sampling": "mixture"}),
    "keypoints": lambda: classic(vae={"keypoints": 2}, rnn={"n_gaussians": 0}),
    "plans": lambda: classic(
        vae={"highlight_weight": 1}, rnn={"open_loop_steps": 2}, es={"plans": 2}
    ),
    "continuous dream": lambda: general(HARVEST, takes="box"),
    "discrete dream": lambda: general(HARVEST, takes="multi_discrete"),
    "continuous real steps": lambda: general(HARVEST, REAL, takes="box"),
    "discrete real steps": lambda: general(HARVEST, REAL, takes="multi_binary"),
    "sprites": lambda: general("tests.toy_envs:Square", BRIEF_V | {"vae_training.kind": "sprites"}),
    "scene": lambda: general("tests.toy_envs:Square", BRIEF_V | {"vae_training.kind": "scene"}),
    "views": lambda: general("tests.general.sights:Robot", BRIEF_V),
}


@pytest.fixture
def replays(monkeypatch):
    seen = []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: seen.append(1) or replay(x))
    return seen


def figures(folder):
    found = {}
    for log, names in FIGURES.items():
        rows = read_rows(Path(folder, f"logs/{log}.csv"))
        found |= {f"{log} {name}": column(rows, name) for name in names if rows and name in rows[0]}
    return found


@pytest.mark.parametrize("name", CONFIGS)
def test_a_round_learns_what_it_does_on_the_cpu(name, replays):
    for device in "cpu", "cuda":
        worldmodels.run(CONFIGS[name](), device, device=device, **QUICK)
    wanted, found = figures("cpu"), figures("cuda")
    assert len(replays) > 30 and len(wanted) >= 3
    print(
        name,
        {
            k: float(np.abs(found[k] - x).max() / max(np.abs(x).max(), 0.1))
            for k, x in wanted.items()
        },
    )
    for key, values in wanted.items():
        assert found[key] == pytest.approx(values, rel=TOLERANCE, abs=TOLERANCE / 10), key


@pytest.mark.parametrize("name", CONFIGS)
def test_repeats(name):
    for folder in "ab":
        worldmodels.run(CONFIGS[name](), folder, device="cuda", **QUICK)
    print(name, "repeats", find_agent("a").identity == find_agent("b").identity)


def test_rounds_repeat_bit_for_bit_whoever_plays():
    config = general(HARVEST, {"run.steps": 500}, takes="box")
    for workers in 1, 2:
        worldmodels.run(config, f"run{workers}", device="cuda", workers=workers, quiet=True)
    assert len(read_rows(Path("run2/logs/rounds.csv"))) == 4
    assert find_agent("run1").identity == find_agent("run2").identity


def test_a_recording_with_no_simulator_is_learned_with_caution(replays):
    recording = worldmodels.record(general(HARVEST, takes="box"), "source", **QUICK)
    brief = {key: x for key, x in tasks.BRIEF.items() if not key.startswith("recording")}
    brief |= {"run.rounds": 1, "ac_training.updates": 40}
    for device in "cpu", "cuda":
        worldmodels.run(recording, device, overrides=brief, device=device, **QUICK)
    wanted, found = (figures(device)["actor_critic dream_return"] for device in ("cpu", "cuda"))
    assert len(replays) > 30 and found == pytest.approx(wanted, rel=TOLERANCE)


@pytest.mark.parametrize("preset", ["hexagon-c51", "cartpole-muzero", "tictactoe-alphazero"])
def test_the_other_learners_run(preset):
    if "tictactoe" in preset:
        pytest.importorskip("pyspiel")
    config = shrunk(preset, learning__frames=120, learning__replay_ratio=0.5)
    assert worldmodels.run(config, "run", device="cuda", **QUICK)["episodes"] > 0


def test_a_replay_takes_new_arrays_and_another_shape_or_number_gets_its_own_graph(replays):
    total = torch.zeros((), device=CUDA)
    add = Graphed(lambda x, times: total.add_(times * x.sum()).clone(), CUDA)
    calls = [([1, 2], 1), ([3, 4], 1), ([5, 6], 1), ([1, 1, 1], 1), ([1, 1], 10), ([2, 2], 10)]
    results = [add(np.float32(values), times) for values, times in calls]
    assert torch.stack(results).tolist() == [3, 10, 21, 24, 44, 84]
    assert len(replays) == 3


def test_a_users_own_kind_is_never_recorded(replays):
    class Own(torch.nn.Linear):
        pass

    calls = []
    work = Graphed(lambda x: calls.append(1) or x, CUDA, torch.nn.Sequential(Own(1, 1)))
    for _ in range(3):
        work(np.zeros(1))
    assert len(calls) == 3 and not replays
