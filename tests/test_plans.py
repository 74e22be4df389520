import numpy as np
import pytest
import torch

import worldmodels
from tests.toy import QUICK, toy
from worldmodels import WorldModelsError
from worldmodels.dreams.dream import Starts
from worldmodels.models import checkpoints
from worldmodels.models.mdn_rnn import Memory, State
from worldmodels.runs.folder import RunFolder
from worldmodels.task import ActionSpace
from worldmodels.training.fitness import PlanFitness, make_plans
from worldmodels.weights import Weights


def test_plans_hold_their_first_action_or_switch_once():
    plans = make_plans(3, 5, 8)
    assert ["".join(map(str, plan)) for plan in plans[1]] == [
        "11111111", "11222222", "11000000", "11112222", "11110000",
    ]  # fmt: skip
    for choices, each, horizon in (2, 1, 1), (2, 9, 3), (18, 4, 20), (1, 3, 5):
        plans = make_plans(choices, each, horizon)
        assert plans.shape == (choices, each, horizon)
        assert (np.arange(choices) == plans[:, :, 0].T).all()


@pytest.mark.parametrize(("low", "choices"), [(0, 2), (-1, 3)])
@torch.no_grad()
def test_the_fitness_equals_one_worked_out_a_dream_at_a_time(tmp_path, low, choices):
    torch.manual_seed(0)
    space = ActionSpace.between("discrete", (), "int64", low, low + choices - 1)
    memory = Memory(3, space, 8, 2)
    for weight in memory.parameters():
        weight *= 3
    sizes = {"latent_dim": 3, "hidden_units": 8, "n_gaussians": 2}
    meta = {"model": sizes | {"action_space": space.model_dump(mode="json")}}
    z, h, c = torch.randn(6, 19).split([3, 8, 8], 1)
    settings = {"plans": 3, "horizon": 4, "tail": 2, "n_episodes": 200_000}
    fitness = PlanFitness(
        RunFolder(tmp_path, toy(es_training=settings)),
        Weights("memory", checkpoints.arrays_of(memory), meta),
        memory.codec,
        Starts.plain(z, State(h, c)),
    )

    def dreamt(start, plan):
        seen, state, alive, total = z[[start]], State(h[[start]], c[[start]]), 1, 0
        for action in plan:
            state = memory.step(seen, torch.tensor([[low + float(action)]]), state)
            mixture, reward, end = memory.predict(seen, state.h)
            seen, total = mixture.summary()[0], total + alive * reward
            alive = alive * (1 - end.sigmoid())
        return float(total + 2 * alive * reward)

    plans = make_plans(choices, 3, 4)
    worths = np.array([[max(dreamt(s, plan) for plan in own) for own in plans] for s in range(6)])
    population = 3 * torch.randn(5, 12, memory.codec.n_outputs)
    outputs = torch.cat([z, h, torch.ones(6, 1)], 1) @ population
    picks = torch.nn.functional.pad(outputs, (choices - outputs.shape[-1], 0)).softmax(-1).numpy()
    expected = (picks * worths).sum(2).mean(1)
    np.testing.assert_allclose(fitness(population.numpy(), 0), expected, atol=np.ptp(expected) / 30)


def test_continuous_actions_are_refused():
    config = toy(general={"env_kwargs": {"continuous": True}}, es_training={"plans": 3})
    with pytest.raises(WorldModelsError, match=r"es_training\.plans needs one discrete action"):
        worldmodels.run(config, "run", **QUICK)
