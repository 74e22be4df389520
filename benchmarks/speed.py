"""The fast simulator, the batched dream and `wm --help`, each beside its baseline."""

import argparse
import statistics
import subprocess
import tempfile
import time

import cv2
import numpy as np
import torch
from measuring import WM, measure, report

from worldmodels import load_config
from worldmodels.agent import Mind, MindPolicy
from worldmodels.dreaming import Dream, Starts, Trial, dream_returns
from worldmodels.envs.simulator import Simulator
from worldmodels.run_folder import find_agent
from worldmodels.workers.jobs import keep_freed_memory

CONFIG = load_config("carracing")


def simulators(mind: Mind, tracks: int) -> tuple[float, float, float]:
    """Steps a second of the fast and the stock simulator, and their mean pixel difference. Both
    replay the agent's laps; resets and preprocessing are counted."""
    fast, stock = (Simulator(CONFIG.general, fast=choice) for choice in (True, False))
    seconds, steps, errors = np.zeros(2), 0, []
    for seed in range(tracks):
        state, ending, policy, actions = fast.reset(seed), None, MindPolicy(mind, 1), []
        while ending is None:
            actions.append(policy.act(state[None], np.arange(1))[0])
            state, _, ending = fast.step(actions[-1])
        laps = []
        for index, simulator in enumerate((fast, stock)):
            began = time.perf_counter()
            laps.append([(simulator.reset(seed), 0), *(simulator.step(a)[:2] for a in actions)])
            seconds[index] += time.perf_counter() - began
        steps += round(stock.env.unwrapped.t * 50) - 1
        for ours, theirs in zip(*laps, strict=True):
            assert ours[1] == theirs[1], "the rewards differ"
            errors.append(np.abs(ours[0].astype(int) - theirs[0]).mean())
    return *(steps / seconds), float(np.mean(errors))


def dream_rate(mind: Mind, population: int, count: int) -> float:
    memory, horizon, rng = mind.memory, CONFIG.es_training.horizon, np.random.default_rng(0)
    z = torch.randn(count, memory.latent_dim)
    starts = Starts(z, *memory.initial_state(count), z[:, None, :][:, :0])
    arguments = Dream(memory, 1.0), mind.codec, mind.controller.repeat(population, 1, 1), starts
    began, steps = time.perf_counter(), 0
    while time.perf_counter() - began < 3:
        dream_returns(*arguments, Trial(horizon), rng)
        steps += population * count * horizon
    return steps / (time.perf_counter() - began)


def help_seconds() -> float:
    began = time.perf_counter()
    subprocess.run([*WM, "--help"], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run folder of the carracing preset")
    mind, es = Mind(find_agent(parser.parse_args().run)), CONFIG.es_training
    keep_freed_memory()
    batched = dream_rate(mind, es.popsize, es.n_episodes)
    single = dream_rate(mind, 1, 1)
    torch.set_num_threads(1)
    cv2.setNumThreads(1)
    single = max(single, dream_rate(mind, 1, 1))
    fast, stock, error = simulators(mind, tracks=5)
    with tempfile.TemporaryDirectory() as scratch:
        tiny = measure("run", "-c", "tiny", "-d", scratch, "--quiet").seconds
    figures = {
        "fast simulator, steps/s": fast,
        "stock simulator, steps/s": stock,
        "fast over stock": fast / stock,
        "mean pixel error, of 255": error,
        "dream in a batch, steps/s": batched,
        "dream one at a time, steps/s": single,
        "batch over one at a time": batched / single,
        "wm --help, s": statistics.median(help_seconds() for _ in range(11)),
        "wm run -c tiny, s": tiny,
    }
    report("speed", [{"figure": k, "value": float(f"{v:.3g}")} for k, v in figures.items()])


if __name__ == "__main__":
    main()
