"""Two studies on a finished run of the takecover preset. Each evolves new controllers from zero.

`temperature` repeats the paper's table of temperature against dream and real score.
`training` trains new Ms on 1,200 random episodes, briefly and for long, with no early stopping.
"""

import argparse
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from measuring import report

import worldmodels
from worldmodels import checkpoints
from worldmodels.dream_episodes import DreamEpisodes
from worldmodels.run_folder import RunFolder
from worldmodels.store import weights
from worldmodels.store.metrics import read_rows
from worldmodels.world_model import WorldModel

EPISODES = 100
TEMPERATURES = (0.1, 0.5, 1.0, 1.15, 1.3)
TRAINING_EPISODES, EPOCHS = 1200, (2, 10)


def copy(source: Path, folder: Path, *names: str) -> Path:
    folder.mkdir()
    for name in ("run.json", "vae.safetensors", *names):
        shutil.copy(source / name, folder)
    (folder / "latents.h5").symlink_to((source / "latents.h5").resolve())
    return folder


def whole_dreams(folder: Path) -> np.ndarray:
    """The agent's returns in imagined episodes, from their openings to their ends."""
    episodes = DreamEpisodes(WorldModel(RunFolder.read(folder, None)))
    episodes.reset(EPISODES, np.random.default_rng(0))
    returns, alive = np.zeros(EPISODES), np.ones(EPISODES, bool)
    for _ in range(episodes.usual_length):
        rewards, ended = episodes.step(episodes.agent_actions())
        returns, alive = returns + alive * rewards, alive & ~ended
    return returns


def evolve_and_score(folder: Path, settings: dict[str, float]) -> dict[str, object]:
    overrides = {"es_training.validation_episodes": 0} | settings
    worldmodels.train_es(None, folder, overrides=overrides, quiet=True)
    dream, real = whole_dreams(folder), worldmodels.evaluate(None, folder, episodes=EPISODES)
    figures = {"dream_mean": dream.mean(), "dream_std": dream.std()}
    figures |= {"real_mean": real["mean"], "real_std": real["std"]}
    return {name: round(value) for name, value in figures.items()}


def temperature(run: Path, scratch: Path) -> Iterator[dict[str, object]]:
    for value in TEMPERATURES:
        folder = copy(run, scratch / str(value), "memory.safetensors")
        yield {"temperature": value} | evolve_and_score(folder, {"rnn_training.temperature": value})


class KeepEveryEpoch(list):
    def on_epoch_end(self, model: object, name: str) -> None:
        self.append(checkpoints.arrays_of(model))


def training(run: Path, scratch: Path) -> Iterator[dict[str, object]]:
    rnn = RunFolder.read(run, None).config.rnn_training
    share = TRAINING_EPISODES / worldmodels.info(run / "latents.h5")["episodes"]
    for steps in 0, rnn.open_loop_steps:
        trained, kept = copy(run, scratch / f"m{steps}"), KeepEveryEpoch()
        settings = {"open_loop_steps": steps, "dataset_fraction": share, "pictures": False}
        settings |= {"epochs": EPOCHS[-1], "patience": EPOCHS[-1]}
        overrides = {f"rnn_training.{key}": value for key, value in settings.items()}
        best = worldmodels.train_mem(None, trained, callbacks=[kept], overrides=overrides)
        meta, log = weights.load(best, "memory").meta, read_rows(trained / "logs/memory.csv")
        for epoch in EPOCHS:
            folder = copy(run, scratch / f"c{steps}-{epoch}")
            weights.save(folder / best.name, weights.Weights("memory", kept[epoch - 1], meta))
            row = {"open_loop_steps": steps, "batches": epoch * rnn.steps_per_epoch}
            row |= {name: log[epoch - 1][name] for name in ("val_nll", "val_termination")}
            yield row | evolve_and_score(folder, {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=["temperature", "training"])
    parser.add_argument("run", type=Path)
    options = parser.parse_args()
    study = temperature if options.study == "temperature" else training
    with tempfile.TemporaryDirectory() as scratch:
        report(f"takecover_{options.study}", list(study(options.run, Path(scratch))))


if __name__ == "__main__":
    main()
