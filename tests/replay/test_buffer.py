"""The buffer against a version made of lists."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import worldmodels
from tests.toy import FIXTURES, wm, write_numbered
from worldmodels import WorldModelsError
from worldmodels.replay import Ending, Episode, ReplayBuffer, View
from worldmodels.replay.ring import Ring


def numbered(number, length, ending=Ending.TERMINATED, final=True, level=0, **labels):
    """State t of an episode is (number + 1, t)."""
    rng = np.random.default_rng(number)
    states = np.stack([np.full(length + 1, number + 1), np.arange(length + 1)], 1)
    players = rng.integers(2, size=length + 1)
    return Episode(
        states[:-1],
        rng.integers(5, size=(length, 1)),
        rng.integers(-3, 4, length).astype(float),
        ending,
        states[-1] if final else None,
        per_step={"player": players[:-1]},
        per_episode={"level": level, "final_player": players[-1], **labels},
    )


def naive(episodes, size, stack, n, discount):
    """Every transition that can be drawn from one level, by (number + 1, t)."""
    rows = []
    for episode in episodes:
        closed = episode.final_state is not None or episode.ending == Ending.TERMINATED
        rows += [(episode, t, len(episode) + closed - 1) for t in range(len(episode) + closed)]
    held, found = {(id(e), t) for e, t, _ in rows[-size:]}, {}
    for e, t, last in rows[-size:]:
        if t == last or any((id(e), u) not in held for u in range(max(t - stack + 1, 0), t)):
            continue
        frames = [*e.states.tolist(), [0, 0] if e.final_state is None else e.final_state.tolist()]
        frames = [[0, 0]] * (stack - 1) + frames
        players, m = [*e.per_step["player"], e.per_episode["final_player"]], min(n, last - t)
        sign = [1 if player == players[t] else -1 for player in players]
        total = sum(sign[t + j] * discount**j * e.rewards[t + j] for j in range(m))
        ends = e.ending == Ending.TERMINATED and t + m == last
        factor = 0 if ends else sign[t + m] * discount**m
        following = frames[t + m : t + m + stack]
        found[tuple(e.states[t])] = frames[t : t + stack], e.actions[t, 0], total, factor, following
    return found


def drawn(samples):
    parts = samples.states.tolist(), samples.actions[:, 0], samples.returns, samples.discounts
    rows = zip(*parts, samples.next_states.tolist(), strict=True)
    return {tuple(row[0][-1]): row for row in rows}


EPISODES = st.lists(
    st.tuples(st.integers(1, 14), st.sampled_from(Ending), st.booleans(), st.integers(0, 1)),
    min_size=1,
    max_size=10,
)


@pytest.mark.slow
@settings(max_examples=120)
@given(EPISODES, st.integers(6, 25), st.integers(1, 4), st.integers(1, 4))
def test_it_holds_what_a_list_would(plan, size, stack, n):
    buffer = ReplayBuffer(2 * size, levels=2, stack=stack, n_step=n, discount=0.5, alpha=1, seed=0)
    levels = [], []
    for number, shape in enumerate(plan):
        levels[shape[-1]].append(numbered(number, *shape))
        buffer.add(levels[shape[-1]][-1])
        expected = naive(levels[0], size, stack, n, 0.5) | naive(levels[1], size, stack, n, 0.5)
        assert len(buffer) == len(expected)
    for by in ("step", "episode", "priority") if expected else ():
        assert drawn(buffer.sample(3000, by=by)) == expected


def test_writer_threads_beside_a_reader():
    buffer = ReplayBuffer(60, stack=3, n_step=2, discount=0.5, alpha=1, seed=0)
    episodes = [numbered(n, 1 + n % 17, Ending(1 + n % 2)) for n in range(600)]
    expected = naive(episodes, 10**6, 3, 2, 0.5)
    buffer.add(episodes[0])
    writers = [
        threading.Thread(target=lambda own: [buffer.add(e) for e in own], args=[episodes[k::3]])
        for k in (1, 2, 3)
    ]
    for writer in writers:
        writer.start()
    while True:
        samples = buffer.sample(64, by="priority")
        assert drawn(samples).items() <= expected.items()
        buffer.update_priorities(samples.ids, samples.returns)
        if not any(writer.is_alive() for writer in writers):
            break
    assert buffer.statistics()["games_ever"] == 600


@settings(max_examples=25)
@given(EPISODES, st.integers(6, 25), st.integers(1, 3))
def test_several_writers_leave_what_a_list_would_in_the_order_that_they_came(plan, size, stack):
    buffer = ReplayBuffer(size, stack=stack, n_step=2, discount=0.5, seed=0)
    episodes, order = [numbered(n, *shape[:3]) for n, shape in enumerate(plan * 3)], []
    add = Ring.add

    def noting(ring, episode, number):
        order.append(episodes[episode.states[0, 0] - 1])
        add(ring, episode, number)

    with mock.patch.object(Ring, "add", noting), ThreadPoolExecutor(3) as pool:
        list(pool.map(buffer.add, episodes))
    expected = naive(order, size, stack, 2, 0.5)
    assert len(order) == len(episodes) and len(buffer) == len(expected)
    assert not expected or drawn(buffer.sample(2000)) == expected


@pytest.mark.parametrize("final", [True, False])
def test_a_final_state_is_observed_only_if_it_was_given(final):
    buffer = ReplayBuffer(10, past_actions=True, seed=0)
    buffer.add(numbered(0, 1, final=final))
    assert buffer.sample_unrolls(1, 2, 5).observed.tolist() == [[True, final, False]]


def test_info_gives_the_first_movers_return():
    buffer = ReplayBuffer(10)
    won_by_second = Episode(np.eye(2), np.zeros((2, 1), int), np.array([0.0, 1]), Ending.TERMINATED)
    buffer.add(replace(won_by_second, per_step={"player": np.arange(2)}))
    buffer.save("games.h5")
    assert worldmodels.info("games.h5")["mean_return"] == -1


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [2 / 20, 6 / 20, 12 / 20]),
        ({"by": "episode"}, [1 / 3] * 3),
        ({"equal_levels": True}, [1 / 8, 3 / 8, 1 / 2]),
        ({"by": "episode", "equal_levels": True}, [1 / 4, 1 / 4, 1 / 2]),
        ({"by": "priority"}, [6 / 36, 6 / 36, 24 / 36]),
        ({"by": "priority", "equal_levels": True}, [1 / 4, 1 / 4, 1 / 2]),
    ],
)
def test_how_often_each_episode_is_drawn(options, expected):
    buffer = ReplayBuffer(100, levels=2, alpha=0.5, seed=0)
    for number, (length, level) in enumerate([(2, 0), (6, 0), (12, 1)]):
        buffer.add(numbered(number, length, level=level))
    every = buffer.sample(1000)
    buffer.update_priorities(every.ids, np.array([-9, 1, 4])[every.states[:, 0, 0] - 1])
    counts = np.bincount(buffer.sample(20_000, **options).states[:, 0, 0])[1:]
    np.testing.assert_allclose(counts / 20_000, expected, atol=0.012)


def test_an_update_for_an_evicted_id_is_ignored_and_a_level_cannot_evict_another():
    buffer = ReplayBuffer(20, levels=2, alpha=1, seed=0)
    buffer.add(numbered(0, 9))
    stale = buffer.sample(100).ids
    buffer.add(numbered(1, 2, level=1))
    buffer.add(numbered(2, 99))
    buffer.update_priorities(stale, np.full(100, 1e6))
    samples = buffer.sample(1100, by="priority")
    assert (samples.weights == 1).all() and not set(samples.ids) & set(stale)
    assert set(samples.states[:, 0, 0]) == {2, 3}


def test_binary_views_take_a_bit_each_and_refuse_anything_else(tmp_path):
    views = [View(name=name, shape=(60, 60), kind="binary") for name in "ab"]
    frames = np.random.default_rng(0).integers(2, size=(2, 4, 60, 60))
    buffer, steps = ReplayBuffer(50, views=views, stack=2), (np.arange(4), np.ones(4))
    buffer.add(Episode(dict(zip("ab", frames, strict=True)), *steps, Ending.TERMINATED))
    with pytest.raises(WorldModelsError, match="'b' is binary, so it takes only 0 and 1, not 255"):
        buffer.add(Episode({"a": frames[0], "b": 255 * frames[1]}, *steps))
    buffer.save(tmp_path / "a.h5")
    assert worldmodels.info(tmp_path / "a.h5")["state_shape"] == [900]
    (loaded := ReplayBuffer(50, stack=2)).load(tmp_path / "a.h5")
    for samples in buffer.sample(9), loaded.sample(9):
        np.testing.assert_array_equal(samples.states["b"][:, 1], frames[1][samples.actions[:, 0]])


@pytest.mark.parametrize(
    ("episode", "message"),
    [
        (Episode(np.zeros((2, 3), int), [0, 0], [0, 0]), r"states of shape \(2,\), not \(3,\)"),
        (Episode(np.zeros((2, 2), int), [0.5, 0], [0, 0]), "would change their values"),
        (Episode(np.zeros((2, 2), int), [0], [0, 0]), "for each of 1 or more steps"),
        (Episode(np.zeros((0, 2), int), [], []), "for each of 1 or more steps"),
        (Episode(np.zeros((1, 2), int), [0], [np.nan]), "inf or NaN"),
        (Episode(np.zeros((1, 2), int), [0], [0], per_step={"pi": [0]}), "no column 'pi'"),
        (Episode(np.zeros((1, 2), int), [0], [0], per_step={"value": [0, 0]}), "does not fit"),
        (numbered(0, 3, level=2), "levels are 0 to 1"),
    ],
)
def test_a_bad_episode_is_refused_and_changes_nothing(episode, message):
    buffer = ReplayBuffer(8, levels=2)
    buffer.add(numbered(0, 3))
    before = buffer.statistics()
    with pytest.raises(WorldModelsError, match=message):
        buffer.add(episode)
    assert buffer.statistics() == before and len(buffer) == 3


def busy():
    buffer = ReplayBuffer(40, levels=2, stack=2, n_step=2, alpha=1, seed=0)
    for n in range(14):
        labels = {"level": int(n % 3 == 0), "agent": n % 2, "version": n // 7}
        buffer.add(numbered(n, 3 + n % 4, Ending(1 + n % 3), n % 5 > 0, **labels))
        samples = buffer.sample(8)
        buffer.update_priorities(samples.ids, samples.returns)
    return buffer


def test_statistics_by_hand():
    buffer, ended = ReplayBuffer(6, seed=0), Ending.TERMINATED
    for n, agent in enumerate([0, 0, 1]):
        labels = {"agent": agent, "version": min(n, 1)}
        buffer.add(Episode([[0], [0]], [0, 0], [n, n], ended, per_episode=labels))
        if n == 0:
            buffer.sample(10)
    assert buffer.statistics() == {
        "games_ever": 3,
        "games_held": 2,
        "positions": 4,
        "mean_length": 2,
        "mean_return": 3,
        "sampled_before_eviction": 5,
        "agents": {0: {"games": 2, "mean_return": 1}, 1: {"games": 1, "mean_return": 4}},
        "versions": {0: {"games": 1, "mean_return": 0}, 1: {"games": 2, "mean_return": 3}},
    }
    for _ in range(1000):
        buffer.add(Episode([[0]], [0], [7], ended, per_episode={"agent": 0}))
    assert buffer.statistics()["agents"][0] == {"games": 1002, "mean_return": 7}


@pytest.mark.parametrize("stored", [False, True])
def test_a_snapshot_keeps_order_priorities_and_counters(tmp_path, stored):
    buffer, path = busy(), FIXTURES / "v2" / "snapshot.h5" if stored else tmp_path / "a.h5"
    if not stored:
        buffer.save(path)
        buffer.save(path)
    (loaded := ReplayBuffer(40, levels=2, stack=2, n_step=2, alpha=1, seed=1)).load(path)
    assert worldmodels.info(path)["replay"] == loaded.statistics() == buffer.statistics()
    for each in buffer, loaded:
        each.add(numbered(99, 5))
    assert loaded.statistics() == buffer.statistics()
    # Draws are stratified. The rarest step spans over two of 30,000 slices, so none is missed.
    found = [each.sample(30_000, by="priority", beta=1) for each in (buffer, loaded)]
    assert drawn(found[0]) == drawn(found[1])
    weights = [dict(zip(map(tuple, s.states[:, -1]), s.weights, strict=True)) for s in found]
    assert weights[0] == weights[1] and len(Counter(weights[0].values())) > 3


def test_wm_info_shows_a_snapshots_statistics():
    printed = wm("info", FIXTURES / "v2" / "snapshot.h5").stdout
    assert "games_ever        14" in printed and "version 1         7 games" in printed


def test_any_recording_warms_a_buffer_and_is_never_saved_over(tmp_path):
    buffer = ReplayBuffer(999)
    buffer.load(path := write_numbered(tmp_path / "a.h5", [4, 6]))
    assert len(buffer) == 10
    with pytest.raises(WorldModelsError, match="holds more than a snapshot"):
        buffer.save(path)
    (classic := ReplayBuffer(999)).load(path := FIXTURES / "classic_continuous.h5")
    described = worldmodels.info(path)
    assert len(classic) == described["transitions"] - described["episodes"]
