"""The kinds of V, M and C. To add one, write its class and give it a row here.

`sizes` are the arguments that a checkpoint stores. A kind is given those that it asks for.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from worldmodels.config import trust
from worldmodels.errors import WorldModelsError
from worldmodels.models import conformance
from worldmodels.models.categories import CategoryVae, OneHot
from worldmodels.models.change_lstm import ChangeLstm
from worldmodels.models.controller import Controller, LinearController, MlpController
from worldmodels.models.ensemble import Ensemble
from worldmodels.models.features import Features
from worldmodels.models.keypoints import KeypointVae
from worldmodels.models.mdn_rnn import MdnLstm
from worldmodels.models.memory import Memory
from worldmodels.models.motion_lstm import MotionLstm
from worldmodels.models.multi_view import MultiView
from worldmodels.models.patches import PatchVae
from worldmodels.models.projected import Colours, Pretrained
from worldmodels.models.scene import SceneVae
from worldmodels.models.sprites import SpriteVision
from worldmodels.models.vae import ConvVae, DenseVae, Numbers, PlanesVae
from worldmodels.models.vision import Vision
from worldmodels.task import ActionSpace
from worldmodels.views import Reading, latent_sizes, readings_in

Network = TypeVar("Network", Vision, Memory, Controller)
Sizes = Mapping[str, Any]

KINDS: dict[type, dict[str, Any]] = {
    Vision: {
        "numbers": Numbers,
        "features": Features,
        "dense": DenseVae,
        "conv": ConvVae,
        "patches": PatchVae,
        "keypoints": KeypointVae,
        "colours": Colours,
        "pretrained": Pretrained,
        "sprites": SpriteVision,
        "scene": SceneVae,
    },
    Memory: {
        "mdn_lstm": MdnLstm,
        "change_lstm": ChangeLstm,
        "motion_lstm": MotionLstm,
        "ensemble": Ensemble,
    },
    Controller: {"linear": LinearController, "mlp": MlpController},
}
# These store every tensor, and refuse wrong sizes as they are built.
_PLAIN = ("dense", "conv", "patches", "keypoints", "colours", "mdn_lstm", "linear", "mlp")


class _Unfit(WorldModelsError, ValueError):
    """Also a `ValueError`, so that stored sizes that fail are reported as a damaged file."""


def new_vae(sizes: Sizes) -> Vision:
    if readings := readings_in(sizes.get("views", ())):
        each = zip(readings, latent_sizes(readings, sizes["latent_dim"]), strict=True)
        return MultiView(readings, [_for_view(reading, size, sizes) for reading, size in each])
    return _new(Vision, sizes)


def _for_view(reading: Reading, latent_dim: int, sizes: Sizes) -> Vision:
    """The configured kind is for the images."""
    if reading.read_as == "numbers":
        return Numbers((latent_dim,), latent_dim)
    if reading.read_as == "categories":
        return (OneHot if reading.exact_size else CategoryVae)(reading, latent_dim)
    if reading.read_as == "planes":
        return PlanesVae(reading.shape, latent_dim, sizes["channels"])
    if (keypoints := sizes.get("keypoints")) and (
        latent_dim % keypoints or latent_dim == keypoints
    ):
        raise WorldModelsError(
            f"{reading.name!r} has {latent_dim} of vae_training.latent_space_dim, which must be a "
            f"multiple of vae_training.keypoints = {keypoints}, with at least 2 numbers for each."
        )
    return new_vae({**sizes, "views": (), "state_shape": reading.shape, "latent_dim": latent_dim})


def new_memory(sizes: Sizes) -> Memory:
    space = ActionSpace.model_validate(sizes["action_space"])
    memory = _new(Memory, {**sizes, "action_space": space})
    memory.disturbances = tuple(sizes.get("disturbances", ()))
    return memory


def new_controller(sizes: Sizes) -> Controller:
    return _new(Controller, sizes)


def stores_every_tensor(sizes: Sizes) -> bool:
    """Whether the network is whole once its stored arrays are put in. Critics have no kind."""
    return "kind" not in sizes or _is_plain(sizes)


def _is_plain(sizes: Sizes) -> bool:
    return sizes["kind"] in (*_PLAIN, "pretrained") and not _own_arguments(sizes)


def _own_arguments(sizes: Sizes) -> dict[str, Any]:
    """Those of "pretrained" only say which weights to fetch. It is built from `architecture`."""
    return {} if sizes["kind"] == "pretrained" else sizes.get("kind_kwargs", {})


def find(interface: type[Network], name: str) -> type[Network]:
    """A row of the table, or a user's "module:Class". The caller has checked that it is trusted."""
    table = KINDS[interface]
    if name in table:
        return table[name]
    if not name.rpartition(":")[0]:
        raise WorldModelsError(
            f"There is no kind {name!r}. Choose from {', '.join(table)}, or name a class of your "
            'own as "module:Class".'
        )
    with _blaming(name):
        kind = trust.find(name)
    if not (isinstance(kind, type) and issubclass(kind, interface)):
        raise WorldModelsError(f"{name} must be a subclass of worldmodels.{interface.__name__}.")
    return kind


def _new(interface: type[Network], sizes: Sizes) -> Network:
    name = sizes["kind"]
    kind = find(interface, name)
    asked = inspect.signature(kind).parameters
    arguments = {key: sizes[key] for key in sizes if key in asked} | _own_arguments(sizes)
    with _blaming(name):
        model = kind(**arguments)
        if isinstance(model, Vision):
            model.note_frozen_parts()
        if not _is_plain(sizes):
            conformance.check(model, sizes)
    return model


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _Unfit(f"Cannot use the kind {name!r}: {type(error).__name__}: {error}") from error
