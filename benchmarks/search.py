"""Simulations a second beside mctx's, with the same small dense model in both. Neither is held to
one core, and mctx's compilation is not counted."""

import time
from functools import partial
from typing import Any

import jax
import mctx
import numpy as np
from measuring import report

from worldmodels.config.schema import Search
from worldmodels.learners.planning.search import search
from worldmodels.learners.planning.tree import Positions

WIDTH, CHOICES, SIMULATIONS = 64, 7, 50
rng = np.random.default_rng(0)
MOVE, ACTIONS, HEADS = (
    rng.normal(size=shape).astype("f") / 8
    for shape in ((WIDTH, WIDTH), (CHOICES, WIDTH), (WIDTH, CHOICES + 2))
)


def step(library: Any, states: Any, actions: Any) -> Positions:
    states = library.tanh(states @ MOVE + 8 * library.asarray(ACTIONS)[actions])
    heads = states @ HEADS
    return Positions(states, heads[:, 2:], heads[:, 0], heads[:, 1], 0 * heads[:, 0] + 0.99)


def theirs(kind: str, roots: Positions) -> Any:
    def recurrent(_: Any, key: Any, actions: Any, states: Any) -> Any:
        found = step(jax.numpy, states, actions)
        parts = {"reward": found.rewards, "discount": found.discounts, "value": found.values}
        return mctx.RecurrentFnOutput(prior_logits=found.logits, **parts), found.states

    root = mctx.RootFnOutput(prior_logits=roots.logits, value=roots.values, embedding=roots.states)
    policy = mctx.gumbel_muzero_policy if kind == "gumbel" else mctx.muzero_policy
    return policy((), jax.random.key(0), root, recurrent, SIMULATIONS).action


def rate(work: Any, batch: int) -> int:
    work()
    began, calls = time.perf_counter(), 0
    while time.perf_counter() - began < 1.5:
        np.asarray(work()[0])
        calls += 1
    return round(calls * batch * SIMULATIONS / (time.perf_counter() - began))


def main() -> None:
    rows = []
    for kind in "gumbel", "puct":
        for batch in 8, 128, 512:
            roots = step(np, rng.normal(size=(batch, WIDTH)).astype("f"), np.zeros(batch, int))
            settings = Search(kind=kind, simulations=SIMULATIONS)
            ours = rate(
                partial(search, roots, partial(step, np), settings, rng.spawn(batch)), batch
            )
            other = rate(partial(jax.jit(partial(theirs, kind)), roots), batch)
            rates = {"ours": ours, "mctx": other, "ratio": round(ours / other, 2)}
            rows.append({"kind": kind, "batch": batch} | rates)
    report("search", rows)


if __name__ == "__main__":
    main()
