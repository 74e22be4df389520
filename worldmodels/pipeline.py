"""`wm run`: the stages in order, round after round."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from worldmodels.agents.jobs import task_of
from worldmodels.config.schema import Config
from worldmodels.envs import adapters
from worldmodels.envs.given import Environment
from worldmodels.errors import WorldModelsError
from worldmodels.plots.canvas import save_figure
from worldmodels.plots.learning_curve import learning_curve
from worldmodels.progress import log
from worldmodels.reporting.learner import learner_curve, write_learner_report
from worldmodels.runs.folder import RUN_FILE, RunFolder, require
from worldmodels.runs.open import Options, folder_for, naming_env
from worldmodels.runs.validation import check_eval_env
from worldmodels.stages.convert import convert
from worldmodels.stages.evaluate import evaluate
from worldmodels.stages.finish import finish
from worldmodels.stages.init import starting_config
from worldmodels.stages.record import record
from worldmodels.stages.train_es import train_es
from worldmodels.stages.train_learner import train_learner
from worldmodels.stages.train_mem import train_mem
from worldmodels.stages.train_vae import train_vae
from worldmodels.stages.write_report import write_report
from worldmodels.store.atomic import write_bytes
from worldmodels.store.recording import PathLike, Recording
from worldmodels.store.writer import settle


def run(folder: RunFolder, pipe: Path | None) -> dict[str, Any]:
    """Train, then close with an evaluation and the report."""
    config = folder.config
    if config.method.learner:
        with folder.timing(f"train_{config.run.learner}"):
            train_learner(folder, (), pipe)
        curve = learner_curve(folder)
    elif pipe is not None:
        raise WorldModelsError("Only C51, MuZero and AlphaZero take episodes from a pipe.")
    else:
        _run_rounds(folder)
        curve = learning_curve(folder.logs.rows("rounds"), config)
    save_figure(folder.path / "learning_curve.png", curve)
    result: dict[str, Any] = {"run_dir": str(folder.path)}
    if config.general.game_name and (episodes := config.run.eval_episodes):
        with folder.timing("evaluate"):
            glimpse = folder.path / "agent.gif"
            scores = evaluate(folder, folder.best_agent(), episodes, glimpse=glimpse)
        # Unlike `json`, pydantic writes null for a number that is not finite.
        text = TypeAdapter(dict[str, Any]).dump_json(scores, indent=2)
        write_bytes(folder.path / "evaluation.json", text + b"\n")
        result |= scores
    if config.run.report:
        with folder.timing("report"):
            result["report"] = str(report(folder))
    return result


@contextmanager
def starting(
    env: Environment, run_dir: PathLike | None, options: Options
) -> Iterator[tuple[Config | None, Path, Options]]:
    """The config, folder and options of a run that is given only an environment. Once the run has
    begun, its own config goes on."""
    if options.get("env") is not None:
        raise WorldModelsError("The environment is given twice: as config, and as env.")
    path = folder_for({}, run_dir)
    begun = (path / RUN_FILE).exists()
    with naming_env(env, None if begun else {}, path, options) as named:
        overrides = named["overrides"] or {}
        config = None if begun else starting_config(overrides["general.game_name"], overrides)
        yield config, path, named


def report(run: RunFolder, output: Path | None = None) -> Path:
    write = write_learner_report if run.config.method.learner else write_report
    return write(run, output)


def _check_actions(run: RunFolder) -> None:
    """Settings that do not suit the action space should not wait until V and M are trained."""
    settings = run.config.es_training
    by_plans = settings.plans and settings.world == "dream"
    if run.finished or not (by_plans or settings.action_map != "direct"):
        return
    if run.config.general.game_name:
        space = task_of(run.env).action_space
    else:
        settle(require(run.rollouts, "import"))
        with Recording(run.rollouts) as recording:
            space = recording.action_space()
    adapters.action_map(settings.action_map, space)
    if by_plans and (space.continuous or space.dim != 1):
        raise WorldModelsError(
            f"es_training.plans needs one discrete action, not {space}. Set it to 0."
        )


def _run_rounds(run: RunFolder) -> None:
    """Each stage skips what it has done already, so the same call resumes."""
    config = run.config
    if config.finish.epochs and not config.general.game_name:
        raise WorldModelsError("A finish needs a simulator: set finish.epochs = 0.")
    check_eval_env(run)
    _check_actions(run)
    while not run.finished:
        number = run.round + 1 if run.evolved else run.round
        log.info(f"--- Round {number} of {config.run.rounds}")
        if config.general.game_name:
            with run.timing("record"):
                record(run, fill_round=True)
        elif run.evolved:
            run.round = number
            run.evolved = False
            run.save()
        for stage in (train_vae, convert, train_mem, train_es):
            with run.timing(stage.__name__):
                stage(run)
    if config.finish.epochs:
        with run.timing("finish"):
            finish(run)
