"""Kills `wm run` with SIGKILL, SIGINT and SIGTERM, and checks that nothing is lost or changed.

Each run is killed at several random moments and then left to finish. After each kill every episode
seen so far must still be there, once; at the end the recording and the weights must equal an
unbroken run's.
"""

import argparse
import collections
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

from measuring import WM, report

from worldmodels.store import parts, weights
from worldmodels.store.metrics import read_rows
from worldmodels.store.recording import Recording

KINDS = ("vae", "memory", "controller", "agent")
EXIT_CODES = {signal.SIGKILL: -signal.SIGKILL, signal.SIGINT: 130, signal.SIGTERM: 143}
# Small enough for many runs, with real work in every stage of every round.
METHODS = {
    "classic": [
        "--config=tiny",
        "--set=general.max_episode_steps=60",
        "--set=recording.episodes=24",
        "--set=vae_training.epochs=2",
        "--set=vae_training.steps_per_epoch=12",
        "--set=rnn_training.steps_per_epoch=30",
    ],
    "general": [
        "CartPole-v1",
        "--steps=2000",
        "--set=rnn_training.epochs=1",
        "--set=rnn_training.steps_per_epoch=8",
        "--set=ac_training.updates=4",
        "--set=run.report=false",
    ],
}


def start(method: str, folder: Path, workers: int) -> subprocess.Popen:
    command = [*WM, "run", *METHODS[method], "-d", folder, "--workers", str(workers)]
    command.append("--set=run.eval_episodes=1")
    return subprocess.Popen(
        command,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        # A shell's background jobs inherit an ignored SIGINT, which a terminal's commands do not.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def episodes(folder: Path) -> list[int]:
    """The content hash of every saved episode, joined or not."""
    path, found = folder / "rollouts.h5", []
    for piece in [path] * path.exists() + parts.pending(path):
        with Recording(piece) as file:
            found += [file.compute_digest(index) for index in range(len(file))]
    return found


def outcome(folder: Path) -> list[object]:
    models = [weights.load(folder / f"{kind}.safetensors", kind).identity for kind in KINDS]
    return [episodes(folder), models, (folder / "evaluation.json").read_text()]


def finish(process: subprocess.Popen) -> None:
    _, errors = process.communicate()
    assert process.returncode == 0, errors


def timings(folder: Path) -> list[dict[str, str]]:
    return read_rows(folder / "logs" / "timing.csv")


def kill_at(
    method: str,
    folder: Path,
    workers: int,
    plan: list[dict[str, str]],
    step: int,
    share: float,
    stop: signal.Signals,
) -> str | None:
    """Kill the run a share of the way into a step of the plan. Returns the stage that it was in,
    or None if the run ended first."""
    order = [(row["round"], row["stage"]) for row in plan]
    earlier = len(timings(folder))
    process = start(method, folder, workers)

    def done() -> int:
        rows = [(row["round"], row["stage"]) for row in timings(folder)[earlier:]]
        return max((order.index(row) + 1 for row in rows if row in order), default=0)

    # Until start-up is over.
    while process.poll() is None and not (
        timings(folder)[earlier:] if earlier else (folder / "run.json").exists()
    ):
        time.sleep(0.005)
    while done() < step and process.poll() is None:
        time.sleep(0.005)
    time.sleep(share * float(plan[step]["seconds"]))
    if process.poll() is not None:
        finish(process)
        return None
    if stop == signal.SIGINT:
        os.killpg(process.pid, stop)  # Ctrl-C goes to the whole group
    else:
        process.send_signal(stop)
    _, errors = process.communicate()
    if done() == len(plan):
        return None
    assert process.returncode == EXIT_CODES[stop], f"{stop.name}: {process.returncode}\n{errors}"
    return plan[min(max(done(), step), len(plan) - 1)]["stage"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--method", choices=list(METHODS), default="classic")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--per-run", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rng, hits, runs = random.Random(options.seed), collections.Counter[str](), 0
    sent = dict.fromkeys(EXIT_CODES, 0)
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, folder = Path(scratch, "unbroken"), Path(scratch, "killed")
        finish(start(options.method, unbroken, 1))
        expected, plan = outcome(unbroken), timings(unbroken)
        while (left := options.kills - hits.total()) > 0:
            workers, saved = 1 + runs % 2, []
            moments = [
                (rng.randrange(len(plan)), rng.random()) for _ in range(min(options.per_run, left))
            ]
            for step, share in sorted(moments):
                stop = min(sent, key=sent.__getitem__)
                if (
                    stage := kill_at(options.method, folder, workers, plan, step, share, stop)
                ) is not None:
                    hits[stage] += 1
                    sent[stop] += 1
                now = episodes(folder)
                assert len(now) >= len(saved), "an episode was lost"
                assert (saved := now) == expected[0][: len(now)], (
                    "an episode was changed or doubled"
                )
            finish(start(options.method, folder, workers))
            assert outcome(folder) == expected, "the result differs from the unbroken run's"
            shutil.rmtree(folder)
            runs += 1
            row: dict[str, object] = {"kills": hits.total(), "runs": runs}
            row |= {stop.name: count for stop, count in sent.items()}
            report(f"kills_{options.method}", [row | dict(sorted(hits.items()))])


if __name__ == "__main__":
    main()
