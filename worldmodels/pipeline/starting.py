"""`wm run` from only an environment or a recording: its folder, its config and its options."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from worldmodels.config.loading import ConfigSource, preset_names
from worldmodels.envs import given, making
from worldmodels.errors import WorldModelsError
from worldmodels.progress import reporting
from worldmodels.runs.changes import check_remaining_work
from worldmodels.runs.folder import CONFIG_FILE, RUN_FILE, RunFolder
from worldmodels.runs.open import Options, folder_for, naming_env, opened
from worldmodels.runs.starting import (
    VISUAL,
    Observe,
    config_for_env,
    config_for_recording,
    file_name,
)
from worldmodels.store.atomic import replacing
from worldmodels.store.recording import Recording
from worldmodels.store.writer import settle

Subject = ConfigSource | given.Environment | None
RECORDING_SUFFIXES = (".h5", ".hdf5")


def default_folder(subject: Subject, observe: Observe | None) -> Path:
    if _is_env_id(subject):
        return Path("data", "runs", file_name(f"{subject} {observe or ''}"))
    return folder_for({} if _is_env(subject) else subject, None)  # type: ignore[arg-type]


@contextmanager
def opened_for(
    subject: Any, path: Path, observe: Observe | None, options: Options
) -> Iterator[RunFolder]:
    """A new run gets the general method. One that has begun goes on with its own config."""
    recording = Path(subject).expanduser() if _is_recording(subject) else None
    general = _is_env(subject) or _is_env_id(subject)
    if observe and not general:
        raise WorldModelsError("--observe needs an ENV_ID. A config says what V sees already.")
    if not general and recording is None:
        with opened(subject, path, options, check=check_remaining_work) as run:
            yield run
        return
    if options.get("env") is not None:
        raise WorldModelsError("The environment is given twice: as config, and as env.")
    begun = (path / RUN_FILE).exists()
    if not begun and (path / CONFIG_FILE).exists():
        raise WorldModelsError(
            f"{path / CONFIG_FILE} exists already. Run it with -c, or name another folder with -d."
        )
    with ExitStack() as stack:
        stack.enter_context(reporting(options.get("quiet", False)))
        if _is_env(subject):
            options = stack.enter_context(naming_env(subject, None if begun else {}, path, options))
        overrides = dict(options.get("overrides") or {})
        if isinstance(subject, str) and general:
            if overrides.setdefault("general.game_name", subject) != subject:
                raise WorldModelsError("Give ENV_ID or general.game_name, not both.")
            options = options | {"overrides": overrides}
        config = None
        if begun:
            _check_same(RunFolder.read(path, None), overrides.get("general.game_name"), observe)
        elif recording is not None:
            config = config_for_recording(recording, overrides)
        else:
            config = config_for_env(overrides["general.game_name"], overrides, observe)
        run = stack.enter_context(
            opened(config, path, options, check=check_remaining_work, editable=not begun)
        )
        if recording is not None:
            _take_in(recording, run)
        yield run


def _is_env(subject: Subject) -> bool:
    return isinstance(subject, given.Env) or callable(subject)


def _is_env_id(subject: Subject) -> bool:
    if not isinstance(subject, str) or subject in preset_names() or Path(subject).is_file():
        return False
    return Path(subject).suffix.lower() not in (".toml", ".json", *RECORDING_SUFFIXES) and (
        making.could_name(subject)
    )


def _is_recording(subject: Subject) -> bool:
    named = isinstance(subject, str | os.PathLike)
    return named and Path(subject).suffix.lower() in RECORDING_SUFFIXES  # type: ignore[arg-type]


def _check_same(run: RunFolder, env_id: str | None, observe: Observe | None) -> None:
    general = run.config.general
    visual = set(general.seen.values()) & set(VISUAL) or not general.read
    sees = "pixels" if visual and len(general.state_shape) == 3 else "vector"
    if observe not in (None, sees):
        raise WorldModelsError(f"{run.path} observes {sees}. Name another run folder with -d.")
    if env_id and env_id != general.game_name and run.config.method.learner:
        raise WorldModelsError(f"{run.path} is for {general.game_name}. Name another with -d.")


def _take_in(recording: Path, run: RunFolder) -> None:
    """The run gets a copy, so the user's own file is never changed."""
    if not run.rollouts.exists():
        settle(recording)
        with replacing(run.rollouts) as temporary:
            shutil.copyfile(recording, temporary)
    with Recording(recording) as theirs, Recording(run.rollouts) as ours:
        if theirs.identity != ours.identity:
            raise WorldModelsError(
                f"{run.rollouts} holds other episodes than {recording}. Name another run folder "
                f"with -d, or carry this one on with `wm run -d {run.path}`."
            )
