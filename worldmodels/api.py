"""Each command as a function.

All take `config` (a preset's name, a file, a dict or a `Config`; by default the folder's own),
`run_dir` (by default `data/runs/<config name>`) and the keyword `Options`.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from worldmodels import pipeline
from worldmodels.config.arguments import checked
from worldmodels.config.loading import ConfigSource
from worldmodels.config.roles import Affects
from worldmodels.envs import given
from worldmodels.errors import WorldModelsError
from worldmodels.learners.muzero.reanalysis import reanalyse_file
from worldmodels.pipeline import stages, starting
from worldmodels.progress import log, reporting
from worldmodels.runs.changes import require_world_model
from worldmodels.runs.folder import RunFolder, require
from worldmodels.runs.lookup import find_player
from worldmodels.runs.open import (
    Options,
    opened,
    run_or_pretrained,
    take_seed,
)
from worldmodels.runs.starting import Observe
from worldmodels.runs.trained import TrainedRun
from worldmodels.seeding import unseen_seeds
from worldmodels.stages import export
from worldmodels.stages import train_learner as learners
from worldmodels.stages.convert import convert as convert_stage
from worldmodels.stages.evaluate import evaluate as evaluate_stage
from worldmodels.stages.film_dream import film_dream
from worldmodels.stages.import_data import import_data as import_stage
from worldmodels.stages.init import write_starter
from worldmodels.stages.play_game import play_game as play_game_stage
from worldmodels.stages.produce import produce
from worldmodels.stages.train_vae import train_vae as train_vae_stage
from worldmodels.store.recording import PathLike
from worldmodels.training.fit import Callback

# As a `list`, `checked` takes any iterable, such as a glob.
Files = PathLike | Sequence[PathLike] | list[PathLike]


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
    path = _path(run_dir) or starting.default_folder(config, observe)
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
        return pipeline.run(folder, _path(ingest))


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
        return stages.record(folder, _path(output), episodes, agent)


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
        return train_vae_stage(folder, _paths(recordings))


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
        return convert_stage(folder, _path(recording), _path(output), _path(vae))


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
        return stages.train_mem(folder, _paths(latents), _path(vae), callbacks)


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
        return stages.train_ac(folder, _paths(latents))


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
        return stages.train_es(folder, _paths(latents), _path(vae), _path(memory))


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
    return learners.train("c51", config, run_dir, options, _paths(warm_start), _path(ingest))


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
    return learners.train("muzero", config, run_dir, options, _paths(warm_start), _path(ingest))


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
    return learners.train("alphazero", config, run_dir, options, _paths(warm_start), _path(ingest))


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


@checked
def play_game(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    second: bool = False,
    **options: Unpack[Options],
) -> float | None:
    """Play a board game against the run's best agent, in the terminal. Returns the person's reward,
    or None if they quit."""
    config, run_dir = learners.by_default("alphazero", config, run_dir)
    with opened(config, run_dir, options, only=Affects.GAME) as folder:
        agent = learners.with_search(folder, folder.best_agent(), options)
        return play_game_stage(agent, second=second)


@checked
def evaluate(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    episodes: int = 100,
    latest: bool = False,
    agent: PathLike | None = None,
    pretrained: str | None = None,
    video: PathLike | None = None,
    render: bool = False,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Score the run's best agent on the stock environment, on seeds from `seed` (default 0) up.

    Or score its `latest` V, M and C, or another `agent`: an explorer's name or a run folder.
    The first episode can go to a `video`, a GIF or MP4; `render` shows them all in a window.
    """
    first_seed = take_seed(options)
    run_dir = run_or_pretrained(config, run_dir, pretrained, latest)
    with opened(config, run_dir, options, only=Affects.SCORE) as folder:
        if agent is not None and latest:
            raise WorldModelsError("Choose the latest agent or another one, not both.")
        own = folder.latest_agent if latest else folder.best_agent
        player = own() if agent is None else find_player(agent)
        if not isinstance(player, str):
            player = learners.with_search(folder, player, options)
        return evaluate_stage(
            folder, player, episodes, first_seed, video=_path(video), render=render
        )


@checked
def dream(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    output: PathLike | None = None,
    steps: int | None = None,
    horizon: int | None = None,
    temperature: float | None = None,
    play: bool = False,
    latest: bool = False,
    pretrained: str | None = None,
    **options: Unpack[Options],
) -> Path | None:
    """Write reality, its reconstruction and the dream side by side, as a GIF or MP4 of `steps`
    decisions. The dream takes a new look after every `horizon`. Or `play` inside it, in a window.
    """
    (seed,) = unseen_seeds(take_seed(options), 1)
    if play and (output, steps, horizon) != (None, None, None):
        raise WorldModelsError("Playing writes no file, and takes neither steps nor a horizon.")
    run_dir = run_or_pretrained(config, run_dir, pretrained, latest)
    if options.get("cluster") is None:
        options["workers"] = options.get("workers") or 1
    work = Affects.PLAYED_DREAM if play else Affects.DREAM
    with opened(config, run_dir, options, only=work) as folder:
        model = TrainedRun(folder, latest=latest)
        if not play:
            target = _path(output) or (Path() if pretrained else folder.path) / "dream.gif"
            return film_dream(model, target, steps, horizon, temperature, seed)
        from worldmodels.screen.play_dream import play_dream

        play_dream(model, temperature, seed)
        return None


@checked
def report(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    output: PathLike | None = None,
    **options: Unpack[Options],
) -> Path:
    """Write one HTML page on how the run went, and on what to try next."""
    with opened(config, run_dir, options, only=Affects.REPORT) as folder:
        if config is not None and folder.changes:
            folder = replace(folder, config=RunFolder.read(folder.path, None).config)
            log.warning(f"The report shows the config that {folder.path} has stored.")
        return pipeline.report(folder, _path(output))


@checked
def init(
    env_id: str,
    output: PathLike | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    observe: Observe | None = None,
    quiet: bool = False,
) -> Path:
    """Write a commented config for an environment, and beside it a picture of what V will see."""
    with reporting(quiet):
        return write_starter(env_id, _path(output), overrides or {}, observe)


@checked
def import_data(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    source: PathLike,
    output: PathLike | None = None,
    **options: Unpack[Options],
) -> Path:
    """Add a Minari dataset or a folder of `.npz` episodes to a recording.

    Frames are cropped and resized by the config. With an `output` alone they stay as they are.
    """
    in_run = output is None or run_dir is not None
    preprocess = (
        in_run or config is not None or "general.state_shape" in (options.get("overrides") or {})
    )
    with opened(config, run_dir, options, writes=in_run) as folder:
        named = config is not None or run_dir is not None
        source = Path(source).expanduser()
        return import_stage(folder, source, _path(output), preprocess, chosen_game=named)


@checked
def export_minari(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    output: PathLike,
    recording: PathLike | None = None,
    **options: Unpack[Options],
) -> Path:
    """Write a recording as a Minari dataset in the new folder `output`."""
    with opened(config, run_dir, options, writes=False) as folder:
        source = _path(recording) or require(folder.rollouts, "record")
        return export.to_minari(source, Path(output).expanduser())


@checked
def export_keras(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    output: PathLike | None = None,
    vae: PathLike | None = None,
    **options: Unpack[Options],
) -> Path:
    """Write V as `encoder.keras` and `decoder.keras` in the folder `output`."""
    with opened(config, run_dir, options, writes=False) as folder:
        target = _path(output) or folder.path / "keras"
        return export.to_keras(folder.load("vae", _path(vae)), target)


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def _paths(paths: Files) -> list[Path]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [Path(path).expanduser() for path in listed]
