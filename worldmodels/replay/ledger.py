"""Counts of every game that a buffer has been given, held or not."""

from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from worldmodels.errors import WorldModelsError

RECENT_GAMES = 1000


class Ledger:
    def __init__(self) -> None:
        self.games = self.evicted_steps = self.evicted_draws = 0
        self._agents: dict[int, tuple[int, deque[float]]] = {}  # games, and the latest returns
        self._versions: dict[int, tuple[int, float]] = {}  # games, and their summed returns

    def count(self, agent: int, version: int, score: float) -> None:
        self.games += 1
        games, recent = self._agents.get(agent, (0, deque(maxlen=RECENT_GAMES)))
        recent.append(score)
        self._agents[agent] = games + 1, recent
        games, total = self._versions.get(version, (0, 0.0))
        self._versions[version] = games + 1, total + score

    def statistics(self, lengths: list[int], scores: list[float]) -> dict[str, Any]:
        """With the lengths and returns of the games that are held."""
        evicted = self.evicted_steps
        return {
            "games_ever": self.games,
            "games_held": len(lengths),
            "positions": sum(lengths),
            "mean_length": float(np.mean(lengths)) if lengths else None,
            "mean_return": float(np.mean(scores)) if scores else None,
            "sampled_before_eviction": self.evicted_draws / evicted if evicted else None,
            "agents": {
                agent: {"games": games, "mean_return": float(np.mean(recent))}
                for agent, (games, recent) in sorted(self._agents.items())
            },
            "versions": {
                version: {"games": games, "mean_return": total / games}
                for version, (games, total) in sorted(self._versions.items())
            },
        }

    def as_json(self) -> dict[str, Any]:
        return {
            "totals": [self.games, self.evicted_steps, self.evicted_draws],
            "agents": [[name, games, [*recent]] for name, (games, recent) in self._agents.items()],
            "versions": [[version, *sums] for version, sums in self._versions.items()],
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any], origin: object) -> tuple["Ledger", int]:
        """A snapshot's ledger, and how many of the file's episodes it has counted."""
        ledger = cls()
        try:
            ledger.games, ledger.evicted_steps, ledger.evicted_draws = map(int, saved["totals"])
            for agent, games, recent in saved["agents"]:
                ledger._agents[int(agent)] = int(games), deque(map(float, recent), RECENT_GAMES)
            for version, games, total in saved["versions"]:
                ledger._versions[int(version)] = max(int(games), 1), float(total)
            return ledger, int(saved["episodes"])
        except (KeyError, TypeError, ValueError) as error:
            raise WorldModelsError(f"{origin} has damaged counters.") from error
