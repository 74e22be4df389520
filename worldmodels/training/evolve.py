"""A search for a controller: its generations, their log, and resuming."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from worldmodels.config.model_sections import EsTraining, Finish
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
    saved = {"base": start.flat(), "fitness": np.empty(0)}
    if state is not None and state.meta.get("job") == spec.job:
        saved = state.arrays
    # Stored, since another CPU may find the same axes with other signs.
    where = {name: saved[name] for name in ("base", "directions") if name in saved}
    where["base"] = where["base"].ravel()
    if settings.components and "directions" not in where:
        sample = features(where["base"])
        where["directions"] = start.directions(where["base"], sample, settings.components)
    space = Subspace(**where)
    done = len(saved["fitness"])
    if done > spec.generations:
        raise WorldModelsError(
            f"The search has had {done} generations, so {spec.section}.epochs cannot be "
            f"{spec.generations}. Raise it, or remove {spec.state_file} to start again."
        )
    if done < spec.generations:
        done -= done % fitness.review_every
    search = CmaEs(space.size, settings.sigma, settings.popsize, spec.seed)
    if search.diagonal:
        log.info(f"controller: {space.size:,} parameters, so the search is diagonal")
    if not search.resume(saved, done):
        log.info(
            "controller: another CPU or cma began this search. It goes on from its saved mean."
        )
    if done and "means" not in saved:
        log.warning(
            f"{spec.state_file} holds only fitnesses, which rebuild its search only on the CPU and "
            "libraries that began it. If those have changed, remove it to search again."
        )
    rows: list[dict[str, object]] = []

    def save() -> None:
        spec.logs.add("controller", rows, key=("job", "generation"))
        rows.clear()
        weights.save(spec.state_file, Weights("search", where | search.arrays(), {"job": spec.job}))

    saved_at = time.monotonic()
    with bar(f"evolve in {spec.world}", spec.generations, "generations", done) as progress:
        for generation in range(done, spec.generations):
            population = space.expand(search.ask())
            returns = fitness(population, generation).astype(np.float64)
            search.tell(returns - spec.l2_decay * np.square(population).sum(1))
            figures = {"mean": returns.mean(), "max": returns.max(), "sigma": search.sigma}
            if spec.section == "finish":
                figures["finish"] = 1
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
