"""What each part of the carracing preset is worth. Each row evolves a new controller in a finished
run's last V and M, but for one change, and scores it on the fast simulator."""

import argparse
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from measuring import report, scratch_run, unseen_returns

import worldmodels
from worldmodels.models import checkpoints, kinds
from worldmodels.models.controller import LinearController
from worldmodels.runs.folder import RunFolder
from worldmodels.store import weights

TRACKS = 64
CHANGES: dict[str, dict[str, Any]] = {
    "everything": {},
    "z only": {},
    "untrained M": {},
    "one round": {},
    "no reward cap": {"es_training.reward_cap": None},
    "full-space search": {"es_training.components": 0},
}


def evolve(name: str, run: RunFolder, folder: Path) -> None:
    settings = {"es_training.validation_episodes": 0} | CHANGES[name]
    if name == "one round":
        settings |= {"run.rounds": 1, "run.eval_episodes": 0, "run.report": False}
        worldmodels.run(run.config, folder, overrides=settings, quiet=True)
        return
    scratch_run(run.path, folder, "memory.safetensors")
    if name == "untrained M":
        trained = run.load("memory")
        torch.manual_seed(0)
        arrays = checkpoints.arrays_of(kinds.new_memory(trained.meta["model"]))
        weights.save(folder / run.memory.name, weights.Weights("memory", arrays, trained.meta))
    size, usual = run.config.vae_training.latent_space_dim, LinearController.directions

    def of_z(self: LinearController, base: np.ndarray, inputs: np.ndarray, _: int) -> np.ndarray:
        return usual(self, base, inputs * (np.arange(inputs.shape[1]) < size), size)

    with mock.patch.object(LinearController, "directions", of_z if name == "z only" else usual):
        worldmodels.train_es(None, folder, overrides=settings, quiet=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    run, rows = RunFolder.read(parser.parse_args().run, None), []
    for name in CHANGES:
        with tempfile.TemporaryDirectory() as scratch:
            evolve(name, run, Path(scratch, "run"))
            returns = unseen_returns(Path(scratch, "run"), TRACKS)
        figures = {"mean": round(returns.mean()), "std": round(returns.std())}
        rows.append({"controller": name} | figures | {"under_800": int((returns < 800).sum())})
    report("carracing_parts", rows)


if __name__ == "__main__":
    main()
