"""`wm export`: a recording as a Minari dataset, or V as Keras models."""

from pathlib import Path
from tempfile import TemporaryDirectory

from worldmodels.errors import WorldModelsError
from worldmodels.models.keras_bridge import keras_models
from worldmodels.progress import bar, log
from worldmodels.store import minari
from worldmodels.store.atomic import locked, write_bytes
from worldmodels.store.recording import Recording
from worldmodels.store.writer import settle
from worldmodels.weights import Weights


def to_minari(source: Path, folder: Path) -> Path:
    settle(source)
    with Recording(source) as file, bar("export", len(file), "episodes") as progress:
        if not len(file):
            raise WorldModelsError(f"export needs at least 1 episode, and {source} has none.")
        if file.header.env.get("views"):
            log.warning(f"The observations of {source} are exported as packed bytes.")
        if dropped := ", ".join(file.per_step(0, 1)):
            log.warning(f"Minari has no place for these columns, so they are left out: {dropped}")
        minari.write(file, folder, progress.update)
    return folder


def to_keras(vae: Weights, folder: Path) -> Path:
    models = keras_models(vae)
    with locked(folder / ".export.lock", folder), TemporaryDirectory() as scratch:
        for name, model in models.items():
            model.save(path := Path(scratch, f"{name}.keras"))
            write_bytes(folder / path.name, path.read_bytes())
    return folder
