"""A round of updates gives the same networks alone, in a batch of seeds, and as a graph."""

from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import worldmodels
from tests.general.tasks import BRIEF, BRIEF_PIXELS, named
from tests.toy import QUICK
from worldmodels.config.loading import load_config
from worldmodels.episode import Ending
from worldmodels.training import control
from worldmodels.training.control import ControlRound, train_together

UPDATES = {"ac_training.updates": 9}  # enough for both lengths of window
TASKS = {
    "box": (named("Harvest"), BRIEF | {"general.env_kwargs": {"takes": "box"}}),
    "choices": (named("Harvest"), BRIEF | {"general.env_kwargs": {"takes": "multi_discrete"}}),
    "look-ahead": (named("Harvest"), BRIEF | {"ac_training.look_ahead": 2}),
    "pixels": ("tests.toy_envs:Square", BRIEF_PIXELS),
}
# A CUDA graph cannot hold these: they bring a value to the host, or take one from it.
NOT_CAPTURED = ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh")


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
    first, history = first_round("box", 0, monkeypatch)
    endless = replace(history, endings=np.full_like(history.endings, Ending.TRUNCATED))
    done = replace(first, state=first(history))
    states = train_together([(first, endless), (done, history), (first, history)])
    assert states[1] is done.state
    assert states[0].meta["discount"] < states[2].meta["discount"] == done.state.meta["discount"]


class Recorded:
    """Stands in for a CUDA graph. It repeats the operations that it saw, on the same memory."""

    def __init__(self):
        self.operations = []

    def replay(self):
        with torch.no_grad(), torch._C._AutoDispatchBelowADInplaceOrView():
            for operation, args, kwargs, places in self.operations:
                for place, new in zip(places, tree_leaves(operation(*args, **kwargs)), strict=True):
                    if place is not None and place.data_ptr() != new.data_ptr():
                        place.copy_(new)


class Recording(TorchDispatchMode):
    def __init__(self, graph, **_):
        super().__init__()
        self.graph = graph

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        assert name not in NOT_CAPTURED
        if name in ("index", "index_put", "index_put_"):
            assert all(index is None or index.dtype != torch.bool for index in args[1])
        given = memory_of((args, kwargs or {}))
        result = operation(*args, **kwargs or {})
        if not (operation.is_view or torch.Tag.inplace_view in operation.tags):
            self.graph.operations.append((operation, *given, tree_leaves(memory_of(result))))
        return result


def memory_of(values):
    """Each tensor as it is laid out now, without its place in autograd."""

    def bare(x):
        layout = x.storage_offset(), x.shape, x.stride()
        return torch.empty(0, dtype=x.dtype).set_(x.untyped_storage(), *layout)

    return tree_map_only(torch.Tensor, bare, values)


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
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: made.append(Recorded()) or made[-1])
    monkeypatch.setattr(torch.cuda, "graph", Recording)
    for function in "Stream", "stream", "device", "synchronize", "graphs.graph_pool_handle":
        monkeypatch.setattr(f"torch.cuda.{function}", lambda *_: nullcontext())
    monkeypatch.setattr(ControlRound, "is_graphed", True)
    assert_close(train(), wanted, 1e-4)
    assert len(made) == 2 * captures  # forwards and backwards


@pytest.mark.parametrize(
    "own", [{"rnn_training.loss_term": "mine:term"}, {"es_training.kind": "mine:Controller"}]
)
def test_a_users_code_is_neither_graphed_nor_batched(own):
    usual = {"general.game_name": "CartPole-v1", "general.state_shape": [4]}
    assert control.trains_in_batches(load_config(usual))
    assert not control.has_plain_loss(load_config(usual | own))
