"""The commands that record and train."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from worldmodels.api.paths import Files, as_path, as_paths
from worldmodels.config.arguments import checked
from worldmodels.config.loading import ConfigSource
from worldmodels.config.roles import Affects
from worldmodels.envs import given
from worldmodels.errors import WorldModelsError
from worldmodels.learners.muzero.reanalysis import reanalyse_file
from worldmodels.pipeline import fine_tuning, loop, running, starting
from worldmodels.pipeline.seeds import run_seeds
from worldmodels.replay.history import History
from worldmodels.runs.changes import check_remaining_work, require_world_model
from worldmodels.runs.folder import RunFolder
from worldmodels.runs.history import load_frames, load_history
from worldmodels.runs.open import (
    Options,
    opened,
)
from worldmodels.runs.replay_options import by_default
from worldmodels.runs.starting import Observe
from worldmodels.stages.convert import convert as convert_stage
from worldmodels.stages.produce import produce
from worldmodels.stages.record import record as record_stage
from worldmodels.stages.train_ac import require_critic
from worldmodels.stages.train_ac import train_ac as train_ac_stage
from worldmodels.stages.train_es.controller import evolve_controller
from worldmodels.stages.train_es.trained import trained_agent
from worldmodels.stages.train_mem import train_mem as train_mem_stage
from worldmodels.stages.train_vae import train_vae as train_vae_stage
from worldmodels.store.recording import PathLike
from worldmodels.store.sources.keys import Align
from worldmodels.store.sources.request import ActionsAs, Request
from worldmodels.training.spec import Callback

AnyCallback = Callback | loop.RoundCallback


@checked
def run(
    config: ConfigSource | given.Environment | None = None,
    run_dir: PathLike | None = None,
    *,
    ingest: PathLike | None = None,
    steps: int | None = None,
    observe: Observe | None = None,
    seeds: Sequence[int] | list[int] | None = None,
    from_run: PathLike | None = None,
    callbacks: Sequence[AnyCallback] | list[AnyCallback] = (),
    keys: Mapping[str, str] | None = None,
    step: float | str | None = None,
    align: Align | None = None,
    actions: ActionsAs | None = None,
    pixel_range: Sequence[float] | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Every stage, every round. Returns `run_dir` and the figures of the closing evaluation.

    In place of a `config`, an environment's id, an environment, its factory, a recording or logs
    get the general method. That plays all of `steps`, or else stops at the registered threshold.
    With `seeds`, each has a folder in `run_dir`, and its result in the list `runs`. With
    `from_run`, V and M begin as that run's, and are fine-tuned on the logs. `keys` and the keywords
    after it say how to read logs, as in `import_data`. Callbacks get `on_epoch_end(model, name)`
    for M, `on_round_end(run_dir, figures)`, or both.
    """
    if steps is not None:
        if steps < 1:
            raise WorldModelsError(f"steps must be at least 1, not {steps}.")
        budget = {"run.steps": steps, "run.stop_at": None}
        options["overrides"] = {**budget, **(options.get("overrides") or {})}
    request = Request.of(keys, align, actions, pixel_range, step)
    path = as_path(run_dir) or starting.default_folder(config, observe)

    @contextmanager
    def opened_in(folder: Path, options: Options) -> Iterator[RunFolder]:
        if run_dir is not None:
            starting.require_subject(config, folder, options)
        if from_run is None:
            opening = starting.opened_for(config, folder, observe, request, options)
        elif observe is not None:
            raise WorldModelsError("With --from, V sees what it saw before. Leave out --observe.")
        else:
            parent = Path(from_run).expanduser()
            logs = starting.logs_to_tune_on(config)
            opening = fine_tuning.opened_from(parent, logs, folder, request, options)
        with opening as opened_run:
            opened_run.callbacks = callbacks
            yield opened_run

    if seeds is None:
        with opened_in(path, options) as opened_run:
            running.train(opened_run, pipe=as_path(ingest))
            return running.close(opened_run)
    if options.get("seed") is not None or not seeds or len(set(seeds)) < len(seeds):
        raise WorldModelsError("Give one seed, or a list of different seeds, and not both.")
    openings = [opened_in(path / f"seed{n}", options | {"seed": n}) for n in seeds]
    results = zip(run_seeds(openings, as_path(ingest)), seeds, strict=True)
    return {"run_dir": str(path), "runs": [result | {"seed": n} for result, n in results]}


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
    starting.require_subject(config, as_path(run_dir), options)
    with opened(config, run_dir, options, writes=output is None or run_dir is not None) as folder:
        return record_stage(folder, as_path(output), episodes, agent)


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
        folder.callbacks = callbacks
        return train_mem_stage(folder, as_paths(latents), as_path(vae))


@checked
def train_ac(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    latents: Files = (),
    callbacks: Sequence[Callback] | list[Callback] = (),
    **options: Unpack[Options],
) -> Path:
    """Train C and a critic for one round, with V and M if V learns features. Only then does it take
    `callbacks`, as `train_mem` does. Returns C's checkpoint."""
    with opened(config, run_dir, options, check=require_critic) as folder:
        if callbacks and not folder.config.learns_features:
            raise WorldModelsError("This run's M is trained by train_mem: give callbacks to that.")
        folder.callbacks = callbacks
        return train_ac_stage(folder, _history(folder, as_paths(latents)))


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
    """End a round by validating C, which the paper's method first evolves in the `world` "dream"
    or "real". Returns its checkpoint."""
    if world is not None:
        options["overrides"] = {**(options.get("overrides") or {}), "es_training.world": world}
    with opened(config, run_dir, options, check=require_world_model) as folder:
        files = as_paths(latents)
        if not folder.config.has_critic_stage:
            candidate = evolve_controller(folder, files, as_path(vae), as_path(memory))
        elif vae or memory:
            raise WorldModelsError("After train-ac, C fits only the run's own V and M.")
        else:
            candidate = trained_agent(folder, _history(folder, files))
        loop.validate(folder, candidate)
        folder.end_round()
        return folder.controller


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
    return _train_on_replay("c51", config, run_dir, options, warm_start, ingest)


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
    return _train_on_replay("muzero", config, run_dir, options, warm_start, ingest)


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
    return _train_on_replay("alphazero", config, run_dir, options, warm_start, ingest)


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


def _history(run: RunFolder, latents: Sequence[Path]) -> History:
    """Of the files that M was trained on, unless others are named."""
    if run.config.learns_features:
        if latents:
            raise WorldModelsError("This run's V is still learning, so it takes no latent files.")
        return load_frames(run)
    own = [run.path / name for name in run.load("memory").meta["latents"]]
    return load_history(run, latents or own)


def _train_on_replay(
    learner: str,
    config: ConfigSource | None,
    run_dir: PathLike | None,
    options: Options,
    warm_start: Files,
    ingest: PathLike | None,
) -> Path:
    config, run_dir = by_default(learner, config, run_dir)
    options["overrides"] = {**(options.get("overrides") or {}), "run.learner": learner}
    recordings = as_paths(warm_start)
    check = partial(check_remaining_work, more_to_learn=bool(recordings))
    with opened(config, run_dir, options, check=check) as folder:
        running.train(folder, recordings, as_path(ingest))
        return folder.best
