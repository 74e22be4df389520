"""A signal or an exception at any write leaves the old file or the new, and is not swallowed."""

import errno
import itertools
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.toy import contents, write_numbered
from worldmodels import StoreTransitions, WorldModelsError
from worldmodels.episode import Ending, Episode
from worldmodels.replay import ReplayBuffer
from worldmodels.store import building, hdf5_output, minari, parts, rewriting
from worldmodels.store.recording import Recording
from worldmodels.store.writer import EpisodeWriter

PATH = Path("work/a.h5")
EPISODE = Episode(
    np.full((2, 8, 8, 3), 7, np.uint8), np.ones((2, 1), int), np.ones(2), Ending.TERMINATED
)


def throw(error):
    raise error


FAULTS = [
    (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
    (lambda: signal.raise_signal(signal.SIGTERM), SystemExit),
    (lambda: throw(MemoryError()), MemoryError),
    (lambda: throw(OSError(errno.ENOSPC, "full")), WorldModelsError),
]


@pytest.fixture(autouse=True)
def _handlers_of_the_command():
    handlers = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: lambda *_: sys.exit(143)}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    yield
    after = {number: signal.signal(number, handler) for number, handler in before.items()}
    assert after == handlers


def add_a_part():
    with Recording(PATH) as file:
        header = file.header
    parts.write_part(PATH, 2, header, [EPISODE])


def snapshot():
    buffer = ReplayBuffer(20)
    buffer.add(EPISODE)
    buffer.save("work/snapshot.h5")


def export():
    with Recording(PATH) as file:
        minari.write(file, Path("work/out-v0"), lambda: None)


def reanalyse():
    rewriting.replace_columns(PATH, [(1, replace(EPISODE, per_step={"value": np.ones(2)}))])


def files():
    found = (path for path in Path("work").rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in found if path.suffix != ".lock"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "work",
    [
        add_a_part,
        lambda: parts.join(PATH),
        snapshot,
        export,
        reanalyse,
        lambda: rewriting.remove_episodes(PATH, [0]),
    ],
    ids=["part", "join", "snapshot", "export", "reanalyse", "drop"],
)
def test_a_fault_at_every_write_in_turn_is_raised_and_changes_nothing(monkeypatch, request, work):
    write_numbered(PATH, [3, 2])
    joining = request.node.callspec.id == "join"
    if joining:
        add_a_part()
    before = files()
    write_all = hdf5_output._Deferring.write_all
    writes = []

    def faulty(stream, data):
        writes.append(len(data))
        if len(writes) == moment:
            fault()
        write_all(stream, data)

    monkeypatch.setattr(hdf5_output._Deferring, "write_all", faulty)
    # The join gets every fault at every write. Elsewhere the faults take turns.
    for moment in itertools.count(1):
        for fault, expected in FAULTS if joining else [FAULTS[moment % 4]]:  # noqa: B007
            writes.clear()
            try:
                work()
            except expected:
                assert files() == before
                continue
            assert 5 < len(writes) < moment, "the fault was swallowed"
            assert files() != before
            return


def test_parts_stay_if_the_joined_file_differs_from_them(monkeypatch):
    write_numbered(PATH, [3, 2])
    add_a_part()
    before = files()
    extend = building._extend
    for name in "states", "actions", "rewards", "per_episode/ending":

        def lossy(dataset, rows, name=name):
            extend(dataset, np.zeros_like(rows[:]) if dataset.name == f"/{name}" else rows)

        monkeypatch.setattr(building, "_extend", lossy)
        with pytest.raises(WorldModelsError, match="did not read back the same"):
            parts.join(PATH)
        assert files() == before


def test_ctrl_c_just_as_an_episode_is_saved_does_not_double_it(monkeypatch):
    write_part = parts.write_part

    def interrupted(*arguments):
        write_part(*arguments)
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(parts, "write_part", interrupted)
    with pytest.raises(KeyboardInterrupt), StoreTransitions("a.h5") as store:
        store.on_step(np.zeros(3), 1, 0.5, terminated=True)
    assert contents("a.h5")["rewards"].tolist() == [0.5]


def test_a_second_export_to_one_folder_is_turned_away():
    write_numbered(PATH, [3])
    Path("work/out-v0").mkdir()
    refusals = []

    def meanwhile():
        with pytest.raises(WorldModelsError, match="in use") as refusal:
            export()
        refusals.append(refusal)

    with Recording(PATH) as file:
        minari.write(file, Path("work/out-v0"), meanwhile)
    assert len(refusals) == 1
    assert contents("work/out-v0/data/main_data.hdf5")["episode_0/rewards"].tolist() == [0, 0.5, 1]


def test_nothing_open_is_replaced_and_nothing_is_renamed_onto_a_folder(monkeypatch):
    """Windows refuses both."""

    rename = Path.replace

    def strict(source, target):
        open_now = {Path(file.path) for file in psutil.Process().open_files()}
        assert not target.is_dir() and not {source, target} & open_now
        return rename(source, target)

    monkeypatch.setattr(Path, "replace", strict)
    write_numbered(PATH, [3, 2])
    with EpisodeWriter(PATH) as writer:
        writer.add([EPISODE])
    Path("work/out-v0").mkdir()
    export()
    reanalyse()
    rewriting.remove_episodes(PATH, [0])
    assert contents(shutil.copy(PATH, "b.h5"))["per_step/value"][:2].tolist() == [1, 1]
