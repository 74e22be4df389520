"""Scores M on data that it was not trained on, for `wm predict`, the report and `wm run`."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from worldmodels.dreams.bands import keeps_numbers, sees_only_numbers, vectors_of
from worldmodels.dreams.forecast import baseline_of, constant_inputs, is_calibrated
from worldmodels.errors import WorldModelsError
from worldmodels.models.disturbances import disturbances_in_z
from worldmodels.models.memory import Memory
from worldmodels.plots.forecasts import Example
from worldmodels.plots.prediction import prediction_figure
from worldmodels.plots.states import as_pictures
from worldmodels.progress import bar, log
from worldmodels.replay.history import History
from worldmodels.reporting.examples import example_of
from worldmodels.reporting.forecasts import Forecaster, Moment, Trial, free_run
from worldmodels.reporting.matching import MatchedRecording
from worldmodels.reporting.prediction import Errors
from worldmodels.runs.history import held_out_parts, load_history
from worldmodels.runs.trained import TrainedRun
from worldmodels.signals import with_role
from worldmodels.store.recording import Recording, open_all
from worldmodels.store.split import Span, whole_episodes
from worldmodels.store.writer import EpisodeWriter
from worldmodels.workers.threads import torch_threads

HORIZON = 16
MOMENTS = 256
# An M with calibrated bands draws no samples, so more moments are cheap, and coverage needs them.
CALIBRATED_MOMENTS = 1024
LONGEST_FREE_RUN = 100_000  # steps, each of which must wait for the last
FREE_RUN_NUMBERS = 1 << 25  # that one log may hold
Row = dict[str, Any]
Part = tuple[Memory, list[Span]]  # M or a member of it, and steps that it has not seen
FitLine = Callable[[History, Sequence[int]], Memory]


@dataclass(frozen=True)
class Assessment:
    rows: list[Row]  # for each quantity and horizon
    overall: list[Row]  # for each horizon, of all numbers together
    vectors: set[str]  # the quantities that those are
    step_seconds: float | None
    renamed: dict[str, str]
    outside: float | None  # the share of another file's steps that are unlike M's data
    constant_inputs: list[str]
    example: Example | None
    frames: dict[str, np.ndarray]  # of one trial: a row of pictures for each label

    @property
    def headline(self) -> Row | None:
        """The furthest horizon that half of the moments reach."""
        reached = [x for x in self.overall if 2 * x["moments"] >= self.overall[0]["moments"]]
        return reached[-1] if reached else None

    @property
    def by_signal(self) -> list[Row]:
        """Each number's row at the headline's horizon."""
        horizon = self.headline and self.headline["horizon"]
        rows = [row for row in self.rows if row["horizon"] == horizon]
        return [row for row in rows if row["name"] or row["number"] is not None]

    def figure(self) -> Figure:
        others = [row for row in self.rows if row["quantity"] not in self.vectors]
        return prediction_figure(others, self.overall, self.example, self.frames, self.step_seconds)


def assess(
    model: TrainedRun,
    horizon: int | None,
    fit_line: FitLine,
    recording: Path | None = None,
    origin: Path | None = None,
) -> Assessment:
    """On a `recording`, or else on what M has not seen. With no `horizon`, by free runs."""
    source = _held_out(model) if recording is None else _all_of(model, recording)
    with source as (file, parts), torch_threads(1):
        data = MatchedRecording(file, model.task, origin)
        forecasters = [
            Forecaster(model, memory, _line(model, memory, fit_line), data, spans)
            for memory, spans in parts
        ]
        errors = Errors(model, horizon, rewarded=bool(file.rewards(0, file.transitions).any()))
        longest = []
        for forecaster in forecasters:
            moments = _moments(forecaster, horizon, len(parts))
            longest.append(_add_trials(errors, forecaster, moments))
        if not (rows := errors.rows(data.step_seconds)):
            raise WorldModelsError(f"{data.path} has no step whose outcome was recorded.")
        # M's record of what it has seen includes the rows that its members held out.
        has_bands = is_calibrated(model.memory) and bool(vectors_of(model.vae))
        knows_outside = recording is not None and has_bands
        return Assessment(
            rows,
            errors.overall(data.step_seconds),
            {view or "observation" for view in vectors_of(model.vae)},
            data.step_seconds,
            data.renamed,
            _share_outside(forecasters[0]) if knows_outside else None,
            _constant_inputs(model),
            example_of(forecasters[0], horizon, longest[0]),
            _frames(model, longest[0]),
        )


def _moments(forecaster: Forecaster, horizon: int | None, parts: int) -> list[Moment]:
    if horizon is not None:
        is_cheap = is_calibrated(forecaster.memory) and sees_only_numbers(forecaster.model.vae)
        count = CALIBRATED_MOMENTS if is_cheap else MOMENTS
        return forecaster.random_moments(math.ceil(count / parts), horizon)
    longest = max(span.steps for span in forecaster.spans)
    if longest > (limit := min(LONGEST_FREE_RUN, FREE_RUN_NUMBERS // forecaster.numbers_per_step)):
        raise WorldModelsError(
            f"This model can run free for {limit:,} steps, and {forecaster.data.path} has a log of "
            f"{longest:,}. Give a number of steps as the horizon."
        )
    log.info(f"Running free for up to {longest:,} steps.")
    return list(map(free_run, forecaster.spans))


def _add_trials(errors: Errors, forecaster: Forecaster, moments: list[Moment]) -> Trial:
    """Returns the first of the longest."""
    longest = None
    with bar("predict", len(moments), "moments") as progress:
        for trial in forecaster.trials(moments):
            errors.add(trial)
            if longest is None or len(trial.observed) > len(longest.observed):
                longest = trial
            progress.update()
    assert longest is not None
    return longest


def _share_outside(forecaster: Forecaster) -> float:
    trials = forecaster.trials(forecaster.random_moments(CALIBRATED_MOMENTS, 1))
    return float(np.mean([bool(trial.is_outside) for trial in trials]))


def _line(model: TrainedRun, memory: Memory, fit_line: FitLine) -> Memory | None:
    """The linear model of the data that M was trained on, if z is nothing but their numbers."""
    if not (sees_only_numbers(model.vae) and keeps_numbers(model.vae)):
        return None
    if (line := baseline_of(memory)) is not None:
        return line
    try:
        return fit_line(load_history(model.run), memory.disturbances)
    except WorldModelsError as error:
        log.warning(f"There is no linear model to compare with: {error}")
        return None


def _constant_inputs(model: TrainedRun) -> list[str]:
    constant = constant_inputs(model.memory)
    actions = [signal.name for signal in with_role(model.task.signals, "action")]
    names = [actions[place] if actions else f"action[{place}]" for place in constant.actions]
    entries = disturbances_in_z(model.vae, model.task.signals)
    return names + [x.name for x in entries if entries[x].index_in_z in constant.disturbances]


def _frames(model: TrainedRun, trial: Trial) -> dict[str, np.ndarray]:
    if not trial.states:
        return {}
    rows = {
        "observed": trial.observed,
        "V": trial.states["reconstruction"],
        "M": trial.states["model"],
    }
    return {label: as_pictures(states, model.vae) for label, states in rows.items()}


@contextmanager
def _all_of(model: TrainedRun, recording: Path) -> Iterator[tuple[Recording, list[Part]]]:
    with open_all([recording], latent=False) as (file,):
        _warn_if_trained_on(model, file)
        yield file, [(model.memory, whole_episodes([file]))]


@contextmanager
def _held_out(model: TrainedRun) -> Iterator[tuple[Recording, list[Part]]]:
    """Held-out steps of the run's recording, or new episodes if M was trained on all of it."""
    if model.run.rollouts.is_file() and not model.saw_all:
        with Recording(model.run.rollouts) as file:
            parts = held_out_parts(model.run, model.memory, [file])
            if parts := [(memory, spans) for memory, spans in parts if spans]:
                _warn_if_changed(model, file)
                yield file, parts
                return
    with TemporaryDirectory() as scratch:
        path = Path(scratch, "new_episodes.h5")
        with EpisodeWriter(path, {"env": model.task.model_dump(mode="json")}) as writer:
            writer.add(model.samples())
        with Recording(path) as file:
            yield file, [(model.memory, whole_episodes([file]))]


def _warn_if_changed(model: TrainedRun, file: Recording) -> None:
    """Which steps are held out follows from the lengths of the episodes."""
    if model.run.latents.is_file():
        with Recording(model.run.latents) as encoded:
            if not np.array_equal(encoded.lengths, file.lengths):
                log.warning(
                    f"{file.path} has changed since M was trained, so M may have seen some of "
                    "these steps. `wm run` trains on it again."
                )


def _warn_if_trained_on(model: TrainedRun, file: Recording) -> None:
    if model.run.rollouts.is_file():
        with Recording(model.run.rollouts) as trained:
            if shared := np.isin(file.digests, trained.digests).sum():
                log.warning(
                    f"{shared:,} of these {len(file):,} episodes are in the run's own recording, "
                    "so they are not held out. Give no file to score those that are."
                )
