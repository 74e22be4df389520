"""A run's search for a controller: its generations, their log, and resuming."""

import time
from dataclasses import replace

import numpy as np

from worldmodels import seeding
from worldmodels.config.schema import EsTraining, at_round
from worldmodels.errors import WorldModelsError
from worldmodels.evolution import Search, Subspace
from worldmodels.fitness import REVIEW_EVERY, Fitness
from worldmodels.progress import bar, log
from worldmodels.run_folder import RunFolder
from worldmodels.store import weights
from worldmodels.store.weights import Weights

SAVE_EVERY_SECONDS = 2


def evolve(
    run: RunFolder,
    settings: EsTraining,
    state: Weights,
    space: Subspace,
    fitness: Fitness,
    section: str = "es_training",
) -> np.ndarray:
    done = len(state.arrays["fitness"])
    generations = at_round(settings.epochs, run.round)
    if done > generations:
        raise WorldModelsError(
            f"The search has had {done} generations, so {section}.epochs cannot be "
            f"{generations}. Raise it, or remove {state.origin} to start again."
        )
    seed = seeding.derive(run.seed, "search", run.round)
    search = Search(space.size, settings.sigma, settings.popsize, seed)
    if search.diagonal:
        log.info(f"controller: {space.size:,} parameters, so the search is diagonal")
    if settings.world == "dream" and done < generations:
        done -= done % REVIEW_EVERY  # so that the hard starts are found again
    search.replay(state.arrays["fitness"][:done])
    rows: list[dict[str, object]] = []

    def save() -> None:
        run.log_rows("controller", rows, key=("job", "generation"))
        rows.clear()
        history = np.array(search.history).reshape(-1, settings.popsize)
        saved = replace(state, arrays=state.arrays | {"fitness": history})
        weights.save(run.file(settings.ckpt_path), saved)

    saved_at = time.monotonic()
    with bar(f"evolve in {settings.world}", generations, "generations", done) as progress:
        for generation in range(done, generations):
            population = space.expand(search.ask())
            returns = fitness(population, generation).astype(np.float64)
            search.tell(returns - settings.l2_decay * np.square(population).sum((1, 2)))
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
