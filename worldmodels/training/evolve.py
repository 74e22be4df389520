"""A search for a controller: its generations, their log, and resuming."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from worldmodels.config.schema import EsTraining, Finish
from worldmodels.errors import WorldModelsError
from worldmodels.models.controller import Controller
from worldmodels.progress import bar, log
from worldmodels.runs.logs import Logs
from worldmodels.store import weights
from worldmodels.training.cma_es import CmaEs, Subspace
from worldmodels.training.fitness import Fitness
from worldmodels.weights import Weights

SAVE_EVERY_SECONDS = 2


@dataclass(frozen=True)
class SearchSpec:
    section: str  # of the config, for messages
    settings: EsTraining | Finish
    world: str
    generations: int
    job: str  # a saved search is carried on if it has the same
    seed: int
    state_file: Path
    round: int
    logs: Logs
    l2_decay: float = 0.0


def evolve(
    spec: SearchSpec,
    start: Controller,
    features: Callable[[np.ndarray], np.ndarray],
    fitness: Fitness,
) -> np.ndarray:
    """The flat parameters that a search around `start` finds. `features` gives a sample of what
    given parameters lead C to see, for the directions to search along."""
    settings = spec.settings
    state = weights.load_if_present(spec.state_file, "search")
    if state is None or state.meta.get("job") != spec.job:
        arrays = {"base": start.flat(), "fitness": np.zeros((0, settings.popsize))}
        state = Weights("search", arrays, {"job": spec.job})
    space = Subspace(state.arrays["base"].ravel())
    if settings.components:
        directions = start.directions(space.base, features(space.base), settings.components)
        space = Subspace(space.base, directions)
    done = len(state.arrays["fitness"])
    if done > spec.generations:
        raise WorldModelsError(
            f"The search has had {done} generations, so {spec.section}.epochs cannot be "
            f"{spec.generations}. Raise it, or remove {state.origin} to start again."
        )
    if done < spec.generations:
        done -= done % fitness.review_every
    search = CmaEs(space.size, settings.sigma, settings.popsize, spec.seed)
    if search.diagonal:
        log.info(f"controller: {space.size:,} parameters, so the search is diagonal")
    search.replay(state.arrays["fitness"][:done])
    rows: list[dict[str, object]] = []

    def save() -> None:
        spec.logs.add("controller", rows, key=("job", "generation"))
        rows.clear()
        history = np.array(search.history).reshape(-1, settings.popsize)
        weights.save(spec.state_file, replace(state, arrays=state.arrays | {"fitness": history}))

    saved_at = time.monotonic()
    with bar(f"evolve in {spec.world}", spec.generations, "generations", done) as progress:
        for generation in range(done, spec.generations):
            population = space.expand(search.ask())
            returns = fitness(population, generation).astype(np.float64)
            search.tell(returns - spec.l2_decay * np.square(population).sum(1))
            figures = {"mean": returns.mean(), "max": returns.max(), "sigma": search.sigma}
            rows.append(
                {"round": spec.round, "job": spec.job, "generation": generation + 1} | figures
            )
            progress.set_postfix(mean=figures["mean"], refresh=False)
            progress.update()
            if time.monotonic() - saved_at > SAVE_EVERY_SECONDS:
                save()
                saved_at = time.monotonic()
    save()
    return space.expand(search.average(settings.average))
