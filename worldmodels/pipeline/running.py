"""`wm run`: training, then the closing evaluation and the report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from worldmodels.dreams.bands import vectors_of
from worldmodels.errors import WorldModelsError
from worldmodels.learners.replay_learner import ReplayLearner
from worldmodels.pipeline import loop
from worldmodels.pipeline.general import GeneralLearner
from worldmodels.pipeline.paper import PaperLearner
from worldmodels.pipeline.team import Team
from worldmodels.plots.canvas import save_figure
from worldmodels.plots.learning_curve import learning_curve
from worldmodels.progress import log
from worldmodels.reporting.assessment import Assessment
from worldmodels.reporting.learner import learner_curve, write_learner_report
from worldmodels.reporting.verdict import verdict
from worldmodels.runs.folder import RunFolder
from worldmodels.runs.given_episodes import identity_of_given
from worldmodels.runs.trained import TrainedRun
from worldmodels.stages.evaluate import evaluate
from worldmodels.stages.train_es.finish import finish
from worldmodels.stages.write_report import assess_held_out, write_report
from worldmodels.store.atomic import write_bytes
from worldmodels.store.recording import Recording
from worldmodels.store.writer import settle


def train(
    run: RunFolder,
    warm_start: Sequence[Path] = (),
    pipe: Path | None = None,
    on_candidate: loop.OnCandidate | None = None,
) -> None:
    config = run.config
    if not config.method.is_world_model:
        if not all(isinstance(each, loop.RoundCallback) for each in run.callbacks):
            raise WorldModelsError(
                f"{config.run.learner} has no M and no epochs, so a callback needs on_round_end."
            )
        with run.timing(f"train_{config.run.learner}"):
            loop.train([ReplayLearner(run, warm_start, pipe)], on_candidate)
        return
    _begin(run, pipe)
    is_general = config.run.learner == "general"
    learner = GeneralLearner(run, Team([run], is_batch=False)) if is_general else PaperLearner(run)
    loop.train([learner], on_candidate)
    _finish(run)


def train_seeds(runs: Sequence[RunFolder], pipe: Path | None) -> None:
    """As one batch, on workers that they share. See `train_together` for what they must be."""
    for run in runs:
        _begin(run, pipe)
    team = Team(runs, is_batch=True)
    loop.train([GeneralLearner(run, team) for run in runs])
    for run in runs:
        _finish(run)


def _begin(run: RunFolder, pipe: Path | None) -> None:
    if pipe is not None:
        raise WorldModelsError("Only C51, MuZero and AlphaZero take episodes from a pipe.")
    if run.config.finish.epochs and not run.config.general.game_name:
        raise WorldModelsError("A finish needs a simulator: set finish.epochs = 0.")
    _reopen_for_new_logs(run)


def _finish(run: RunFolder) -> None:
    config = run.config
    settings = config.finish.model_dump(mode="json")
    if config.finish.epochs and run.state.finish != settings:
        with run.timing("finish"):
            loop.validate(run, finish(run))
        run.state.finish = settings
        run.save()


def close(run: RunFolder) -> dict[str, Any]:
    """Draw the learning curve, evaluate the best agent, and write the report."""
    config = run.config
    result: dict[str, Any] = {"run_dir": str(run.path)}
    if not config.method.is_world_model:
        save_figure(run.learning_curve, learner_curve(run))
    elif run.controller.exists() or run.best.exists():
        save_figure(run.learning_curve, learning_curve(run.logs.rows("rounds"), config))
    else:
        result["controller"] = None
    if config.has_critic_stage:
        result |= _steps_played(run)
    if config.general.game_name and (episodes := config.run.eval_episodes):
        with run.timing("evaluate"):
            scores = evaluate(run, run.best_agent(), episodes, preview=run.preview)
        # Unlike `json`, pydantic writes null for a number that is not finite.
        text = TypeAdapter(dict[str, Any]).dump_json(scores, indent=2)
        write_bytes(run.evaluation, text + b"\n")
        result |= scores
    forecasts = _forecasts_of_logs(run)
    if forecasts is not None and forecasts.headline is not None:
        result["forecast"] = {
            "overall": forecasts.headline,
            "signals": forecasts.by_signal,
            "constant_inputs": forecasts.constant_inputs,
            "verdict": verdict(forecasts),
        }
    if config.run.report:
        with run.timing("report"):
            result["report"] = str(report(run, forecasts=forecasts))
    return result


def report(run: RunFolder, output: Path | None = None, forecasts: Assessment | None = None) -> Path:
    if not run.config.method.is_world_model:
        return write_learner_report(run, output)
    return write_report(run, output, forecasts)


def _forecasts_of_logs(run: RunFolder) -> Assessment | None:
    """With no simulator to score an agent in, M's forecasts of numbers are a run's result."""
    if run.config.general.game_name or not run.config.method.is_world_model:
        return None
    try:
        model = TrainedRun(run)
        return assess_held_out(model) if vectors_of(model.vae) else None
    except WorldModelsError as error:
        log.warning(f"M cannot be scored: {error}")
        return None


def _reopen_for_new_logs(run: RunFolder) -> None:
    """The networks are kept. With a simulator the last round trains again, and with none, all."""
    settle(run.rollouts)
    if not run.rollouts.exists():
        return
    with Recording(run.rollouts) as file:
        identity = identity_of_given(file.digests, file.columns["round"], run.config)
    if identity == run.state.logs:
        return
    has_changed = run.state.logs is not None or run.finished
    run.state.logs = identity
    if has_changed and (identity or not run.config.general.game_name):
        log.info(f"{run.rollouts} has changed, so the run trains on it again.")
        if not run.config.general.game_name:
            run.begin_round(1)
        elif run.finished:
            run.begin_round(run.round)
    run.save()


def _steps_played(run: RunFolder) -> dict[str, Any]:
    config = run.config
    repeat = config.general.action_repeat
    with Recording(run.rollouts) as file:
        played = file.transitions * repeat
    has_unplayed = config.run.steps - played >= repeat
    sizes = config.recording.steps
    if sizes and has_unplayed and not (run.stopped_early or config.run.rounds):
        log.warning(
            f"The run ends with round {run.round}, at {played:,} steps. To play on, raise --steps "
            f"by a round's {sizes[-1]:,} or more."
        )
    return {
        "env_steps": played,
        "validation_steps": sum(each.steps for each in run.state.validations),
        "stopped_early": run.stopped_early,
    }
