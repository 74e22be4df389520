"""Controls a two-heater plant from two hours of its logs, beside three other MPCs.

Each must track T1 through three set points, keep T2 under 60 °C and move the heaters by at most 4%
a second, and is given the ambient temperature to come. Heater 1 is too weak for the higher set
points, so heater 2 has to help, up to T2's limit. Scores are of the true temperatures.

- `planner` is `load_agent` on what `wm run` learned from the logs, with no settings.
- `true model` knows the equations, and the plant's whole state with no noise.
- `true model, filtered` knows the equations, but has only the readings.
- `linear` has a least-squares ARX model of the same logs, with the planner's offset and margin.

The last three share no code with the planner, and choose every input of their horizon freely.
"""

import argparse
import logging
import time
from pathlib import Path

import daqp
import numpy as np
from measuring import RESULTS, report
from scipy.signal import lfilter

import worldmodels
from worldmodels.store.metrics import read_rows

STEP = 5.0  # s
LOG_STEPS, RUN_STEPS, HOLD_STEPS = 1440, 240, 80
FIRST_SEED = 1000
LIMIT, RATE = 60.0, 4.0  # °C, and % a second
POWER = np.array([0.005, 0.010])  # W for each %
CAPACITY, LAG = 2.0, 20.0  # J/K of a heater, and s from it to its sensor
LOSS, COUPLING, RADIATION = 0.010, 0.012, 5.1e-11  # W/K, W/K and W/K⁴
NOISE = 0.15  # °C
DRAUGHT, DRAUGHT_MEMORY = 0.015, np.exp(-STEP / 60)  # W that nothing measures
GUST = DRAUGHT * (1 - DRAUGHT_MEMORY**2) ** 0.5
HORIZON = 32
TRUE_BACK_OFF, FILTERED_BACK_OFF = 0.2, 0.5  # °C from the limit, for what each cannot know
ORDER = 8
DEFAULTS = worldmodels.Config().control


def advance(state, heaters, ambient):
    """A state `[..., 6]` is the heaters' temperatures, the sensors', and the draughts."""
    hot, sensed, draught = state[..., :2], state[..., 2:4], state[..., 4:]
    ambient = np.asarray(ambient)[..., None]
    for _ in range(2):
        radiated = np.square(np.square(hot + 273.15)) - (ambient + 273.15) ** 4
        flow = POWER * heaters + draught + LOSS * (ambient - hot) - RADIATION * radiated
        flow = flow + COUPLING * (hot[..., ::-1] - hot)
        hot, sensed = hot + STEP / 2 * flow / CAPACITY, sensed + STEP / 2 * (hot - sensed) / LAG
    return np.concatenate([hot, sensed, DRAUGHT_MEMORY * draught], -1)


class Plant:
    """One run. It begins at rest, and its chances do not depend on who controls it."""

    def __init__(self, seed, steps):
        rng = np.random.default_rng(seed)
        times = STEP * np.arange(steps + HORIZON + 1)[:, None]
        waves = np.sin(2 * np.pi * (times / rng.uniform([700, 250], [1400, 450]) + rng.random(2)))
        self.ambient = (
            23 + waves @ [3, 1.5] + lfilter([0.05], [1, -0.95], rng.normal(size=len(times)))
        )
        self.noise = rng.normal(0, NOISE, (steps + 1, 2))
        self.gusts = rng.normal(0, GUST, (steps, 2))
        self.set_points = rng.uniform(36, 56, 3)
        self.wanted = self.set_points[np.minimum(np.arange(len(times)) // HOLD_STEPS, 2)]
        self.heaters = rng.uniform(20, 50, 2)
        self.state = np.array([40.0, 40, 40, 40, 0, 0])
        for _ in range(150):
            self.state = advance(self.state, self.heaters, self.ambient[0])
        self.t = 0

    def read(self):
        return np.append(self.state[2:4] + self.noise[self.t], self.ambient[self.t])

    def ahead(self, series):
        return series[self.t + 1 : self.t + 1 + HORIZON]

    def step(self, heaters):
        self.heaters = np.asarray(heaters, float)
        self.state = advance(self.state, self.heaters, self.ambient[self.t])
        self.state[4:] += self.gusts[self.t]
        self.t += 1


def logged(seed):
    """Rows of T1, T2, ambient, Q1 and Q2, with each heater held at random for 20 to 300 s."""
    rng = np.random.default_rng([seed, 1])
    levels = rng.uniform(-15, 115, (2, LOG_STEPS)).clip(0, 100).round(1)
    inputs = [x.repeat(rng.integers(4, 61, LOG_STEPS))[:LOG_STEPS] for x in levels]
    plant, rows = Plant(seed, LOG_STEPS), []
    for heaters in np.transpose(inputs):
        rows.append([*plant.read(), *heaters])
        plant.step(heaters)
    return np.round(rows, 2)


class Learned:
    def __init__(self, folder):
        limits = {"T2": {"max": LIMIT}, "Q1": {"rate": RATE}, "Q2": {"rate": RATE}}
        self.agent = worldmodels.load_agent(folder, limits=limits)

    def reset(self, plant):
        self.agent.reset()
        self.agent.aim(
            track={"T1": [(n * HOLD_STEPS * STEP, x) for n, x in enumerate(plant.set_points)]}
        )

    def act(self, plant):
        row = dict(zip(("T1", "T2", "ambient"), plant.read(), strict=True))
        forecast = {"ambient": plant.ahead(plant.ambient)}
        applied = None if plant.t else plant.heaters
        return self.agent.act(row, disturbances=forecast, applied=applied)


class Mpc:
    """The planner's cost, by one quadratic program a step on slopes along the last plan."""

    def __init__(self, log):
        self.spread = log[:, 0].std()
        self.moves = np.eye(2 * HORIZON) - np.eye(2 * HORIZON, k=-2)

    def reset(self, plant):
        self.plan = np.tile(plant.heaters, HORIZON)

    def act(self, plant):
        size = len(self.plan)
        tried = self.plan + np.vstack([np.zeros(size), np.eye(size)])
        predicted = self.predict(plant, tried.reshape(-1, HORIZON, 2))
        (t1, t2), (slope1, slope2) = predicted[0].T, (predicted[1:] - predicted[0]).T
        moved = self.moves @ self.plan - np.pad(plant.heaters, (0, size - 2))
        weight = DEFAULTS.smoothing**0.5 / 100
        jacobian = np.vstack([slope1 / self.spread, weight * self.moves])
        missed = np.concatenate([(t1 - plant.ahead(plant.wanted)) / self.spread, weight * moved])
        # Each step's limit has a costly slack, so that there is always a solution.
        hessian = np.eye(size + HORIZON) * 1e4
        hessian[:size, :size] = jacobian.T @ jacobian + 1e-7 * np.eye(size)
        rows = np.block([[self.moves, np.zeros((size, HORIZON))], [slope2, -np.eye(HORIZON)]])
        free, most = np.full(HORIZON, np.inf), RATE * STEP
        upper = np.concatenate([100 - self.plan, free, most - moved, LIMIT - self.back_off - t2])
        lower = np.concatenate([-self.plan, -free, -most - moved, -free])
        gradient = np.pad(jacobian.T @ missed, (0, HORIZON))
        change, _, status, _ = daqp.solve(hessian, gradient, rows, upper, lower)
        assert status == 1
        plan = (self.plan + change[:size]).clip(0, 100)
        self.plan = np.append(plan[2:], plan[-2:])
        return plan[:2]


class TrueModel(Mpc):
    back_off = TRUE_BACK_OFF

    def estimate(self, plant):
        return plant.state

    def predict(self, plant, inputs):
        states = [self.estimate(plant)]
        for t in range(HORIZON):
            state = np.broadcast_to(states[-1], (len(inputs), 6))
            states.append(advance(state, inputs[:, t], plant.ambient[plant.t + t]))
        return np.stack(states[1:], 1)[..., 2:4]


class Filtered(TrueModel):
    """An extended Kalman filter, which starts from the true state."""

    back_off = FILTERED_BACK_OFF

    def reset(self, plant):
        super().reset(plant)
        self.state, self.covariance = plant.state.copy(), np.zeros((6, 6))

    def estimate(self, plant):
        if plant.t:
            nudged = self.state + np.vstack([np.zeros(6), 1e-3 * np.eye(6)])
            state, *others = advance(nudged, plant.heaters, plant.ambient[plant.t - 1])
            slopes = (others - state).T / 1e-3
            prior = slopes @ self.covariance @ slopes.T + np.diag([0] * 4 + [GUST**2] * 2)
            gain = prior[:, 2:4] @ np.linalg.inv(prior[2:4, 2:4] + NOISE**2 * np.eye(2))
            self.state = state + gain @ (plant.read()[:2] - state[2:4])
            self.covariance = prior - gain @ prior[2:4]
        return self.state


class Linear(Mpc):
    def __init__(self, log):
        super().__init__(log)
        windows = np.lib.stride_tricks.sliding_window_view(log, (ORDER + HORIZON, 5))[:, 0]
        past = np.pad(
            windows[:, :ORDER].reshape(len(windows), -1), [(0, 0), (0, 1)], constant_values=1
        )
        self.weights = np.linalg.lstsq(past, windows[:, ORDER, :2])[0]
        self.offset = np.zeros(2)
        errors = self.run(windows.copy())[..., 1] - windows[:, ORDER:, 1]
        self.back_off = DEFAULTS.margin * np.quantile(abs(errors), 0.9, axis=0)

    def run(self, rows):
        """Fills in the temperatures of `[B, ORDER + HORIZON, 5]`, after the first ORDER."""
        for t in range(HORIZON):
            past = rows[:, t : t + ORDER].reshape(len(rows), -1)
            rows[:, t + ORDER, :2] = past @ self.weights[:-1] + self.weights[-1] + self.offset
        return rows[:, ORDER:, :2]

    def reset(self, plant):
        super().reset(plant)
        self.offset = np.zeros(2)
        self.past = np.tile([*plant.read(), *plant.heaters], (ORDER, 1))

    def predict(self, plant, inputs):
        self.past[-1, 3:] = plant.heaters
        expected = self.past.ravel() @ self.weights[:-1] + self.weights[-1] + self.offset
        self.offset += 0.05 * (plant.read()[:2] - expected)
        self.past = np.vstack([self.past[1:], [*plant.read(), 0, 0]])
        rows = np.zeros((len(inputs), ORDER + HORIZON, 5))
        rows[:, :ORDER] = self.past
        rows[:, ORDER:, 2] = plant.ahead(plant.ambient)
        rows[:, ORDER - 1 : -1, 3:] = inputs
        return self.run(rows)


def play(controller, seed):
    """T1's errors, T2, the heaters' moves and each decision's processor time, by step."""
    plant, steps = Plant(seed, RUN_STEPS), []
    controller.reset(plant)
    for _ in range(RUN_STEPS):
        began = time.process_time()
        heaters = controller.act(plant)
        seconds = time.process_time() - began
        move = abs(heaters - plant.heaters)
        assert move.max() < RATE * STEP + 1e-3 and 0 <= min(heaters) <= max(heaters) <= 100
        plant.step(heaters)
        steps.append([plant.state[2] - plant.wanted[plant.t], plant.state[3], move.mean(), seconds])
    return np.transpose(steps)


def figures(runs, true_runs):
    errors, t2, moves, seconds = np.swapaxes(runs, 0, 1)
    true_errors, true_t2, *_ = np.swapaxes(true_runs, 0, 1)
    broken = t2.max(1) > LIMIT
    rmse, true_rmse = (np.sqrt(np.mean(x**2)) for x in (errors, true_errors))
    found = {
        "rmse": rmse,
        "over_true_model": rmse / true_rmse,
        "median_error": np.median(abs(errors)),
        "runs_near_limit": np.sum(t2.max(1) > LIMIT - 3),
        "runs_broken": broken.sum(),
        "broken_where_true_model_kept": np.sum(broken & (true_t2.max(1) <= LIMIT)),
        "highest_t2": t2.max(),
        "mean_move": moves.mean(),
        "milliseconds": 1000 * np.median(seconds),
        "milliseconds_99": 1000 * np.quantile(seconds, 0.99),
    }
    return {name: round(x.item(), 3) for name, x in found.items()}


def trained(seed, log):
    folder = Path(f"data/runs/heater-{seed}")
    if not (folder / "memory.safetensors").exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        table = np.column_stack([STEP * np.arange(LOG_STEPS), log])
        file = folder.with_suffix(".csv")
        np.savetxt(file, table, "%.2f", ",", header="time,T1,T2,ambient,Q1,Q2", comments="")
        keys = {"observation": "T1+T2", "action": "Q1+Q2", "disturbance": "ambient"}
        worldmodels.run(file, folder, keys=keys, workers=1, overrides={"run.report": False})
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs", nargs="*", type=int, default=[1, 2], help="each log's seed")
    parser.add_argument("--runs", type=int, default=50)
    options = parser.parse_args()
    seeds = range(FIRST_SEED, FIRST_SEED + options.runs)
    rows = {(int(row["log"]), row["by"]): row for row in read_rows(RESULTS / "heater.csv")}
    runs = {}

    def score(seed, by, controller):
        logging.getLogger("worldmodels").setLevel(logging.ERROR)
        runs[by] = [play(controller, each) for each in seeds]
        row = {"log": seed, "by": by, "runs": len(seeds)}
        rows[seed, by] = row | figures(runs[by], runs["true model"])
        report("heater", [rows[key] for key in sorted(rows)])

    # These take only the cost's unit from a log.
    first = options.logs[0]
    score(first, "true model", TrueModel(logged(first)))
    score(first, "true model, filtered", Filtered(logged(first)))
    for seed in options.logs:
        score(seed, "linear", Linear(logged(seed)))
        score(seed, "planner", Learned(trained(seed, logged(seed))))


if __name__ == "__main__":
    main()
