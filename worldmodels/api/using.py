"""The commands that use what a run has learned, or prepare one."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from worldmodels.api.paths import Files, as_path, as_paths
from worldmodels.config.arguments import checked
from worldmodels.config.loading import ConfigSource
from worldmodels.config.roles import Affects
from worldmodels.errors import WorldModelsError
from worldmodels.pipeline import running
from worldmodels.pipeline.reading import as_recording
from worldmodels.progress import log, reporting
from worldmodels.runs.folder import RunFolder
from worldmodels.runs.lookup import find_player
from worldmodels.runs.open import (
    Options,
    opened,
    run_or_pretrained,
    take_seed,
)
from worldmodels.runs.planning import agent_to_plan_with, planning_of
from worldmodels.runs.replay_options import by_default, with_search
from worldmodels.runs.starting import Observe
from worldmodels.runs.trained import TrainedRun
from worldmodels.runs.viewer import Viewer
from worldmodels.seeding import unseen_seeds
from worldmodels.stages.compare import compare as compare_stage
from worldmodels.stages.estimate import estimate, require_aim
from worldmodels.stages.evaluate import evaluate as evaluate_stage
from worldmodels.stages.film_dream import film_dream
from worldmodels.stages.init import write_starter
from worldmodels.stages.play_game import play_game as play_game_stage
from worldmodels.stages.predict import Horizon
from worldmodels.stages.predict import predict as predict_stage
from worldmodels.store.recording import PathLike
from worldmodels.store.sources.request import Request
from worldmodels.weights import Weights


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
    config, run_dir = by_default("alphazero", config, run_dir)
    with opened(config, run_dir, options, only=Affects.GAME) as folder:
        agent = with_search(folder, folder.best_agent(), options)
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
    plan: bool = False,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Score the run's best agent on the stock environment, on seeds from `seed` (default 0) up.

    Or score its `latest` V, M and C, or another `agent`: an explorer's name or a run folder.
    The first episode can go to a `video`, a GIF or MP4; `render` shows them all in a window.
    With `plan`, it acts by searching in M at each decision.
    A run with no simulator gets an `estimate` from models that the agent did not train in.
    """
    first_seed = take_seed(options)
    run_dir = run_or_pretrained(config, run_dir, pretrained, latest)
    with opened(config, run_dir, options, only=Affects.SCORE) as folder:
        if agent is not None and latest:
            raise WorldModelsError("Choose the latest agent or another one, not both.")
        is_from_logs = folder.config.method.is_world_model and not folder.config.general.game_name
        if is_from_logs:
            require_aim(folder, has_signal=folder.has_signal())
            if video is not None or render:
                raise WorldModelsError("There is no simulator to show. `wm dream` films M.")
        own: Callable[[], Weights] = folder.latest_agent if latest else folder.best_agent
        plan = plan or (agent is None and folder.config.control.has_aims)
        if plan and agent is None:
            own = partial(agent_to_plan_with, folder, latest=latest)
        player = own() if agent is None else find_player(agent)
        if not isinstance(player, str):
            player = with_search(folder, player, options)
        planning = planning_of(folder) if plan else None
        if is_from_logs:
            return estimate(folder, player, episodes, first_seed, planning)
        return evaluate_stage(
            folder, player, episodes, first_seed, video=as_path(video), render=render, plan=planning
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
    viewer: bool = True,
    **options: Unpack[Options],
) -> Path | None:
    """Write reality, its reconstruction and the dream side by side, as a GIF or MP4 of `steps`
    decisions. The dream takes a new look after every `horizon`. Or `play` inside it, in a window.
    A pretrained agent's `viewer` draws the dream, unless that is False.
    """
    (seed,) = unseen_seeds(take_seed(options), 1)
    if play and (output, steps, horizon) != (None, None, None):
        raise WorldModelsError("Playing writes no file, and takes neither steps nor a horizon.")
    run_dir = run_or_pretrained(config, run_dir, pretrained, latest)
    if options.get("cluster") is None:
        options["workers"] = options.get("workers") or 1
    work = Affects.PLAYED_DREAM if play else Affects.DREAM
    with opened(config, run_dir, options, only=work) as folder:
        viewed = viewer and not latest and folder.viewer.exists()
        model = Viewer(folder) if viewed else TrainedRun(folder, latest=latest)
        if not play:
            target = as_path(output) or (Path() if pretrained else folder.path) / "dream.gif"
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
        return running.report(folder, as_path(output))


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
        return write_starter(env_id, as_path(output), overrides or {}, observe)


@checked
def predict(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    recording: PathLike | None = None,
    horizon: Horizon = 16,
    csv: PathLike | None = None,
    picture: PathLike | None = None,
    latest: bool = False,
    pretrained: str | None = None,
    keys: Mapping[str, str] | None = None,
    step: float | str | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Score M from 1 to `horizon` decisions ahead, or with "all" over a free run of each episode.
    Returns the `rows` of the table, and the paths of its `csv` and `picture`.

    With no `recording`, it takes what M was not trained on. That may also be logs, which `keys` and
    `step` say how to read, as in `import_data`.
    """
    request = Request.of(keys, step=step)
    source = as_path(recording)
    if source is None and request != Request({}):
        raise WorldModelsError("--map and --step need logs to read.")
    run_dir = run_or_pretrained(config, run_dir, pretrained, latest)
    with opened(config, run_dir, options, only=Affects.DREAM) as folder:
        home = Path() if pretrained else folder.path
        table = as_path(csv) or home / "prediction.csv"
        if source is not None and table.resolve() == source.resolve():
            raise WorldModelsError(f"The table would replace {source}. Name another with --csv.")
        drawing = as_path(picture) or home / "prediction.png"
        model = TrainedRun(folder, latest=latest)
        with nullcontext() if source is None else as_recording(source, model, request) as file:
            return predict_stage(model, file, horizon, table, drawing, source)


@checked
def compare(
    runs: Files,
    *,
    csv: PathLike = "comparison.csv",
    picture: PathLike = "comparison.png",
    quiet: bool = False,
) -> dict[str, Any]:
    """Each of `runs` is a run folder, or a folder of its seeds. Returns the `rows` of the table,
    and the paths of its `csv` and `picture`."""
    with reporting(quiet):
        return compare_stage(as_paths(runs), Path(csv).expanduser(), Path(picture).expanduser())
