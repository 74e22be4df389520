"""Trains V on the frames of recordings."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from worldmodels import seeding
from worldmodels.config.model_sections import VaeTraining
from worldmodels.config.schema import at_round
from worldmodels.errors import WorldModelsError
from worldmodels.models import checkpoints, kinds
from worldmodels.models.vision import Vision
from worldmodels.plots.reconstructions import Reconstructions
from worldmodels.progress import log
from worldmodels.runs.folder import RunFolder, require
from worldmodels.store import weights
from worldmodels.store.batches import HDF5DataGenerator
from worldmodels.store.pairing import check_shape
from worldmodels.store.pairs import frame_pairs
from worldmodels.store.recording import open_all
from worldmodels.store.writer import settle
from worldmodels.training.fit import (
    VALIDATION_BATCHES,
    TrainingSpec,
    fit,
    normal_like,
    require_episodes,
)
from worldmodels.weights import Weights

# A latent dimension is in use if its mean varies by this much from frame to frame.
ACTIVE_VARIANCE = 0.01
MEASURED_BYTES = 1 << 26  # of views, for their means and deviations


def train_vae(run: RunFolder, recordings: Sequence[Path] = ()) -> Path:
    settings, shape = run.config.vae_training, run.config.general.state_shape
    saved = weights.load_if_present(run.vae, "vae")
    earlier = saved is not None and saved.meta.get("round", run.round) < run.round
    if earlier and not recordings and not at_round(settings.epochs, run.round):
        log.info("vae: unchanged, since vae_training.epochs is 0 in this round")
        return run.vae
    recordings = recordings or [require(run.rollouts, "record")]
    for path in recordings:
        settle(path)
    with ExitStack() as stack:
        files = stack.enter_context(open_all(recordings, latent=False))
        require_episodes(files, sum(map(len, files)), "train-vae")
        remedy = f" To use this file, set general.state_shape = {list(files[0].input_shape)}."
        sizes = {"state_shape": list(files[0].input_shape)} | settings.sizes()
        if readings := files[0].header.readings:
            sizes["views"] = [view.model_dump(mode="json") for view in readings]
        elif run.config.general.read:
            raise WorldModelsError(f"{files[0].path} was not recorded with general.read.")
        else:
            check_shape(files[0], shape, "the model", remedy)
        for file in files:
            own = file.path == run.rollouts
            file.check_finite(run.sound_episodes if own else 0)
            if own:
                run.sound_episodes = len(file)
        train, held_out = (
            stack.enter_context(
                HDF5DataGenerator(
                    recordings,
                    settings.batch_size,
                    split=split,
                    validation_fraction=settings.validation_fraction,
                    seed=seeding.derive(run.seed, "vae", run.round),
                )
            )
            for split in ("train", "validation")
        )

        # Nothing is learned if z is the states themselves.
        exact = all(x.exact_size for x in readings) if readings else settings.kind == "numbers"

        def prepare(model: Vision, untrained: bool) -> None:
            if untrained and not model.pixels:
                bytes_ = settings.batch_size * files[0].header.state_bytes
                room = max(MEASURED_BYTES // bytes_, 1) if readings else 256
                batches = train.epoch(-1, min(room, 256))
                model.standardise(torch.from_numpy(np.concatenate(list(batches))))
            if untrained and settings.kind and (model.pixels or readings):
                model.study(*map(torch.from_numpy, frame_pairs(files)))

        if exact:
            model = kinds.new_vae(sizes)
            prepare(model, True)
            meta = {"model": sizes, "round": run.round, "config": settings.model_dump(mode="json")}
            weights.save(run.vae, saved or Weights("vae", checkpoints.arrays_of(model), meta))
            return run.vae
        if saved is None and not at_round(settings.epochs, run.round):
            log.warning("V stays untrained, since vae_training.epochs is 0.")
        pictures = Reconstructions(next(held_out.epoch(0)), run.file(settings.logs_dir) / "vae")
        spec = TrainingSpec(
            kind="vae",
            section="vae_training",
            settings=settings,
            seed=run.seed,
            round=run.round,
            device=run.compute.device,
            logs=run.logs,
            checkpoint=run.vae,
            state_file=run.file("resume/vae.safetensors"),
            meta={"model": sizes, "inputs": [file.identity for file in files]},
            new=kinds.new_vae,
            prepare=prepare,
            loss=lambda model, batch, rng: _losses(model, batch, settings, rng)[0].mean(),
            validate=lambda model: _validate(model, held_out, settings),
            batches=train,
            callbacks=[pictures] if settings.pictures else [],
        )
        figures = fit(spec)
    if figures:
        log.info(
            f"vae: held-out error {figures['val_error']:.1f}, KL {figures['val_kl']:.1f}, "
            f"{figures['active_dims']:.0f} of {settings.latent_space_dim} dimensions in use"
        )
        if settings.pictures:
            pictures.on_epoch_end(checkpoints.vae_from(run.load("vae")), "best")
        if not figures["active_dims"]:
            log.warning(
                "The VAE has collapsed: its latents say nothing about the frames. "
                "Train it for longer, or lower vae_training.kl_weight."
            )
    return run.vae


def _losses(
    model: Vision, batch: np.ndarray, settings: VaeTraining, rng: np.random.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """error + kl_weight * max(KL, kl_tolerance * Z), the error and the KL, `[B]` each."""
    device = model.scale.device
    noise = normal_like((len(batch), model.latent_dim), rng, device)
    error, kl = model.losses(torch.from_numpy(batch).to(device), noise, settings.highlight_weight)
    free = settings.kl_tolerance * model.latent_dim
    return error + settings.kl_weight * kl.clamp(min=free), error, kl


@torch.no_grad()
def _validate(
    model: Vision, held_out: HDF5DataGenerator, settings: VaeTraining
) -> dict[str, float]:
    rng = seeding.generator("validate")
    losses, means = [], []
    for batch in islice(held_out.epoch(0), VALIDATION_BATCHES):
        losses.append(torch.stack(_losses(model, batch, settings, rng)))
        means.append(model.encode(torch.from_numpy(batch).to(model.scale.device))[0])
    loss, error, kl = torch.cat(losses, 1).mean(1).tolist()
    active = int((torch.cat(means).var(0, correction=0) > ACTIVE_VARIANCE).sum())
    return {"val_loss": loss, "val_error": error, "val_kl": kl, "active_dims": active}
