"""M's errors on a recording, by horizon, in the observation's own units."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from worldmodels import seeding
from worldmodels.dreams.dream import Sampling, Starts, imagine_actions
from worldmodels.episode import Ending
from worldmodels.models.memory import watch
from worldmodels.models.multi_view import MultiView
from worldmodels.reporting import measures
from worldmodels.runs.trained import TrainedRun
from worldmodels.store.recording import Recording
from worldmodels.views import unpack

MOMENTS = 256
WARM_UP = 16
MOST_NUMBERS = 64  # of a vector get a row each
GUESSES = ("model", "repeat_last", "reconstruction")


class Forecast(NamedTuple):
    """From one moment, for each of the T decisions that its episode still has."""

    seen: np.ndarray  # [T, ...], or a row less if no final state was recorded
    states: dict[str, np.ndarray]  # the same, for each of `GUESSES`
    rewards: np.ndarray  # [T], the real ones
    guessed_rewards: dict[str, np.ndarray]
    ended: np.ndarray  # [T], or empty if the recording does not say
    chances: np.ndarray  # [T], of that


class Quantity(NamedTuple):
    name: str
    number: int | None  # within a vector
    measure: str


def forecasts(model: TrainedRun, file: Recording, horizon: int) -> Iterator[Forecast]:
    """From moments all over the file. Each comes after an episode's first step, where it can, since
    one frame shows no speeds."""
    rows = np.arange(file.transitions)
    if (file.lengths > 1).any():
        rows = np.delete(rows, file.bounds[:-1])
    rng = seeding.generator("predict")
    for row in np.sort(rng.choice(rows, min(MOMENTS, len(rows)), replace=False)).tolist():
        yield _forecast(model, file, row, horizon)


@torch.inference_mode()
def _forecast(model: TrainedRun, file: Recording, row: int, horizon: int) -> Forecast:
    index = int(np.searchsorted(file.bounds, row, "right")) - 1
    first, end = file.span(index)
    start, stop = max(first, row - WARM_UP), min(end, row + horizon)
    states = file.as_inputs(file.states(start, min(stop + 1, end)))
    if stop == end and (final := file.final_state(index)) is not None:
        states = np.concatenate([states, file.as_inputs(final)])
    now = row - start
    z = model.encode(states)
    actions = torch.from_numpy(file.actions(start, stop)).float()[None]
    state = watch(model.memory, z[None, : now + 1], actions)[:, -1]
    starts = Starts(z[None, now], state)
    future = imagine_actions(
        model.memory, starts, actions[:, now:], Sampling(0.0), seeding.generator()
    )
    seen = states[now + 1 :]
    decoded = model.decode(torch.cat([future.z[0], z[now + 1 :]]))
    rewards = file.rewards(row, stop)
    last_reward = file.rewards(row - 1, row)[0] if row > first else 0.0
    ended = (np.arange(row, stop) == end - 1) & (file.ending(index) == Ending.TERMINATED)
    guesses = decoded[: len(seen)], states[[now] * len(seen)], decoded[len(rewards) :]
    return Forecast(
        seen,
        dict(zip(GUESSES, guesses, strict=True)),
        rewards,
        {"model": future.reward[0].numpy(), "repeat_last": np.full(len(rewards), last_reward)},
        ended[:0] if file.ending(index) == Ending.UNKNOWN else ended,
        future.ended[0].numpy(),
    )


class Errors:
    """Sums over forecasts, so that only one is held at a time."""

    def __init__(self, model: TrainedRun, horizon: int, *, rewarded: bool) -> None:
        self._vision = model.vae
        self._rewarded = rewarded
        # For each quantity and guess, the sum and the count at each horizon.
        self._sums: dict[Quantity, dict[str, np.ndarray]] = defaultdict(
            lambda: defaultdict(lambda: np.zeros((2, horizon)))
        )

    def add(self, forecast: Forecast) -> None:
        for guess, states in forecast.states.items() if len(forecast.seen) else ():
            pairs = zip(self._views(states), self._views(forecast.seen), strict=True)
            for (name, way, guessed), (*_, seen) in pairs:
                for number, measure, values in _measured(way, guessed, seen):
                    self._note(Quantity(name, number, measure), guess, values)
        for guess, rewards in forecast.guessed_rewards.items() if self._rewarded else ():
            self._note(Quantity("reward", None, "RMSE"), guess, (rewards - forecast.rewards) ** 2)
        if len(forecast.ended):
            ending = Quantity("termination", None, "Brier")
            self._note(ending, "model", (forecast.chances - forecast.ended) ** 2)
            self._note(ending, "repeat_last", forecast.ended)

    def rows(self) -> list[dict[str, Any]]:
        rows = []
        order = sorted(self._sums, key=lambda x: x.name in ("reward", "termination"))
        for quantity in order:
            sums = self._sums[quantity]
            finish: Any = {"RMSE": np.sqrt, "PSNR": measures.psnr}.get(quantity.measure, float)
            for step in np.flatnonzero(counts := sums["model"][1]).tolist():
                row = {"quantity": quantity.name, "number": quantity.number}
                row |= {"measure": quantity.measure, "horizon": step + 1}
                means = {name: float(finish(x[0, step] / x[1, step])) for name, x in sums.items()}
                rows.append(row | dict.fromkeys(GUESSES) | means | {"moments": int(counts[step])})
        return rows

    def _note(self, quantity: Quantity, guess: str, values: np.ndarray) -> None:
        self._sums[quantity][guess][:, : len(values)] += values, np.ones(len(values))

    def _views(self, states: np.ndarray) -> list[tuple[str, str, np.ndarray]]:
        vision = self._vision
        if not isinstance(vision, MultiView):
            return [("observation", "image" if vision.pixels else "numbers", states)]
        arrays = unpack(vision.readings, states)
        return [(view.name, view.read_as, arrays[view.name]) for view in vision.readings]


def _measured(
    way: str, guess: np.ndarray, seen: np.ndarray
) -> Iterator[tuple[int | None, str, np.ndarray]]:
    squared = measures.squared_errors(guess, seen)
    if way == "image":
        yield None, "PSNR", squared.mean(1)
        yield None, "SSIM", measures.ssim(guess, seen)
    elif way == "categories":
        yield None, "share wrong", (squared > 0).mean(1)
    else:
        yield None, "RMSE", squared.mean(1)
        if way == "numbers" and 1 < squared.shape[1] <= MOST_NUMBERS:
            yield from ((number, "RMSE", column) for number, column in enumerate(squared.T))
