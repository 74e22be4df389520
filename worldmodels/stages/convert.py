"""Encodes the run's recording with the run's V."""

from pathlib import Path

from worldmodels.progress import log
from worldmodels.runs import latents
from worldmodels.runs.folder import RunFolder, require


def convert(
    run: RunFolder,
    recording: Path | None = None,
    output: Path | None = None,
    vae: Path | None = None,
) -> Path:
    recording = recording or require(run.rollouts, "record")
    output = output or run.latents
    sound = run.sound_episodes if recording == run.rollouts else 0
    latents.convert(run.load("vae", vae), recording, output, run.compute.for_networks(), sound)
    log.info(f"convert: latents in {output}")
    return output
