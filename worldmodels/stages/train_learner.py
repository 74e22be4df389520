"""`wm run` and the training commands, for the learners on the replay buffer."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name

from worldmodels.agents.jobs import task_of
from worldmodels.config.loading import ConfigSource
from worldmodels.config.methods import METHODS
from worldmodels.errors import WorldModelsError
from worldmodels.learners.experience import Experience
from worldmodels.learners.session import Session
from worldmodels.runs.changes import check_remaining_work
from worldmodels.runs.folder import RUN_FILE, RunFolder
from worldmodels.runs.open import Options, folder_for, opened
from worldmodels.runs.validation import check_eval_env
from worldmodels.store.recording import PathLike
from worldmodels.weights import Weights
from worldmodels.workers.threads import torch_threads


def by_default(
    learner: str, config: ConfigSource | None, run_dir: PathLike | None
) -> tuple[ConfigSource | None, PathLike | None]:
    """With no config, the folder's own; in a new folder, the learner's preset."""
    if config is not None:
        return config, run_dir
    preset = METHODS[learner].preset
    path = folder_for(preset, run_dir)
    return None if (path / RUN_FILE).exists() else preset, path


def train(
    learner: str,
    config: ConfigSource | None,
    run_dir: PathLike | None,
    options: Options,
    warm_start: Sequence[Path],
    pipe: Path | None,
) -> Path:
    config, run_dir = by_default(learner, config, run_dir)
    options["overrides"] = {**(options.get("overrides") or {}), "run.learner": learner}
    check = partial(check_remaining_work, more_to_learn=bool(warm_start))
    with opened(config, run_dir, options, check=check) as folder:
        train_learner(folder, warm_start, pipe)
        return folder.best


def with_search(folder: RunFolder, agent: Weights, options: Options) -> Weights:
    """A planner with whichever `search` settings this command names."""
    new, named = folder.config.flat(), [*folder.changes, *(options.get("overrides") or {})]
    changed = {key.removeprefix("search."): new[key] for key in named if key.startswith("search.")}
    if not changed:
        return agent
    if "search" not in agent.meta:
        raise WorldModelsError(f"{agent.origin} does not search, so search settings do nothing.")
    if "simulations" in changed:
        changed.setdefault("eval_simulations", None)
    return replace(agent, meta=agent.meta | {"search": agent.meta["search"] | changed})


def train_learner(folder: RunFolder, warm_start: Sequence[Path], pipe: Path | None) -> None:
    settings = folder.config.learning
    if settings.frames is None and settings.games is None:
        raise WorldModelsError("Set a limit: learning.frames or learning.games.")
    task = task_of(folder.env)
    learner = resolve_name(folder.config.method.learner)(folder.config, task, folder.compute)
    if not (settings.episodes or pipe or folder.finished or settings.limit_reached(0, 0)):
        raise WorldModelsError(
            "With learning.episodes = 0 nobody plays, so the limit must be 0, or add --ingest."
        )
    check_eval_env(folder)
    with torch_threads(settings.threads):
        session = Session(folder, learner)
        experience = Experience(folder, folder.env, task, learner.action_set)
        with experience.open(warm_start, pipe):
            session.run(experience)
