"""Opens a run folder for one command: its options, its lock and its workers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TypedDict

import torch
from threadpoolctl import threadpool_limits

from worldmodels.agents.jobs import close_simulators
from worldmodels.config import trust
from worldmodels.config.loading import ConfigSource
from worldmodels.config.methods import DEFAULT_PRESET
from worldmodels.config.roles import Affects
from worldmodels.config.schema import Config
from worldmodels.config.unused import refuse_ignored
from worldmodels.envs import given
from worldmodels.errors import WorldModelsError
from worldmodels.progress import log, reporting
from worldmodels.runs.changes import check_changes, check_kinds, check_loss_term
from worldmodels.runs.folder import RUN_FILE, RunFolder
from worldmodels.runs.lookup import pretrained_folder
from worldmodels.runs.starting import needs_survey, survey_settings
from worldmodels.store.atomic import locked
from worldmodels.store.recording import PathLike
from worldmodels.workers import Workers
from worldmodels.workers.compute import Compute


class Options(TypedDict, total=False):
    overrides: Mapping[str, Any] | None  # {"section.key": value}, like --set
    seed: int | str | None  # it sets general.seed, which reads text too
    workers: int | None
    env: given.Environment | None  # in place of general.game_name
    cluster: str | None  # a Dask scheduler's address
    device: str | int | torch.device | None
    quiet: bool


@contextmanager
def opened(
    config: ConfigSource | None,
    run_dir: PathLike | None,
    options: Options,
    *,
    writes: bool = True,
    only: Affects | None = None,
    check: Callable[[RunFolder], None] | None = None,
    editable: bool = False,
) -> Iterator[RunFolder]:
    """A command that is `only` a report, say, writes nothing and takes only a report's settings.
    An `editable` folder gets its config as a commented file."""
    if (env := options.get("env")) is not None:
        with (
            naming_env(env, config, folder_for(config, run_dir), options) as named,
            opened(config, run_dir, named, writes=writes, only=only, check=check) as folder,
        ):
            yield folder
        return
    writes = writes and only is None
    overrides = dict(options.get("overrides") or {})
    if options.get("seed") is not None:
        overrides["general.seed"] = options["seed"]
    path = folder_for(config, run_dir)
    # Mistakes in the options are found before anything is written.
    folder = RunFolder.read(path, config, overrides)
    surveyed = None
    if not ((path / RUN_FILE).exists() or editable) and needs_survey(folder.config):
        with reporting(options.get("quiet", False)):
            surveyed = survey_settings(folder.config, None)
        folder = RunFolder.read(path, config, overrides, surveyed)
    refuse_ignored(folder.config)
    for key in overrides:
        if only is not None and key in folder.changes.keys() - Config.keys_for(only):
            work = str(only.name).lower().replace("_", " ")
            raise WorldModelsError(f"{key} has no effect on a {work}. Leave it out.")
    device = available_device(options.get("device") or "cpu")
    Workers(count := options.get("workers"))  # refuses a bad count, and starts nothing
    if (cluster := options.get("cluster")) is not None and count is not None:
        raise WorldModelsError("A cluster has its own workers: leave out --workers.")
    with ExitStack() as stack:
        stack.enter_context(reporting(options.get("quiet", False)))
        count = workers_for(folder.config, count, cluster, trains=writes)
        remote = None if cluster is None else stack.enter_context(Workers(cluster=cluster))
        if writes:
            stack.enter_context(locked(path / ".lock", path))
            # The last holder may have changed it.
            folder = RunFolder.read(path, config, overrides, surveyed)
            folder.state.editable |= editable
        for warning in folder.warnings:
            log.warning(warning)
        if writes:
            check_changes(folder)
            check_kinds(folder)
            check_loss_term(folder)
            if check is not None:
                check(folder)
            for key, old in folder.changes.items():
                # A change that no option names may undo an earlier --set, so it is a warning.
                say = log.info if key in overrides else log.warning
                say(f"{key} changes from {old!r} to {folder.config.flat()[key]!r}")
            if folder.config.run.tensorboard:
                stack.enter_context(folder.logs.mirroring())
            stack.enter_context(folder.applying_changes())
        processes = folder.config.es_training.processes
        workers = remote or stack.enter_context(Workers(count or max(processes, 0) or None))
        folder.compute = Compute(workers, device)
        stack.callback(close_simulators)
        # The caller may have switched gradients off.
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        # numpy's threads would only fight torch's for the same cores.
        stack.enter_context(threadpool_limits(1, "blas"))
        yield folder


@contextmanager
def naming_env(
    env: given.Environment, config: ConfigSource | None, path: Path, options: Options
) -> Iterator[Options]:
    """Yields the options with a `general.game_name` that stands for `env` meanwhile."""
    overrides = options.get("overrides") or {}
    if "general.game_name" in overrides:
        raise WorldModelsError("Give env or general.game_name, not both.")
    kwargs = RunFolder.read(path, config, overrides).config.general.env_kwargs
    with (
        reporting(options.get("quiet", False)),
        given.registered(env, kwargs, sent=options.get("workers") != 1) as name,
    ):
        yield options | {"env": None, "overrides": {**overrides, "general.game_name": name}}


def workers_for(
    config: Config, asked: int | None, cluster: str | None, *, trains: bool = True
) -> int | None:
    """One, if the config names code that only this process has."""
    names = [code.name for key, code in config.code().items() if key.endswith(".kind")]
    names += [config.rnn_training.loss_term] if trains else []
    own = next((name for name in names if name.startswith(trust.MAIN)), None)
    if own is None or asked == 1:
        return asked
    if asked is not None or cluster is not None:
        raise WorldModelsError(
            f"Worker processes cannot import {own}, which a notebook or a script defines. Leave "
            "out workers and cluster, or move it to a file of its own."
        )
    log.info(f"No worker processes are used, since they cannot import {own}.")
    return 1


def folder_for(config: ConfigSource | None, run_dir: PathLike | None) -> Path:
    name = "custom" if isinstance(config, Config | Mapping) else Path(config or DEFAULT_PRESET).stem
    return Path("data", "runs", name) if run_dir is None else Path(run_dir).expanduser()


def run_or_pretrained(
    config: ConfigSource | None, run_dir: PathLike | None, pretrained: str | None, latest: bool
) -> PathLike | None:
    if pretrained is None:
        return run_dir
    if config is not None or run_dir is not None or latest:
        raise WorldModelsError("A pretrained agent has its own config: leave out -c, -d, --latest.")
    return pretrained_folder(pretrained)


def take_seed(options: Options) -> int:
    """Takes `seed` out of the options, for a command in which it is an episode's, not the run's."""
    seed = options.pop("seed", None) or 0
    if isinstance(seed, str):
        raise WorldModelsError(f"seed must be a whole number, not {seed!r}.")
    return seed


def available_device(name: str | int | torch.device) -> torch.device:
    try:
        device = torch.device(name)
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise WorldModelsError(
            f"The device {name!r} is not available. Use --device cpu."
        ) from error
    return device
