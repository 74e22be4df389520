"""Trains M on latent files."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from worldmodels import seeding
from worldmodels.dreams.forecast import constant_inputs
from worldmodels.errors import WorldModelsError
from worldmodels.intervals import readable
from worldmodels.models import checkpoints
from worldmodels.models.disturbances import disturbances_in_z
from worldmodels.plots.memory import MemoryVisualization
from worldmodels.progress import log
from worldmodels.runs.folder import RunFolder, require
from worldmodels.runs.history import action_space_of, load_history
from worldmodels.runs.latents import relative
from worldmodels.signals import Signal, with_role
from worldmodels.store.batches import InformedSequences
from worldmodels.store.pairing import check_latents
from worldmodels.store.recording import Recording, open_all
from worldmodels.store.split import Span, require_held_out, split_episodes
from worldmodels.store.writer import settle
from worldmodels.training.dynamics import MemoryRound
from worldmodels.training.files import TrainingFiles
from worldmodels.training.job import Figures, Job
from worldmodels.training.memory_data import StreamedLatents
from worldmodels.training.spec import Callback, Progress, end_epoch, for_epochs
from worldmodels.weights import Weights


def train_mem(run: RunFolder, latents: Sequence[Path] = (), vae_path: Path | None = None) -> Path:
    callbacks = for_epochs(run.callbacks)
    if run.config.learns_features:
        if latents or vae_path or callbacks:
            raise WorldModelsError(
                'With vae_training.kind = "features", train-ac trains M from the recording. '
                'To train M by itself, give V another kind, such as "conv".'
            )
        log.info("memory: train-ac trains it, together with V")
        return run.memory
    latents = latents or [require(run.latents, "convert")]
    plan = plan_memory(run, run.round, latents, vae_path)
    with plan.computing():
        if plan.settings.carry_on:
            history = load_history(run, latents, vae_path)
            figures = _files(run).train(*plan.on_history(history, callbacks))
            if figures and run.config.cross_validates:
                _warn_of_constant_inputs(run, history.task.signals)
        else:
            figures = _train_on_files(run, plan, latents, callbacks)
    if figures:
        _report(figures, is_final=not plan.settings.carry_on)
    return run.memory


def plan_memory(
    run: RunFolder, round_: int, latents: Sequence[Path] = (), vae_path: Path | None = None
) -> MemoryRound:
    return MemoryRound(
        run.config.rnn_training,
        run.seed,
        round_,
        run.compute.device,
        run.load("vae", vae_path) if vae_path or run.vae.exists() else None,
        [relative(path, run.path) for path in latents or [run.latents]],
        _files(run).load(),
        has_simulator=bool(run.config.general.game_name),
    )


def save_memory(run: RunFolder, trained: Sequence[Progress]) -> None:
    """What a planned round returned, in the order in which the stage would have saved it."""
    files = _files(run)
    callbacks = for_epochs(run.callbacks)
    for progress in trained:
        # The round may have been trained by a worker, so its epochs are shown here.
        if callbacks and progress.rows and (state := progress.state) is not None:
            average = replace(run.load("memory"), arrays=state.under("average"))
            epoch = len(Job.of(state).history)
            end_epoch(callbacks, checkpoints.memory_from(average), run.round, epoch)
        files.save(progress)


def _files(run: RunFolder) -> TrainingFiles:
    earlier = run.earlier_memory_state
    return TrainingFiles("memory", run.memory, run.memory_state, run.logs.add, earlier)


def _train_on_files(
    run: RunFolder, plan: MemoryRound, latents: Sequence[Path], callbacks: Sequence[Callback]
) -> Figures | None:
    settings = plan.settings
    for path in latents:
        settle(path)
    with ExitStack() as stack:
        files = stack.enter_context(open_all(latents, latent=True))
        split = split_episodes(files, settings.validation_fraction, settings.dataset_fraction)
        require_held_out(split, files, "train-mem")
        for file in files:
            file.check_finite()
            _warn_if_behind(file)
        header = files[0].header
        signals = header.env.get("signals", ())
        meta = {
            "model": plan.sizes(header.state_shape[1], action_space_of(run, files), signals),
            "vae": _vae_identity(files, plan.vae),
            "inputs": [file.identity for file in files],
        }
        train, held_out = (
            stack.enter_context(
                InformedSequences(
                    latents,
                    settings.batch_size,
                    sequence_len=settings.sequence_len,
                    split=side,
                    validation_fraction=settings.validation_fraction,
                    dataset_fraction=settings.dataset_fraction,
                    terminal_prob=settings.terminal_prob,
                    seed=seeding.derive(run.seed, "memory", run.round),
                )
            )
            for side in ("train", "validation")
        )
        data = StreamedLatents(settings, files, train, held_out)
        if settings.open_loop_steps and data.all_informed:
            log.warning(
                "rnn_training.open_loop_steps needs random actions, but a trained agent chose all "
                "of these. Add episodes with `wm record --agent random`."
            )
        pictures = []
        if settings.pictures and plan.vae is None:
            log.info("memory: no pictures, since there is no VAE to decode with")
        elif settings.pictures and plan.vae is not None:
            pictures = [_pictures(run, files, split.held_out, Path(plan.vae.origin))]
        figures = _files(run).train(plan.spec(data, meta, [*pictures, *callbacks]), plan.stored)
    if figures is not None:
        for picture in pictures:
            picture.on_epoch_end(run.memory, "best")
    return figures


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


def _pictures(
    run: RunFolder, files: Sequence[Recording], held_out: Sequence[Span], vae: Path
) -> MemoryVisualization:
    settings = run.config.rnn_training
    last = held_out[-1].file
    return MemoryVisualization(
        files[last].path,
        vae,
        run.file(settings.logs_dir) / "memory",
        episodes=sorted({span.episode for span in held_out if span.file == last}),
        n_episodes=settings.rend_n_episodes,
        n_rollouts=settings.rend_n_rollouts,
        step=settings.rend_step,
        warm_up=run.config.es_training.warm_up,
        temperature=settings.temperature,
    )


def _warn_of_constant_inputs(run: RunFolder, signals: Sequence[Signal]) -> None:
    constant = constant_inputs(checkpoints.memory_from(run.load("memory")))
    actions = with_role(signals, "action")
    names = [repr(actions[x].name) if actions else f"action[{x}]" for x in constant.actions]
    if constant.disturbances:
        entries = disturbances_in_z(checkpoints.vae_from(run.load("vae")), signals)
        names += [repr(x.name) for x in entries if entries[x].index_in_z in constant.disturbances]
    if names:
        one = len(names) == 1
        log.warning(
            f"{', '.join(names)} never {'varies' if one else 'vary'} in these logs, so M cannot "
            f"learn what {'it does' if one else 'they do'}, and its forecasts hold for no other "
            f"value. Add logs in which {'it changes' if one else 'they change'}."
        )


def _report(figures: Figures, *, is_final: bool) -> None:
    """An M that carries on is not final: later rounds train it further."""
    if "val_loss_line" in figures:
        log.info(
            f"memory: held-out loss {readable(figures['val_loss'])}, against "
            f"{readable(figures['val_loss_line'])} for its linear part alone (lower is better)"
        )
        return
    if "val_nll" not in figures:
        log.info(f"memory: training loss {readable(figures['train_loss'])}")
        return
    log.info(
        f"memory: held-out NLL {readable(figures['val_nll'])}, against "
        f"{readable(figures['nll_repeat_last'])} for repeating the last latent and "
        f"{readable(figures['nll_shuffled_actions'])} with shuffled actions (lower is better)"
    )
    if is_final and figures["val_nll"] >= figures["nll_repeat_last"]:
        log.warning("M predicts no better than repeating the last latent. Train it for longer.")
