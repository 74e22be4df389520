"""Reads what M and C are trained on from a run's latent files."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from worldmodels.agents.jobs import task_of
from worldmodels.errors import WorldModelsError
from worldmodels.replay.history import History
from worldmodels.runs.folder import RunFolder, require
from worldmodels.runs.trained import recorded_task
from worldmodels.store.batches import choose_episodes
from worldmodels.store.pairing import check_latents
from worldmodels.store.recording import Recording, open_all
from worldmodels.store.writer import settle
from worldmodels.task import ActionSpace


def load_history(
    run: RunFolder, latents: Sequence[Path] = (), vae_path: Path | None = None
) -> History:
    """Every episode. With no simulator to play new ones, some are held out for the report."""
    latents = latents or [require(run.latents, "convert")]
    vae = run.load("vae", vae_path)
    for path in latents:
        settle(path)
    with open_all(latents, latent=True) as files:
        for file in files:
            check_latents(file, vae)
            file.check_finite()
        general = run.config.general
        split = "all" if general.game_name else "train"
        chosen = choose_episodes(files, split, run.config.rnn_training.validation_fraction)
        if not len(chosen):
            raise WorldModelsError(f"{latents[0]} has no episode. Add some with `wm record`.")
        task = recorded_task(general, action_space_of(run, files), files[0].header.env)
        episodes = [files[number].episode(index) for number, index in chosen.tolist()]
    return History.of(task, vae.identity, episodes)


def action_space_of(run: RunFolder, files: Sequence[Recording]) -> ActionSpace:
    """The files' own. Classic files name none: then the environment's, if their actions fit it."""
    spaces = [file.action_space() for file in files]
    candidates = [file.header.action_space for file in files if file.header.action_space]
    if not candidates:
        with suppress(WorldModelsError):
            candidates.append(task_of(run.env).action_space)
        lows, highs = zip(*(space.bounds for space in spaces), strict=True)
        dtype = np.float64 if any(space.continuous for space in spaces) else np.int64
        low, high = np.min(lows, 0).astype(dtype), np.max(highs, 0).astype(dtype)
        candidates.append(ActionSpace.spanning(low, high))
    for candidate in candidates:
        if all(candidate.holds(space) for space in spaces):
            return candidate
    described = "; ".join(f"{f.path} has {s}" for f, s in zip(files, spaces, strict=True))
    raise WorldModelsError(f"These files cannot be used together: {described}.")
