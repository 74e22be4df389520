"""Evolves C with CMA-ES, in the dream or in the real environment."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from worldmodels import seeding
from worldmodels.agents.jobs import Play, task_of
from worldmodels.config.schema import at_round
from worldmodels.dreams.dream import Sampling, Starts
from worldmodels.dreams.jobs import Dreamers, Trial
from worldmodels.dreams.returns import Objective
from worldmodels.dreams.starts import random_moments, starts_and_surprises
from worldmodels.envs import adapters
from worldmodels.errors import WorldModelsError
from worldmodels.models import checkpoints, descent, kinds
from worldmodels.models.actions import ActionCodec
from worldmodels.models.controller import Controller
from worldmodels.models.memory import Memory, features_of
from worldmodels.runs.folder import RunFolder, require
from worldmodels.runs.validation import validate
from worldmodels.store import weights
from worldmodels.store.pairing import check_latents
from worldmodels.store.recording import Recording, open_all
from worldmodels.store.writer import settle
from worldmodels.task import Task
from worldmodels.training.evolve import SearchSpec, evolve
from worldmodels.training.fitness import DreamFitness, Fitness, PlanFitness, RealFitness
from worldmodels.weights import Weights, check_pair

SCORED_STARTS = 1024


def train_es(
    run: RunFolder,
    latents: Sequence[Path] = (),
    vae_path: Path | None = None,
    memory_path: Path | None = None,
) -> Path:
    settings = run.config.es_training
    vae = run.load("vae", vae_path)
    memory = run.load("memory", memory_path)
    check_pair(memory.origin, memory.meta.get("vae"), vae, "wm train-mem")
    model = checkpoints.place(checkpoints.memory_from(memory), run.compute.device)
    space = model.codec.space
    codec = ActionCodec(space, adapters.action_map(settings.action_map, space))
    controller = _first_controller(run, vae, model, codec)
    meta: dict[str, Any] = {"vae": vae.identity, "memory": memory.identity, "inputs": []}
    meta |= {
        "round": run.round,
        "seed": run.seed,
        "temperature": run.config.rnn_training.temperature,
    }
    dreamers = None
    features = np.empty(0)
    recorded: dict[str, Any] = {}
    transitions = 0
    if settings.world == "dream" or settings.components:
        latents = latents or [require(run.path / p, "convert") for p in memory.meta["latents"]]
        for path in latents:
            settle(path)
        with open_all(latents, latent=True) as files:
            starts, surprises = draw_starts(run, files, vae, model)
            recorded = files[0].header.env
            meta["inputs"] = [file.identity for file in files]
            transitions = sum(file.transitions for file in files)
        dreamers = Dreamers(run.compute, memory, controller, codec, starts, surprises)
        features = features_of(model, *starts).detach().cpu().numpy()
    task = _task(run, vae, model, recorded)
    real = run.config.general.fingerprint_values() if settings.world == "real" else None
    job = seeding.fingerprint(meta, settings.fingerprint_values(), real)
    meta |= {"task": task.model_dump(mode="json"), "action_map": settings.action_map}
    meta |= {"config": settings.model_dump(mode="json"), "model": settings.sizes()}

    def stored() -> Weights:
        return Weights("controller", checkpoints.arrays_of(controller), meta, str(run.controller))

    seed = seeding.derive(run.seed, "search", run.round)
    trial = trial_of(run)
    if settings.world == "real" or dreamers is None:
        request = Play(run.env, checkpoints.bundle(vae, memory, stored()), (), fast=run.env.fast)
        fitness: Fitness = RealFitness(run.compute.workers, request, seed, settings.n_episodes)
    elif settings.plans:
        if len(codec.choices) != 1:
            raise WorldModelsError(
                f"es_training.plans needs one discrete action, not {space}. Set it to 0."
            )
        fitness = PlanFitness(dreamers, trial, settings, seed, controller, codec, features)
    else:
        fitness = DreamFitness(dreamers, trial, settings, seed)
    spec = SearchSpec(
        "es_training",
        settings,
        settings.world,
        at_round(settings.epochs, run.round),
        job,
        seed,
        run.file(settings.ckpt_path),
        run.round,
        run.logs,
        settings.l2_decay,
    )
    controller.set_flat(evolve(spec, controller, lambda _: features, fitness))
    weights.save(run.controller, stored())

    score = None if dreamers is None else _expected_return(dreamers, controller, trial)
    figures = validate(run, checkpoints.bundle(vae, memory, stored()), score)
    row = {"round": run.round, "job": job, "world": settings.world, "dream_score": score}
    row["env_steps"] = transitions * task.action_repeat
    run.logs.add("rounds", [row | figures], key=["job"])
    run.evolved = True
    run.save()
    return run.controller


def trial_of(run: RunFolder) -> Trial:
    es = run.config.es_training
    rnn = run.config.rnn_training
    cap = None if es.reward_cap is None else at_round(es.reward_cap, run.round)
    objective = Objective(rnn.reward_clip, cap, es.cap_window, es.tail)
    return Trial(es.horizon, Sampling(rnn.temperature, es.sampling), objective, es.action_noise)


def _expected_return(dreamers: Dreamers, controller: Controller, trial: Trial) -> float:
    """What M expects from ordinary starts: no cap, no tail and no noise on the actions."""
    plain = replace(trial, objective=Objective(trial.objective.reward_range), action_noise=0.0)
    rows = np.arange(dreamers.count)[:SCORED_STARTS]
    return float(
        dreamers.returns(controller.flat()[None], rows, plain, seeding.generator("score")).mean()
    )


def _task(run: RunFolder, vae: Weights, memory: Memory, recorded: dict[str, Any]) -> Task:
    """From the simulator if it is to be used; else from what the recording and config say."""
    general, space = run.config.general, memory.codec.space
    checkpoints.check_configured_shape(vae, general.state_shape)
    settings = run.config.es_training
    if settings.world == "dream" and not (general.game_name and settings.validation_episodes):
        known = general.model_dump(include={"crop_range", "action_repeat", "observation_key"})
        known |= {"env_id": general.game_name} | recorded
        return Task.model_validate(
            known | {"action_space": space, "state_shape": general.state_shape}
        )
    task = task_of(run.env)
    if not task.action_space.holds(space):
        raise WorldModelsError(
            f"M was trained on {space}, but {task.env_id} takes {task.action_space}.\n"
            'Set general.game_name to the recording\'s environment, or to "" if there is none.'
        )
    return task


def draw_starts(
    run: RunFolder, files: Sequence[Recording], vae: Weights, model: Memory
) -> tuple[Starts, Tensor]:
    settings = run.config.es_training
    for file in files:
        check_latents(file, vae)
        file.check_finite()
        if not len(file) or not model.codec.space.holds(file.action_space()):
            raise WorldModelsError(
                f"train-es needs at least 1 episode of {model.codec.space} in {file.path}."
            )
    count = min(settings.starts, 2 * sum(file.transitions for file in files))
    rng = seeding.generator(run.seed, "starts", run.round)
    moments = random_moments(files, count, settings.skip_stalled, rng)
    ahead = settings.horizon if settings.sampling == "recorded" else 0
    return starts_and_surprises(model, moments, settings.warm_up, ahead)


def _first_controller(
    run: RunFolder, vae: Weights, memory: Memory, codec: ActionCodec
) -> Controller:
    """A new one, moved `carry_over` of the way to the last."""
    settings = run.config.es_training
    with descent.seeded(seeding.derive(run.seed, "controller")):
        new = kinds.new_controller(checkpoints.controller_sizes(memory, codec) | settings.sizes())
    last = weights.load_if_present(run.controller, "controller")
    # Under another V the same weights would mean something else.
    if last is not None and last.meta.get("vae") == vae.identity:
        shapes = [
            {k: x.shape for k, x in arrays.items()} for arrays in (last.arrays, new.state_dict())
        ]
        if shapes[0] == shapes[1]:
            found = checkpoints.controller_from(last, memory, codec).flat()
            new.set_flat(new.flat() + settings.carry_over * (found - new.flat()))
    return new.eval()
