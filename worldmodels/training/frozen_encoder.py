"""Readies a V whose encoder is frozen, and gives its decoder the frames to train on."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldmodels import seeding
from worldmodels.errors import WorldModelsError
from worldmodels.models import descent
from worldmodels.models.actions import ActionCodec
from worldmodels.models.dinov2 import Architecture
from worldmodels.models.multi_view import MultiView
from worldmodels.models.projected import Colours, Pretrained
from worldmodels.models.vision import Vision
from worldmodels.progress import log
from worldmodels.store import published
from worldmodels.store.recording import Recording
from worldmodels.store.split import Span
from worldmodels.task import ActionSpace

MODEL = "facebook/dinov2-small"
# Later layers know more of what a thing is, and less of where it is.
LAYERS = 4
STRETCH = 16  # steps
MOST_STEPS = 4096
MOST_BYTES = 256 << 20


def architecture_for(kind_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Of the published model that `vae_training.kind_kwargs` names, as a checkpoint stores it."""
    source = kind_kwargs.get("model", MODEL)
    if kind_kwargs.keys() - {"model", "layers"} or not isinstance(source, str):
        raise WorldModelsError(
            'For "pretrained", vae_training.kind_kwargs takes a model, as a name or a folder, and '
            f"a count of layers, not {dict(kind_kwargs)}."
        )
    config = published.read_config(source)
    depth = config.num_hidden_layers
    layers = kind_kwargs.get("layers", min(LAYERS, depth))
    if type(layers) is not int or not 1 <= layers <= depth:
        raise WorldModelsError(
            f"vae_training.kind_kwargs.layers = {layers!r}: {source} has layers 1 to {depth}."
        )
    return Architecture(
        width=config.hidden_size,
        mlp_width=int(config.hidden_size * config.mlp_ratio),
        heads=config.num_attention_heads,
        layers=layers,
        patch_size=config.patch_size,
        norm_eps=config.layer_norm_eps,
    )._asdict()


class FrozenEncoder:
    """It works on one sample of the training steps, whose size does not grow with the recording."""

    def __init__(
        self, files: Sequence[Recording], spans: Sequence[Span], space: ActionSpace, seed: int
    ) -> None:
        self._files = files
        self._space = space
        self._seed = seed
        stretches = [
            span._replace(start=start, stop=min(start + STRETCH, span.stop))
            for span in spans
            for start in range(span.start, span.stop, STRETCH)
        ]
        order = seeding.generator(seed, "stretches").permutation(len(stretches))
        totals = np.cumsum([stretches[index].steps for index in order])
        room = max(min(MOST_STEPS, MOST_BYTES // files[0].header.state_bytes), STRETCH)
        self._stretches = sorted(stretches[index] for index in order[totals <= room])

    @cached_property
    def _states(self) -> np.ndarray:
        each = ((self._files[x.file], x.start, x.stop) for x in self._stretches)
        return np.concatenate([file.as_inputs(file.states(*rows)) for file, *rows in each])

    def fit(self, model: Vision, kind_kwargs: Mapping[str, Any]) -> None:
        taken = [self._files[x.file].actions(x.start, x.stop) for x in self._stretches]
        actions = ActionCodec(self._space).features(torch.from_numpy(np.concatenate(taken)).float())
        numbers = torch.repeat_interleave(torch.tensor([x.steps for x in self._stretches]))
        log.info(f"vae: fitting the encoder's projection to {len(actions):,} steps")
        for vision, frames in self._images(model):
            if isinstance(vision, Pretrained):
                _load_backbone(vision, kind_kwargs.get("model", MODEL))
            with descent.seeded(self._seed):
                vision.fit(frames, actions, numbers)

    def batches(
        self, model: Vision, size: int, count: int, rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        # A resumed run encodes them in the same batches as `fit` did, and so to the same bits.
        for vision, frames in self._images(model):
            vision.encode_once(frames)
        for _ in range(count):
            yield self._states[rng.integers(len(self._states), size=size)]

    def _images(self, model: Vision) -> list[tuple[Colours, Tensor]]:
        states = torch.from_numpy(self._states)
        each = [(model, states)]
        if isinstance(model, MultiView):
            each = [(view.vision, view.values) for view in model.split(states)]
        return [(vision, frames) for vision, frames in each if isinstance(vision, Colours)]


def _load_backbone(vision: Pretrained, source: str) -> None:
    arrays = published.read_arrays(source)
    try:
        vision.backbone.load_published(arrays)
    except (KeyError, RuntimeError, IndexError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise WorldModelsError(
            f"The weights of {source} do not fit its {published.CONFIG_FILE}: "
            f"{' '.join(cause.split()):.200}"
        ) from error
