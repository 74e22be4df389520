import builtins
import os
import time
from pathlib import Path

import pytest

from tests.clusters import dask_cluster
from tests.test_faults import wait_for
from worldmodels.workers import Workers
from worldmodels.workers.jobs import tell

pytestmark = pytest.mark.slow


def until_released(flag):
    """It dies the first time, if it is a fuse."""
    flag = Path(flag)
    if flag.name == "fuse" and not flag.exists():
        flag.touch()
        os._exit(1)
    try:
        for _ in range(3000):
            if flag.exists():
                return flag.name
            tell(flag.name)
            time.sleep(0.1)
    finally:
        flag.with_suffix(".ended").touch()


def test_results_come_as_they_end_and_a_dead_workers_job_runs_again(tmp_path):
    jobs = [str(tmp_path / name) for name in ("slow", "fuse", "quick")]
    (tmp_path / "quick").touch()
    ended = []

    def release(note):
        if len(ended) == 2:
            (tmp_path / note).touch()

    with Workers(2) as workers:
        for _, name in workers.as_completed(until_released, jobs, release):
            ended.append(name)
    assert ended == ["fuse", "quick", "slow"]


def test_this_process_works_while_a_worker_does(tmp_path):
    """Each waits for the other, so one after the other they would never end."""

    def meet(own, other):
        (tmp_path / own).touch()
        wait_for((tmp_path / other).exists)
        return os.getpid()

    with Workers(2) as workers:
        here, there = workers.beside(lambda: meet("a", "b"), lambda: meet("b", "a"))
    assert here == os.getpid() != there


def test_a_worker_that_keeps_the_memory_of_a_batch_is_not_restarted():
    def grow():
        builtins.kept = b"x" * 400_000_000
        time.sleep(1.1)  # loky looks once a second
        return os.getpid()

    with Workers(2) as workers:
        first = workers.call([lambda: time.sleep(1) or os.getpid()] * 2)
        later = workers.call([grow] * 4)
    assert len({*first, *later}) == 2


def test_a_job_on_a_cluster_is_heard_and_stops_with_its_command(tmp_path, tmp_path_factory):
    def interrupt(note):
        assert note == "never"
        raise KeyboardInterrupt

    with dask_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_worker()
        with pytest.raises(KeyboardInterrupt), Workers(cluster=cluster.address) as workers:
            list(workers.as_completed(until_released, [str(tmp_path / "never")], interrupt))
        wait_for((tmp_path / "never.ended").exists)
