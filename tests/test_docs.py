import re
import shlex
from pathlib import Path

import click
import pytest

import worldmodels
from tests.toy import ROOT, printed_by
from worldmodels import cli

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FILE_SUFFIXES = {"json", "py", "md", "toml"}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def run_python(page):
    names = {}
    exec("\n".join(blocks(page, "python")), names)
    return names


def command_lines(page):
    """In shell blocks and in running text, without what is [optional]. N and S are numbers."""
    lines = re.findall(r"`(wm [^`]*)`", page.read_text())
    for block in blocks(page, "sh"):
        lines += re.findall(r"(?:^|&& |then: )(wm [^#&\n]*)", block, re.M)
    lines = [re.sub(r" \[.*\]$", "", line) for line in lines]
    return [shlex.split(re.sub(r" [NS]\b", " 1", line)) for line in lines]


@pytest.mark.slow
def test_the_python_examples_run():
    run_python("python.md")
    assert worldmodels.info("mine.h5")["transitions"] == 20
    assert Path("pictures/dreams.png").exists()


@pytest.mark.slow
def test_stable_baselines3_trains_in_the_dream():
    names = run_python("dreams.md")
    learner = names["learner"]
    assert learner.num_timesteps >= 2048 and len(learner.ep_info_buffer) > 0
    assert learner.logger.name_to_value["train/approx_kl"] > 0
    assert names["tics"] > 50
    assert names["observations"].shape == (256, 32)


@pytest.mark.slow
def test_a_table_leads_to_a_forecast_with_bands_and_to_control():
    make_logs, forecast, control = blocks("forecasts.md", "python")
    names = {}
    exec(make_logs, names)
    smaller = "run.report=false", "rnn_training.epochs=2", "rnn_training.steps_per_epoch=50"
    printed = []
    for line in "".join(blocks("forecasts.md", "sh")).splitlines():
        _, *words = shlex.split(line)
        settings = [f"--set={setting}" for setting in smaller if words[0] == "run"]
        printed.append(printed_by(*words, *settings, "--workers", 1))
    *scores, exported = printed
    assert all("level (cm)" in text and "linear model" in text for text in scores)
    assert Path(exported.strip()).is_file()
    exec(forecast, names)
    mean, low, high, _ = (part[0] for part in names["level"])
    assert 20.1 < mean[0] < mean[2] > mean[5]  # pumped three times, then left to drain
    assert (low < mean).all() and (mean < high).all()
    exec(control, names)
    levels = names["levels"]
    assert sum(levels[20:50]) / 30 == pytest.approx(25, abs=0.5) and 35 < max(levels) < 40


def test_the_replay_example_runs():
    assert run_python("learners.md")["batch"].states.shape == (32, 4, 64, 64)
    assert worldmodels.info("snapshot.h5")["replay"]["positions"] == 20


def test_the_config_examples_load():
    examples = [block for page in PAGES for block in blocks(page, "toml")]
    assert examples
    for example in examples:
        Path("example.toml").write_text(example)
        assert worldmodels.load_config("example.toml").stated()


def test_every_command_line_parses():
    lines = [line for page in PAGES for line in command_lines(page) if line != ["wm", "--help"]]
    root = click.Context(cli.wm)
    named = set()
    for _, *words in lines:
        name, command, arguments = cli.wm.resolve_command(root, words)
        named.add(name)
        if not arguments:
            continue  # it is only named
        try:
            command.make_context(name, list(arguments), root)
        except click.UsageError as error:
            only_names_an_option = len(arguments) == 1 and "requires an argument" in str(error)
            assert only_names_an_option, f"wm {shlex.join(words)}: {error.format_message()}"
    assert named == set(cli.wm.commands)


@each_page
def test_every_setting_that_is_named_exists(page):
    sections = "|".join(worldmodels.Config.model_fields)
    named = re.findall(rf"(?<![\w/.-])({sections})\.(\w+)", page.read_text())
    keys = {f"{section}.{key}" for section, key in named if key not in FILE_SUFFIXES}
    assert keys - worldmodels.Config.fields().keys() == set()


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], file
