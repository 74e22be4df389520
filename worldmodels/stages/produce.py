"""`wm record --pipe`: plays episodes for a learner in another process."""

import os
import time
from dataclasses import replace
from pathlib import Path

from worldmodels import seeding
from worldmodels.agents.collecting import collecting, episodes_wanted, may_be_fast
from worldmodels.agents.jobs import play, task_of
from worldmodels.episode import with_columns
from worldmodels.progress import bar, log
from worldmodels.runs.folder import LATEST_FILE, RunFolder
from worldmodels.runs.lookup import find_player
from worldmodels.store import weights
from worldmodels.store.pipe import PipeWriter
from worldmodels.weights import Weights


def produce(
    run: RunFolder, pipe: Path, episodes: int | None, agent: str | os.PathLike[str] | None
) -> Path:
    config, general = run.config, run.env
    wanted, group = episodes_wanted(config, episodes, 1), config.learning.episodes_per_job
    fast = may_be_fast(general, _newest(run, agent), task_of(general))
    # A producer cannot know what it sent before it was restarted, so it never plays the same seeds.
    stream = run.seed, time.time_ns()
    with PipeWriter(pipe) as writer, bar("record", wanted, "episodes") as progress:
        while writer.sent < wanted:
            player = _newest(run, agent)
            learning = isinstance(player, Weights) and "learner" in player.meta
            count = min(max(config.learning.episodes, 2 * group), wanted - writer.sent)
            seeds = seeding.episode_seeds(seeding.TRAINING_SEEDS, writer.sent, count, *stream)
            request = collecting(config, general, player, exploring=learning)
            request = replace(request, seeds=seeds, fast=fast, batch=group)
            for episode in [e for batch in play(run.compute.workers, request) for e in batch]:
                if not writer.send(with_columns(episode, agent=run.seed + 1)):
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
