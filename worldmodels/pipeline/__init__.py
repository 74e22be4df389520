"""`wm run`: training, then the closing evaluation and the report."""

from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from worldmodels.errors import WorldModelsError
from worldmodels.pipeline.rounds import run_rounds
from worldmodels.plots.canvas import save_figure
from worldmodels.plots.learning_curve import learning_curve
from worldmodels.progress import log
from worldmodels.reporting.learner import learner_curve, write_learner_report
from worldmodels.runs.folder import RunFolder
from worldmodels.stages.evaluate import evaluate
from worldmodels.stages.train_learner import train_learner
from worldmodels.stages.write_report import write_report
from worldmodels.store.atomic import write_bytes
from worldmodels.store.metrics import column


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
        run_rounds(folder)
        curve = learning_curve(folder.logs.rows("rounds"), config)
    result: dict[str, Any] = {"run_dir": str(folder.path)}
    if config.method.learner or folder.controller.exists() or folder.best.exists():
        save_figure(folder.path / "learning_curve.png", curve)
    else:
        result["controller"] = None
    if config.has_critic_stage:
        result |= _steps_played(folder)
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


def report(run: RunFolder, output: Path | None = None) -> Path:
    write = write_learner_report if run.config.method.learner else write_report
    return write(run, output)


def _steps_played(run: RunFolder) -> dict[str, Any]:
    rows = run.logs.rows("rounds")
    counts = {name: column(rows, name) for name in ("env_steps", "validation_steps")}
    played = {name: int(np.nan_to_num(x).max(initial=0)) for name, x in counts.items()}
    config = run.config
    unplayed = (config.run.steps - played["env_steps"]) // config.general.action_repeat
    sizes = config.recording.steps
    if sizes and unplayed > 0 and not (run.stopped_early or config.run.rounds):
        log.warning(
            f"The run ends with round {run.round}, at {played['env_steps']:,} steps. To play "
            f"on, raise --steps by a round's {sizes[-1]:,} or more."
        )
    return played | {"stopped_early": run.stopped_early}
