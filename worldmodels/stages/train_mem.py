"""Trains M on latent files."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from worldmodels import seeding
from worldmodels.config.model_sections import RnnTraining
from worldmodels.errors import WorldModelsError
from worldmodels.models import kinds
from worldmodels.models.memory import Memory
from worldmodels.models.memory_loss import Batch, Losses, memory_losses, repeat_last_nll
from worldmodels.plots.memory import MemoryVisualization
from worldmodels.progress import log
from worldmodels.runs.folder import RunFolder, require
from worldmodels.runs.history import action_space_of
from worldmodels.runs.latents import relative
from worldmodels.store.batches import InformedSequences, Sequences, choose_episodes
from worldmodels.store.pairing import check_latents
from worldmodels.store.recording import Recording, open_all
from worldmodels.store.writer import settle
from worldmodels.training.fit import (
    VALIDATION_BATCHES,
    Callback,
    TrainingSpec,
    fit,
    normal_like,
    require_episodes,
)
from worldmodels.weights import Weights

Windows = tuple[Sequences, np.ndarray]  # with their informed flags


def train_mem(
    run: RunFolder,
    latents: Sequence[Path] = (),
    vae_path: Path | None = None,
    callbacks: Sequence[Callback] = (),
) -> Path:
    settings = run.config.rnn_training
    latents = latents or [require(run.latents, "convert")]
    vae = run.load("vae", vae_path) if vae_path or run.vae.exists() else None
    for path in latents:
        settle(path)
    with ExitStack() as stack:
        files = stack.enter_context(open_all(latents, latent=True))
        usable = len(choose_episodes(files, dataset_fraction=settings.dataset_fraction))
        require_episodes(files, usable, "train-mem")
        for file in files:
            file.check_finite()
            _warn_if_behind(file)
        sizes = {
            "latent_dim": files[0].header.state_shape[1],
            "action_space": action_space_of(run, files).model_dump(mode="json"),
        } | settings.sizes()
        meta = {
            "model": sizes,
            "vae": _vae_identity(files, vae),
            "inputs": [file.identity for file in files],
            "latents": [relative(path, run.path) for path in latents],
        }
        train, held_out = (
            stack.enter_context(
                InformedSequences(
                    latents,
                    settings.batch_size,
                    sequence_len=settings.sequence_len,
                    split=split,
                    validation_fraction=settings.validation_fraction,
                    dataset_fraction=settings.dataset_fraction,
                    terminal_prob=settings.terminal_prob,
                    seed=seeding.derive(run.seed, "memory", run.round),
                )
            )
            for split in ("train", "validation")
        )
        validation = list(islice(held_out.epoch(0), VALIDATION_BATCHES))
        if settings.open_loop_steps and all(flags[x.mask].all() for x, flags in validation):
            log.warning(
                "rnn_training.open_loop_steps needs random actions, but a trained agent chose all "
                "of these. Add episodes with `wm record --agent random`."
            )
        pictures = []
        if settings.pictures and vae is None:
            log.info("memory: no pictures, since there is no VAE to decode with")
        elif settings.pictures and vae is not None:
            pictures = [_pictures(run, files, Path(vae.origin))]

        def prepare(model: Memory, untrained: bool) -> None:
            model.rescale_rewards(*_reward_units(files, settings), trained=not untrained)

        def loss(model: Memory, batch: Windows, rng: np.random.Generator) -> Tensor:
            drawn = _draw(batch, settings, rng, run.compute.device)
            return _total(memory_losses(model, drawn, settings.open_loop_steps), settings)

        spec = TrainingSpec(
            kind="memory",
            section="rnn_training",
            settings=settings,
            seed=run.seed,
            round=run.round,
            device=run.compute.device,
            logs=run.logs,
            checkpoint=run.memory,
            state_file=run.file("resume/memory.safetensors"),
            meta=meta,
            new=kinds.new_memory,
            prepare=prepare,
            loss=loss,
            validate=lambda model: _validate(model, validation, settings),
            batches=train,
            read_ahead=16,  # latents are loaded rarely, and many at a time
            max_gradient=1.0,
            callbacks=[*pictures, *callbacks],
        )
        figures = fit(spec)
    if figures:
        _report(figures)
        for picture in pictures:
            picture.on_epoch_end(run.memory, "best")
    return run.memory


def _warn_if_behind(latents: Recording) -> None:
    source = latents.path.parent / str(latents.header.meta.get("recording", ""))
    if source.is_file():
        with suppress(WorldModelsError), Recording(source) as recording:
            if len(recording) > len(latents):
                log.warning(
                    f"{latents.path} is stale: it has {len(latents)} of the {len(recording)} "
                    f"episodes in {source}. Run `wm convert` to add the rest."
                )


def _vae_identity(files: Sequence[Recording], vae: Weights | None) -> str | None:
    if vae is not None:
        for file in files:
            check_latents(file, vae)
        return vae.identity
    named = {file.header.meta["vae"]: file.path for file in files if "vae" in file.header.meta}
    if len(named) > 1:
        paths = " and ".join(map(str, named.values()))
        raise WorldModelsError(f"{paths} were made with different VAEs. Run `wm convert` again.")
    return next(iter(named), None)


def _pictures(run: RunFolder, files: Sequence[Recording], vae: Path) -> MemoryVisualization:
    settings = run.config.rnn_training
    held_out = choose_episodes(
        files, "validation", settings.validation_fraction, settings.dataset_fraction
    )
    last = held_out[-1, 0]
    return MemoryVisualization(
        files[last].path,
        vae,
        run.file(settings.logs_dir) / "memory",
        episodes=held_out[held_out[:, 0] == last, 1].tolist(),
        n_episodes=settings.rend_n_episodes,
        n_rollouts=settings.rend_n_rollouts,
        step=settings.rend_step,
        warm_up=run.config.es_training.warm_up,
        temperature=settings.temperature,
    )


def _reward_units(files: Sequence[Recording], settings: RnnTraining) -> tuple[float, float]:
    sums = np.zeros(3)
    for file in files:
        for slab in file.slabs(0, file.transitions):
            rewards = file.rewards(*slab).clip(*settings.reward_clip or (None, None))
            sums += len(rewards), rewards.sum(), rewards @ rewards
    mean = sums[1] / sums[0]
    std = np.sqrt(max(sums[2] / sums[0] - mean**2, 0))
    return float(mean), float(std) if std > 1e-6 * max(abs(mean), 1e-3) else 1.0


def _draw(
    windows: Windows, settings: RnnTraining, rng: np.random.Generator, device: torch.device
) -> Batch:
    """A fresh z each time, so that M cannot learn one sample by heart."""
    arrays = *windows[0], windows[1]
    mean, log_var, actions, rewards, *flags = (torch.from_numpy(x).to(device) for x in arrays)
    z = mean + settings.latent_noise * (log_var / 2).exp() * normal_like(mean.shape, rng, device)
    clipped = rewards.clamp(*settings.reward_clip) if settings.reward_clip else rewards
    return Batch(z, actions, clipped, *flags)


def _total(losses: Losses, settings: RnnTraining) -> Tensor:
    outcomes = settings.reward_weight * losses.reward
    return losses.nll + outcomes + settings.termination_weight * losses.termination + losses.drift


@torch.no_grad()
def _validate(model: Memory, held_out: list[Windows], settings: RnnTraining) -> dict[str, float]:
    rng, rows = seeding.generator("validate"), []
    for windows in held_out:
        batch = _draw(windows, settings, rng, model.device)
        losses = memory_losses(model, batch, settings.open_loop_steps)
        shuffled, taken = batch.actions.clone(), batch.actions[batch.mask]
        shuffled[batch.mask] = taken[torch.from_numpy(rng.permutation(len(taken)))]
        baselines = (
            repeat_last_nll(batch, fit_spread=model.stochastic),
            memory_losses(model, batch._replace(actions=shuffled), settings.open_loop_steps).nll,
        )
        rows.append(torch.stack([_total(losses, settings), *losses, *baselines]).tolist())
    means = np.average(rows, 0, [sequences.mask.sum() for sequences, _ in held_out])
    names = ["val_loss", "val_nll", "val_reward", "val_termination", "val_drift"]
    names += ["nll_repeat_last", "nll_shuffled_actions"]
    return dict(zip(names, means.tolist(), strict=True))


def _report(figures: dict[str, float]) -> None:
    log.info(
        f"memory: held-out NLL {figures['val_nll']:.3f}, against {figures['nll_repeat_last']:.3f} "
        f"for repeating the last latent and {figures['nll_shuffled_actions']:.3f} with shuffled "
        "actions (lower is better)"
    )
    if figures["val_nll"] >= figures["nll_repeat_last"]:
        log.warning("M predicts no better than repeating the last latent. Train it for longer.")
