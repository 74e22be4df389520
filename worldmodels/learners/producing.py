"""`wm record --pipe`: plays episodes for a learner in another process."""

import os
import time
from dataclasses import replace
from pathlib import Path

from worldmodels import seeding
from worldmodels.config.schema import at_round
from worldmodels.errors import WorldModelsError
from worldmodels.finding import find_player
from worldmodels.play import Play, play, task_of
from worldmodels.players import check_agent_fits, load_player
from worldmodels.progress import bar, log
from worldmodels.run_folder import LATEST_FILE, RunFolder
from worldmodels.store import weights
from worldmodels.store.pipe import PipeWriter
from worldmodels.store.weights import Weights


def produce(
    run: RunFolder, pipe: Path, episodes: int | None, agent: str | os.PathLike[str] | None
) -> Path:
    config, general = run.config, run.env
    wanted = at_round(config.recording.episodes, 1) if episodes is None else episodes
    if wanted < 0:
        raise WorldModelsError(f"The number of episodes must be 0 or more, not {wanted}.")
    task, group = task_of(general), config.learning.episodes_per_job
    if isinstance(player := _newest(run, agent), Weights):
        check_agent_fits(player, task)
    # A producer cannot know what it sent before it was restarted, so it never plays the same seeds.
    stream = run.seed, time.time_ns()
    with PipeWriter(pipe) as writer, bar("record", wanted, "episodes") as progress:
        while writer.sent < wanted:
            player = _newest(run, agent)
            trained = isinstance(player, Weights)
            learning = isinstance(player, Weights) and "learner" in player.meta
            count = min(max(config.learning.episodes, 2 * group), wanted - writer.sent)
            request = Play(
                general,
                player,
                seeding.episode_seeds(seeding.TRAINING_SEEDS, writer.sent, count, *stream),
                fast=general.fast and (not trained or load_player(player).task.sees_like(task)),  # type: ignore[arg-type]
                noise=None if learning else config.recording.noise,
                hold=config.recording.hold,
                exploring=learning,
                stall_limit=config.recording.stall_limit,
                reset_options=config.recording.reset_options,
                keep_states=True,
                batch=group,
            )
            for episode in [e for batch in play(run.workers, request) for e in batch]:
                labels = {**episode.per_episode, "agent": run.seed + 1}
                if not writer.send(replace(episode, per_episode=labels)):
                    log.warning(
                        f"The reader of {pipe} has stopped, after {writer.sent:,} episodes."
                    )
                    return pipe
                progress.update()
    return pipe


def _newest(run: RunFolder, agent: str | os.PathLike[str] | None) -> str | Weights:
    """A folder that is being trained gives new weights each time."""
    latest = Path(run.path if agent is None else agent).expanduser() / LATEST_FILE
    if latest.exists():
        return weights.load(latest, "agent")
    return find_player(run.config.general.generating_agent if agent is None else agent)
