"""Times `wm run` for a preset, then scores each agent and random play on unseen stock episodes.

A run folder that exists already is scored but not timed. Other seeds keep their rows.
"""

import argparse
import json
import sys
from pathlib import Path

from measuring import RESULTS, measure, report

from worldmodels.store.metrics import read_rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--no-random", action="store_true", help="skip the random baseline")
    options = parser.parse_args()
    folders = {seed: Path(f"data/runs/{options.preset}-seed{seed}") for seed in options.seeds}

    def score(*arguments: object) -> dict[str, object]:
        result = json.loads(measure("eval", "-n", options.episodes, "--json", *arguments).stdout)
        figures = {"mean": result["mean"], "std": result["std"], "min": min(result["returns"])}
        return {"episodes": options.episodes} | {k: round(v, 1) for k, v in figures.items()}

    rows: list[dict[str, object]] = []
    for seed, folder in folders.items():
        rows.append({"agent": f"seed {seed}", "minutes": "", "peak_mb": ""})
        if not folder.exists():
            run = measure("run", "-c", options.preset, "-d", folder, "--seed", seed)
            rows[-1] |= {"minutes": round(run.seconds / 60, 1), "peak_mb": round(run.peak_mb)}
        print(rows[-1], file=sys.stderr)
    for row, folder in zip(rows, folders.values(), strict=True):
        row |= score("-d", folder)
        print(row, file=sys.stderr)
    if not options.no_random:
        rows.append({"agent": "random"} | score("-c", options.preset, "--agent", "random"))
    earlier = read_rows(RESULTS / f"{options.preset}.csv")
    report(options.preset, list({row["agent"]: row for row in [*earlier, *rows]}.values()))


if __name__ == "__main__":
    main()
