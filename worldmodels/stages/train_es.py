"""Evolves C with CMA-ES, in the dream or in the real environment."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from worldmodels import seeding
from worldmodels.agents.jobs import Play, task_of
from worldmodels.config.schema import at_round
from worldmodels.dreams.dream import Starts
from worldmodels.dreams.jobs import Dreamers, Trial, trial_of
from worldmodels.dreams.returns import Objective
from worldmodels.dreams.starts import random_moments, starts_and_surprises
from worldmodels.envs import adapters
from worldmodels.errors import WorldModelsError
from worldmodels.models import checkpoints, descent, kinds
from worldmodels.models.actions import ActionCodec
from worldmodels.models.controller import Controller
from worldmodels.models.memory import Memory, features_of
from worldmodels.runs.folder import RunFolder, require
from worldmodels.runs.trained import recorded_task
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
    latents = latents or [run.path / name for name in memory.meta["latents"]]
    starts = None
    inputs: list[str] = []
    recorded: dict[str, Any] = {}
    if settings.world == "dream" or settings.components:
        for path in latents:
            settle(require(path, "convert"))
        with open_all(latents, latent=True) as files:
            starts, surprises = draw_starts(run, files, vae, model)
            inputs = [file.identity for file in files]
            recorded = files[0].header.env
    task = _task(run, vae, model, recorded)
    meta = {"vae": vae.identity, "memory": memory.identity, "inputs": inputs, "round": run.round}
    meta |= {"seed": run.seed, "temperature": run.config.rnn_training.temperature}
    job = _job(run, meta, memory)
    meta |= {"task": task.model_dump(mode="json"), "action_map": settings.action_map}
    meta |= {"config": settings.model_dump(mode="json"), "model": settings.sizes()}

    def stored() -> Weights:
        return Weights("controller", checkpoints.arrays_of(controller), meta, str(run.controller))

    dreamers = None
    if starts is not None:
        dreamers = Dreamers(run.compute, memory, stored(), codec, starts, surprises)
        features = features_of(model, *starts).detach().cpu().numpy()
    seed = seeding.derive(run.seed, "search", run.round)
    trial = trial_of(run.config, run.round)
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

    score = (
        None
        if dreamers is None
        else _expected_return(dreamers, controller, codec, trial, settings.validation_noise)
    )
    figures = validate(run, checkpoints.bundle(vae, memory, stored()), score)
    row = {"round": run.round, "job": job, "world": settings.world, "dream_score": score}
    steps = _recorded_steps(latents)
    row["env_steps"] = steps and steps * task.action_repeat
    run.logs.add("rounds", [row | figures], key=["job"])
    run.evolved = True
    run.save()
    return run.controller


def _job(run: RunFolder, meta: dict[str, Any], memory: Weights) -> str:
    """A name for all that decides what a generation computes."""
    settings = run.config.es_training
    if settings.world == "real":
        elsewhere: object = run.config.general.fingerprint_values()
    else:
        # The clip that M was trained with is covered by M's identity.
        clip = run.config.rnn_training.model_dump(mode="json")["reward_clip"]
        same = clip == memory.meta.get("config", {}).get("reward_clip")
        elsewhere = None if same else {"reward_clip": clip}
    return seeding.fingerprint(meta, settings.fingerprint_values(), elsewhere)


def _expected_return(
    dreamers: Dreamers, controller: Controller, codec: ActionCodec, trial: Trial, noise: float
) -> float:
    """What M expects of a validation: ordinary starts, its noise, no cap and no tail."""
    plain = Trial(trial.horizon, trial.sampling, Objective(trial.objective.reward_range))
    if codec.space.continuous:
        plain = replace(plain, action_noise=noise)
    else:
        plain = replace(plain, random_actions=noise)
    rows = np.arange(dreamers.count)[:SCORED_STARTS]
    rng = seeding.generator("score")
    return float(dreamers.returns(controller.flat()[None], rows, plain, rng).mean())


def _recorded_steps(paths: Sequence[Path]) -> int | None:
    """None if the files are gone."""
    with suppress(WorldModelsError), open_all(paths, latent=True) as files:
        return sum(file.transitions for file in files)
    return None


def _task(run: RunFolder, vae: Weights, memory: Memory, recorded: dict[str, Any]) -> Task:
    """From the simulator if it is to be used; else from what the recording and config say."""
    general, space = run.config.general, memory.codec.space
    checkpoints.check_configured_shape(vae, general)
    settings = run.config.es_training
    if settings.world == "dream" and not (general.game_name and settings.validation_episodes):
        return recorded_task(general, space, recorded)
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
        if shapes[0] == shapes[1] and last.meta.get("model", {}) == settings.sizes():
            found = checkpoints.controller_from(last, memory, codec).flat()
            new.set_flat(new.flat() + settings.carry_over * (found - new.flat()))
    return new.eval()
