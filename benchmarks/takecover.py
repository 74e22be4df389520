"""Two studies on a finished run of the takecover preset. Each evolves new controllers from zero.

`temperature` repeats the paper's table: controllers play whole dreams, at several temperatures.
`rounds` trains new Ms on all rounds' episodes, with and without what keeps later rounds from harm.
"""

import argparse
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np
from measuring import report, scratch_run, unseen_returns

import worldmodels
from worldmodels.runs.folder import RunFolder
from worldmodels.runs.trained import TrainedRun
from worldmodels.store.metrics import read_rows

EPISODES = 100
TEMPERATURES = (0.1, 0.5, 1.0, 1.15, 1.3)
WHOLE_DREAMS = {"plans": 0, "horizon": 32, "tail": 0, "starts": 4096, "epochs": 60, "popsize": 32}
WHOLE_DREAMS |= {"n_episodes": 32, "components": 48, "sigma": 0.2, "l2_decay": 0.02}
WHOLE_DREAMS |= {"action_noise": 0.4}


def whole_dreams(folder: Path) -> np.ndarray:
    """The agent's returns in imagined episodes, from their openings to their ends."""
    model = TrainedRun(RunFolder.read(folder, None))
    episodes = model.dream_episodes(None)
    episodes.reset(EPISODES, np.random.default_rng(0))
    returns, alive = np.zeros(EPISODES), np.ones(EPISODES, bool)
    for _ in range(model.usual_length):
        rewards, ended = episodes.step(model.mind.actions(episodes.features()))
        returns, alive = returns + alive * rewards, alive & ~ended
    return returns


def evolve_and_score(folder: Path, settings: dict[str, float]) -> dict[str, object]:
    overrides = {"es_training.validation_episodes": 0} | settings
    worldmodels.train_es(None, folder, overrides=overrides, quiet=True)
    dream, real = whole_dreams(folder), unseen_returns(folder, EPISODES)
    figures = {"dream_mean": dream.mean(), "dream_std": dream.std()}
    figures |= {"real_mean": real.mean(), "real_std": real.std()}
    return {name: round(value) for name, value in figures.items()}


def temperature(run: Path, scratch: Path) -> Iterator[dict[str, object]]:
    settings = {f"es_training.{key}": value for key, value in WHOLE_DREAMS.items()}
    for value in TEMPERATURES:
        folder = scratch_run(run, scratch / str(value), "memory.safetensors")
        scores = evolve_and_score(folder, settings | {"rnn_training.temperature": value})
        yield {"temperature": value} | scores


def rounds(run: Path, scratch: Path) -> Iterator[dict[str, object]]:
    usual = RunFolder.read(run, None).config.rnn_training.open_loop_steps
    for steps, marked in (usual, True), (usual, False), (0, False):
        folder = scratch_run(run, scratch / f"{steps}-{marked}")
        if not marked:
            (folder / "latents.h5").unlink()
            with h5py.File(shutil.copy(run / "latents.h5", folder), "r+") as file:
                del file["per_step/informed"]
                file.attrs.modify("FORMAT_VERSION", 2)  # whose checksums do not cover that column
        settings = {"open_loop_steps": steps, "epochs": 4, "pictures": False}
        overrides = {f"rnn_training.{key}": value for key, value in settings.items()}
        worldmodels.train_mem(None, folder, overrides=overrides, quiet=True)
        losses = " ".join(
            row["val_termination"][:6] for row in read_rows(folder / "logs/memory.csv")
        )
        row = {"open_loop_steps": steps, "informed_steps_marked": marked, "val_termination": losses}
        yield row | evolve_and_score(folder, {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["temperature", "rounds"])
    parser.add_argument("run", type=Path)
    options = parser.parse_args()
    study = temperature if options.study == "temperature" else rounds
    with tempfile.TemporaryDirectory() as scratch:
        report(f"takecover_{options.study}", list(study(options.run, Path(scratch))))


if __name__ == "__main__":
    main()
