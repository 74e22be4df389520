"""The workers of a Dask scheduler. Everything travels in messages, so no disk is shared."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

import cloudpickle
import distributed
from threadpoolctl import threadpool_limits

import worldmodels
from worldmodels.errors import WorldModelsError
from worldmodels.progress import log
from worldmodels.workers.allocator import keep_freed_memory
from worldmodels.workers.jobs import (
    Holder,
    Pending,
    Shared,
    guarded,
    listening,
    supervise,
)

CONNECT_SECONDS = 10
RECOUNT_SECONDS = 2


class _Delivery(distributed.WorkerPlugin):
    """What is shared. The scheduler hands a plugin to every worker, also to those that join later.
    Scattered data would instead be lost with its holders, and draw all jobs to them."""

    def __init__(self, shared: Shared[Any]) -> None:
        # As bytes, so that the scheduler has no need to load torch.
        self.packed, self.version = cloudpickle.dumps(shared), worldmodels.__version__
        self.holder = Holder()


class ClusterPool:
    def __init__(self, address: str) -> None:
        self._address = address
        self._key: str | None = None
        if not address.strip():
            raise WorldModelsError("--cluster needs an address, such as tcp://10.0.0.1:8786.")
        # Whatever goes wrong reaches the user as our own error.
        logging.getLogger("distributed.client").setLevel(logging.CRITICAL + 1)
        try:
            self._client = distributed.Client(
                address, timeout=CONNECT_SECONDS, set_as_default=False
            )
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise WorldModelsError(
                f"No Dask scheduler answers at {address!r}. Give the address that `dask scheduler` "
                "printed, such as tcp://10.0.0.1:8786."
            ) from error
        self._name = f"worldmodels-{self._client.id}"
        self._count, self._counted = -1, -float("inf")
        self._notes: SimpleQueue[tuple[float, Any]] = SimpleQueue()  # each after its time
        with self._reporting():
            self._client.subscribe_topic(_notes_topic(self._name), self._notes.put)

    @property
    def size(self) -> int:
        """Workers may come and go."""
        if time.monotonic() - self._counted > RECOUNT_SECONDS:
            with self._reporting():
                count = len(self._client.nthreads())
            if not count and self._count:
                log.warning(f"The cluster at {self._address} has no workers. Waiting for one.")
            self._count, self._counted = count, time.monotonic()
        return max(self._count, 1)

    def submit(self, function: Callable[..., Any], shared: Shared[Any], job: Any) -> Pending:
        with self._reporting():
            if shared.key != self._key:
                self._client.register_plugin(_Delivery(shared), self._name)
                self._key = shared.key
            packed = cloudpickle.dumps((function, job))
            future = self._client.submit(_work, self._name, packed, pure=False)

        def wait() -> Any:
            with self._reporting():
                while not future.done() and self.size:
                    with suppress(TimeoutError):
                        return future.result(RECOUNT_SECONDS)
                    self._check_for_hangs()
                return future.result()

        return Pending(future.done, wait)

    def notes(self) -> list[Any]:
        with self._reporting():
            self._check_for_hangs()
        return [self._notes.get()[1] for _ in range(self._notes.qsize())]

    def _check_for_hangs(self) -> None:
        """A watchdog reports here as it kills a worker. Dask would try the job on the others."""
        for _, reason in self._client.get_events(self._name):
            raise WorldModelsError(reason)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except distributed.KilledWorker as error:
            self._check_for_hangs()
            raise WorldModelsError(
                "Several of the cluster's workers died on the same job. They may be out of memory, "
                "or the environment crashes or hangs: try --workers 1 --debug without --cluster."
            ) from error
        except ImportError as error:
            raise WorldModelsError(
                f"The cluster cannot load what it was sent: {error}. Install worldmodels "
                f"{worldmodels.__version__} for its scheduler and for every worker."
            ) from error
        except (OSError, CancelledError, RuntimeError, AttributeError) as error:
            if self._client.status == "running" and not isinstance(error, OSError | CancelledError):
                raise
            raise WorldModelsError(
                f"The connection to {self._address} was lost. Repeat the command to resume."
            ) from error

    def close(self) -> None:
        if self._key is not None and self._client.status == "running":
            with suppress(Exception):
                self._client.unregister_worker_plugin(self._name)
        with suppress(OSError):
            self._client.close(RECOUNT_SECONDS)


def _work(name: str, packed: bytes) -> Any:
    worker = distributed.get_worker()
    delivery: Any = worker.plugins[name]
    if delivery.version != worldmodels.__version__:
        raise WorldModelsError(
            f"The worker {worker.address} has worldmodels {worldmodels.__version__}, not "
            f"{delivery.version}. Install the same version everywhere."
        )
    if worker.state.nthreads != 1:
        raise WorldModelsError(
            f"The worker {worker.address} has {worker.state.nthreads} threads, which would share "
            "simulators. Start workers with --nthreads 1, and --nworkers for the cores."
        )
    supervise(scheduler=worker.scheduler.address, topic=name)
    if delivery.holder.key is None:
        keep_freed_memory()
        threadpool_limits(1, "blas")
        delivery.holder.of(cloudpickle.loads(delivery.packed))
    function, job = cloudpickle.loads(packed)
    with listening(partial(_send_note, worker, name)):
        return guarded(function, delivery.holder.value, job)


def _notes_topic(name: str) -> str:
    return f"{name}-notes"


def _send_note(worker: Any, name: str, note: Any) -> None:
    """Dask cannot stop a job that is running, so one whose command has ended stops itself here."""
    if worker.state.tasks[worker.get_current_task()].state == "cancelled":
        raise WorldModelsError("The command that sent this job has ended.")
    worker.log_event(_notes_topic(name), note)
