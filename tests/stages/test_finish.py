from pathlib import Path

import numpy as np
import pytest

import worldmodels
from tests.toy import QUICK, toy
from worldmodels.store import weights
from worldmodels.store.metrics import column, read_rows
from worldmodels.training import evolve, fitness
from worldmodels.training.cma_es import CmaEs


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"hard_episodes": 1, "validation_episodes": 9}])
def test_the_finish_improves_the_best_controller_once_and_resumes(monkeypatch, more):
    monkeypatch.setattr(fitness, "REAL_REVIEW_EVERY", 4)
    finish = {"epochs": 7, "popsize": 8, "sigma": 0.5} | more
    config = toy(es_training={"epochs": 0}, finish=finish)
    worldmodels.run(config, "unbroken", **QUICK)
    rows = read_rows(Path("unbroken/logs/rounds.csv"))
    assert [row["world"] for row in rows] == ["dream", "real"]
    assert column(rows, "return_mean")[1] > column(rows, "return_mean")[0]
    page = worldmodels.run(None, "unbroken", overrides={"run.report": True}, **QUICK)["report"]
    assert "from a finish in the real environment" in Path(page).read_text()
    assert read_rows(Path("unbroken/logs/rounds.csv")) == rows

    def tell(self, returns, real=CmaEs.tell):
        if self.generation == 6:
            raise KeyboardInterrupt
        real(self, returns)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(evolve, "SAVE_EVERY_SECONDS", 0)
        patch.setattr(CmaEs, "tell", tell)
        worldmodels.run(config, "run", **QUICK)
    worldmodels.run(None, "run", **QUICK)
    ours, theirs = (
        weights.load(Path(f, "agent.safetensors"), "agent") for f in ("run", "unbroken")
    )
    assert ours.key == theirs.key
    count = more.get("validation_episodes", config.es_training.validation_episodes)
    assert len(ours.meta["validation"]["seeds"]) == count


@pytest.mark.parametrize("rarity", [10, 64])
def test_hard_episodes_are_those_that_were_failed(monkeypatch, rarity):
    played = []

    def returns(_, controllers, seeds):
        played.append(np.array(seeds))
        return np.where(played[-1] % rarity, 0.0, -100)

    monkeypatch.setattr(fitness.RealFitness, "_returns", returns)
    score = fitness.RealFitness(None, None, seed=0, each=3, hard=2)
    for generation in range(20):
        score(np.ones((8, 1)), generation)
    second, first = played.pop(11), played.pop(0)
    assert len({*first, *second}) == 128
    seeds = np.reshape(played, (20, 8, 3))
    assert (seeds == seeds[:, :1]).all()
    assert not (seeds[..., 1:] % rarity).any()
    assert np.isin(seeds[:10, :, 1:], first).all() and np.isin(seeds[10:, :, 1:], second).all()
    assert len({*seeds[:, 0, 0]} - {*first, *second}) == 20
    assert seeds.min() >= 2_000_000


def test_more_hard_episodes_than_episodes_are_refused():
    with pytest.raises(worldmodels.WorldModelsError, match="hard_episodes = 3: must be at most"):
        worldmodels.load_config("carracing", {"finish.hard_episodes": 3})
