"""The general method: the paper's stages with `train-ac` added, in many short rounds.

    one core:   train-ac of round n
    the other:  record, convert and train-mem of n + 1

Where V learns features, train-ac trains it and M too, so the other core only records.
From round to round the history stays in memory, and the recording only gains parts. The files
come out as if each stage had been typed in turn.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from worldmodels.agents.jobs import PlaySteps
from worldmodels.agents.recorder import Recorder
from worldmodels.agents.validation import Candidate
from worldmodels.config.schema import at_round
from worldmodels.episode import Episode
from worldmodels.intervals import readable
from worldmodels.pipeline.paper import PaperLearner
from worldmodels.pipeline.team import Plan, Team, side_by_side
from worldmodels.progress import hushed, log
from worldmodels.replay.history import History
from worldmodels.reporting.advice import NO_SIGNAL
from worldmodels.runs.folder import RunFolder
from worldmodels.runs.history import load_frames, load_history
from worldmodels.runs.latents import encode_episodes
from worldmodels.stages.convert import convert
from worldmodels.stages.record import player_of
from worldmodels.stages.train_ac import plan_control, save_control
from worldmodels.stages.train_es.trained import trained_agent, validation_budget
from worldmodels.stages.train_mem import plan_memory, save_memory
from worldmodels.stages.train_vae import train_vae
from worldmodels.training.dynamics import MemoryRound
from worldmodels.weights import Weights

NO_SIGNAL_SHARE = 0.25  # of the rounds, before a run with no reward says so


class NextRound(NamedTuple):
    """Its episodes and its M, worked out and not yet stored."""

    episodes: list[Episode]
    encoded: list[Episode]  # for the history
    memory: Any = ()  # for `save_memory`


class GeneralLearner(PaperLearner):
    def __init__(self, run: RunFolder, team: Team) -> None:
        super().__init__(run)
        self._team = team
        config = run.config
        by_steps = bool(config.recording.steps) or not self.has_simulator
        self._has_short_rounds = by_steps and config.rnn_training.carry_on
        self._history: History | None = None
        self._next: NextRound | None = None
        self._recorder: Recorder | None = None
        self._recording = ExitStack()

    @contextmanager
    def opened(self) -> Iterator[None]:
        run = self.run
        if self.has_simulator and not self.finished:
            run.compute.workers.warm_up(__name__)
        self._progress = self._team.progress
        with self._progress, hushed() if self._has_short_rounds else nullcontext():
            with self._recording:
                yield
            with run.timing("convert"):
                convert(run)
        if self.has_controller and self._history is not None and not self._history.has_signal():
            log.warning(" ".join(NO_SIGNAL))

    def play(self) -> None:
        if not self._continues_in_memory():
            self._recording.close()
            self._recorder = None
            super().play()
            return
        if self._next is None:
            (self._next,) = side_by_side([self.run], [self._plan_next_round()])
        self.run.begin_round(self.run.round + 1)
        if self._recorder is not None:
            self._recorder.writer.add(self._next.episodes)

    def update_model(self) -> None:
        run = self.run
        if self._next is not None and self._history is not None:
            self._history = self._history.extended(self._next.encoded)
            save_memory(run, self._next.memory)
            self._next = None
        elif run.config.learns_features:
            with run.timing("train_vae"):
                train_vae(run)
            self._history = None  # or two sets of frames would be in memory
            self._history = load_frames(run)
        else:
            super().update_model()
            self._history = load_history(run)
        if self.has_controller:
            # Steps are not played ahead for a round that may never come.
            may_stop = validation_budget(run, self._history).goal is not None
            plays_ahead = self._continues_in_memory() and not may_stop
            control = plan_control(run)
            ahead = self._plan_next_round() if plays_ahead else None
            self._team.add(Plan(run, control, self._history, ahead))

    def update_policy(self) -> Candidate | None:
        run = self.run
        history = self._history
        if history is None or not self.has_controller:
            return None
        control, self._next = self._team.results(run)
        save_control(run, history, control)
        with run.timing("train_es"):
            return trained_agent(run, history)

    def save(self) -> None:
        super().save()
        run = self.run
        history = self._history
        if self.has_simulator and history is not None:
            self._progress.set_postfix_str(_progress_text(run, history), False)
            is_late = run.round == round(NO_SIGNAL_SHARE * run.config.rounds)
            if is_late and not history.has_signal():
                log.warning(f"{NO_SIGNAL[0]} The run goes on exploring.")
        self._progress.update()

    def _continues_in_memory(self) -> bool:
        """Whether the next round can build on the history as it is."""
        config = self.run.config
        number = self.run.round + 1
        trains_v = config.trains_vae and at_round(config.vae_training.epochs, number) > 0
        has_history = self._has_short_rounds and self._history is not None
        return has_history and number <= config.rounds and not trains_v

    def _plan_next_round(self) -> Callable[[], NextRound]:
        run = self.run
        history = self._history
        assert history is not None
        number = run.round + 1
        steps = None
        if self.has_simulator:
            self._recorder = self._recorder or self._recording.enter_context(
                Recorder(run.config, run.env, run.compute.workers, run.rollouts)
            )
            rewards = history.at_steps(history.rewards)
            steps = self._recorder.steps(player_of(run, number), number, history.lengths, rewards)
        if run.config.learns_features:
            assert steps is not None
            return partial(_next_frames, steps)
        return partial(_next_round, steps, run.load("vae"), plan_memory(run, number), history)


def _next_round(
    steps: PlaySteps | None, vae: Weights, memory: MemoryRound, history: History
) -> NextRound:
    episodes = [] if steps is None else steps()
    encoded = encode_episodes(vae, memory.device, episodes)
    return NextRound(episodes, encoded, memory(history.extended(encoded)))


def _next_frames(steps: PlaySteps) -> NextRound:
    episodes = steps()
    # A long episode's states wait in a file, which goes once they are recorded.
    return NextRound(episodes, [replace(each, states=each.states[:]) for each in episodes])


def _progress_text(run: RunFolder, history: History) -> str:
    parts = [f"{history.env_steps:,} steps"]
    if (recent := history.recent_return()) is not None:
        parts.append(f"recent return {readable(recent)}")
    if means := [each.mean for each in run.state.validations if each.mean is not None]:
        parts.append(f"best {readable(max(means))}")
    parts.append(f"{sum(each.steps for each in run.state.validations):,} to validate")
    return ", ".join(parts)
