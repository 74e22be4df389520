"""Checks that a recording or latent file fits a V."""

from worldmodels.errors import WorldModelsError
from worldmodels.store.recording import Recording
from worldmodels.weights import Weights, check_pair


def check_latents(file: Recording, vae: Weights) -> None:
    check_pair(str(file.path), file.header.meta.get("vae"), vae, "wm convert")
    size = file.header.state_shape[1]
    expected = vae.meta["model"]["latent_dim"]
    if size != expected:
        raise WorldModelsError(
            f"{file.path} has latents of size {size}, but {vae.origin} makes {expected}. "
            "Run `wm convert` on the recording."
        )


def check_shape(file: Recording, shape: tuple[int, ...], user: str, remedy: str = "") -> None:
    if file.input_shape != shape:
        raise WorldModelsError(
            f"{file.path} has states of shape {file.input_shape}, "
            f"but {user} is for {shape}.{remedy}"
        )
