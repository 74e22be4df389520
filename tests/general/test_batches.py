"""A round of updates gives the same networks alone, in a batch of seeds, and as a graph."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import worldmodels
from tests.general.tasks import BRIEF, BRIEF_PIXELS, named
from tests.toy import QUICK
from worldmodels.config.loading import load_config
from worldmodels.episode import Ending
from worldmodels.training import control, graphs
from worldmodels.training.control import ControlRound, train_together

UPDATES = {"ac_training.updates": 9}  # enough for both lengths of window
TASKS = {
    "box": (named("Harvest"), BRIEF | {"general.env_kwargs": {"takes": "box"}}),
    "choices": (named("Harvest"), BRIEF | {"general.env_kwargs": {"takes": "multi_discrete"}}),
    "look-ahead": (named("Harvest"), BRIEF | {"ac_training.look_ahead": 2}),
    "pixels": ("tests.toy_envs:Square", BRIEF_PIXELS),
}
# A CUDA graph cannot hold these: they bring a value to the host, or take one from it.
NOT_CAPTURED = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "lift_fresh")


class Planned(BaseException):
    pass


def first_round(name, seed, monkeypatch):
    def stop(*lesson):
        raise Planned(*lesson)

    env, settings = TASKS[name]
    with monkeypatch.context() as patch, pytest.raises(Planned) as planned:
        patch.setattr(ControlRound, "__call__", stop)
        folder = f"{name}{seed}"
        worldmodels.run(env, folder, steps=300, seed=seed, overrides=settings | UPDATES, **QUICK)
    return planned.value.args


def assert_close(found, wanted, tolerance):
    assert found.meta["job"] == wanted.meta["job"] and found.arrays.keys() == wanted.arrays.keys()
    for name, array in wanted.arrays.items():
        error = np.linalg.norm(found.arrays[name] - array)
        assert error <= tolerance * np.linalg.norm(array), name


@pytest.mark.parametrize("name", ["box", "choices", "look-ahead"])
def test_each_seed_of_a_batch_learns_what_it_would_alone(name, monkeypatch):
    monkeypatch.setattr("worldmodels.models.precision._has_bfloat16", lambda: False)
    lessons = [first_round(name, seed, monkeypatch) for seed in (0, 1)]
    for found, (alone, history) in zip(train_together(lessons), lessons, strict=True):
        assert_close(found, alone(history), 1e-2)


def test_seeds_with_other_discounts_or_with_nothing_to_do_keep_their_places(monkeypatch):
    first, endless = first_round("box", 0, monkeypatch)
    history = replace(endless, endings=np.full_like(endless.endings, Ending.TERMINATED))
    done = replace(first, state=first(history))
    states = train_together([(first, endless), (done, history), (first, history)])
    assert states[1] is done.state
    assert states[0].meta["discount"] < states[2].meta["discount"] == done.state.meta["discount"]


def traced(module, tensors):
    """Stands in for the capture. Python runs once, and then only its operations are repeated."""
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    kind = type(module(*tensors))

    def both_ways(*given):
        found = module(*given)
        return tuple(found), torch.autograd.grad(found.loss.sum(), weights, allow_unused=True)

    before = [x.clone() for x in (*module.parameters(), *module.buffers(), *tensors)]
    graph = make_fx(both_ways)(*tensors)
    assert all(map(torch.equal, before, (*module.parameters(), *module.buffers(), *tensors)))
    for node in graph.graph.nodes:
        assert not any(name in str(node.target) for name in NOT_CAPTURED), node.format_node()
        if str(node.target).startswith("aten.index"):
            indices = [x.meta["val"] for x in node.all_input_nodes[1:] if "val" in x.meta]
            assert all(x.dtype != torch.bool for x in indices), node.format_node()

    def replay(*given):
        with torch.no_grad():
            (loss, *others), gradients = graph(*given)
        used = [
            (x, slope) for x, slope in zip(weights, gradients, strict=True) if slope is not None
        ]
        carrier = sum(((x - x.detach()) * slope).sum() for x, slope in used)
        return kind(loss + carrier / loss.numel(), *others)

    return replay


@pytest.mark.parametrize(
    ("name", "seeds", "captures"), [("box", 1, 1), ("choices", 2, 1), ("pixels", 1, 2)]
)
def test_replaying_the_first_update_gives_the_same_networks(name, seeds, captures, monkeypatch):
    lessons = [first_round(name, seed, monkeypatch) for seed in range(seeds)]
    alone, history = lessons[0]

    def train():
        return train_together(lessons)[0] if seeds > 1 else alone(history)

    wanted = train()
    made = []
    monkeypatch.setattr(graphs, "capture", lambda *given: made.append(1) or traced(*given))
    monkeypatch.setattr(ControlRound, "is_graphed", True)
    assert_close(train(), wanted, 1e-4)
    assert len(made) == captures


@pytest.mark.parametrize(
    "own", [{"rnn_training.loss_term": "mine:term"}, {"es_training.kind": "mine:Controller"}]
)
def test_a_users_code_is_neither_graphed_nor_batched(own):
    usual = {"general.game_name": "CartPole-v1", "general.state_shape": [4]}
    assert control.trains_in_batches(load_config(usual))
    assert not control.has_plain_loss(load_config(usual | own))
