"""Kills, dead workers, full disks and shared folders, with real processes."""

import errno
import functools
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest

import worldmodels
from tests.toy import QUICK, TOY, contents, printed_by, same_contents, start, toy, wm
from worldmodels import WorldModelsError
from worldmodels.store import parts, weights
from worldmodels.store.atomic import locked

MANY = ["record", "-c", TOY, "-d", "run", "-n", 600]


def wait_for(condition, process=None):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        assert process is None or process.poll() is None, process.stderr.read()
        time.sleep(0.002)


def saved_parts():
    return len(list(Path("run/rollouts.h5.parts").glob("0*.h5")))


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def same_run(first, second):
    kinds = ("vae", "memory", "controller", "agent")
    models = [
        [weights.load(Path(f, f"{k}.safetensors"), k).identity for k in kinds]
        for f in (first, second)
    ]
    tables = [
        [p.read_text() for p in sorted(Path(f).glob("logs/[!t]*.csv"))] for f in (first, second)
    ]
    data = all(
        same_contents(Path(first, n), Path(second, n)) for n in ("rollouts.h5", "latents.h5")
    )
    return data and models[0] == models[1] and tables[0] == tables[1]


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
def test_a_stopped_recording_leaves_no_child_and_resumes(stop):
    # A shell's background jobs inherit an ignored SIGINT, which a terminal's commands do not.
    hear = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    process = start(*MANY, "--workers", 2, start_new_session=True, preexec_fn=hear)
    wait_for(lambda: saved_parts() >= 5, process)
    children = psutil.Process(process.pid).children(recursive=True)
    # Ctrl-C goes to the whole group.
    os.killpg(process.pid, stop) if stop == signal.SIGINT else process.send_signal(stop)
    _, errors = process.communicate(timeout=60)
    assert len(children) >= 2
    wait_for(lambda: all(map(gone, children)))
    assert process.returncode != 0
    assert "Traceback" not in errors
    assert 40 <= worldmodels.info("run/rollouts.h5")["episodes"] < 600

    seeds = contents(worldmodels.record(TOY, "run", episodes=600, **QUICK))["per_episode/seed"]
    assert (seeds - seeds[0]).tolist() == list(range(600))


@pytest.mark.slow
def test_wm_run_killed_in_each_stage_ends_as_if_unbroken():
    command = ["run", "-c", TOY, "-d", "run", "--workers", 1, "--set", "run.rounds=2"]
    for file in [
        "rollouts.h5.parts",
        "vae.safetensors",
        ".latents.h5.next",
        "memory.safetensors",
        "controller.safetensors",
    ]:
        process = start(*command)
        wait_for(Path("run", file).exists, process)
        process.kill()
        process.communicate()
    printed_by(*command)
    worldmodels.run(TOY, "unbroken", overrides={"run.rounds": 2}, **QUICK)
    assert same_run("run", "unbroken")


@pytest.mark.slow
def test_a_failure_at_any_write_of_a_run_loses_and_changes_nothing(monkeypatch):
    """Each attempt fails at one more rename than the last did, until every one has failed once."""
    config, rename, failed = toy(run={"rounds": 2}), os.replace, set()

    def replace(source, target):
        moment = (str(target), Path(source).read_bytes())
        if moment not in failed and "timing" not in str(target):
            failed.add(moment)
            raise OSError(errno.ENOSPC, "full")
        rename(source, target)

    worldmodels.run(config, "unbroken", **QUICK)
    monkeypatch.setattr(os, "replace", replace)
    for _ in range(200):
        try:
            worldmodels.run(config, "run", **QUICK)
            break
        except WorldModelsError as error:
            assert "No space left on device" in str(error)
    assert len(failed) > 40
    assert same_run("run", "unbroken")


@pytest.mark.slow
@pytest.mark.parametrize("room", [20_000, 150_000])
def test_a_write_that_runs_out_of_room_keeps_every_saved_episode(room):
    """The smaller limit stops a part, and the larger one the join."""
    command = ["record", "-c", TOY, "-d", "run", "-n", 400, "--workers", 1]
    worldmodels.record(TOY, "run", episodes=8, **QUICK)
    result = wm(
        *command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    )
    assert result.returncode == 1
    assert result.stderr.startswith("Error: Cannot write")
    assert len(result.stderr.splitlines()) == 1
    assert worldmodels.info("run/rollouts.h5")["episodes"] == (8 if room == 20_000 else 408)
    resumed = worldmodels.record(TOY, "run", episodes=400, **QUICK)
    assert same_contents(resumed, worldmodels.record(TOY, "whole", episodes=408, **QUICK))
    assert not parts.folder(resumed).exists()


@pytest.mark.slow
def test_a_read_only_folder_can_be_evaluated_but_not_trained(finished):
    prefix = []
    if os.geteuid() == 0:  # root ignores permissions unless it gives that power up
        if not shutil.which("setpriv"):
            pytest.skip("needs setpriv when run as root")
        prefix = ["setpriv", "--bounding-set=-dac_override"]
    for path in [finished, *finished.rglob("*")]:
        path.chmod(0o555)
    refused = wm("record", "-d", finished, "--workers", 1, prefix=prefix)
    assert refused.returncode == 1
    assert "Cannot write" in refused.stderr and "Permission denied" in refused.stderr
    assert wm("eval", "-d", finished, "-n", 1, "--workers", 1, prefix=prefix).returncode == 0
    for path in [finished, *finished.rglob("*")]:
        path.chmod(0o755)


def test_two_commands_in_one_run_folder(finished):
    with locked(finished / ".lock", finished):
        result = wm("train-mem", "-d", finished)
        assert worldmodels.evaluate(None, finished, episodes=1, **QUICK)["episodes"] == 1
    assert result.returncode == 1
    assert "in use by another command" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "message"), [("raise", "the wheels came off"), ("die", "died 3 times")]
)
def test_a_failing_worker_is_reported(how, message):
    config = toy("Failing", general={"env_kwargs": {"how": how}})
    with pytest.raises(WorldModelsError, match=message):
        worldmodels.record(config, "run", workers=2, quiet=True)


@pytest.mark.slow
def test_a_worker_that_dies_once_changes_nothing(tmp_path, caplog):
    (tmp_path / "fuse").touch()
    config = toy("Failing", general={"env_kwargs": {"how": "die", "fuse": str(tmp_path / "fuse")}})
    shaken = worldmodels.record(config, "shaken", episodes=40, workers=2, quiet=True)
    assert "being repeated" in caplog.text
    assert same_contents(shaken, worldmodels.record(config, "calm", episodes=40, **QUICK))
