"""Reads what M and C are trained on from a run's latent files."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from worldmodels.agents.jobs import task_of
from worldmodels.episode import Episode
from worldmodels.errors import WorldModelsError
from worldmodels.models.ensemble import Ensemble
from worldmodels.models.memory import Memory
from worldmodels.replay.history import History
from worldmodels.runs.folder import RunFolder, require
from worldmodels.runs.trained import recorded_task
from worldmodels.store.pairing import check_latents
from worldmodels.store.recording import Recording, open_all
from worldmodels.store.split import (
    Span,
    Split,
    held_out_spans,
    read_span,
    require_held_out,
    split_episodes,
    whole_episodes,
)
from worldmodels.store.writer import settle
from worldmodels.task import ActionSpace

BYTES_AT_ONCE = 100_000_000


def load_history(
    run: RunFolder,
    latents: Sequence[Path] = (),
    vae_path: Path | None = None,
    *,
    whole: bool = False,
) -> History:
    """Every episode. With no simulator to play new ones, some steps are held out, unless it is to
    be `whole`, or M's members do that among themselves."""
    latents = latents or [require(run.latents, "convert")]
    vae = run.load("vae", vae_path)
    for path in latents:
        settle(path)
    with open_all(latents, latent=True) as files:
        for file in files:
            check_latents(file, vae)
            file.check_finite()
        general = run.config.general
        if general.game_name:
            split = Split(whole_episodes(files), [])
        else:
            split = split_episodes(files, run.config.rnn_training.validation_fraction)
            require_held_out(split, files, "Training")
        if whole or run.config.cross_validates:
            split = Split(whole_episodes(files), [])
        if not split.train:
            raise WorldModelsError(f"{latents[0]} has no episode. Add some with `wm record`.")
        task = recorded_task(general, action_space_of(run, files), files[0].header.env)

        def history_of(spans: list[Span]) -> History:
            return History.of(task, vae.identity, [read_span(files[x.file], x) for x in spans])

        held_out = history_of(split.held_out) if split.held_out else None
        return replace(history_of(split.train), held_out=held_out)


def load_frames(run: RunFolder) -> History:
    """Every recorded episode, for a V that is still learning."""
    settle(require(run.rollouts, "record"))
    with open_all([run.rollouts], latent=False) as (file,):
        if not len(file):
            raise WorldModelsError(f"{file.path} has no episode. Add some with `wm record`.")
        file.check_finite(run.sound_episodes)
        task = recorded_task(run.config.general, action_space_of(run, [file]), file.header.env)
        history = History.of_frames(task, [_as_inputs(file, 0)])
        # A few at a time, since only the newest frames stay in memory.
        shares = file.bounds[1:-1] * file.header.state_bytes // BYTES_AT_ONCE
        for some in np.split(np.arange(1, len(file)), np.flatnonzero(np.diff(shares)) + 1):
            history = history.extended([_as_inputs(file, index) for index in some.tolist()])
        return history


def _as_inputs(file: Recording, index: int) -> Episode:
    episode = file.episode(index)
    final = episode.final_state
    return replace(
        episode,
        states=file.as_inputs(episode.states),
        final_state=None if final is None else file.as_inputs(final[None])[0],
    )


def held_out_parts(
    run: RunFolder, memory: Memory, files: Sequence[Recording]
) -> list[tuple[Memory, list[Span]]]:
    """Spans of the run's own `files`, each list with the part of M that has never seen it."""
    settings = run.config.rnn_training
    fraction = settings.validation_fraction
    if isinstance(memory, Ensemble) and run.config.cross_validates:
        parts = held_out_spans(files, fraction, memory.members)
        return [(memory.member(number), spans) for number, spans in enumerate(parts) if spans]
    return [(memory, split_episodes(files, fraction, settings.dataset_fraction).held_out)]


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
