"""Evolves C with CMA-ES, in the dream or in the real environment."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from worldmodels import seeding
from worldmodels.agents.jobs import task_of
from worldmodels.config.schema import at_round
from worldmodels.dreams.dream import Starts, random_moments, starts_at
from worldmodels.envs import adapters
from worldmodels.errors import WorldModelsError
from worldmodels.models import checkpoints
from worldmodels.models.actions import ActionCodec
from worldmodels.models.mdn_rnn import Memory
from worldmodels.runs.folder import RunFolder, require
from worldmodels.runs.validation import validate
from worldmodels.store import weights
from worldmodels.store.pairing import check_latents
from worldmodels.store.recording import Recording, open_all
from worldmodels.store.writer import settle
from worldmodels.task import Task
from worldmodels.training.cma_es import Subspace
from worldmodels.training.evolve import SearchSpec, evolve
from worldmodels.training.fitness import DreamFitness, Fitness, PlanFitness, RealFitness
from worldmodels.weights import Weights, check_pair


def train_es(
    run: RunFolder,
    latents: Sequence[Path] = (),
    vae_path: Path | None = None,
    memory_path: Path | None = None,
) -> Path:
    settings = run.config.es_training
    vae, memory = run.load("vae", vae_path), run.load("memory", memory_path)
    check_pair(memory.origin, memory.meta.get("vae"), vae, "wm train-mem")
    model = checkpoints.place(checkpoints.memory_from(memory), run.compute.device)
    codec = ActionCodec(
        model.codec.space, adapters.action_map(settings.action_map, model.codec.space)
    )
    inputs: list[str] = []
    starts, transitions, recorded = None, 0, dict[str, Any]()
    if settings.world == "dream" or settings.components:
        latents = latents or [require(run.path / p, "convert") for p in memory.meta["latents"]]
        for path in latents:
            settle(path)
        with open_all(latents, latent=True) as files:
            starts, recorded = _starts(run, files, vae, model), files[0].header.env
            inputs = [file.identity for file in files]
            transitions = sum(file.transitions for file in files)
    task = _task(run, vae, model, recorded)

    meta = {"vae": vae.identity, "memory": memory.identity, "inputs": inputs, "round": run.round}
    meta |= {"seed": run.seed, "temperature": run.config.rnn_training.temperature}
    real = run.config.general.fingerprint_values() if settings.world == "real" else None
    job = seeding.fingerprint(meta, settings.fingerprint_values(), real)
    meta |= {"task": task.model_dump(mode="json"), "action_map": settings.action_map}
    shape = (model.latent_dim + model.hidden_units + 1, codec.n_outputs)
    state = _initial_state(run, job, vae, shape)
    space = Subspace(state.arrays["base"])
    if starts is not None and settings.components:
        features = torch.cat([starts.z, starts.h], 1).cpu().numpy()
        space = Subspace.principal(space.base, features, settings.components)

    def controller(matrix: np.ndarray) -> Weights:
        described = meta | {"config": settings.model_dump(mode="json")}
        return Weights("controller", {"weights": matrix}, described, str(run.controller))

    dream = None if starts is None else DreamFitness(run, memory, starts)
    if settings.world == "dream" and starts is not None and dream is not None:
        fitness: Fitness = PlanFitness(run, memory, codec, starts) if settings.plans else dream
    else:
        agent = checkpoints.bundle(vae, memory, controller(space.base))
        fitness = RealFitness(run, agent, settings.n_episodes)
    spec = SearchSpec(
        "es_training",
        settings.world,
        at_round(settings.epochs, run.round),
        run.file(settings.ckpt_path),
        settings.l2_decay,
    )
    result = controller(evolve(run, spec, state, space, fitness))
    weights.save(run.controller, result)

    score = None if dream is None else dream.expected_return(result.arrays["weights"])
    figures = validate(run, checkpoints.bundle(vae, memory, result), score)
    row = {"round": run.round, "job": job, "world": settings.world, "dream_score": score}
    row["env_steps"] = transitions * task.action_repeat
    run.logs.add("rounds", [row | figures], key=["job"])
    run.evolved = True
    run.save()
    return run.controller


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


def _starts(run: RunFolder, files: Sequence[Recording], vae: Weights, model: Memory) -> Starts:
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
    return starts_at(model, moments, settings.warm_up, ahead)


def _initial_state(run: RunFolder, job: str, vae: Weights, shape: tuple[int, int]) -> Weights:
    """The saved search if it is this one; otherwise a new one near the last controller."""
    settings = run.config.es_training
    last = weights.load_if_present(run.controller, "controller")
    state = weights.load_if_present(run.file(settings.ckpt_path), "search")
    if state is not None and state.meta.get("job") == job:
        return state
    base = np.zeros(shape, np.float32)
    # Under another V the same weights would mean something else.
    if last is not None and last.meta.get("vae") == vae.identity:
        same = last.arrays["weights"].shape == shape
        base = settings.carry_over * last.arrays["weights"] if same else base
    arrays: dict[str, np.ndarray] = {"base": base, "fitness": np.zeros((0, settings.popsize))}
    return Weights("search", arrays, {"job": job})
