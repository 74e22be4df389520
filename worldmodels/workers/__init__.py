"""Runs jobs in this process, over local processes or over a cluster."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from functools import partial
from importlib import import_module
from typing import Any, Self, TypeVar

import loky

from worldmodels.errors import WorldModelsError, missing_extra
from worldmodels.progress import log
from worldmodels.workers.jobs import Holder, Listener, Pending, Pool, Shared, guarded, listening
from worldmodels.workers.local import LocalPool

Value = TypeVar("Value")
Job = TypeVar("Job")
Result = TypeVar("Result")

ATTEMPTS = 3
POLL_SECONDS = 0.5
MAX_DEFAULT_WORKERS = 8  # each holds its own copy of torch


class Workers:
    """Processes start on first use. With a count of 1, jobs run in this process."""

    def __init__(self, count: int | None = None, cluster: str | None = None) -> None:
        if count is not None and count < 1:
            raise WorldModelsError(f"workers must be at least 1, not {count}.")
        self.remote, self._holder = cluster is not None, Holder()
        self._pool: Pool | None = None
        if cluster is not None:
            self._pool = _connect(cluster)
        elif (count := count or min(loky.cpu_count(), MAX_DEFAULT_WORKERS)) > 1:
            self._pool = LocalPool(count)

    @property
    def size(self) -> int:
        """The jobs that can run at once."""
        return 1 if self._pool is None else max(self._pool.size, 1)

    def map(
        self, function: Callable[[Value, Job], Result], shared: Shared[Value], jobs: Iterable[Job]
    ) -> Iterator[Result]:
        """Results in the jobs' order. Jobs must be repeatable: those of a dead worker run again."""
        if (pool := self._pool) is None:
            yield from (guarded(function, self._holder.of(shared), job) for job in jobs)
            return
        waiting = iter(jobs)
        running: deque[tuple[Job, Pending | None]] = deque()
        deaths = 0
        while True:
            try:
                if deaths:
                    running = deque((j, pool.submit(function, shared, j)) for j, _ in running)
                # A short queue bounds the finished results that wait in memory.
                while len(running) < 2 * pool.size and (job := next(waiting, None)) is not None:
                    running.append((job, None))
                    running[-1] = job, pool.submit(function, shared, job)
                if not running:
                    return
                pending = running[0][1]
                assert pending is not None
                result: Any = pending.wait()
            except BrokenExecutor as error:
                deaths = _count_death(pool, deaths, error)
                continue
            running.popleft()
            deaths = 0
            yield result

    def call(self, jobs: Iterable[Callable[[], Any]]) -> list[Any]:
        """The results of jobs that share nothing."""
        return list(self.map(_call, Shared("", dict), jobs))

    def beside(self, own: Callable[[], Any], *others: Callable[[], Any]) -> list[Any]:
        """The results of all. This process does its `own` job while workers do the `others`."""
        results = []

        def jobs() -> Iterator[Callable[[], Any]]:
            yield from others
            results.append(own())  # `map` looks for more work before it waits

        theirs = self.call(jobs())
        return results + theirs

    def as_completed(
        self, function: Callable[[Job], Result], jobs: Sequence[Job], listener: Listener
    ) -> Iterator[tuple[Job, Result]]:
        """For long jobs, one to a worker. The `listener` gets what they `tell` meanwhile."""
        if (pool := self._pool) is None:
            for job in jobs:
                with listening(listener):
                    result = guarded(function, job)
                yield job, result
            return
        waiting = deque(range(len(jobs)))
        running: dict[int, Pending] = {}
        deaths = 0
        while waiting or running:
            try:
                while waiting and len(running) < pool.size:
                    call = partial(function, jobs[waiting[0]])
                    pending = pool.submit(_call, Shared("", dict), call)
                    running[waiting.popleft()] = pending
                for note in pool.notes():
                    listener(note)
                done = next((n for n, pending in running.items() if pending.is_done()), None)
                if done is None:
                    time.sleep(POLL_SECONDS)
                    continue
                result = running[done].wait()
            except BrokenExecutor as error:
                deaths = _count_death(pool, deaths, error)
                waiting.extendleft(reversed(running))
                running.clear()
                continue
            del running[done]
            deaths = 0
            yield jobs[done], result

    def warm_up(self, module: str) -> None:
        """Start local workers now, and have them import a module while this process works on."""
        if self._pool is not None and not self.remote:
            for _ in range(self._pool.size):
                self._pool.submit(_import, Shared("", dict), module)

    def close(self) -> None:
        """End local workers and whatever they started. A cluster's are left running."""
        if self._pool is not None:
            self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _count_death(pool: Pool, deaths: int, error: BrokenExecutor) -> int:
    pool.close()
    if deaths + 1 == ATTEMPTS:
        raise WorldModelsError(
            f"A worker process died {ATTEMPTS} times on the same job. It may be out of memory, or "
            "the environment crashes: try --workers 1 --debug."
        ) from error
    log.warning("A worker process died. Its work is being repeated.")
    return deaths + 1


def _call(_: object, call: Callable[[], Result]) -> Result:
    return call()


def _import(_: object, module: str) -> None:
    import_module(module)


def _connect(address: str) -> Pool:
    try:
        from worldmodels.workers.cluster import ClusterPool
    except ImportError as error:
        raise missing_extra("cluster", "--cluster") from error
    return ClusterPool(address)
