"""Trains V on the frames of recordings."""

from collections.abc import Generator, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldmodels import seeding
from worldmodels.config.kinds import FROZEN_KINDS, PROJECTED_KINDS
from worldmodels.config.model_sections import VaeTraining
from worldmodels.config.schema import at_round
from worldmodels.errors import WorldModelsError
from worldmodels.intervals import readable
from worldmodels.models import checkpoints, descent, kinds
from worldmodels.models.rounding_noise import without_noise
from worldmodels.models.train_state import Optimiser
from worldmodels.models.vae import Numbers, in_precision_of
from worldmodels.models.vision import Vision
from worldmodels.plots.reconstructions import Reconstructions
from worldmodels.progress import log
from worldmodels.runs.folder import RunFolder, require
from worldmodels.runs.history import action_space_of
from worldmodels.store import weights
from worldmodels.store.batches import HDF5DataGenerator
from worldmodels.store.pairing import check_shape
from worldmodels.store.prefetch import prefetched
from worldmodels.store.recording import Recording, open_all
from worldmodels.store.sample import ordinary_states
from worldmodels.store.split import require_held_out, split_episodes
from worldmodels.store.writer import settle
from worldmodels.training.files import TrainingFiles
from worldmodels.training.frozen_encoder import FrozenEncoder, architecture_for
from worldmodels.training.spec import (
    AVERAGING,
    VALIDATION_BATCHES,
    WARM_UP_STEPS,
    TrainingSpec,
    normal_like,
)
from worldmodels.weights import Weights
from worldmodels.workers.threads import torch_threads

# A latent dimension is in use if its mean varies by this much from frame to frame.
ACTIVE_VARIANCE = 0.01
READ_AHEAD = 2  # groups of batches
# Held-out batches, for a decoder alone. Its encoder is slow, and is not what they judge.
DECODER_BATCHES = 4
MEASURED_BYTES = 1 << 26  # of views, for their means and deviations


class _ExactStates(HDF5DataGenerator):
    def _inputs(self, file: Recording, begin: int, end: int) -> np.ndarray:
        return file.as_exact_inputs(file.states(begin, end))


def train_vae(run: RunFolder, recordings: Sequence[Path] = ()) -> Path:
    settings, shape = run.config.vae_training, run.config.general.state_shape
    saved = weights.load_if_present(run.vae, "vae")
    if (reason := _why_not_trained(run, saved)) is not None:
        if recordings:
            raise WorldModelsError(f"train-vae takes no recordings for this V: {reason}.")
        log.info(f"vae: unchanged, since {reason}")
        return run.vae
    earlier = saved is not None and saved.meta.get("round", run.round) < run.round
    if earlier and not recordings and not at_round(settings.epochs, run.round):
        log.info("vae: unchanged, since vae_training.epochs is 0 in this round")
        return run.vae
    recordings = recordings or [require(run.rollouts, "record")]
    for path in recordings:
        settle(path)
    with ExitStack() as stack:
        files = stack.enter_context(open_all(recordings, latent=False))
        sides = split_episodes(files, settings.validation_fraction)
        require_held_out(sides, files, "train-vae")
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
        seed = seeding.derive(run.seed, "vae", run.round)
        has_images = len(files[0].input_shape) == 3 or any(x.read_as == "image" for x in readings)
        frozen = None
        if settings.kind in PROJECTED_KINDS:
            if not has_images:
                raise WorldModelsError(
                    f"A V of the kind {settings.kind!r} needs images, and {files[0].path} has none."
                )
            frozen = FrozenEncoder(files, sides.train, action_space_of(run, files), seed)
        if settings.kind == "pretrained":
            stored_sizes = {} if saved is None else saved.meta["model"]
            known = stored_sizes.get("architecture")
            sizes["architecture"] = known or architecture_for(settings.kind_kwargs)
        train, held_out = (
            stack.enter_context(
                _ExactStates(
                    recordings,
                    settings.batch_size,
                    split=split,
                    validation_fraction=settings.validation_fraction,
                    seed=seed,
                )
            )
            for split in ("train", "validation")
        )

        # Nothing is learned if z is the states themselves.
        exact = all(x.exact_size for x in readings) if readings else settings.kind == "numbers"

        def prepare(model: Vision, untrained: bool) -> None:
            if untrained and isinstance(model, Numbers) and not run.config.general.game_name:
                model.standardise(torch.from_numpy(_logged_numbers(files)))
            elif untrained and not model.pixels:
                bytes_ = settings.batch_size * files[0].header.state_bytes
                room = max(MEASURED_BYTES // bytes_, 1) if readings else 256
                sample = np.concatenate(list(train.epoch(-1, min(room, 256))))
                finest_range = files[0].header.env.get("finest_range")
                model.standardise(torch.from_numpy(without_noise(sample, readings, finest_range)))
            if untrained and frozen is not None:
                frozen.fit(model, settings.kind_kwargs)
            if (
                untrained
                and has_images
                and type(model).initialise_from_data is not Vision.initialise_from_data
            ):
                model.initialise_from_data(torch.from_numpy(ordinary_states(files)))

        if (model := _with_nothing_to_train(sizes, exact, seed)) is not None:
            prepare(model, True)
            meta = {"model": sizes, "round": run.round, "config": settings.model_dump(mode="json")}
            weights.save(run.vae, saved or Weights("vae", checkpoints.arrays_of(model), meta))
            return run.vae
        if saved is None and not at_round(settings.epochs, run.round):
            part = "V" if frozen is None else "V's decoder"
            log.warning(f"{part} stays untrained, since vae_training.epochs is 0.")
        pictures = Reconstructions(next(held_out.epoch(0)), run.file(settings.logs_dir) / "vae")
        steps = settings.steps_per_epoch or len(train)

        def batches(
            model: Vision, epoch: int, rng: np.random.Generator
        ) -> Generator[tuple[Tensor, Tensor], None, None]:
            if frozen is not None:
                for states in frozen.batches(model, settings.batch_size, steps, rng):
                    yield _with_noise(model, states, rng)
                return
            with prefetched(train.epoch(epoch, steps), READ_AHEAD) as ready:
                for states in ready:
                    yield _with_noise(model, states, rng)

        spec = TrainingSpec(
            kind="vae",
            section="vae_training",
            settings=settings,
            optimiser=Optimiser(
                settings.learning_rate, warm_up_steps=WARM_UP_STEPS, averaging=AVERAGING
            ),
            seed=run.seed,
            round=run.round,
            device=run.compute.device,
            meta={"model": sizes, "inputs": [file.identity for file in files]},
            new=kinds.new_vae,
            prepare=prepare,
            steps_per_epoch=steps,
            batches=batches,
            loss=lambda model, batch: _losses(model, batch, settings)[0].mean(),
            validate=lambda model: _validate(model, held_out, settings),
            callbacks=[pictures] if settings.pictures else [],
        )
        stored = TrainingFiles("vae", run.vae, run.vae_state, run.logs.add)
        with torch_threads(settings.threads):
            figures = stored.train(spec, stored.load())
    if figures and not run.config.learns_features:  # whose encoder has yet to learn
        log.info(
            f"vae: held-out error {readable(figures['val_error'])}, "
            f"KL {readable(figures['val_kl'])}, "
            f"{figures['active_dims']:.0f} of {settings.latent_space_dim} dimensions in use"
        )
        if settings.pictures:
            pictures.on_epoch_end(checkpoints.vae_from(run.load("vae")), "best")
        if not figures["active_dims"] and frozen is not None:
            log.warning("V finds nothing that moves in the held-out frames.")
        elif not figures["active_dims"]:
            log.warning(
                "The VAE has collapsed: its latents say nothing about the frames. "
                "Train it for longer, or lower vae_training.kl_weight."
            )
    return run.vae


def _why_not_trained(run: RunFolder, saved: Weights | None) -> str | None:
    kind = run.config.vae_training.kind
    if kind in FROZEN_KINDS and saved is None:
        raise WorldModelsError(
            f"{run.vae} does not exist, and the kind {kind!r} is no longer trained. Start a new "
            "run folder with -d."
        )
    if kind in FROZEN_KINDS:
        return f"the kind {kind!r} is no longer trained"
    if run.config.learns_features and saved is not None and run.control_state.exists():
        return "train-ac trains it, together with M"
    return None


def _with_nothing_to_train(sizes: dict[str, Any], exact: bool, seed: int) -> Vision | None:
    """A new V, if z is the states themselves, or if a user's class is frozen throughout."""
    if not exact and ":" not in sizes["kind"]:
        return None
    with descent.seeded(seed):
        model = kinds.new_vae(sizes)
    return model if exact or not any(x.requires_grad for x in model.parameters()) else None


def _logged_numbers(files: Sequence[Recording]) -> np.ndarray:
    """Rows from all over the files, in float64."""
    size = 8 * sum(file.transitions * file.input_shape[0] for file in files)
    stride = size // MEASURED_BYTES + 1
    slabs = (file.states(*slab) for file in files for slab in file.slabs(0, file.transitions))
    return np.concatenate([slab[::stride].astype(np.float64) for slab in slabs])


def _with_noise(
    model: Vision, states: np.ndarray, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    device = model.scale.device
    noise = normal_like((len(states), model.latent_dim), rng, device)
    return in_precision_of(model, torch.from_numpy(states)).to(device), noise


def _losses(
    model: Vision, batch: tuple[Tensor, Tensor], settings: VaeTraining
) -> tuple[Tensor, Tensor, Tensor]:
    """error + kl_weight * max(KL, kl_tolerance * Z), the error and the KL, `[B]` each."""
    error, kl = model.losses(*batch, settings.highlight_weight)
    free = settings.kl_tolerance * model.latent_dim
    return error + settings.kl_weight * kl.clamp(min=free), error, kl


@torch.no_grad()
def _validate(
    model: Vision, held_out: HDF5DataGenerator, settings: VaeTraining
) -> dict[str, float]:
    rng = seeding.generator("validate")
    losses, means = [], []
    count = DECODER_BATCHES if settings.kind in PROJECTED_KINDS else VALIDATION_BATCHES
    for states in islice(held_out.epoch(0), count):
        batch = _with_noise(model, states, rng)
        losses.append(torch.stack(_losses(model, batch, settings)))
        means.append(model.encode(batch[0])[0])
    loss, error, kl = torch.cat(losses, 1).mean(1).tolist()
    active = int((torch.cat(means).var(0, correction=0) > ACTIVE_VARIANCE).sum())
    return {"val_loss": loss, "val_error": error, "val_kl": kl, "active_dims": active}
