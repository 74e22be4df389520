"""Times `wm run` for a preset, then scores each agent and random play on unseen stock episodes.

A run folder that exists already is scored but not timed. Figures that are not measured again stay.
"""

import argparse
import json
import shutil
from pathlib import Path

import numpy as np
from measuring import RESULTS, hardware, measure, report, untrained

from worldmodels.store.metrics import read_rows


def trained(preset: str, seed: int, folder: Path) -> dict[str, object]:
    # Under another name until it is done, so that half a run is never scored or timed.
    finished, folder = folder, folder.with_suffix(".unfinished")
    shutil.rmtree(folder, ignore_errors=True)
    run = measure("run", "-c", preset, "-d", folder, "--seed", seed)
    folder.rename(finished)
    return {"minutes": round(run.seconds / 60, 1), "peak_mb": round(run.peak_mb)}


def scored(episodes: int, *arguments: object) -> dict[str, object]:
    result = json.loads(measure("eval", "-n", episodes, "--json", *arguments).stdout)
    returns = result["returns"]
    figures = {"mean": result["mean"], "std": result["std"], "min": min(returns)}
    figures |= {"median": float(np.median(returns))}
    figures |= {f"level {level}": mean for level, mean in result.get("levels", {}).items()}
    return {"episodes": episodes} | {name: round(x, 1) for name, x in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--episodes", type=int, default=100, help="0 only trains")
    parser.add_argument("--no-random", action="store_true", help="skip the random baseline")
    parser.add_argument("--untrained", action="store_true", help="also score a new network")
    options = parser.parse_args()
    preset, episodes = options.preset, options.episodes

    def note(agent: str, figures: dict[str, object]) -> None:
        rows = {row["agent"]: dict(row) for row in read_rows(RESULTS / f"{preset}.csv")}
        rows.setdefault(agent, {"agent": agent}).update(figures, hardware=hardware())
        report(preset, [rows[name] for name in sorted(rows)])

    for seed in options.seeds:
        if not (folder := Path(f"data/runs/{preset}-seed{seed}")).exists():
            note(f"seed {seed}", trained(preset, seed, folder))
        if episodes:
            note(f"seed {seed}", scored(episodes, "-d", folder))
    if episodes and not options.no_random:
        note("random", scored(episodes, "-c", preset, "--agent", "random"))
    if options.untrained:
        with untrained(preset) as folder:
            note("untrained", scored(episodes, "-d", folder))


if __name__ == "__main__":
    main()
