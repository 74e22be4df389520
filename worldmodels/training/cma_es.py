"""CMA-ES by ask and tell. It maximises, and knows no task."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from worldmodels.errors import WorldModelsError

# A full covariance takes memory by the square of the size and time by the cube.
DIAGONAL_ABOVE = 1500


class CmaEs:
    """Starts at zero. pycma's state can only be pickled, so a search is saved as its `history`."""

    def __init__(self, size: int, sigma: float, popsize: int, seed: int) -> None:
        self.diagonal = size > DIAGONAL_ABOVE
        self._size = size
        self._first_sigma = sigma
        self._popsize = popsize
        self._seed = seed
        self.history: dict[str, list[np.ndarray]] = {"fitness": [], "means": [], "stds": []}
        self._begin()

    def _begin(self) -> None:
        """A new strategy, at the mean and spread that the history ends with."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Could not import matplotlib")
            import cma

        self.begun_at = self.generation
        rng = np.random.default_rng([self._seed, self.begun_at] if self.begun_at else self._seed)
        options = {
            "popsize": self._popsize,
            "CMA_diagonal": self.diagonal,
            # Any real seed would reseed numpy's global generator.
            "seed": np.nan,
            "randn": lambda *shape: rng.standard_normal(shape),
            "verbose": -10,
        }
        if self._popsize < 4:
            # The step-size rule for large searches would take up two of the candidates.
            options["AdaptSigma"] = cma.sigma_adaptation.CMAAdaptSigmaCSA
        sigma = self._first_sigma
        if self.begun_at:
            sigma = self.history["stds"][-1].mean()
            options["CMA_stds"] = self.history["stds"][-1] / sigma
        self._strategy = cma.CMAEvolutionStrategy(self.mean, sigma, options)

    def ask(self) -> np.ndarray:
        """Candidates `[P, size]`."""
        self._asked = self._strategy.ask()
        return np.array(self._asked)

    def tell(self, fitness: np.ndarray) -> None:
        if not np.isfinite(fitness).all():
            raise WorldModelsError(
                f"A fitness in generation {self.generation + 1} is inf or NaN. "
                "Check the environment's rewards, or train M again."
            )
        self._strategy.tell(self._asked, (-fitness).tolist())
        self.history["fitness"].append(fitness)
        self.history["means"].append(np.array(self._strategy.mean))
        self.history["stds"].append(np.array(self._strategy.stds))

    def arrays(self) -> dict[str, np.ndarray]:
        arrays = {name: np.array(rows) for name, rows in self.history.items()}
        return arrays | {"begun_at": np.array(self.begun_at)}

    def resume(self, saved: Mapping[str, np.ndarray], generation: int) -> bool:
        """Go to a generation of saved `arrays`. Returns whether the search goes on bit for bit.

        Telling the saved fitnesses again restores everything, but only if the same candidates are
        drawn, as they are not on another CPU or version of pycma. Then the search takes the saved
        mean and spread, and has only its correlations to learn again.
        """
        self._jump(saved, min(int(saved.get("begun_at", 0)), generation))
        for fitness in saved["fitness"][self.generation : generation]:
            self.ask()
            self.tell(fitness)
        if not generation or "means" not in saved:
            return True
        if np.allclose(self.mean, saved["means"][generation - 1], rtol=0, atol=1e-6 * self.sigma):
            return True
        self._jump(saved, generation)
        return False

    def _jump(self, saved: Mapping[str, np.ndarray], generation: int) -> None:
        if generation:
            self.history = {name: list(saved[name][:generation]) for name in self.history}
            self._begin()

    @property
    def generation(self) -> int:
        return len(self.history["fitness"])

    @property
    def mean(self) -> np.ndarray:
        return self.average(0)

    def average(self, share: float) -> np.ndarray:
        """The mean over the last share of the generations. A noisy fitness makes the search
        wander around its optimum, and the middle of that path is closer than its end."""
        count = max(round(share * self.generation), 1)
        return np.mean(self.history["means"][-count:] or [np.zeros(self._size)], 0)

    @property
    def sigma(self) -> float:
        return float(self._strategy.sigma)


@dataclass(frozen=True)
class Subspace:
    """The flat parameters `base + change` that a search can reach."""

    base: np.ndarray  # [N]
    # [N / k, n]: each of the k columns of the parameters, as a matrix, moves along these.
    # None is the whole space.
    directions: np.ndarray | None = None

    @property
    def size(self) -> int:
        if self.directions is None:
            return len(self.base)
        return len(self.base) // len(self.directions) * self.directions.shape[1]

    def expand(self, points: np.ndarray) -> np.ndarray:
        """Points `[..., size]` as parameters `[..., N]`."""
        batch = points.shape[:-1]
        if self.directions is not None:
            points = self.directions @ points.reshape(*batch, self.directions.shape[1], -1)
        return (self.base + points.reshape(*batch, -1)).astype(np.float32)
