import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from worldmodels.config.schema import Search
from worldmodels.learners.planning.search import search
from worldmodels.learners.planning.tree import Positions

STATES = 300
KINDS = ["gumbel", "puct"]


class Tables:
    """A random game in which turns need not alternate, and some moves end it."""

    def __init__(self, seed, choices, illegal=0.0):
        rng = np.random.default_rng(seed)
        self.next = rng.integers(STATES, size=(STATES, choices))
        self.logits, self.rewards = rng.normal(size=(2, STATES, choices))
        self.values = rng.normal(size=STATES)
        self.discounts = rng.choice([0.9, -1, 1, 0], (STATES, choices), p=[0.4, 0.4, 0.1, 0.1])
        self.legal = rng.random((STATES, choices)) >= illegal
        self.legal[np.arange(STATES), rng.integers(choices, size=STATES)] = True
        self.strict = False

    def roots(self, states):
        logits = np.where(self.legal[states], self.logits[states], -np.inf)
        return Positions(states, logits, self.values[states], 0 * states, 0 * states + 1)

    def step(self, states, actions):
        to = self.next[states, actions]
        if self.strict:
            assert self.legal[states, actions].all()
        logits = self.roots(to).logits if self.strict else self.logits[to]
        moves = self.rewards[states, actions], self.discounts[states, actions]
        return Positions(to, logits, self.values[to], *moves)


@pytest.mark.parametrize(
    ("kind", "choices", "simulations", "considered"),
    [("gumbel", 7, 50, 5), ("gumbel", 18, 21, 16), ("puct", 5, 60, 16)],
)
def test_visit_counts_equal_those_of_mctx(kind, choices, simulations, considered):
    import jax

    from tests.learners import mctx_oracle

    game, states = Tables(choices, choices, illegal=0.3), np.arange(64)
    options = Search(kind=kind, simulations=simulations, considered=considered)
    ours = search(game.roots(states), game.step, options)
    with jax.enable_x64():
        tables = Tables(choices, choices)
        tables.__dict__ |= {k: jax.numpy.asarray(x) for k, x in vars(game).items()}
        tables.strict, roots = False, (states, game.logits[states], game.values[states])
        theirs = jax.jit(
            lambda roots, legal: mctx_oracle.run(
                kind, roots, tables.step, simulations, considered, legal
            )
        )(roots, game.legal[states])
    np.testing.assert_array_equal(ours.visits, theirs.search_tree.children_visits[:, 0])
    np.testing.assert_allclose(ours.policies, theirs.action_weights, atol=1e-6)
    if kind == "gumbel":
        np.testing.assert_array_equal(ours.actions, theirs.action)


@settings(max_examples=30)
@given(st.sampled_from(KINDS), st.integers(0, 99), st.integers(1, 6), st.integers(0, 25))
def test_a_tree_is_alone_and_takes_only_legal_moves(kind, seed, choices, simulations):
    game, options = Tables(seed, choices, illegal=0.5), Search(kind=kind, simulations=simulations)
    game.strict = True

    def explore(states):
        rngs = [np.random.default_rng(state) for state in states]
        return search(game.roots(np.array(states)), game.step, options, rngs)

    together, alone = explore([5, 6, 7, 8]), explore([7])
    for many, one in zip(together, alone, strict=True):
        np.testing.assert_allclose(many[2], one[0], atol=1e-12)
    assert (together.visits.sum(1) == simulations).all()
    assert game.legal[[5, 6, 7, 8], together.actions].all()
    assert not together.policies[~game.legal[5:9]].any()
    np.testing.assert_allclose(together.policies.sum(1), 1, atol=1e-6)


@pytest.mark.parametrize("kind", KINDS)
def test_the_size_of_rewards_does_not_matter_and_noise_does(kind):
    game, states, options = Tables(0, 4), np.arange(32), Search(kind=kind, simulations=20)
    small = search(game.roots(states), game.step, options)
    game.rewards, game.values = game.rewards * 1024, game.values * 1024
    large = search(game.roots(states), game.step, options)
    assert (small.visits == large.visits).mean() > 0.95
    noisy = search(game.roots(states), game.step, options, np.random.default_rng(0).spawn(32))
    assert (noisy.actions != large.actions).any()
