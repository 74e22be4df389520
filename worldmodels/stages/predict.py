"""`wm predict`: scores M on a recording that it was not trained on."""

from pathlib import Path
from typing import Any

import numpy as np

from worldmodels.errors import WorldModelsError
from worldmodels.plots.canvas import check_picture_path, save_figure
from worldmodels.plots.prediction import prediction_figure
from worldmodels.plots.states import as_pictures
from worldmodels.progress import bar, log
from worldmodels.reporting.prediction import MOMENTS, Errors, Forecast, forecasts
from worldmodels.runs.trained import TrainedRun
from worldmodels.store.metrics import check_table_path, write_table
from worldmodels.store.pairing import check_shape
from worldmodels.store.recording import Recording, open_all
from worldmodels.store.writer import settle
from worldmodels.workers.threads import torch_threads

LONGEST = 1000


def predict(
    model: TrainedRun, recording: Path, horizon: int, table: Path, picture: Path
) -> dict[str, Any]:
    if not 1 <= horizon <= LONGEST:
        raise WorldModelsError(f"The horizon must be from 1 to {LONGEST:,}, not {horizon}.")
    check_table_path(table)
    check_picture_path(picture)
    settle(recording)
    with open_all([recording], latent=False) as (file,), torch_threads(1):
        _check_fits(model, file)
        _warn_if_seen(model, file)
        errors = Errors(model, horizon, rewarded=bool(file.rewards(0, file.transitions).any()))
        example = None
        with bar("predict", min(MOMENTS, file.transitions), "moments") as progress:
            for forecast in forecasts(model, file, horizon):
                errors.add(forecast)
                if example is None or len(forecast.seen) > len(example.seen):
                    example = forecast
                progress.update()
    rows = errors.rows()
    if not rows or example is None:
        raise WorldModelsError(f"{recording} has no step whose outcome was recorded.")
    if (reached := max(row["horizon"] for row in rows)) < horizon:
        log.warning(f"These episodes reach only {reached} decisions ahead.")
    write_table(table, rows)
    save_figure(picture, prediction_figure(rows, _pictures(model, example)))
    return {"rows": rows, "csv": str(table), "picture": str(picture)}


def _pictures(model: TrainedRun, example: Forecast) -> dict[str, np.ndarray]:
    visual = model.vae.pixels or any(x.read_as != "numbers" for x in model.task.readings)
    if not (visual and len(example.seen)):
        return {}
    rows = {
        "seen": example.seen,
        "V": example.states["reconstruction"],
        "M": example.states["model"],
    }
    return {label: as_pictures(states, model.vae) for label, states in rows.items()}


def _check_fits(model: TrainedRun, file: Recording) -> None:
    task = model.task
    remedy = " Import or record it with the settings that the run's own recording had."
    if not len(file):
        raise WorldModelsError(f"{file.path} has no episode.")
    if file.header.readings != task.readings:
        found, wanted = ([f"{x.name}: {x}" for x in each.readings] for each in (file.header, task))
        detail = "in other sizes or ranges" if found == wanted else f"not {wanted}"
        raise WorldModelsError(f"{file.path} has the views {found}, {detail}.{remedy}")
    check_shape(file, model.vae.state_shape, "the model", remedy)
    own = task.model_dump(mode="json")
    for key in "action_repeat", "crop_range", "pixel_range":
        stated = file.header.env.get(key)
        if None not in (stated, own[key]) and stated != own[key]:
            raise WorldModelsError(f"{file.path} has {key} = {stated!r}, not {own[key]!r}.{remedy}")
    space, taken = task.action_space, file.action_space()
    if taken.dim != space.dim or not (space.continuous or space.holds(taken)):
        raise WorldModelsError(f"{file.path} has {taken}, but the model takes {space}.{remedy}")
    file.check_finite()


def _warn_if_seen(model: TrainedRun, file: Recording) -> None:
    if model.run.rollouts.is_file():
        with Recording(model.run.rollouts) as trained:
            if shared := np.isin(file.digests, trained.digests).sum():
                log.warning(
                    f"{shared:,} of these {len(file):,} episodes are in the run's own recording, "
                    "so they are not held out."
                )
