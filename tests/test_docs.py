import re
from pathlib import Path

import pytest

import worldmodels
from tests.toy import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.slow
def test_the_python_examples_run():
    page = (ROOT / "docs" / "python.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), {})
    assert worldmodels.info("mine.h5")["transitions"] == 20
    assert Path("pictures/dreams.png").exists()


@pytest.mark.slow
def test_stable_baselines3_trains_in_the_dream():
    page, names = (ROOT / "docs" / "dreams.md").read_text(), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), names)
    learner = names["learner"]
    assert learner.num_timesteps >= 2048 and len(learner.ep_info_buffer) > 0
    assert learner.logger.name_to_value["train/approx_kl"] > 0
    assert names["tics"] > 50
    assert names["observations"].shape == (256, 32)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], file


def test_the_replay_example_runs():
    page, names = (ROOT / "docs" / "replay.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names)
    assert names["batch"].states.shape == (32, 4, 64, 64)
    assert worldmodels.info("snapshot.h5")["replay"]["positions"] == 20
