"""After the last round, a short search around the best controller, in the real environment."""

import numpy as np

from worldmodels import seeding
from worldmodels.agents.jobs import Play, play
from worldmodels.agents.mind import Mind, features
from worldmodels.models import checkpoints
from worldmodels.progress import log
from worldmodels.runs.folder import RunFolder
from worldmodels.runs.validation import validate
from worldmodels.store import weights
from worldmodels.training.cma_es import Subspace
from worldmodels.training.evolve import SearchSpec, evolve
from worldmodels.training.fitness import RealFitness
from worldmodels.weights import Weights

STATE_FILE = "resume/finish.safetensors"
SAMPLE_EPISODES = 8


def finish(run: RunFolder) -> None:
    settings, rounds = run.config.finish, run.logs.rows("rounds")
    vae, memory, controller = checkpoints.unbundle(run.best_agent())
    dreamt = controller.meta.get("finished_from", controller.identity)
    count = settings.validation_episodes
    search = seeding.fingerprint(dreamt, run.round, settings.fingerprint_values())
    job = seeding.fingerprint(search, settings.epochs, *([count] if count else []))
    if any(row.get("job") == job for row in rounds):
        return
    log.info("--- Finish, in the real environment")
    state = weights.load_if_present(run.file(STATE_FILE), "search")
    if state is None or state.meta.get("job") != search:
        arrays = {"base": controller.arrays["weights"], "fitness": np.zeros((0, settings.popsize))}
        state = Weights("search", arrays, {"job": search})

    def agent(matrix: np.ndarray) -> Weights:
        meta = controller.meta | {"finish": settings.model_dump(mode="json")}
        meta["finished_from"] = dreamt
        return checkpoints.bundle(vae, memory, Weights("controller", {"weights": matrix}, meta))

    space = Subspace(state.arrays["base"])
    if settings.components:
        space = Subspace.principal(space.base, _inputs(run, agent(space.base)), settings.components)
    fitness = RealFitness(
        run, agent(space.base), settings.n_episodes, settings.hard_episodes, settings.action_noise
    )
    spec = SearchSpec("finish", "real", settings.epochs, run.file(STATE_FILE))
    found = evolve(run, spec, state, space, fitness)
    row: dict[str, object] = {"round": run.round, "job": job, "world": "real", "dream_score": None}
    row["finish"] = 1
    row["env_steps"] = rounds[-1].get("env_steps") if rounds else None
    row |= validate(run, agent(found), None, count, "Finish")
    run.logs.add("rounds", [row], key=["job"])


def _inputs(run: RunFolder, agent: Weights) -> np.ndarray:
    """The [z, h] that the agent meets in a few episodes."""
    seeds = seeding.episode_seeds(seeding.TRAINING_SEEDS, 0, SAMPLE_EPISODES, run.seed, "finish")
    request, mind = Play(run.env, agent, seeds, fast=run.env.fast, keep_states=True), Mind(agent)
    episodes = [episode for batch in play(run.compute.workers, request) for episode in batch]
    return np.concatenate([features(mind.vae, mind.memory, episode) for episode in episodes])
