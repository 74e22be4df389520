"""The commands that take data in and out."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Unpack

from worldmodels.api.paths import as_path
from worldmodels.config.arguments import checked
from worldmodels.config.loading import ConfigSource
from worldmodels.pipeline.importing import import_into
from worldmodels.progress import log
from worldmodels.runs.folder import require
from worldmodels.runs.open import (
    Options,
    opened,
    run_or_pretrained,
)
from worldmodels.runs.trained import TrainedRun
from worldmodels.stages import export
from worldmodels.store.recording import PathLike
from worldmodels.store.sources.log import Align
from worldmodels.store.sources.request import ActionsAs, Request


@checked
def import_data(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    source: PathLike,
    output: PathLike | None = None,
    keys: Mapping[str, str] | None = None,
    align: Align | None = None,
    actions: ActionsAs | None = None,
    pixel_range: Sequence[float] | None = None,
    step: float | str | None = None,
    **options: Unpack[Options],
) -> Path:
    """Add another tool's dataset to a recording. Frames are cropped and resized by the config.

    `keys` names the array for each role, as in `{"observation": "cam+joints", "action": "cmd"}`.
    `step` is the time between a table's rows once resampled: seconds, or text such as "15min".
    These and the other arguments settle what a file leaves open: see docs/logs.md.
    """
    request = Request.of(keys, align, actions, pixel_range, step)
    path = Path(source).expanduser()
    return import_into(config, as_path(run_dir), path, as_path(output), request, options)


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
        source = as_path(recording) or require(folder.rollouts, "record")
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
        target = as_path(output) or folder.path / "keras"
        return export.to_keras(folder.load("vae", as_path(vae)), target)


@checked
def export_onnx(
    config: ConfigSource | None = None,
    run_dir: PathLike | None = None,
    *,
    output: PathLike | None = None,
    model: bool = False,
    latest: bool = False,
    pretrained: str | None = None,
    **options: Unpack[Options],
) -> Path:
    """Write the best agent, from raw observation to action, as one ONNX file.

    With `model`, or for a run that has no controller, write V and M alone, as a step function.
    """
    run_dir = run_or_pretrained(config, run_dir, pretrained, latest)
    with opened(config, run_dir, options, writes=False) as folder:
        home = Path() if pretrained else folder.path
        has_controller = folder.best.exists() or folder.controller.exists()
        if model or (folder.memory.exists() and not has_controller):
            trained = TrainedRun(folder, latest=latest)
            return export.model_to_onnx(trained, as_path(output) or home / "model.onnx")
        agent = folder.latest_agent() if latest else folder.best_agent()
        if folder.config.control.has_aims:
            log.warning("The export has no planner, so it keeps none of [control]'s aims.")
        return export.agent_to_onnx(agent, as_path(output) or home / "agent.onnx")
