"""Each command as a function.

All take `config` (a preset's name, a file or a `Config`; by default the run folder's own),
`run_dir` (by default `data/runs/<config name>`) and the keyword `Options`.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypedDict, Unpack

import torch
from threadpoolctl import threadpool_limits

from worldmodels import keras_bridge, pipeline
from worldmodels.agent import Agent
from worldmodels.config.loading import DEFAULT_PRESET, ConfigSource
from worldmodels.config.schema import Config
from worldmodels.errors import WorldModelsError
from worldmodels.play import close_simulators
from worldmodels.progress import bar, log, reporting
from worldmodels.run_folder import RunFolder, find_agent, find_player, require
from worldmodels.stages.convert import convert as convert_stage
from worldmodels.stages.evaluate import evaluate as evaluate_stage
from worldmodels.stages.import_data import import_data as import_stage
from worldmodels.stages.record import record as record_stage
from worldmodels.stages.train_es import train_es as train_es_stage
from worldmodels.stages.train_mem import train_mem as train_mem_stage
from worldmodels.stages.train_vae import train_vae as train_vae_stage
from worldmodels.starter import write_starter
from worldmodels.store import minari
from worldmodels.store.atomic import locked
from worldmodels.store.recording import PathLike, Recording
from worldmodels.store.writer import settle
from worldmodels.training import Callback
from worldmodels.workers import Workers

Files = PathLike | Sequence[PathLike]


class Options(TypedDict, total=False):
    overrides: Mapping[str, Any] | None  # {"section.key": value}, like --set
    seed: int | None
    workers: int | None
    device: str | None
    quiet: bool


def run(
    config: ConfigSource | None = None, run_dir: PathLike | None = None, **options: Unpack[Options]
) -> dict[str, Any]:
    """Every stage, every round. Returns `run_dir` and the figures of the closing evaluation."""
    with _opened(config, run_dir, options, check=pipeline.check_changes) as folder:
        return pipeline.run_rounds(folder)


def record(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    output: PathLike | None = None,
    episodes: int | None = None,
    agent: PathLike | None = None,
    **options: Unpack[Options],
) -> Path:
    """Add episodes to a recording. `agent` is an explorer's name or a run folder."""
    with _opened(config, run_dir, options, writes=output is None or run_dir is not None) as folder:
        return record_stage(folder, _path(output), episodes, agent)


def train_vae(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    recordings: Files = (),
    **options: Unpack[Options],
) -> Path:
    """Train V. Returns its checkpoint."""
    with _opened(config, run_dir, options) as folder:
        return train_vae_stage(folder, _paths(recordings))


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
    with _opened(config, run_dir, options, writes=output is None or run_dir is not None) as folder:
        return convert_stage(folder, _path(recording), _path(output), _path(vae))


def train_mem(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    latents: Files = (),
    vae: PathLike | None = None,
    callbacks: Sequence[Callback] = (),
    **options: Unpack[Options],
) -> Path:
    """Train M. Returns its checkpoint. Callbacks get `on_epoch_end(model, name)`."""
    with _opened(config, run_dir, options) as folder:
        return train_mem_stage(folder, _paths(latents), _path(vae), callbacks)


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
    with _opened(config, run_dir, options) as folder:
        return train_es_stage(folder, _paths(latents), _path(vae), _path(memory))


def evaluate(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    episodes: int = 100,
    latest: bool = False,
    agent: PathLike | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Score the run's best agent on the stock environment, on seeds from `seed` (default 0) up.

    Or score its `latest` V, M and C, or another `agent`: an explorer's name or a run folder.
    """
    first_seed = options.pop("seed", None) or 0
    with _opened(config, run_dir, options, writes=False) as folder:
        for key in folder.changes.keys() & (options.get("overrides") or {}):
            if not key.startswith("general.") and not key.endswith(("_path", ".processes")):
                raise WorldModelsError(f"{key} has no effect on an evaluation. Leave it out.")
        if agent is None:
            player: Any = folder.latest_agent() if latest else folder.best_agent()
        elif latest:
            raise WorldModelsError("Choose the latest agent or another one, not both.")
        else:
            player = find_player(agent)
        return evaluate_stage(folder, player, episodes, first_seed)


def init(
    env_id: str,
    output: PathLike | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    quiet: bool = False,
) -> Path:
    """Write a commented config for an environment, and beside it a picture of what V will see."""
    with reporting(quiet):
        return write_starter(env_id, _path(output), overrides or {})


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
    with _opened(config, run_dir, options, writes=in_run) as folder:
        return import_stage(folder, Path(source).expanduser(), _path(output), preprocess)


def export_minari(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    output: PathLike,
    recording: PathLike | None = None,
    **options: Unpack[Options],
) -> Path:
    """Write a recording as a Minari dataset in the new folder `output`."""
    with _opened(config, run_dir, options, writes=False) as folder:
        source, target = _path(recording) or require(folder.rollouts, "record"), Path(output)
        settle(source)
        with Recording(source) as file, bar("export", len(file), "episodes") as progress:
            if not len(file):
                raise WorldModelsError(f"export needs at least 1 episode, and {source} has none.")
            minari.write(file, target.expanduser(), progress.update)
        return target


def export_keras(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    output: PathLike | None = None,
    vae: PathLike | None = None,
    **options: Unpack[Options],
) -> Path:
    """Write V as `encoder.keras` and `decoder.keras` in the folder `output`."""
    with _opened(config, run_dir, options, writes=False) as folder:
        target = _path(output) or folder.path / "keras"
        return keras_bridge.export_keras(folder.load("vae", _path(vae)), target)


def load_agent(run_dir: PathLike) -> Agent:
    """The best agent of a run folder, with `reset()` and `act(observation)`."""
    return Agent(find_agent(run_dir))


@contextmanager
def _opened(
    config: ConfigSource | None,
    run_dir: PathLike | None,
    options: Options,
    *,
    writes: bool = True,
    check: Callable[[RunFolder], None] | None = None,
) -> Iterator[RunFolder]:
    if unknown := set(options) - set(Options.__annotations__):
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    overrides = dict(options.get("overrides") or {})
    if options.get("seed") is not None:
        overrides["general.seed"] = options["seed"]
    path = _path(run_dir) or Path("data", "runs", _name(config))
    # Mistakes in the options are found before anything is written.
    RunFolder.read(path, config, overrides)
    device, count = _device(options.get("device") or "cpu"), options.get("workers")
    Workers(count)
    with ExitStack() as stack:
        stack.enter_context(reporting(options.get("quiet", False)))
        if writes:
            stack.enter_context(locked(path / ".lock", path))
        folder = RunFolder.read(path, config, overrides)
        if writes:
            folder.check_changes()
            if check is not None:
                check(folder)
            for key, old in folder.changes.items():
                # One that was not asked for by name may be an earlier --set that -c has undone.
                say = log.info if key in overrides else log.warning
                say(f"{key} changes from {old!r} to {folder.config.flat()[key]!r}")
            stack.enter_context(folder.applying_changes())
        processes = folder.config.es_training.processes
        folder.workers = stack.enter_context(Workers(count or max(processes, 0) or None))
        folder.device = device
        stack.callback(close_simulators)
        # numpy's threads would only fight torch's for the same cores.
        stack.enter_context(threadpool_limits(1, "blas"))
        yield folder


def _name(config: ConfigSource | None) -> str:
    if isinstance(config, Config):
        return "custom"
    return DEFAULT_PRESET if config is None else Path(config).stem


def _device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise WorldModelsError(
            f"The device {name!r} is not available. Use --device cpu."
        ) from error
    return device


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def _paths(paths: Files) -> list[Path]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [Path(path).expanduser() for path in listed]
