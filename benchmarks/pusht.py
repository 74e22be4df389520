"""PushT from camera logs: reach a goal picture that a clumsy pusher reached in 25 steps.

Training sees only the logs' frames and actions. The agent gets only frames, and the goal's.
Success is DINO-WM's: the hand's and the block's positions are within 20 units of the goal's, as
one vector, and the block's angle within 20 degrees. It counts at any of 50 steps. A goal is used
only if its block alone is twice that far from the start. Some still need only one straight push,
so each row also counts the others: those that `straight`, which is told the goal, does not reach.

gym-pusht asks for pygame and OpenCV builds that would replace ours, so install it with
    pip install --no-deps gym-pusht "pymunk<7" shapely
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
from measuring import RESULTS, report
from scipy.stats import binomtest

import worldmodels
from worldmodels.store.metrics import read_rows

# As in DINO-WM, a decision lasts 5 steps, and an action is a move from where the hand is.
HOLD = 5
REACH = 80  # the largest move along each axis, on a table of 512
NEAR = 20
NEAR_ANGLE = np.pi / 9
APPROACH = 4  # decisions of the pusher before an episode starts
GOAL_STEPS = 25
ALLOWED_STEPS = 50
EPISODES = 50
LOG_SEEDS = range(10_000, 11_500)
LOG_DECISIONS = 16
FOLDER = Path("data/runs/pusht")
TRAINING = {"rnn_training.kind": "motion_lstm", "run.report": False}


class Table:
    """The stock environment. Only the frames at which something is decided are drawn."""

    def __init__(self) -> None:
        self.env = gym.make("gym_pusht:gym_pusht/PushT-v0", obs_type="state").unwrapped

    def reset(self, seed: int) -> None:
        self.state, _ = self.env.reset(seed=seed)  # the hand's x and y, the block's, and its angle

    def camera(self) -> np.ndarray:
        self.env.obs_type = "pixels"
        frame = self.env.get_obs()
        self.env.obs_type = "state"
        return frame

    def move(self, action: np.ndarray) -> list[np.ndarray]:
        """Gives the state after each step."""
        target = np.clip(self.state[:2] + REACH * np.clip(action, -1, 1), 0, 512)
        states = [self.env.step(target)[0] for _ in range(HOLD)]
        self.state = states[-1]
        return states

    def push(self, rng: np.random.Generator) -> np.ndarray:
        """One clumsy move: mostly at some point around the block. Gives its action."""
        hand, block, angle = self.state[:2], self.state[2:4], self.state[4]
        middle = block + 45 * np.array([-np.sin(angle), np.cos(angle)])
        aim = (middle if rng.random() < 0.7 else hand) + rng.normal(0, 50, 2)
        action = (aim.clip(40, 472) - hand) / REACH
        action *= rng.uniform(0.5, 1) / max(np.abs(action).max(), 1)
        self.move(action)
        return action.astype(np.float32)

    def start(self, seed: int) -> np.random.Generator:
        self.reset(seed)
        rng = np.random.default_rng([seed, 1])
        for _ in range(APPROACH):
            self.push(rng)
        return rng


class Goal(NamedTuple):
    seed: int
    state: np.ndarray
    picture: np.ndarray


Policy = Callable[[Table], np.ndarray]


def write_logs(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    table = Table()
    table.env._get_coverage = lambda: 0.0  # for the reward, which is slow and is not logged
    for seed in LOG_SEEDS:
        table.reset(seed)
        rng = np.random.default_rng([seed, 1])
        frames, actions = [table.camera()], []
        for _ in range(LOG_DECISIONS):
            actions.append(table.push(rng))
            frames.append(table.camera())
        np.savez(folder / f"{seed}.npz", obs=frames, action=actions)


def turn(state: np.ndarray, goal: np.ndarray) -> float:
    return abs((state[4] - goal[4] + np.pi) % (2 * np.pi) - np.pi)


def is_reached(state: np.ndarray, goal: np.ndarray) -> bool:
    return np.linalg.norm(state[:4] - goal[:4]) < NEAR and turn(state, goal) < NEAR_ANGLE


def goals(first_seed: int) -> Iterator[Goal]:
    table = Table()
    for seed in itertools.count(first_seed):
        rng = table.start(seed)
        start = table.state
        for _ in range(GOAL_STEPS // HOLD):
            table.push(rng)
        shift = np.linalg.norm(start[2:4] - table.state[2:4])
        if shift > 2 * NEAR or turn(start, table.state) > 2 * NEAR_ANGLE:
            yield Goal(seed, table.state, table.camera())


def random_play(goal: Goal) -> Policy:
    rng = np.random.default_rng([goal.seed, 2])
    return lambda table: rng.uniform(-1, 1, 2)


def straight(goal: Goal) -> Policy:
    """It is told where the hand should be, and goes straight there, through whatever is between."""

    def policy(table: Table) -> np.ndarray:
        move = (goal.state[:2] - table.state[:2]) / REACH
        return move / max(np.abs(move).max(), 1)

    return policy


def planner(kind: str) -> Callable[[Goal], Policy]:
    """It trains a model with this kind of V, or carries one on."""
    if not (recording := FOLDER / "logs.h5").exists():
        write_logs(FOLDER / "logs")
        worldmodels.import_data(source=FOLDER / "logs", output=recording)
    settings = TRAINING | {"vae_training.kind": kind}
    worldmodels.run(recording, FOLDER / kind, overrides=settings, workers=1, quiet=True)
    blank = np.zeros((96, 96, 3), np.uint8)
    agent = worldmodels.load_agent(FOLDER / kind, plan=True, goal=blank, horizon=GOAL_STEPS // HOLD)

    def policy_for(goal: Goal) -> Policy:
        agent.reset(goal=goal.picture)
        return lambda table: agent.act(table.camera())

    return policy_for


def successes(policy_for: Callable[[Goal], Policy], chosen: list[Goal]) -> np.ndarray:
    table = Table()
    reached = []
    for goal in chosen:
        table.start(goal.seed)
        policy = policy_for(goal)
        states = (x for _ in range(ALLOWED_STEPS // HOLD) for x in table.move(policy(table)))
        reached.append(any(is_reached(state, goal.state) for state in states))
    return np.array(reached)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=["pretrained", "colours"], help="of V")
    kinds = parser.parse_args().kinds
    rows = {row["by"]: row for row in read_rows(RESULTS / "pusht.csv")}
    chosen = list(itertools.islice(goals(0), EPISODES))
    is_hard = ~successes(straight, chosen)

    def add(name: str, reached: np.ndarray) -> None:
        low, high = binomtest(int(reached.sum()), EPISODES).proportion_ci(method="wilson")
        row = {"by": name, "goals": EPISODES, "reached": reached.sum()}
        row |= {"low": round(low, 2), "high": round(high, 2), "hard_goals": is_hard.sum()}
        rows[name] = row | {"hard_reached": reached[is_hard].sum()}
        report("pusht", list(rows.values()))

    add("random", successes(random_play, chosen))
    add("straight", ~is_hard)
    for kind in kinds:
        add(kind, successes(planner(kind), chosen))


if __name__ == "__main__":
    main()
