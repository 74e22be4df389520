import itertools
import statistics

import numpy as np
import pytest

from worldmodels.suites.aggregates import AGGREGATES, interval
from worldmodels.suites.protocol import SUITES


def by_hand(name, tasks):
    """`tasks` has a list of its runs' scores for each task."""
    runs = sorted(score for task in tasks for score in task)
    if name == "median":
        return statistics.median(map(statistics.fmean, tasks))
    cut = len(runs) // 4 if name == "iqm" else 0
    return statistics.fmean(runs[cut : len(runs) - cut])


@pytest.mark.parametrize("name", AGGREGATES)
def test_an_aggregate_is_its_definition_at_each_step(name):
    rng = np.random.default_rng(0)
    for seeds, tasks in (1, 1), (1, 26), (5, 3), (4, 7):
        curves = rng.lognormal(size=(2, seeds, tasks))
        expected = [by_hand(name, scores.T.tolist()) for scores in curves]
        assert AGGREGATES[name](curves) == pytest.approx(expected)


@pytest.mark.parametrize("name", AGGREGATES)
def test_the_interval_is_that_of_every_possible_resample_within_tasks(name):
    # The tasks rise and fall together, so drawing whole seeds would give a wider interval.
    scores = np.sort(np.random.default_rng(1).normal(size=(3, 3)), 0) + np.array([0, 0.5, 1])
    draws = [list(itertools.product(task, repeat=3)) for task in scores.T.tolist()]
    every = [by_hand(name, tasks) for tasks in itertools.product(*draws)]
    low, high = interval(AGGREGATES[name], scores)
    assert np.quantile(every, 0.02) - 1e-9 <= low <= np.quantile(every, 0.03) + 1e-9
    assert np.quantile(every, 0.97) - 1e-9 <= high <= np.quantile(every, 0.98) + 1e-9


@pytest.mark.filterwarnings("error")
def test_tasks_that_differ_add_no_doubt_and_one_seed_has_no_interval():
    assert interval(AGGREGATES["mean"], np.array([[0.0, 10.0]] * 3)) == (5, 5)
    assert interval(AGGREGATES["mean"], np.array([[0.0, 10.0]])) is None


def test_the_atari_table_gives_the_published_mean_and_median_of_bbf():
    suite = SUITES["atari100k"]
    tasks = suite.tasks()
    scores = suite.normalised(suite.published(tasks)["BBF"], tasks)[None]
    assert len(tasks) == 26
    assert AGGREGATES["mean"](scores) == pytest.approx(2.25, abs=0.006)
    assert AGGREGATES["median"](scores) == pytest.approx(0.92, abs=0.006)
