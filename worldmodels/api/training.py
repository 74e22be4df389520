"""The commands that record and train."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

from worldmodels import pipeline
from worldmodels.api.paths import Files, as_path, as_paths
from worldmodels.config.arguments import checked
from worldmodels.config.loading import ConfigSource
from worldmodels.config.roles import Affects
from worldmodels.envs import given
from worldmodels.errors import WorldModelsError
from worldmodels.learners.muzero.reanalysis import reanalyse_file
from worldmodels.pipeline import stages, starting
from worldmodels.runs.changes import require_world_model
from worldmodels.runs.open import (
    Options,
    opened,
)
from worldmodels.runs.starting import Observe
from worldmodels.stages import train_learner as learners
from worldmodels.stages.convert import convert as convert_stage
from worldmodels.stages.produce import produce
from worldmodels.stages.train_vae import train_vae as train_vae_stage
from worldmodels.store.recording import PathLike
from worldmodels.training.fit import Callback


@checked
def run(
    config: ConfigSource | given.Environment | None = None,
    run_dir: PathLike | None = None,
    *,
    ingest: PathLike | None = None,
    steps: int | None = None,
    observe: Observe | None = None,
    seeds: Sequence[int] | list[int] | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Every stage, every round. Returns `run_dir` and the figures of the closing evaluation.

    In place of a `config`, an environment's id, an environment, its factory or a recording gets
    the general method. That plays all of `steps`, or else stops at the registered threshold.
    With `seeds`, each has a folder in `run_dir`, and its result in the list `runs`.
    """
    path = as_path(run_dir) or starting.default_folder(config, observe)
    if seeds is not None:
        if options.get("seed") is not None or not seeds or len(set(seeds)) < len(seeds):
            raise WorldModelsError("Give one seed, or a list of different seeds, and not both.")
        each: Any = {"ingest": ingest, "steps": steps, "observe": observe, **options}
        runs = [run(config, path / f"seed{n}", **each | {"seed": n}) | {"seed": n} for n in seeds]
        return {"run_dir": str(path), "runs": runs}
    if steps is not None:
        if steps < 1:
            raise WorldModelsError(f"steps must be at least 1, not {steps}.")
        budget = {"run.steps": steps, "run.stop_at": None}
        options["overrides"] = {**budget, **(options.get("overrides") or {})}
    with starting.opened_for(config, path, observe, options) as folder:
        return pipeline.run(folder, as_path(ingest))


@checked
def record(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    output: PathLike | None = None,
    episodes: int | None = None,
    agent: PathLike | None = None,
    pipe: PathLike | None = None,
    **options: Unpack[Options],
) -> Path:
    """Add episodes to a recording, or send them down a named `pipe`. `agent` is an explorer's name
    or a run folder."""
    if pipe is not None:
        if output is not None:
            raise WorldModelsError("Episodes go to a recording or to a pipe, not both.")
        with opened(config, run_dir, options, only=Affects.PRODUCER) as folder:
            return produce(folder, Path(pipe).expanduser(), episodes, agent)
    with opened(config, run_dir, options, writes=output is None or run_dir is not None) as folder:
        return stages.record(folder, as_path(output), episodes, agent)


@checked
def train_vae(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    recordings: Files = (),
    **options: Unpack[Options],
) -> Path:
    """Train V. Returns its checkpoint."""
    with opened(config, run_dir, options, check=require_world_model) as folder:
        return train_vae_stage(folder, as_paths(recordings))


@checked
def convert(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    recording: PathLike | None = None,
    output: PathLike | None = None,
    vae: PathLike | None = None,
    **options: Unpack[Options],
) -> Path:
    """Encode a recording. Returns the latent file."""
    with opened(config, run_dir, options, writes=output is None or run_dir is not None) as folder:
        return convert_stage(folder, as_path(recording), as_path(output), as_path(vae))


@checked
def train_mem(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    latents: Files = (),
    vae: PathLike | None = None,
    callbacks: Sequence[Callback] | list[Callback] = (),
    **options: Unpack[Options],
) -> Path:
    """Train M. Returns its checkpoint. Callbacks get `on_epoch_end(model, name)`."""
    with opened(config, run_dir, options, check=require_world_model) as folder:
        return stages.train_mem(folder, as_paths(latents), as_path(vae), callbacks)


@checked
def train_ac(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    latents: Files = (),
    **options: Unpack[Options],
) -> Path:
    """Train C's layers and a critic in the dream, for one round. Returns C's checkpoint."""
    with opened(config, run_dir, options, check=require_world_model) as folder:
        return stages.train_ac(folder, as_paths(latents))


@checked
def train_es(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    world: str | None = None,
    latents: Files = (),
    vae: PathLike | None = None,
    memory: PathLike | None = None,
    **options: Unpack[Options],
) -> Path:
    """Evolve C in the `world` "dream" or "real", and validate it. Returns its checkpoint."""
    if world is not None:
        options["overrides"] = {**(options.get("overrides") or {}), "es_training.world": world}
    with opened(config, run_dir, options, check=require_world_model) as folder:
        return stages.train_es(folder, as_paths(latents), as_path(vae), as_path(memory))


@checked
def train_c51(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    warm_start: Files = (),
    ingest: PathLike | None = None,
    **options: Unpack[Options],
) -> Path:
    """Train a C51 agent, first on the recordings in `warm_start`, and also on episodes from the
    named pipe `ingest`. Returns the best agent's file."""
    return learners.train("c51", config, run_dir, options, as_paths(warm_start), as_path(ingest))


@checked
def train_muzero(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    warm_start: Files = (),
    ingest: PathLike | None = None,
    **options: Unpack[Options],
) -> Path:
    """As `train_c51`, for MuZero."""
    return learners.train("muzero", config, run_dir, options, as_paths(warm_start), as_path(ingest))


@checked
def train_alphazero(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    warm_start: Files = (),
    ingest: PathLike | None = None,
    **options: Unpack[Options],
) -> Path:
    """As `train_c51`, for AlphaZero."""
    return learners.train(
        "alphazero", config, run_dir, options, as_paths(warm_start), as_path(ingest)
    )


@checked
def reanalyse(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    recording: PathLike,
    episodes: int | None = None,
    **options: Unpack[Options],
) -> Path:
    """Search a recording's stalest `episodes`, or all, with the run's latest MuZero agent, and
    replace their policies, values and priorities. With no run named, it is the recording's own."""
    path = Path(recording).expanduser()
    run_dir = path.parent if config is None and run_dir is None else run_dir
    with opened(config, run_dir, options, only=Affects.REANALYSIS) as folder:
        return reanalyse_file(folder, path, episodes)
