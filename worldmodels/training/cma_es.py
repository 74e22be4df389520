"""CMA-ES by ask and tell. It maximises, and knows no task."""

import warnings
from dataclasses import dataclass

import numpy as np

from worldmodels.errors import WorldModelsError

# A full covariance takes memory by the square of the size and time by the cube.
DIAGONAL_ABOVE = 1500


class CmaEs:
    """Starts at zero. Its state is its seed and `history`: `replay` rebuilds the rest, since
    pycma itself can only be pickled."""

    def __init__(self, size: int, sigma: float, popsize: int, seed: int) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Could not import matplotlib")
            import cma

        rng = np.random.default_rng(seed)
        self.diagonal = size > DIAGONAL_ABOVE
        options = {
            "popsize": popsize,
            "CMA_diagonal": self.diagonal,
            # Any real seed would reseed numpy's global generator.
            "seed": np.nan,
            "randn": lambda *shape: rng.standard_normal(shape),
            "verbose": -10,
        }
        self._strategy = cma.CMAEvolutionStrategy(np.zeros(size), sigma, options)
        self._asked: list[np.ndarray] = []
        self.history: list[np.ndarray] = []  # the fitnesses of each generation
        self._means: list[np.ndarray] = []

    def ask(self) -> np.ndarray:
        """Candidates `[P, size]`."""
        self._asked = self._strategy.ask()
        return np.array(self._asked)

    def tell(self, fitness: np.ndarray) -> None:
        if not np.isfinite(fitness).all():
            raise WorldModelsError(
                f"A fitness in generation {len(self.history) + 1} is inf or NaN. "
                "Check the environment's rewards, or train M again."
            )
        self._strategy.tell(self._asked, (-fitness).tolist())
        self.history.append(fitness)
        self._means.append(self.mean)

    def replay(self, history: np.ndarray) -> None:
        for fitness in history:
            self.ask()
            self.tell(fitness)

    @property
    def mean(self) -> np.ndarray:
        return np.array(self._strategy.mean)

    def average(self, share: float) -> np.ndarray:
        """The mean over the last share of the generations. A noisy fitness makes the search
        wander around its optimum, and the middle of that path is closer than its end."""
        count = max(round(share * len(self._means)), 1)
        return np.mean(self._means[-count:], 0) if self._means else self.mean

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
