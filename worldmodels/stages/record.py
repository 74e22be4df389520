"""Adds a round's episodes, or a given number, to a recording."""

import os
from pathlib import Path

import numpy as np

from worldmodels.agents.collecting import episodes_wanted
from worldmodels.agents.recorder import Recorder
from worldmodels.episode import Episode
from worldmodels.errors import WorldModelsError
from worldmodels.progress import bar, log
from worldmodels.runs.folder import RunFolder
from worldmodels.runs.lookup import find_player
from worldmodels.store import weights
from worldmodels.store.recording import CONSTANT_WARNING, Recording, is_constant
from worldmodels.store.writer import settle
from worldmodels.weights import Weights
from worldmodels.workers import Workers

PART_STEPS = 400  # a smaller part would take longer to save than to play again


def record(
    run: RunFolder,
    output: Path | None = None,
    episodes: int | None = None,
    agent: str | os.PathLike[str] | None = None,
    *,
    fill_round: bool = False,
) -> Path:
    """With `fill_round`, episodes that this round already has count towards its number."""
    by_steps = run.config.recording.steps and (output, episodes, agent) == (None, None, None)
    output = output or run.rollouts
    is_own = output.resolve() == run.rollouts.resolve()
    round_ = run.round + (is_own and run.state.round_done)
    if agent is None:
        player = player_of(run, round_, is_resumed=fill_round and round_ == run.round)
    else:
        player = find_player(agent)
    wanted = episodes_wanted(run.config, episodes, round_)
    lengths, rewards = _recorded(output) if by_steps else (np.zeros(0, int), np.zeros(0))

    with Recorder(run.config, run.env, run.compute.workers, output) as recorder:
        is_sound = is_own and run.sound_episodes == len(recorder.writer)
        if round_ > run.round:
            run.begin_round(round_)
        if by_steps:
            job = recorder.steps(player, round_, lengths, rewards)
            # Local workers may still be starting, and this is one job.
            workers = run.compute.workers if run.compute.workers.remote else Workers(1)
            (played,) = workers.call([job])
            recorder.writer.add(played)
        else:
            writer = recorder.writer
            done = min(writer.rounds.count(round_), wanted) if fill_round else writer.plan(wanted)
            _add_episodes(recorder, player, wanted, done, round_)

    with Recording(output) as file:
        if is_sound:
            run.sound_episodes = len(file)
        log.info(f"record: {len(file):,} episodes and {file.transitions:,} steps in {output}")
        if file.transitions > 1 and is_constant(file):
            log.warning(CONSTANT_WARNING.format(output))
    return output


def player_of(run: RunFolder, round_: int, *, is_resumed: bool = False) -> str | Weights:
    config = run.config
    if config.has_critic_stage and config.recording.steps:
        agent = weights.load_if_present(run.player_file(round_), "agent")
        return agent or find_player(config.general.generating_agent)
    if round_ == 1 and not run.state.round_done:
        return find_player(config.general.generating_agent)
    try:
        return run.latest_agent()
    except WorldModelsError as error:
        if not is_resumed:  # or else the round has its episodes, and has moved on to a new V or M
            log.warning(f"The best agent plays, since the newest cannot: {error}")
        return run.best_agent()


def _add_episodes(
    recorder: Recorder, player: str | Weights, wanted: int, done: int, round_: int
) -> None:
    with bar("record", wanted, "episodes", done) as progress:
        waiting: list[Episode] = []
        for batch in recorder.episodes(player, wanted - done, round_):
            # Whole batches only, so that a resumed recording plays in the same batches.
            waiting += batch
            if sum(map(len, waiting)) >= PART_STEPS:
                recorder.writer.add(waiting)
                waiting = []
            progress.update(len(batch))
        recorder.writer.add(waiting)


def _recorded(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """The lengths of its episodes, and all of its rewards."""
    settle(path)
    if not path.exists():
        return np.zeros(0, int), np.zeros(0)
    with Recording(path) as file:
        return file.lengths, file.rewards(0, file.transitions)
