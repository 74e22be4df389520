"""A run's search for a controller: its generations, their log, and resuming."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from worldmodels import seeding
from worldmodels.config.schema import EsTraining, Finish
from worldmodels.errors import WorldModelsError
from worldmodels.progress import bar, log
from worldmodels.runs.folder import RunFolder
from worldmodels.store import weights
from worldmodels.training.cma_es import CmaEs, Subspace
from worldmodels.training.fitness import Fitness
from worldmodels.weights import Weights

SAVE_EVERY_SECONDS = 2


@dataclass(frozen=True)
class SearchSpec:
    """What a search takes from its section of the config."""

    section: str
    world: str
    generations: int
    state_file: Path
    l2_decay: float = 0.0


def evolve(
    run: RunFolder, spec: SearchSpec, state: Weights, space: Subspace, fitness: Fitness
) -> np.ndarray:
    settings: EsTraining | Finish = getattr(run.config, spec.section)
    done, generations = len(state.arrays["fitness"]), spec.generations
    if done > generations:
        raise WorldModelsError(
            f"The search has had {done} generations, so {spec.section}.epochs cannot be "
            f"{generations}. Raise it, or remove {state.origin} to start again."
        )
    seed = seeding.derive(run.seed, "search", run.round)
    search = CmaEs(space.size, settings.sigma, settings.popsize, seed)
    if search.diagonal:
        log.info(f"controller: {space.size:,} parameters, so the search is diagonal")
    if done < generations:
        done -= done % fitness.review_every
    search.replay(state.arrays["fitness"][:done])
    rows: list[dict[str, object]] = []

    def save() -> None:
        run.logs.add("controller", rows, key=("job", "generation"))
        rows.clear()
        history = np.array(search.history).reshape(-1, settings.popsize)
        saved = replace(state, arrays=state.arrays | {"fitness": history})
        weights.save(spec.state_file, saved)

    saved_at = time.monotonic()
    with bar(f"evolve in {spec.world}", generations, "generations", done) as progress:
        for generation in range(done, generations):
            population = space.expand(search.ask())
            returns = fitness(population, generation).astype(np.float64)
            search.tell(returns - spec.l2_decay * np.square(population).sum((1, 2)))
            figures = {"mean": returns.mean(), "max": returns.max(), "sigma": search.sigma}
            place = {"round": run.round, "job": state.meta["job"], "generation": generation + 1}
            rows.append(place | figures)
            progress.set_postfix(mean=figures["mean"], refresh=False)
            progress.update()
            if time.monotonic() - saved_at > SAVE_EVERY_SECONDS:
                save()
                saved_at = time.monotonic()
    save()
    return space.expand(search.average(settings.average))
