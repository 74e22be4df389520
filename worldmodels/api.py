"""Each command as a function.

All take `config` (a preset's name, a file or a `Config`; by default the run folder's own),
`run_dir` (by default `data/runs/<config name>`) and the keyword `Options`.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from worldmodels import keras_bridge, pipeline
from worldmodels.agent import Agent
from worldmodels.config.loading import ConfigSource
from worldmodels.errors import WorldModelsError
from worldmodels.finding import find_agent, find_player
from worldmodels.opening import Options, opened, refuse_unused, run_or_pretrained
from worldmodels.progress import bar, log, reporting
from worldmodels.run_folder import RunFolder, require
from worldmodels.seeding import unseen_seeds
from worldmodels.stages.convert import convert as convert_stage
from worldmodels.stages.evaluate import evaluate as evaluate_stage
from worldmodels.stages.film_dream import film_dream
from worldmodels.stages.import_data import import_data as import_stage
from worldmodels.stages.record import record as record_stage
from worldmodels.stages.train_es import train_es as train_es_stage
from worldmodels.stages.train_mem import train_mem as train_mem_stage
from worldmodels.stages.train_vae import train_vae as train_vae_stage
from worldmodels.stages.write_report import write_report
from worldmodels.starter import write_starter
from worldmodels.store import minari
from worldmodels.store.recording import PathLike, Recording
from worldmodels.store.writer import settle
from worldmodels.training import Callback
from worldmodels.world_model import WorldModel

Files = PathLike | Sequence[PathLike]


def run(
    config: ConfigSource | None = None, run_dir: PathLike | None = None, **options: Unpack[Options]
) -> dict[str, Any]:
    """Every stage, every round. Returns `run_dir` and the figures of the closing evaluation."""
    with opened(config, run_dir, options, check=pipeline.check_changes) as folder:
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
    with opened(config, run_dir, options, writes=output is None or run_dir is not None) as folder:
        return record_stage(folder, _path(output), episodes, agent)


def train_vae(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    recordings: Files = (),
    **options: Unpack[Options],
) -> Path:
    """Train V. Returns its checkpoint."""
    with opened(config, run_dir, options) as folder:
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
    with opened(config, run_dir, options, writes=output is None or run_dir is not None) as folder:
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
    with opened(config, run_dir, options) as folder:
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
    with opened(config, run_dir, options) as folder:
        return train_es_stage(folder, _paths(latents), _path(vae), _path(memory))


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
    first_seed = options.pop("seed", None) or 0
    run_dir = run_or_pretrained(config, run_dir, pretrained, latest)
    with opened(config, run_dir, options, writes=False) as folder:
        refuse_unused(folder, options, "an evaluation", "general.")
        if agent is None:
            player: Any = folder.latest_agent() if latest else folder.best_agent()
        elif latest:
            raise WorldModelsError("Choose the latest agent or another one, not both.")
        else:
            player = find_player(agent)
        return evaluate_stage(
            folder, player, episodes, first_seed, video=_path(video), render=render
        )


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
    (seed,) = unseen_seeds(options.pop("seed", None) or 0, 1)
    if play and (output, steps, horizon) != (None, None, None):
        raise WorldModelsError("Playing writes no file, and takes neither steps nor a horizon.")
    run_dir = run_or_pretrained(config, run_dir, pretrained, latest)
    if options.get("cluster") is None:
        options["workers"] = options.get("workers") or 1
    with opened(config, run_dir, options, writes=False) as folder:
        used = ["general.", "rnn_training.temperature", "es_training.sampling"]
        used += ["play."] if play else ["es_training.warm_up"]
        refuse_unused(folder, options, "a dream", *used)
        model = WorldModel(folder, latest=latest)
        if not play:
            target = _path(output) or (Path() if pretrained else folder.path) / "dream.gif"
            return film_dream(model, target, steps, horizon, temperature, seed)
        from worldmodels.screen.play_dream import play_dream

        play_dream(model, temperature, seed)
        return None


def report(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    output: PathLike | None = None,
    **options: Unpack[Options],
) -> Path:
    """Write one HTML page on how the run went, and on what to try next."""
    with opened(config, run_dir, options, writes=False) as folder:
        refuse_unused(folder, options, "a report", "general.game_name")
        if config is not None and folder.changes:
            folder = replace(folder, config=RunFolder.read(folder.path, None).config)
            log.warning(f"The report shows the config that {folder.path} has stored.")
        return write_report(folder, _path(output))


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
    with opened(config, run_dir, options, writes=in_run) as folder:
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
    with opened(config, run_dir, options, writes=False) as folder:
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
    with opened(config, run_dir, options, writes=False) as folder:
        target = _path(output) or folder.path / "keras"
        return keras_bridge.export_keras(folder.load("vae", _path(vae)), target)


def load_agent(run_dir: PathLike) -> Agent:
    """A run folder's best agent, or a pretrained one, with `reset()` and `act(observation)`."""
    return Agent(find_agent(run_dir))


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def _paths(paths: Files) -> list[Path]:
    listed = [paths] if isinstance(paths, str | os.PathLike) else paths
    return [Path(path).expanduser() for path in listed]
