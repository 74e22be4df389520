"""V as Keras 3 models, and Keras encoders as V.

Frames are channels-last floats from 0 to 1. The encoder returns `[mean, log_var]`.
"""

import re
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from worldmodels.config.kinds import PROJECTED_KINDS
from worldmodels.episode import digest
from worldmodels.errors import WorldModelsError, missing_extra
from worldmodels.models import checkpoints
from worldmodels.models.keypoints import BlobDecoder, KeypointEncoder
from worldmodels.models.patches import PatchVae
from worldmodels.models.vae import CentredSigmoid, Grid
from worldmodels.weights import Weights


def keras_models(vae: Weights) -> dict[str, Any]:
    """The encoder and the decoder, by those names."""
    if ":" in (kind := vae.meta["model"].get("kind", "")):
        raise WorldModelsError(f"Only the built-in kinds of V can go to Keras, not {kind}.")
    if kind in ("features", "sprites", "scene", *PROJECTED_KINDS):
        raise WorldModelsError(
            f"A V of the kind {kind!r} cannot go to Keras. Use `wm export --onnx`, or train one "
            'with vae_training.kind = "conv".'
        )
    if vae.meta["model"].get("views"):
        raise WorldModelsError("Only a V of one image or one vector can go to Keras.")
    try:
        import keras
    except ImportError as error:
        raise missing_extra("keras") from error
    model, layers = checkpoints.vae_from(vae).requires_grad_(False), keras.layers
    offset, scale = model.offset.numpy(), model.scale.numpy()

    states = keras.Input(model.state_shape)
    size = model.patch_size if isinstance(model, PatchVae) else 0
    if size:
        height, width, channels = model.state_shape
        grid = height // size, size, width // size, size * channels
        x = layers.Permute((1, 3, 2, 4))(layers.Reshape(grid)(layers.Rescaling(1, -0.5)(states)))
        x = layers.Reshape((-1, size * size * channels))(x)
    elif model.pixels:
        x = layers.Rescaling(float(510 / scale), (-2 * offset / scale).tolist())(states)
    else:
        x = _dense(keras, states, np.diag(1 / scale), -offset / scale)
    *before, last = cast(Any, model.encoder)
    x = _translate(keras, before, x)
    if isinstance(last, KeypointEncoder):
        encoder = keras.Model(states, _keypoint_encoder(keras, last, x))
    else:
        halves = zip(np.split(last.weight.numpy().T, 2, 1), last.bias.chunk(2), strict=True)
        encoder = keras.Model(states, [_dense(keras, x, w, b.numpy()) for w, b in halves])
    # Lets latents from this encoder pair with the V that it came from, until it is trained on.
    encoder.name = f"encoder_{vae.identity}_{_identity(encoder)}"

    z = keras.Input((model.latent_dim,))
    x = _translate(keras, model.decoder, z)
    if size:
        x = layers.Reshape((grid[0], grid[2], grid[1], grid[3]))(x)
        x = layers.Reshape(model.state_shape)(layers.Permute((1, 3, 2, 4))(x))
    if model.pixels:
        spare = [
            (0, have - want) for have, want in zip(x.shape[1:3], model.state_shape, strict=False)
        ]
        denormalise = layers.Rescaling(float(scale / 255), (offset / 255).tolist())
        x = layers.ReLU(max_value=1)(denormalise(layers.Cropping2D(spare)(x)))
    else:
        x = _dense(keras, x, np.diag(scale), offset)
    return {"encoder": encoder, "decoder": keras.Model(z, x, name="decoder")}


def _dense(keras: Any, x: Any, kernel: np.ndarray, bias: np.ndarray) -> Any:
    return _apply(keras.layers.Dense(len(bias)), x, [kernel, bias])


def _apply(layer: Any, x: Any, weights: list[np.ndarray]) -> Any:
    y = layer(x)
    layer.set_weights(weights)
    return y


@torch.no_grad()
def _translate(keras: Any, network: Any, x: Any) -> Any:
    layers = keras.layers
    for module in network:
        if isinstance(module, nn.Linear):
            x = _dense(keras, x, module.weight.numpy().T, module.bias.numpy())
        elif isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            assert module.bias is not None
            weights = [module.weight.permute(2, 3, 1, 0).numpy(), module.bias.numpy()]
            sizes = module.out_channels, module.kernel_size, module.stride
            if isinstance(module, nn.Conv2d):
                x = _apply(layers.Conv2D(*sizes), layers.ZeroPadding2D(module.padding)(x), weights)
            else:
                x = layers.Cropping2D(module.padding)(
                    _apply(layers.Conv2DTranspose(*sizes), x, weights)
                )
        elif isinstance(module, nn.Flatten):
            # Torch flattens an image channels first.
            x = layers.Flatten()(layers.Permute((3, 1, 2))(x) if len(x.shape) == 4 else x)
        elif isinstance(module, nn.Unflatten):
            x = layers.Reshape(module.unflattened_size)(x)
        elif isinstance(module, BlobDecoder):
            x = _blob_decoder(keras, module, x)
        elif isinstance(module, Grid):
            x = layers.Reshape((*module.size, -1))(x)
        elif isinstance(module, nn.PixelShuffle):
            (_, height, width, _), factor = x.shape, module.upscale_factor
            x = layers.Permute((1, 4, 2, 5, 3))(
                layers.Reshape((height, width, -1, factor, factor))(x)
            )
            x = layers.Reshape((height * factor, width * factor, -1))(x)
        elif isinstance(module, CentredSigmoid):
            x = layers.Rescaling(1, -0.5)(layers.Activation("sigmoid")(x))
        else:
            assert isinstance(module, nn.ReLU)
            x = layers.ReLU()(x)
    return x


def _keypoint_encoder(keras: Any, module: KeypointEncoder, maps: Any) -> list[Any]:
    layers, ops, centres = keras.layers, keras.ops, module.centres.numpy()
    maps = layers.Permute((2, 3, 1))(layers.Reshape((len(centres), module.keypoints, -1))(maps))
    attention = ops.softmax(maps[:, :, 0])
    parts = [_dense(keras, attention, centres, np.zeros(2))]
    if maps.shape[2] > 1:
        parts.append(ops.sum(maps[:, :, 1:] * ops.expand_dims(attention, 2), -1))
    mean = layers.Flatten()(ops.concatenate(parts, -1))
    return [mean, _constant(keras, mean, module.log_var.numpy())]


def _blob_decoder(keras: Any, module: BlobDecoder, z: Any) -> Any:
    layers, ops, count = keras.layers, keras.ops, module.keypoints
    cells, cell = len(module.centres), module.cell.numpy()
    # Each cell's offset from each keypoint is linear in z.
    picks = np.eye(z.shape[1]).reshape(z.shape[1], count, -1)[:, None, :, :2]
    kernel = np.tile(-picks / cell, (1, cells, 1, 1)).reshape(z.shape[1], -1)
    bias = np.tile(module.centres.numpy()[:, None] / cell, (1, count, 1)).ravel()
    offsets = layers.Reshape((cells, count, 2))(_dense(keras, z, kernel, bias))
    blobs = ops.exp(ops.sum(ops.square(offsets), -1, keepdims=True) * -0.25)
    shapes = layers.Reshape((cells, -1))(ops.concatenate([blobs, blobs * offsets], -1))
    looks = module.features.weight.numpy().T * (1 - picks.sum((1, 2, 3)))[:, None]
    features = layers.Reshape((3 * count, -1))(
        _dense(keras, z, looks, module.features.bias.numpy())
    )
    background = _constant(keras, z, module.background.numpy().ravel())
    grid = layers.Reshape((*module.size, -1))
    return grid(layers.Flatten()(ops.matmul(shapes, features)) + background)


def _constant(keras: Any, like: Any, values: np.ndarray) -> Any:
    return _dense(keras, like, np.zeros((like.shape[1], len(values))), values)


def wrap_encoder(encoder: Any) -> tuple[Callable[[np.ndarray], np.ndarray], tuple[int, ...], str]:
    """A Keras encoder as a function to `[B, 2, Z]`, with its input shape and its identity."""

    def encode(states: np.ndarray) -> np.ndarray:
        outputs = encoder.predict_on_batch(states / np.float32(255) if states.ndim == 4 else states)
        latents = np.stack(outputs[:2], 1) if isinstance(outputs, list | tuple) else outputs
        if np.ndim(latents) != 3 or latents.shape[1] != 2:
            raise WorldModelsError("A Keras encoder must return [mean, log_var], each [batch, Z].")
        return latents.astype(np.float32)

    identity = _identity(encoder)
    exported = re.fullmatch(f"encoder_([0-9a-f]+)_{identity}", encoder.name)
    return encode, tuple(encoder.input_shape[1:]), exported[1] if exported else identity


def _identity(model: Any) -> str:
    return f"{digest(model.get_weights()):016x}"
