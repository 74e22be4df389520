"""The general method's speed on one core, each figure beside its baseline.

It reads two finished runs of `wm run ENV_ID`: one from vectors, and one of Atari.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from measuring import Figures, compared, rate, report_figures
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from worldmodels.agents.jobs import RECENT_EPISODES
from worldmodels.agents.recorder import Recorder
from worldmodels.models.precision import mixed_precision
from worldmodels.runs.folder import RunFolder
from worldmodels.runs.history import load_frames, load_history
from worldmodels.stages.record import player_of
from worldmodels.stages.train_ac import plan_control
from worldmodels.store.recording import Recording
from worldmodels.training.actor_critic import update_alone, update_together
from worldmodels.workers import Workers
from worldmodels.workers.threads import torch_threads

TURNS = 3  # the ways take turns, since the machine's speed drifts
CYCLE = 8  # updates, which hold every length of window
BATCH = 8  # seeds


class FlopCounter(TorchDispatchMode):
    """torch's own also tracks modules, which fails on a view that was made under `no_grad`."""

    flops = 0

    def __torch_dispatch__(self, op: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if count := flop_registry.get(op.overloadpacket):
            self.flops += count(*args, **kwargs, out_val=result)
        return result


def best_square_rate() -> float:
    """FLOP/s, at the precision in which the networks train."""
    with mixed_precision(torch.device("cpu")):
        squares = [torch.eye(side) @ torch.randn(side, side) for side in (256, 512, 1024)]
    return max(2 * len(a) ** 3 * rate(lambda a=a: a @ a, 0.2) for a in squares)


def products(what: str, cycle: Callable[[int], None], seeds: int = 1) -> Figures:
    """Whole updates, so drawing the batch and the optimisers' steps count too."""
    with FlopCounter() as counter:
        cycle(CYCLE)
    flops = counter.flops / CYCLE
    count = 8 * CYCLE // min(seeds, 4)
    turns = [(count * rate(partial(cycle, count), 0.1), best_square_rate()) for _ in range(TURNS)]
    updates, square = np.median(turns, 0)
    yield f"{what}: ms for an update of one seed", 1000 / (updates * seeds)
    yield from compared(f"{what}, GFLOP/s", flops * updates / 1e9, "best square", square / 1e9)


def updates(what: str, run: RunFolder) -> Figures:
    """Of C and the critic, and from pixels of V and M too."""
    from_pixels = run.config.learns_features
    history = load_frames(run) if from_pixels else load_history(run)
    control = plan_control(run)
    with torch_threads(1), control.computing():
        alone, _ = control.learner(history)
        yield from products(what, partial(update_alone, alone, graphed=False))
        if not from_pixels:
            batch = [control.learner(history)[0] for _ in range(BATCH)]
            together = partial(update_together, batch, graphed=False)
            yield from products(f"{what}, {BATCH} seeds", together, BATCH)


def atari(run: RunFolder) -> Figures:
    """One round's play and its saving, on one core. The bare game then replays the same actions."""
    run.config = run.config.model_copy(
        update={"run": run.config.run.model_copy(update={"steps": 0})}
    )
    with Recording(run.rollouts) as file:
        lengths = file.lengths[-RECENT_EPISODES:].tolist()  # they decide how many play at once
    turns = []
    for _ in range(TURNS):
        with tempfile.TemporaryDirectory() as scratch, torch_threads(1):
            path = Path(scratch, "rollouts.h5")
            with Recorder(run.config, run.env, Workers(1), path) as recorder:
                player = player_of(run, run.round)
                job = recorder.steps(player, run.round, np.zeros(0, int), np.zeros(0))
                # The first round's short episodes are mostly resets, which would flatter the share.
                steps = run.config.recording.steps[-1]
                job = replace(job, wanted=steps, in_short_episodes=0, recent_lengths=lengths)
                began = time.perf_counter()
                episodes = job()
                recorder.writer.add(episodes)
                ours = time.perf_counter() - began
        with gym.make(run.env.game_name) as env:
            began = time.perf_counter()
            for episode in episodes:
                env.reset(seed=episode.seed)
                for action in episode.actions.ravel().tolist():
                    env.step(int(action))
            bare = time.perf_counter() - began
        turns.append(sum(map(len, episodes)) / np.array([ours, bare]))
    ours, bare = np.median(turns, 0)
    yield from compared("Atari steps recorded a second", ours, "bare emulator", bare)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vectors", type=Path)
    parser.add_argument("atari", type=Path)
    options = parser.parse_args()
    vectors, game = (RunFolder.read(path, None) for path in (options.vectors, options.atari))
    report_figures("updates", updates("numbers", vectors), updates("pixels", game), atari(game))


if __name__ == "__main__":
    main()
