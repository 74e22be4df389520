"""`wm run` and the training commands, for the learners on the replay buffer."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from worldmodels.agents.jobs import task_of
from worldmodels.config.loading import ConfigSource
from worldmodels.errors import WorldModelsError
from worldmodels.learners.experience import Experience
from worldmodels.learners.learner import Learner
from worldmodels.learners.session import Session, limit_reached, load_state
from worldmodels.runs.folder import RUN_FILE, RunFolder
from worldmodels.runs.open import Options, folder_for, opened
from worldmodels.runs.validation import check_eval_env
from worldmodels.store.recording import PathLike
from worldmodels.weights import Weights
from worldmodels.workers.threads import torch_threads

DEFAULT_PRESETS = {
    "c51": "cartpole-c51",
    "muzero": "cartpole-muzero",
    "alphazero": "tictactoe-alphazero",
}


def by_default(
    learner: str, config: ConfigSource | None, run_dir: PathLike | None
) -> tuple[ConfigSource | None, PathLike | None]:
    """With no config, the folder's own; in a new folder, the learner's preset."""
    if config is not None:
        return config, run_dir
    preset = DEFAULT_PRESETS[learner]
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

    def check(folder: RunFolder) -> None:
        check_changes(folder, more_to_learn=bool(warm_start))

    with opened(config, run_dir, options, check=check) as folder:
        train_opened(folder, warm_start, pipe)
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


def check_changes(folder: RunFolder, more_to_learn: bool = False) -> None:
    """Refuse a change that no remaining work would apply."""
    config, saved = folder.config, load_state(folder)
    if config.learning.frames is None and config.learning.games is None:
        raise WorldModelsError("Set a limit: learning.frames or learning.games.")
    if saved is None:
        return
    for key in folder.changes:
        if key == "run.rounds" or key.partition(".")[0] in config.unused_sections():
            raise folder.refusal(key, f"{config.run.learner} does not use it")
        if key in ("general.seed", "general.levels", "c51.world_model", "c51.actions"):
            raise folder.refusal(key, "this run has begun")
        if _finished(folder, saved) and not more_to_learn and not key.startswith("run."):
            raise folder.refusal(key, "this run is finished", ", raise its limit")


def _finished(folder: RunFolder, saved: Weights | None) -> bool:
    counts = {} if saved is None else saved.meta
    return limit_reached(folder, counts.get("games", 0), counts.get("frames", 0))


def train_opened(folder: RunFolder, warm_start: Sequence[Path], pipe: Path | None) -> None:
    saved, general = load_state(folder), folder.env
    task = task_of(general)
    module = import_module(f"worldmodels.learners.{folder.config.run.learner}.learner")
    learner: Learner = module.Implementation(folder, task, saved)
    if not (folder.config.learning.episodes or pipe or _finished(folder, saved)):
        raise WorldModelsError(
            "With learning.episodes = 0 nobody plays, so the limit must be 0, or add --ingest."
        )
    check_eval_env(folder)
    with torch_threads(folder.config.learning.threads):
        session = Session(folder, learner, saved)
        experience = Experience(folder, general, task, learner.action_set)
        with experience.open(warm_start, pipe):
            session.run(experience)
