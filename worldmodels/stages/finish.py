"""After the last round, a short search around the best controller, in the real environment."""

from dataclasses import replace

import numpy as np

from worldmodels import seeding
from worldmodels.agents.jobs import Play, play
from worldmodels.agents.mind import Mind, features
from worldmodels.models import checkpoints
from worldmodels.progress import log
from worldmodels.runs.folder import RunFolder
from worldmodels.runs.validation import validate
from worldmodels.training.evolve import SearchSpec, evolve
from worldmodels.training.fitness import RealFitness
from worldmodels.weights import Weights

STATE_FILE = "resume/finish.safetensors"
SAMPLE_EPISODES = 8


def finish(run: RunFolder) -> None:
    settings, rounds = run.config.finish, run.logs.rows("rounds")
    best = run.best_agent()
    vae, memory, controller = checkpoints.unbundle(best)
    dreamt = controller.meta.get("finished_from", controller.identity)
    count = settings.validation_episodes
    search = seeding.fingerprint(dreamt, run.round, settings.fingerprint_values())
    job = seeding.fingerprint(search, settings.epochs, *([count] if count else []))
    if any(row.get("job") == job for row in rounds):
        return
    log.info("--- Finish, in the real environment")
    mind = Mind(best)
    request = Play(run.env, best, (), fast=run.env.fast)
    seed = seeding.derive(run.seed, "search", run.round)
    noisy = request.with_noise(settings.action_noise)
    fitness = RealFitness(
        run.compute.workers, noisy, seed, settings.n_episodes, settings.hard_episodes
    )
    spec = SearchSpec(
        "finish",
        settings,
        "real",
        settings.epochs,
        search,
        seed,
        run.file(STATE_FILE),
        run.round,
        run.logs,
    )

    def sample_features(parameters: np.ndarray) -> np.ndarray:
        seeds = seeding.episode_seeds(
            seeding.TRAINING_SEEDS, 0, SAMPLE_EPISODES, run.seed, "finish"
        )
        controllers = parameters[None].repeat(SAMPLE_EPISODES, 0)
        kept = replace(request, seeds=seeds, controllers=controllers, keep_states=True)
        episodes = [episode for batch in play(run.compute.workers, kept) for episode in batch]
        return np.concatenate([features(mind.vae, mind.memory, episode) for episode in episodes])

    mind.controller.set_flat(evolve(spec, mind.controller, sample_features, fitness))
    meta = controller.meta | {"finish": settings.model_dump(mode="json"), "finished_from": dreamt}
    found = Weights("controller", checkpoints.arrays_of(mind.controller), meta)
    row: dict[str, object] = {"round": run.round, "job": job, "world": "real", "dream_score": None}
    row["finish"] = 1
    row["env_steps"] = rounds[-1].get("env_steps") if rounds else None
    row |= validate(run, checkpoints.bundle(vae, memory, found), None, count, "Finish")
    run.logs.add("rounds", [row], key=["job"])
