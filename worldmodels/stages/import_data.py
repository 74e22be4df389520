"""Adds episodes from other tools' formats to a recording."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from worldmodels.envs.observation import Preprocessor
from worldmodels.episode import Episode, digest
from worldmodels.errors import WorldModelsError
from worldmodels.progress import bar, log
from worldmodels.runs.folder import RunFolder
from worldmodels.store import minari, npz
from worldmodels.store.finite import refuse_non_finite
from worldmodels.store.writer import EpisodeWriter
from worldmodels.task import ActionSpace, Task, is_image


def import_data(
    run: RunFolder, source: Path, output: Path | None, preprocess: bool, chosen_game: bool = False
) -> Path:
    """Episodes that the recording already holds are passed over, so repeating resumes.

    `chosen_game` says that the user named the config, so that its game is not just the default."""
    general = run.config.general
    if preprocess and general.read:
        raise WorldModelsError("Import takes one image or one vector: leave out general.read.")
    settings = run.config.recording
    # A game's own frame filter would spoil any other game's frames.
    game = general.game_name if chosen_game or output is None else ""
    output = output or run.rollouts
    names: Iterable[object]
    env: dict[str, Any] = {}
    episodes: Iterable[Episode]
    if (folder := minari.find(source)) is not None:
        episodes = reader = minari.MinariReader(folder, general.observation_key)
        count, env["action_space"] = reader.count, reader.action_space.model_dump(mode="json")
        if isinstance(reader.env_id, str):
            env["env_id"] = reader.env_id
            same_game = reader.env_id.rsplit("-v")[0] == general.game_name.rsplit("-v")[0]
            game = general.game_name if same_game else reader.env_id
        names = (f"Episode {index} of {source}" for index in range(count))
    elif files := npz.episode_files(source):
        episodes, count = map(npz.read_episode, files), len(files)
        names = files
    else:
        problem = (
            "holds no Minari dataset and no .npz files" if source.exists() else "does not exist"
        )
        raise WorldModelsError(f"{source} {problem}.")
    if preprocess:
        env["crop_range"] = general.crop_range
    if preprocess and general.action_repeat > 1:
        log.warning(
            f"Imported steps are kept as they are. Unless each stands for {general.action_repeat} "
            "steps of the environment, set general.action_repeat to match them."
        )

    def new_episodes(held: set[int]) -> Iterator[Episode]:
        seen: Counter[int] = Counter()
        for name, episode in zip(names, episodes, strict=True):
            progress.update()
            # Before resizing, which would turn a NaN into a colour.
            refuse_non_finite(episode, str(name))
            if not seen and preprocess and general.crop_range and _is_fitted(run, episode):
                log.warning("These frames have state_shape already, so they count as cropped.")
            content = digest([episode.states], episode.actions, episode.rewards)
            seen[content] += 1  # a source may hold the same episode twice
            mark = digest([np.array([content, seen[content]])])
            if len(episode) and mark not in held:
                yield replace(_fit(run, game, episode) if preprocess else episode, source=mark)

    with (
        EpisodeWriter(
            output, {"env": env}, chunk_size=settings.chunk_size, state_dtype=settings.state_dtype
        ) as writer,
        bar("import", count, "episodes") as progress,
    ):
        before = len(writer)
        writer.extend(new_episodes(set(writer.sources)))
        log.info(f"import: added {len(writer) - before:,} of {count:,} episodes to {output}")
        if not len(writer):
            raise WorldModelsError(f"{source} holds no episode with a whole step.")
    return output


def _is_fitted(run: RunFolder, episode: Episode) -> bool:
    states = episode.states
    return states.shape[1:] == run.config.general.state_shape and states.dtype == np.uint8


def _fit(run: RunFolder, game: str, episode: Episode) -> Episode:
    """Crop and resize as recording would, unless that has been done."""
    general = run.config.general
    if _is_fitted(run, episode):
        return episode
    task = Task(
        env_id=game,
        action_space=ActionSpace.spanning(np.zeros(1), np.zeros(1)),
        state_shape=general.state_shape,
        crop_range=general.crop_range,
        pixel_range=(0, 255) if episode.states.max() > 1 else None,
    )
    if len(general.state_shape) == 3 and not is_image(episode.states.shape[1:]):
        raise WorldModelsError(
            "These observations are not images. To learn from their numbers, set "
            f"general.state_shape = [{episode.states[0].size}]."
        )
    fit, final = Preprocessor(task), episode.final_state
    states = np.stack([fit(state) for state in episode.states])
    return replace(episode, states=states, final_state=None if final is None else fit(final))
