"""A real Dask scheduler and its workers, on loopback, each in a folder of its own."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from types import SimpleNamespace

from tests.test_faults import wait_for
from tests.toy import ROOT

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@contextmanager
def dask_cluster(home):
    processes = []

    def launch(*arguments):
        folder = home / str(len(processes))
        folder.mkdir()
        command = [sys.executable, "-m", "dask", *map(str, arguments), *LOOPBACK]
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        with (folder / "log").open("w") as log:
            processes.append(subprocess.Popen(command, cwd=folder, env=environment, stderr=log))
        return processes[-1], folder / "log"

    def add_worker(threads=1):
        process, log = launch("worker", address, "--nthreads", threads, "--no-nanny")
        wait_for(lambda: "Registered to" in log.read_text())
        return process

    try:
        file = home / "scheduler.json"
        scheduler, _ = launch("scheduler", "--port", 0, "--scheduler-file", file)
        wait_for(lambda: file.exists() and file.read_text().endswith("}"))
        address = json.loads(file.read_text())["address"]
        yield SimpleNamespace(address=address, add_worker=add_worker, scheduler=scheduler)
    finally:
        for process in processes:
            process.kill()
            process.wait()
