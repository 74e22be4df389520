"""Where tensors are placed, checked with no accelerator: a pretend one computes on the CPU, and
refuses what a real one would."""

from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

import worldmodels
from tests.general import tasks
from tests.learners.small import shrunk
from tests.toy import QUICK, toy
from worldmodels.models.train_state import Optimiser, TrainState
from worldmodels.runs.starting import config_for_env
from worldmodels.training import control
from worldmodels.training.actor_critic import update_alone

AWAY = torch.device("mps")
MAY_MIX = {"copy_", "__getitem__", "_has_compatible_shallow_copy_type", "__set__", "to"}
READS = {"cpu", "item", "tolist", "nonzero", "__bool__", "__float__", "__int__", "__index__"}


def is_away(tensor):
    return getattr(tensor.untyped_storage(), "away", False)


class PretendAccelerator(TorchFunctionMode):
    moved = 0
    waits = 0  # for values to come back

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name in ("_parse_to", "device"):
            return function(*args, **kwargs)
        given = tree_leaves((args, kwargs))
        tensors = [x for x in given if isinstance(x, torch.Tensor)]
        away = any(map(is_away, tensors))
        if function == torch.Tensor.device.__get__ and away:
            return AWAY
        by_mask = name.endswith("etitem__") and any(x.dtype == torch.bool for x in tensors[1:])
        self.waits += away and (name in READS or by_mask)
        if away and name not in MAY_MIX:
            home = [x for x in tensors if x.ndim and not is_away(x)]
            indices = name == "__setitem__" and not any(x.is_floating_point() for x in home)
            assert indices or not home, f"{name} mixes devices"
            assert name not in ("numpy", "__array__"), "numpy cannot read an accelerator"
            assert all(x.dtype != torch.float64 for x in tensors), "mps has no float64"
        named = [x for x in given if isinstance(x, torch.device)]
        if named or name == "cpu":
            away = AWAY in named
        elif name in ("copy_", "__getitem__", "to"):
            away = is_away(tensors[-1 if name == "to" else 0])
            assert name != "__getitem__" or away or not any(map(is_away, tensors))
        args, kwargs = tree_map(
            lambda x: "cpu" if isinstance(x, torch.device) else x, (args, kwargs)
        )
        result = function(*args, **kwargs)
        if name in ("to", "cpu") and is_away(result) != away:
            result, self.moved = result.clone(), self.moved + 1
        for tensor in tree_leaves(result) if away else ():
            if isinstance(tensor, torch.Tensor):
                tensor.untyped_storage().away = True
        return result


def test_the_pretence_catches_mistakes():
    with PretendAccelerator():
        there = torch.ones(2, device=AWAY)
        assert (there + there.sum()).device == AWAY and there.cpu().numpy().sum() == 2
        for mistake in lambda: there + torch.ones(2), there.numpy, lambda: there.double() + 1:
            with pytest.raises(AssertionError):
                mistake()


def general(takes):
    overrides = tasks.BRIEF | {"general.env_kwargs": {"takes": takes}, "run.steps": 300}
    return config_for_env(tasks.named("Harvest"), overrides, None)


BRIEF = {"epochs": 1, "steps_per_epoch": 2}
CONFIGS = {
    "plain": lambda: toy(vae_training=BRIEF, rnn_training=BRIEF, es_training={"epochs": 2}),
    "patches and plans": lambda: toy(
        vae_training=BRIEF | {"patch_size": 4},
        rnn_training=BRIEF | {"open_loop_steps": 2},
        es_training={"epochs": 2, "plans": 2, "sampling": "recorded"},
    ),
    "general": lambda: general("box"),
    "general and discrete": lambda: general("multi_discrete"),
    "general from pixels": lambda: config_for_env(
        "tests.toy_envs:Square", tasks.BRIEF_PIXELS | {"run.steps": 300}, None
    ),
    "c51": lambda: shrunk("hexagon-c51", learning__frames=120, learning__replay_ratio=0.5),
    "muzero": lambda: shrunk(
        "cartpole-muzero",
        learning__frames=80,
        learning__replay_ratio=0.5,
        muzero__value_prefix=True,
        replay__sampling="priority",
    ),
    "alphazero": lambda: shrunk("tictactoe-alphazero", learning__frames=80),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_every_stage_keeps_its_tensors_on_the_device(name):
    with PretendAccelerator() as accelerator:
        result = worldmodels.run(CONFIGS[name](), "run", device="mps", **QUICK)
    assert accelerator.moved > 30 and result["episodes"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["general", "general from pixels"])
def test_no_update_of_the_general_method_waits_for_the_device(name, monkeypatch):
    waits = []

    def counted(learner, _, graphed):
        update_alone(learner, 1, graphed=graphed)  # which fills the pool of windows
        before = accelerator.waits
        update_alone(learner, 8, graphed=graphed)
        waits.append(accelerator.waits - before)

    monkeypatch.setattr(control, "update_alone", counted)
    with PretendAccelerator() as accelerator:
        worldmodels.run(CONFIGS[name](), "run", device="mps", **QUICK)
    assert set(waits) == {0} and accelerator.waits > 0


def test_gradients_are_clipped_on_a_device_with_no_foreach_kernels():
    """As "mps" is."""
    layer = torch.nn.Linear(2, 2, device="meta")
    state = TrainState(layer, Optimiser(0.1, max_gradient=1.0), torch.device("meta"))
    state.step(layer(torch.ones(2, device="meta")).sum())
    assert state._optimiser.state[layer.weight]["exp_avg"].shape == (2, 2)


def test_the_averaged_copy_of_an_lstm_is_flattened_for_cudnn(monkeypatch):
    flattened, validated = [], []
    monkeypatch.setattr(torch.nn.LSTM, "flatten_parameters", lambda self: flattened.append(self))
    callback = SimpleNamespace(on_epoch_end=lambda model, _: validated.append(model.lstm))
    for stage in worldmodels.record, worldmodels.train_vae, worldmodels.convert:
        stage(CONFIGS["plain"](), "run", **QUICK)
    worldmodels.train_mem(None, "run", callbacks=[callback], **QUICK)
    assert validated[0] in flattened
