import contextlib
import pickle
import re
import resource
import shutil

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import worldmodels
from tests.toy import FIXTURES, wm, write_numbered
from worldmodels import WorldModelsError
from worldmodels.store import weights


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))


def replace_states(file, **options):
    del file["states"]
    file.create_dataset("states", **{"shape": (7, 8, 8, 3), "dtype": "u1"} | options)


def link(file):
    del file["states"]
    file["states"] = h5py.ExternalLink("elsewhere.h5", "states")


def virtual(file):
    del file["states"]
    layout = h5py.VirtualLayout((7, 8, 8, 3), "u1")
    layout[:] = h5py.VirtualSource("elsewhere.h5", "states", (7, 8, 8, 3))
    file.create_virtual_dataset("states", layout)


def terabyte(file):
    replace_states(file, shape=(7, 10**6, 10**5, 3), chunks=(1, 8, 8, 3))


def disorder(file):
    file["episodes"][1] = 9


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (link, "as a link"),
        (virtual, "linked to other files"),
        (lambda f: replace_states(f, external=[("raw.bin", 0, 10**4)]), "linked to other files"),
        (terabyte, "the limit is 16 MiB"),
        (lambda f: replace_states(f, chunks=(1, 8, 8, 3)), "does not store them"),
        (lambda f: replace_states(f, dtype=h5py.string_dtype()), "not an array of numbers"),
        (lambda f: replace_states(f, compression=32015, allow_unknown_filter=True), "plugin"),
        (disorder, "episodes must rise"),
        (lambda f: f.attrs.modify("N_TRANSITIONS", 8), "has 7 rows, not 8"),
        (lambda f: f.attrs.modify("N_GAMES", 10**12), "the limit is"),
        (lambda f: f.attrs.modify("STATE_SHAPE", [9, 8, 3]), "states have shape"),
        (lambda f: f.attrs.modify("FORMAT_VERSION", 4), "upgrade worldmodels"),
        (lambda f: f.attrs.create("N_GAMES", "two"), "wrong type"),
        (lambda f: f.pop("rewards"), "no dataset 'rewards'"),
    ],
)
def test_bad_files_are_refused_by_cause(tmp_path, damage, message):
    path = write_numbered(tmp_path / "a.h5", [3, 4])
    shutil.copy(path, "elsewhere.h5")
    with h5py.File(path, "r+") as file:
        damage(file)
    with pytest.raises(WorldModelsError, match=message):
        worldmodels.info(path)
    assert re.search(message, wm("info", path, preexec_fn=capped).stderr)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train-vae", "record", "export"])
def test_a_terabyte_is_refused_by_other_commands_too(tmp_path, command):
    path = write_numbered(tmp_path / "a.h5", [3, 4])
    with h5py.File(path, "r+") as file:
        terabyte(file)
    result = wm(command, path, *["out"] * (command == "export"), preexec_fn=capped)
    assert (result.returncode, "the limit is 16 MiB" in result.stderr) == (1, True)


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return write_numbered(tmp_path_factory.mktemp("good") / "good.h5", [3, 4])


@settings(max_examples=40)
@given(st.floats(0, 0.999))
def test_a_file_cut_short_is_refused(good, share):
    whole, cut = good.read_bytes(), good.with_name("cut.h5")
    cut.write_bytes(whole[: int(len(whole) * share)])
    with pytest.raises(WorldModelsError, match=r"cut short|not an HDF5"):
        worldmodels.info(cut)


@pytest.mark.slow
@settings(max_examples=300)
@given(st.lists(st.tuples(st.floats(0, 0.9999), st.integers(0, 255)), min_size=1, max_size=8))
def test_changed_bytes_give_the_same_episodes_or_a_refusal(good, changes):
    data, expected = bytearray(good.read_bytes()), worldmodels.info(good)
    used = np.flatnonzero(data)
    for place, value in changes:
        data[used[int(place * len(used))]] = value
    good.with_name("fuzzed.h5").write_bytes(data)
    with contextlib.suppress(WorldModelsError):
        found = worldmodels.info(good.with_name("fuzzed.h5"))
        assert all(found[key] == expected[key] for key in ("transitions", "mean_return"))


class Bomb:
    def __reduce__(self):
        return open, ("exploded", "w")


def test_a_pickle_is_never_loaded(tmp_path):
    (tmp_path / "old.ckpt").write_bytes(pickle.dumps(Bomb()))
    with pytest.raises(WorldModelsError, match="must be retrained"):
        weights.load(tmp_path / "old.ckpt", "vae")
    assert not (tmp_path / "exploded").exists()


@settings(max_examples=150)
@given(st.integers(0, 4000), st.integers(32, 126))
def test_a_changed_agent_file_loads_or_is_refused(tmp_path_factory, place, value):
    data = bytearray((FIXTURES / "v1" / "agent.safetensors").read_bytes())
    data[place] = value
    path = tmp_path_factory.getbasetemp() / "fuzzed.safetensors"
    path.write_bytes(data)
    try:
        worldmodels.load_agent(path).reset()
    except WorldModelsError as error:
        assert str(error)
