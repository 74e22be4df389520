"""Batches of 256 a second from a full buffer, beside Stable-Baselines3's and cpprb's, and the
memory that ours takes. A prioritised batch includes the update of its priorities.

It needs `pip install cpprb`.
"""

import time
import tracemalloc
from collections.abc import Callable

import cpprb
import gymnasium as gym
import numpy as np
from measuring import report
from stable_baselines3.common.buffers import ReplayBuffer as BaselinesBuffer

from worldmodels.replay import Ending, Episode, ReplayBuffer

BATCH, LENGTH = 256, 500
CASES = {"vectors": ((8,), np.float32, 200_000), "frames": ((64, 64, 3), np.uint8, 20_000)}
rng = np.random.default_rng(0)


def rate(work: Callable[[], object]) -> int:
    work()
    began, calls = time.perf_counter(), 0
    while time.perf_counter() - began < 1.5:
        work()
        calls += 1
    return round(calls / (time.perf_counter() - began))


def compare(shape: tuple[int, ...], dtype: type, size: int) -> dict[str, object]:
    states, actions = (
        rng.integers(255, size=(LENGTH + 1, *shape)).astype(dtype),
        np.zeros(LENGTH, int),
    )
    episode, errors = (
        Episode(states[:-1], actions, actions + 1.0, Ending.TRUNCATED, states[-1]),
        rng.random(BATCH),
    )
    tracemalloc.start()
    ours = ReplayBuffer(size, alpha=0.6)
    for _ in range(size // LENGTH):
        ours.add(episode)
    memory = tracemalloc.get_traced_memory()[0] / (size * states[0].nbytes)
    tracemalloc.stop()

    space = gym.spaces.Box(0, 255, shape, dtype)
    baselines = BaselinesBuffer(size, space, gym.spaces.Discrete(2), "cpu")
    for step in range(size):
        t = slice(step % LENGTH, step % LENGTH + 1)
        baselines.add(states[t], states[1:][t], actions[t], np.ones(1), np.zeros(1), [{}])
    seen = {"shape": shape, "dtype": dtype}
    other = cpprb.PrioritizedReplayBuffer(
        size, {"obs": seen, "next_obs": seen, "act": {}, "rew": {}, "done": {}}
    )
    for _ in range(size // LENGTH):
        other.add(obs=states[:-1], next_obs=states[1:], act=actions, rew=actions, done=actions)
    return {
        "uniform": rate(lambda: ours.sample(BATCH)),
        "stable_baselines3": rate(lambda: baselines.sample(BATCH)),
        "prioritised": rate(
            lambda: ours.update_priorities(ours.sample(BATCH, by="priority").ids, errors)
        ),
        "cpprb": rate(lambda: other.update_priorities(other.sample(BATCH)["indexes"], errors)),
        "memory_over_states": round(memory, 3),
    }


if __name__ == "__main__":
    report("replay", [{"states": name} | compare(*case) for name, case in CASES.items()])
