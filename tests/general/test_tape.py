"""A replayed update is the plain one, bit for bit."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import worldmodels
from tests.general.tasks import BRIEF, named
from tests.toy import QUICK
from worldmodels.workers import tape
from worldmodels.workers.tape import Tape

CPU = torch.device("cpu")
STEPS = [
    lambda a, b: a * 0.3 - b / 7,
    lambda a, b: (a @ b.T).tanh(),
    lambda a, b: a.clone().add_(b).t_(),
    lambda a, b: torch.cat([a[:, 1:], b[:, :1]], 1),
    lambda a, b: torch.nn.functional.layer_norm(a, [4]) + torch.ones_like(b),
    lambda a, b: b[a.argmax(1)],
    lambda a, b: torch.where(a > 0, b, 2.0).T,
]


class Counted:
    def __init__(self, work):
        self.work = work
        self.calls = 0

    def __call__(self, *arguments):
        self.calls += 1
        return self.work(*arguments)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 99), st.integers(0, 99))))
def test_any_chain_of_kernels_replays_to_the_same_numbers(chain):
    def learner():
        weight = torch.eye(4, requires_grad=True)

        def work(x):
            values = [x, x @ weight]
            for step, first, second in chain:
                values.append(step(values[first % len(values)], values[second % len(values)]))
            (gradient,) = torch.autograd.grad(sum(values).sin().sum(), weight)
            with torch.no_grad():
                weight.sub_(0.01 * gradient)
                return values[-1] + weight

        return Counted(work)

    plain, recorded = learner(), learner()
    taped = Tape(recorded, CPU)
    inputs = np.random.default_rng(0).standard_normal((6, 4, 4), np.float32)
    found = [taped(x) for x in inputs]
    assert torch.stack(found).equal(torch.stack([plain(torch.from_numpy(x)) for x in inputs]))
    assert recorded.calls == tape.PLAIN_CALLS + 1


def test_other_shapes_and_other_settings_get_tapes_of_their_own():
    work = Counted(lambda x, power: x**power)
    taped = Tape(work, CPU)
    for base in range(6):
        for size, power in (1, 2), (2, 2), (2, 3):
            assert taped(torch.full([size], base), power).tolist() == [base**power] * size
    assert work.calls == 3 * (tape.PLAIN_CALLS + 1)


@pytest.mark.parametrize("work", [lambda x: x if x.sum() > 4 else -x, lambda x: x[x > 4]])
def test_work_that_looks_at_its_values_is_never_replayed(work):
    taped = Tape(work, CPU)
    for x in torch.arange(8.0)[:, None]:
        assert taped(x).equal(work(x))


def test_a_users_own_network_is_never_replayed():
    class Own(torch.nn.Module):
        pass

    work = Counted(torch.neg)
    taped = Tape(work, CPU, torch.nn.Sequential(Own()))
    for x in torch.eye(6):
        taped(x)
    assert work.calls == 6


@pytest.mark.parametrize("takes", ["box", "multi_discrete"])
@pytest.mark.parametrize("world", ["dream", "real", "recording"])
def test_a_run_is_the_same_without_tapes(takes, world, monkeypatch):
    overrides = BRIEF | {"ac_training.updates": 12, "rnn_training.steps_per_epoch": 6}
    overrides |= {"run.rounds": 2, "run.eval_episodes": 0, "es_training.epochs": 0}
    game = {"general.env_kwargs": {"takes": takes}}
    source = named("Harvest")
    if world == "recording":
        worldmodels.run(source, "played", overrides=overrides | game, **QUICK)
        source = "played/rollouts.h5"
    else:
        overrides |= game | {"ac_training.world": world}
    if world == "real":
        overrides |= {"rnn_training.kind": "motion_lstm"}

    replayed = set()
    replay = tape._Replay.__call__
    monkeypatch.setattr(tape._Replay, "__call__", lambda *x: replayed.add(x[0]) or replay(*x))
    worldmodels.run(source, "taped", overrides=overrides, **QUICK)
    assert len(replayed) >= 2 * (3 if world == "real" else 2)  # each tape, in each round
    monkeypatch.setattr(tape, "PLAIN_CALLS", math.inf)
    worldmodels.run(source, "plain", overrides=overrides, **QUICK)
    for name in "memory.safetensors", "resume/actor_critic.safetensors":
        assert Path("taped", name).read_bytes() == Path("plain", name).read_bytes()
