import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import worldmodels
from tests.clusters import dask_cluster
from tests.suites.toy_suite import SMALL, TOY
from tests.toy import QUICK, printed_by
from worldmodels import WorldModelsError, seeding
from worldmodels.config.trust import cache_folder
from worldmodels.pipeline import loop
from worldmodels.store import metrics
from worldmodels.suites import aggregates, results
from worldmodels.suites import run as suite_run
from worldmodels.suites.protocol import SUITES, Settings
from worldmodels.workers import jobs

BOTH = {"tasks": ["Harvest", "Ledge"], "seeds": [0, 1]}


@pytest.fixture(scope="module", autouse=True)
def _toy_suite():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SUITES, "toy", TOY)
        yield


@pytest.fixture
def no_picture(monkeypatch):
    monkeypatch.setattr(results, "_draw", lambda *_: None)


def bench(folder, **options):
    return worldmodels.bench("toy", folder, **SMALL | QUICK | {"tasks": ["Ledge"]} | options)


def scores_in(folder, **wanted):
    """Without the times."""
    rows = metrics.read_rows(Path(folder, "scores.csv"))
    rows = [row for row in rows if all(row[name] == x for name, x in wanted.items())]
    return sorted([x for name, x in row.items() if "seconds" not in name] for row in rows)


@pytest.fixture(scope="module")
def whole(tmp_path_factory, _toy_suite):
    folder = tmp_path_factory.mktemp("suite")
    return folder, bench(folder, **BOTH)


def test_the_tables_and_arrays_agree_with_the_runs_returns(whole):
    folder, result = whole
    stored = [
        [json.loads((folder / task / seed / "scores.json").read_text()) for task in BOTH["tasks"]]
        for seed in ("seed0", "seed1")
    ]
    returns = np.array(
        [[[np.mean(x["returns"]) for x in run["evaluations"]] for run in seed] for seed in stored]
    )
    normalised = (returns - np.array([[1], [-5]])) / np.array([[2], [10]])
    with np.load(folder / "scores.npz") as arrays:
        assert arrays["returns"] == pytest.approx(returns)
        assert arrays["curves"] == pytest.approx(normalised)
        assert arrays["scores"] == pytest.approx(normalised[..., -1])
        assert arrays["steps"].tolist() == [60, 120, 180, 240, 300]
        assert arrays["tasks"].tolist() == BOTH["tasks"]
    rows = metrics.read_rows(folder / "scores.csv")
    assert metrics.column(rows, "normalised") == pytest.approx(normalised.ravel(), rel=1e-5)
    assert [row["episodes"] for row in rows[:5]] == ["3", "3", "3", "3", "4"]
    assert (np.diff(metrics.column(rows[:5], "training_core_seconds")) >= 0).all()

    ours, old = result["summary"]  # the method that lacks a task has no mean
    assert ours["iqm"] == pytest.approx(np.sort(normalised[..., -1].ravel())[1:3].mean())
    assert ours["mean_low"] < ours["mean"] < ours["mean_high"]
    at_the_end = aggregates.interval(aggregates.mean, normalised[..., -1])
    assert (ours["mean_low"], ours["mean_high"]) == pytest.approx(at_the_end)
    assert old == {"method": "Old", "steps": 100_000, "mean": 0.75, "median": 0.75}
    assert [row["Partial"] for row in result["tasks"]] == [1, None]
    assert result["departures"] == ["300 steps in place of 100,000"]
    assert (folder / "curves.png").exists()


def test_a_step_is_scored_with_the_last_agent_that_had_learned_from_no_more(whole, monkeypatch):
    """The agents are those of a plain run, so evaluation does not touch training either."""
    run = whole[0] / "Ledge/seed1"
    evaluations = json.loads((run / "scores.json").read_text())["evaluations"]
    assert [each["learned_from"] for each in evaluations] == [60, 60, 160, 160, 300]
    validate = loop.validate

    def validate_and_copy(folder, candidate):
        validate(folder, candidate)
        shutil.copytree(folder.path, f"after{candidate.row['env_steps']}")

    monkeypatch.setattr(loop, "validate", validate_and_copy)
    closing = {"run.report": False, "run.eval_episodes": 0}
    worldmodels.run(run / "config.toml", "plain", overrides=closing, **QUICK)
    for each in evaluations:
        count = len(each["returns"])
        assert each["first_seed"] + count in seeding.TEST_SEEDS
        agent = f"after{each['learned_from']}"
        again = worldmodels.evaluate(None, agent, episodes=count, seed=each["first_seed"], **QUICK)
        assert again["returns"] == pytest.approx(each["returns"], abs=1e-4)
    assert len({each["first_seed"] for each in evaluations}) == 5


def test_only_the_episodes_of_the_curve_are_cut(whole, monkeypatch, no_picture):
    monkeypatch.setattr(suite_run, "CURVE_DECISIONS", 4)
    bench("suite")
    rows = metrics.read_rows(Path("suite/scores.csv"))
    assert [row["cut_short"] for row in rows] == ["3", "3", "3", "3", "0"]
    unbroken = scores_in(whole[0], task="Ledge", seed="0", steps="300")
    assert scores_in("suite", steps="300") == unbroken


def test_a_finished_run_keeps_only_its_agent_and_logs(whole):
    run = whole[0] / "Ledge/seed0"
    kept = {path.name for path in run.iterdir() if not path.name.startswith(".")}
    assert kept == {"run.json", "config.toml", "agent.safetensors", "scores.json", "logs"}
    assert worldmodels.evaluate(None, run, episodes=1, **QUICK)["episodes"] == 1


@pytest.mark.parametrize(
    ("module", "name", "call"),
    [(loop, "validate", 2), pytest.param(suite_run, "_free_disk", 1, marks=pytest.mark.slow)],
)
def test_an_interrupted_suite_ends_as_an_unbroken_one(whole, module, name, call, no_picture):
    original = getattr(module, name)
    calls = []

    def interrupted(*arguments):
        original(*arguments)
        calls.append(name)
        if len(calls) == call:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, name, interrupted)
        bench("suite")
    bench("suite")
    assert scores_in("suite") == scores_in(whole[0], task="Ledge", seed="0")


def test_a_finished_suite_trains_nothing_and_prints_its_part(whole, monkeypatch, no_picture):
    shutil.copytree(whole[0], "suite")
    monkeypatch.setattr(suite_run.SuiteRun, "__call__", None)
    settings = [f"--set={key}={json.dumps(x)}" for key, x in SMALL["overrides"].items()]
    sizes = "--steps", 300, "-n", 4, "--workers", 1
    text = printed_by(
        "bench", "toy", "-d", "suite", "--tasks=Ledge", "--seeds=0-1", *sizes, *settings
    )
    assert "best-normalised score" in text and "95% interval" in text and "300 steps" in text
    assert "Ledge" in text and "Harvest" not in text
    assert scores_in("suite") == scores_in(whole[0])
    with pytest.raises(WorldModelsError, match="begun with steps = 300, not 400"):
        bench("suite", steps=400)


def test_a_run_that_fails_is_named_and_the_others_go_on(whole, monkeypatch, caplog):
    monkeypatch.setattr(TOY.__class__, "_table", dict(reversed(TOY._table.items())))
    with pytest.raises(WorldModelsError, match=r"1 of 2 runs failed.*Breaking, seed 0"):
        bench("suite", tasks=["Breaking", "Ledge"])
    assert "a gear is stuck" in caplog.text
    assert scores_in("suite") == scores_in(whole[0], task="Ledge", seed="0")
    assert not Path("suite/summary.csv").exists()


def test_an_error_of_any_kind_ends_only_its_own_run(monkeypatch, caplog):
    def exhausted(*_, **__):
        raise MemoryError

    monkeypatch.setattr(suite_run.running, "train", exhausted)
    with pytest.raises(WorldModelsError, match="2 of 2 runs failed"):
        bench("suite", seeds=[0, 1])
    assert "in exhausted\n" in caplog.text and "MemoryError" in caplog.text


def test_a_clusters_worker_keeps_a_finished_run_that_nobody_waits_for(whole):
    def ended(_):
        raise WorldModelsError("The command has ended.")

    kept = shutil.copytree(whole[0] / "Ledge/seed0", cache_folder() / "suites/name")
    settings = Settings.of(TOY, **SMALL)
    job = suite_run.SuiteRun(TOY, settings, "Ledge", 0, Path("unused"), "cpu", "name")
    with jobs.listening(ended), pytest.raises(WorldModelsError, match="has ended"):
        job()
    scores = (kept / "scores.json").read_bytes()
    assert job().files["scores.json"] == scores and not kept.exists()


def test_a_trained_agent_in_the_first_round_is_a_departure():
    key = "general.generating_agent"
    found = [Settings.of(TOY, None, None, {key: x}).departures() for x in ("random", "expert")]
    assert found == [[], [f"{key} = 'expert'"]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tasks": ["Pong"]}, "toy has no task 'Pong'. Choose from Harvest"),
        ({"tasks": []}, "No task"),
        ({"seeds": [1, 1]}, "seeds must be different"),
        ({"steps": 0}, "steps must be at least 5"),
        ({"episodes": 0}, "episodes must be"),
        ({"workers": 0}, "workers must be"),
        ({"overrides": {"run.steps": 5}}, "--steps takes the place"),
        ({"overrides": {"es_training.validation_episodes": 5}}, "protocol fixes"),
        ({"overrides": {"vae_training.ckpt_path": "../../../mine"}}, "protocol fixes"),
        ({"overrides": {"plan.horizon": 5}}, "no effect on a suite"),
        ({"overrides": {"run.colour": 5}}, "run.colour"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(options, message):
    with pytest.raises(WorldModelsError, match=message):
        bench("suite", **options)
    assert not Path("suite").exists()


def test_a_folder_that_holds_something_else_is_refused():
    Path("scores.csv").write_text("mine")
    with pytest.raises(WorldModelsError, match="holds something else"):
        bench(".")


def test_every_task_is_a_registered_environment():
    import ale_py  # noqa: F401

    for name in "atari100k", "dmc", "dmc-pixels", "gym":
        suite = SUITES[name]
        assert {suite.env_id.format(task) for task in suite.tasks()} <= gym.registry.keys()


@pytest.mark.slow
def test_local_workers_give_the_same_scores(whole, no_picture):
    bench("suite", seeds=[0, 1], workers=2)
    assert scores_in("suite") == scores_in(whole[0], task="Ledge")


@pytest.mark.slow
def test_a_cluster_gives_the_same_scores_and_sends_the_agents(whole, tmp_path_factory, no_picture):
    with dask_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.add_worker()
        bench("suite", seeds=[1], workers=None, cluster=cluster.address)
    assert scores_in("suite") == scores_in(whole[0], task="Ledge", seed="1")
    agent = "Ledge/seed1/agent.safetensors"
    assert Path("suite", agent).read_bytes() == (whole[0] / agent).read_bytes()
    assert list((cache_folder() / "suites").iterdir()) == []
