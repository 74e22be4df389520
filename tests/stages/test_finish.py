from pathlib import Path

import pytest

import worldmodels
from tests.toy import QUICK, toy
from worldmodels import evolving
from worldmodels.evolution import Search
from worldmodels.store import weights
from worldmodels.store.metrics import column, read_rows


def test_the_finish_improves_the_best_controller_once_and_resumes(monkeypatch):
    config = toy(es_training={"epochs": 0}, finish={"epochs": 6, "popsize": 8, "sigma": 0.5})
    worldmodels.run(config, "unbroken", **QUICK)
    rows = read_rows(Path("unbroken/logs/rounds.csv"))
    assert [row["world"] for row in rows] == ["dream", "real"]
    assert column(rows, "return_mean")[1] > column(rows, "return_mean")[0]
    page = worldmodels.run(None, "unbroken", overrides={"run.report": True}, **QUICK)["report"]
    assert "from a finish in the real environment" in Path(page).read_text()
    assert read_rows(Path("unbroken/logs/rounds.csv")) == rows

    def tell(self, fitness, real=Search.tell):
        if len(self.history) == 3:
            raise KeyboardInterrupt
        real(self, fitness)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(evolving, "SAVE_EVERY_SECONDS", 0)
        patch.setattr(Search, "tell", tell)
        worldmodels.run(config, "run", **QUICK)
    worldmodels.run(None, "run", **QUICK)
    ours, theirs = (
        weights.load(Path(f, "agent.safetensors"), "agent") for f in ("run", "unbroken")
    )
    assert ours.key == theirs.key
