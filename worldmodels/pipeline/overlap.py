"""Many short rounds on two cores. The files come out as if each stage had been typed in turn.

    one core:   train-ac of round n                      | train-es, on both
    the other:  record, convert and train-mem of n + 1   |

The history stays in memory, and the recording only gains parts, which are joined at the end.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from tqdm import tqdm

from worldmodels.agents.jobs import PlaySteps
from worldmodels.config.schema import Config, at_round
from worldmodels.episode import Episode
from worldmodels.pipeline import stages
from worldmodels.progress import bar, hushed, log
from worldmodels.replay.history import History
from worldmodels.reporting.advice import NO_SIGNAL
from worldmodels.runs.folder import RunFolder
from worldmodels.runs.history import load_history
from worldmodels.runs.latents import encode_episodes
from worldmodels.runs.rationed import ration_for
from worldmodels.stages.carry_mem import carry_mem, plan_memory, save_memory
from worldmodels.stages.convert import convert
from worldmodels.stages.evolve_read_out import evolve_read_out
from worldmodels.stages.record_steps import Held, add_steps, opened_recording, plan_steps
from worldmodels.stages.train_ac import plan_control, save_control
from worldmodels.store import metrics
from worldmodels.store.writer import EpisodeWriter
from worldmodels.training.dynamics import MemoryRound
from worldmodels.weights import Weights
from worldmodels.workers.jobs import Shared

PATIENCE = 0.25  # of the rounds, before a run with no reward says so


def suits(config: Config) -> bool:
    by_steps = bool(config.recording.steps) or not config.general.game_name
    return by_steps and config.rnn_training.carry_on and config.has_critic_stage


def run_rounds(run: RunFolder) -> None:
    if not run.finished:
        run.compute.workers.warm_up(__name__)
        with _bar(run) as progress, hushed():
            while not run.finished:
                stages.begin_round(run)
                history = load_history(run)
                with run.timing("train_mem"):
                    carry_mem(run, history)
                history = _while_v_stays(run, history, progress)
        if not history.has_signal():
            log.warning(" ".join(NO_SIGNAL))
    with run.timing("convert"), hushed():
        convert(run)


def _while_v_stays(run: RunFolder, history: History, progress: tqdm) -> History:
    """From a round whose M is trained, to the end of the run or to a round that trains V."""
    config = run.config
    with opened_recording(run) if config.general.game_name else nullcontext() as writer:
        while True:
            number = run.round + 1
            goes_on = number <= config.rounds and not _trains_v(config, number)
            jobs: list[Callable[[], Any]] = [partial(plan_control(run), history)]
            # Steps are not played ahead for a round that may never come.
            if goes_on and not ration_for(run, history).may_stop:
                jobs.append(_plan_next(run, writer, history))
            control, *ahead = _together(run, jobs)
            save_control(run, history, control)
            with run.timing("train_es"):
                evolve_read_out(run, history)
            _show(run, history, progress)
            if run.finished or not goes_on:
                return history
            ((episodes, encoded, memory),) = ahead or _together(
                run, [_plan_next(run, writer, history)]
            )
            add_steps(run, writer, number, episodes)
            history = history.extended(encoded)
            save_memory(run, memory)


def _trains_v(config: Config, round_: int) -> bool:
    settings = config.vae_training
    return settings.kind != "numbers" and at_round(settings.epochs, round_) > 0


def _plan_next(run: RunFolder, writer: EpisodeWriter | None, history: History) -> Callable[[], Any]:
    number = run.round + 1
    steps = None
    if writer is not None:
        held = Held(history.lengths, history.at_steps(history.rewards))
        steps = plan_steps(run, writer, number, held)
    return partial(_next_round, steps, run.load("vae"), plan_memory(run, number), history)


def _next_round(
    steps: PlaySteps | None, vae: Weights, memory: MemoryRound, history: History
) -> tuple[list[Episode], list[Episode], Weights]:
    episodes = [] if steps is None else steps()
    encoded = encode_episodes(vae, memory.device, episodes)
    return episodes, encoded, memory(history.extended(encoded))


def _together(run: RunFolder, jobs: list[Callable[[], Any]]) -> list[Any]:
    with run.timing("play_and_train"):
        return list(run.compute.for_networks().workers.map(_call, Shared("", dict), jobs))


def _call(_: object, job: Callable[[], Any]) -> Any:
    return job()


def _bar(run: RunFolder) -> tqdm:
    return bar("learn", run.config.rounds, "rounds", run.round - 1 + run.evolved)


def _show(run: RunFolder, history: History, progress: tqdm) -> None:
    if run.config.general.game_name:
        rows = run.logs.rows("rounds")
        text = f"{history.env_steps:,} steps, recent return {history.recent_return():.1f}"
        if (best := metrics.best_row(rows)) is not None:
            text += f", best {float(rows[best]['return_mean']):.1f}"
        progress.set_postfix_str(
            f"{text}, {int(rows[-1]['validation_steps']):,} to validate", False
        )
    progress.update()
    if run.round == round(PATIENCE * run.config.rounds) and not history.has_signal():
        log.warning(f"{NO_SIGNAL[0]} The run goes on exploring.")
