"""Copies a run's best agent into data/pretrained, with a few episodes for dreams to start from."""

import argparse
import shutil
from pathlib import Path

from worldmodels.runs.folder import AGENT_FILE, RUN_FILE, RunFolder
from worldmodels.runs.trained import TrainedRun
from worldmodels.store.writer import EpisodeWriter

STEPS = 2500


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("name")
    options = parser.parse_args()
    target = Path(__file__).parent.parent / "data" / "pretrained" / options.name
    target.mkdir(exist_ok=True)  # its viewer stays: that has a V and an M of its own
    (target / "latents.h5").unlink(missing_ok=True)
    for name in RUN_FILE, AGENT_FILE:
        shutil.copy(options.run / name, target)
    with TrainedRun(RunFolder.read(options.run, None)).latents() as (file, held_out):
        newest = held_out[::-1]
        count = int((file.lengths[newest].cumsum() < STEPS).sum()) + 1
        with EpisodeWriter(target / "latents.h5", file.header.meta, latent=True) as writer:
            writer.add([file.episode(index) for index in newest[:count]])
    for lock in target.glob(".*.lock"):
        lock.unlink()


if __name__ == "__main__":
    main()
