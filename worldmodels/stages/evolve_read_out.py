"""Ends a round that had `train-ac`. If validation is due, CMA-ES first evolves C's read-out in the
dream, with the critic at the horizon."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from worldmodels import intervals, seeding
from worldmodels.config.schema import at_round
from worldmodels.dreams.jobs import Dreamers, trial_of
from worldmodels.models import checkpoints
from worldmodels.models.checkpoints import critic_in
from worldmodels.models.memory import features_of
from worldmodels.progress import log
from worldmodels.replay.history import History
from worldmodels.runs import rationed
from worldmodels.runs.folder import RunFolder, require
from worldmodels.store import weights
from worldmodels.training.control import KIND, replay_some
from worldmodels.training.evolve import SearchSpec, evolve
from worldmodels.training.fitness import DreamFitness
from worldmodels.training.trainee import average_in
from worldmodels.weights import Weights, check_pair
from worldmodels.workers.threads import torch_threads

REVIEW_STARTS = 384


def evolve_read_out(run: RunFolder, history: History) -> Path:
    config = run.config
    state = weights.load(require(run.control_state, "train-ac"), KIND)
    memory = run.load("memory")
    check_pair(state.origin, state.meta["memory"], memory, "wm train-ac")
    # The file may hold an earlier search's result, and a search always starts from train-ac's.
    controller = replace(run.load("controller"), arrays=average_in(state, "controller"))
    ration = rationed.ration_for(run, history)
    last = run.round >= config.rounds
    row: dict[str, object] = {"round": run.round, "job": state.meta["job"], "world": "dream"}
    # With no simulator it would only find M's mistakes.
    searches = config.general.game_name and at_round(config.es_training.epochs, run.round)
    # Trained on real steps, C owes nothing to the dream, and may know better. So a search is only
    # a rival to the last round's, and validation chooses between the two.
    real = config.ac_training.world == "real"
    controllers = [controller]
    room_for_two = ration.most >= 2 * rationed.ENOUGH * history.lengths.max()
    if searches and (last and room_for_two if real else last or ration.most):
        with torch_threads(1):
            evolved, row["dream_gain"] = _search(run, history, memory, controller, state)
        rivals = real and evolved.identity != controller.identity
        controllers = [controller, evolved] if rivals else [evolved]
        weights.save(run.controller, controllers[0])
    critic = critic_in(state) if config.ac_training.critic or real else None
    agents = [checkpoints.bundle(run.load("vae"), memory, each, critic) for each in controllers]
    row |= {"env_steps": history.env_steps, "train_return": history.recent_return()}
    row["dream_score"] = state.meta["figures"].get("dream_return")
    row |= rationed.keep_the_best(run, agents, ration)
    run.logs.add("rounds", [row], key=["round"])
    if "return_mean" in row:
        log.info(f"Round {run.round}: {intervals.in_words(row)} in validation")
    run.evolved = True
    run.save()
    return run.controller


def _search(
    run: RunFolder, history: History, memory: Weights, first: Weights, state: Weights
) -> tuple[Weights, float]:
    """The evolved controller, or the `first` if that dreams better, and the search's gain."""
    config = run.config
    settings = config.es_training
    model = checkpoints.memory_from(memory)
    controller = checkpoints.controller_from(first, model, model.codec)
    rng = seeding.generator(run.seed, "starts", run.round)
    starts = replay_some(model, history, config.ac_training.recency, rng).starts
    starts = starts.take(rng.permutation(len(starts.z))[: settings.starts])
    critic = critic_in(state) if config.ac_training.critic else None
    no_surprises = starts.z[:, None][:, :0]
    dreamers = Dreamers(run.compute, memory, first, model.codec, starts, no_surprises, critic)
    trial = trial_of(config, run.round)
    trial = replace(trial, objective=replace(trial.objective, discount=config.ac_training.discount))
    seed = seeding.derive(run.seed, "search", run.round)
    spec = SearchSpec(
        "es_training",
        settings,
        "dream",
        at_round(settings.epochs, run.round),
        seeding.fingerprint(state.meta["job"], settings.fingerprint_values()),
        seed,
        run.file(settings.ckpt_path),
        run.round,
        run.logs,
        settings.l2_decay,
    )
    features = features_of(model, *starts).numpy()
    found = evolve(
        spec, controller, lambda _: features, DreamFitness(dreamers, trial, settings, seed)
    )
    rows = np.arange(dreamers.count)[:REVIEW_STARTS]
    before, after = dreamers.returns(np.stack([controller.flat(), found]), rows, trial, rng).mean(1)
    if after > before:
        controller.set_flat(found)
    return replace(first, arrays=checkpoints.arrays_of(controller)), float(after - before)
