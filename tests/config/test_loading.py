import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.test_docs import blocks
from tests.toy import FIXTURES, ROOT
from worldmodels import Config, WorldModelsError, load_config
from worldmodels.config.assignments import parse_assignments
from worldmodels.config.crop import parse_crop
from worldmodels.config.loading import preset_names
from worldmodels.config.schema import at_round

TOML = '# é\n[vae_training]\nlearning_rate = 1e-4\nbatch_size = "7"\n'
JSON = '{\n"vae_training": {"learning_rate": "1e-4", "batch_size": 7.0}\n}\n'


@pytest.mark.parametrize("name", preset_names())
def test_presets_are_valid_and_differ_from_the_defaults(name):
    assert load_config(name) != Config()


def test_the_manual_has_the_papers_sizes(tmp_path):
    (tmp_path / "paper.toml").write_text(*blocks("method.md", "toml"))
    config = load_config(tmp_path / "paper.toml")
    assert config.vae_training.latent_space_dim == 32
    assert (config.vae_training.channels, config.vae_training.decoder) == (32, "paper")
    assert (config.rnn_training.hidden_units, config.rnn_training.n_gaussians) == (256, 5)
    assert (config.es_training.world, config.es_training.popsize) == ("real", 64)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"), [("mön café.TOML", TOML), ("a b.JSON", JSON), ("c.txt", JSON)]
)
def test_a_config_as_people_save_it(tmp_path, encoding, newline, name, text):
    (tmp_path / name).write_bytes(text.replace("\n", newline).encode(encoding))
    clean = Config(vae_training={"learning_rate": 0.0001, "batch_size": 7})
    assert load_config(tmp_path / name) == clean


def test_every_classic_key_is_read():
    classic = json.loads((FIXTURES / "classic_config.json").read_text())
    flat = load_config(FIXTURES / "classic_config.json").flat()
    for section, values in classic.items():
        for key, value in values.items():
            assert flat[f"{section}.{key}"] in (value, [value])
    assert (flat["run.learner"], flat["es_training.components"]) == ("paper", 48)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"vae_training.learning_rat": 1}, "Did you mean vae_training.learning_rate"),
        ({"vae_trainig.epochs": 1}, "Did you mean vae_training"),
        ({"general.popsize": 1}, "Did you mean es_training.popsize"),
        ({"popsize": 1}, "Did you mean es_training.popsize"),
        ({"es_training.popsize": 1}, r"es_training.popsize = 1: must be .* 2"),
        ({"rnn_training.terminal_prob": 2}, r"terminal_prob = 2: must be .* 1"),
        ({"vae_training.epochs": [1, -1]}, r"vae_training.epochs = -1: must be .* 0"),
        ({"vae_training.batch_size": True}, "batch_size = True: must be a number"),
        ({"vae_training.learning_rate": "nan"}, "learning_rate = 'nan': must be a finite"),
        ({"general.state_shape": [64, 64, 2]}, "state_shape = .*1 or 3"),
        ({"general.crop_range": "__import__('os')"}, "crop_range = .*three slices"),
        ({"es_training.world": "sky"}, "'dream' or 'real'"),
    ],
)
def test_mistakes_are_named(overrides, message):
    with pytest.raises(WorldModelsError, match=message):
        load_config("tiny", overrides)


@pytest.mark.parametrize("text", ["[general", '{"general": {"seed": 1, "seed": 2}}', "[1, 2]"])
def test_a_broken_file_is_named(tmp_path, text):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(WorldModelsError, match=r"bad\.json"):
        load_config(tmp_path / "bad.json")


def test_an_empty_file_is_not_taken_for_the_defaults(tmp_path):
    (tmp_path / "lost.toml").touch()
    with pytest.raises(WorldModelsError, match="is empty"):
        load_config(tmp_path / "lost.toml")


def test_set_options():
    options = ["run.rounds=2", "general.crop_range=[1:9, :]", "recording.episodes=[3,4]"]
    options += ["general.env_kwargs.hard=True", "general.game_name=ALE/Pong-v5"]
    config = load_config("tiny", parse_assignments(options))
    assert (config.run.rounds, config.general.crop_range) == (2, "[1:9, :]")
    assert config.general.env_kwargs == {"hard": True}
    assert config.general.game_name == "ALE/Pong-v5"
    assert [at_round(config.recording.episodes, r) for r in (1, 2, 3)] == [3, 4, 4]


@pytest.mark.parametrize("text", ["0", "1.10", "1e3", "true", "NaN", "2024-01-02", "1_000"])
def test_a_text_key_takes_what_was_typed(text):
    keys = [key for key, value in Config().flat().items() if key.endswith(("_path", "_dir"))]
    keys += ["general.observation_key", "general.generating_agent", "c51.world_model"]
    for key in keys:
        preset = "cartpole-c51" if key.startswith("c51") else "tiny"
        assert load_config(preset, parse_assignments([f"{key}={text}"])).flat()[key] == text
    views = parse_assignments([f"general.views={text}"])
    assert load_config("hexagon-c51", views).general.views == (text,)


def test_a_tuples_entries_are_named_by_number():
    assert load_config("tiny", {"general.observation_key": 1}).general.observation_key == "1"
    views = parse_assignments(["general.views=[0, 2]"])
    assert load_config("hexagon-c51", views).general.views == ("0", "2")


@pytest.mark.parametrize("overrides", [{}, {"general.seed": 1}, {"general.state_shape": [4]}])
def test_patches_that_do_not_suit_their_own_file_are_refused(overrides):
    Path("mine.toml").write_text("[vae_training]\npatch_size = 7")
    with pytest.raises(WorldModelsError, match="patch_size = 7: must divide"):
        load_config("mine.toml", overrides)


def documented():
    """Each key's text in the column of defaults. A row may hold several keys."""
    found = {}
    for part in re.split(r"^#+ ", (ROOT / "docs" / "config.md").read_text(), flags=re.M)[2:]:
        sections = re.findall(r"`(\w+)`", part.partition("\n")[0])
        for names, cell in re.findall(r"^\| (`.*?) \| (.*?) \|", part, flags=re.M):
            names = re.findall(r"`([\w.]+)`", names)
            texts = re.findall(r"(?:`.*?`|[^,`]|,(?=\d))+", cell)
            texts = texts if len(texts) == len(names) else [cell] * len(names)
            for name, text in zip(names, texts, strict=True):
                for key in [name] if "." in name else [f"{s}.{name}" for s in sections]:
                    assert key not in found, key
                    found[key] = text.strip()
    return found


def defaults_of(values):
    """Those of the keys that its method reads."""
    config = load_config(values)
    left_out = config.stated().keys() | config.unread()
    return {key: value for key, value in config.flat().items() if key not in left_out}


def test_the_docs_list_every_key_with_its_default():
    texts = documented()
    assert texts.keys() == Config.fields().keys()
    others = [{"extends": "paper"}, *({"run.learner": x} for x in ("c51", "muzero", "alphazero"))]
    cases = [
        ("vectors", defaults_of({"general.state_shape": [4]})),
        ("pixels", defaults_of({})),
        *(("others", defaults_of(method)) for method in others),
    ]
    variants = [{"run.steps": 5000}, {"vae_training.kind": "conv"}]
    samples = [defaults for _, defaults in cases] + [defaults_of(x) for x in variants]
    for key, cell in texts.items():
        usual, *special = cell.split("; ")
        by_case = dict(text.split(" ", 1) for text in special)
        assert by_case.keys() <= {"pixels", "others"}, key
        seen = [sample[key] for sample in samples if key in sample]
        pairs = [(by_case.get(case, usual), x[key]) for case, x in cases if key in x]
        for text, default in pairs or [(usual, Config().flat()[key])]:
            if re.fullmatch(r"`[^`]*`|-?[\d.,]+", text):
                literal = re.sub(r"`|,(?=\d)", "", text)
                (value,) = parse_assignments([f"{key}={literal}"]).values()
                assert default in (value, [value]), key
            else:
                follows_from_others = any(value != seen[0] for value in seen)
                assert default is None or follows_from_others, key


bound = st.none() | st.integers(-999, 999)


@given(st.lists(st.tuples(bound, bound, bound.filter(lambda n: n != 0)), min_size=1, max_size=3))
def test_crops_parse_as_python_would(parts):
    text = ", ".join(":".join("" if n is None else str(n) for n in part) for part in parts)
    assert parse_crop(f"[{text}]") == tuple(slice(*part) for part in parts)


@given(st.text() | st.text("0123456789:,-[] ."))
def test_any_text_is_slices_or_a_value_error(text):
    try:
        slices = parse_crop(text)
    except ValueError as error:
        assert str(error).startswith("must")
    else:
        assert len(slices) == (
            text.count(",") + 1 - text.rstrip("] \t").endswith(",") if ":" in text else 0
        )


@pytest.mark.parametrize(
    "overrides",
    [
        {"vae_training.keypoints": 4},
        {"general.state_shape": [84, 84, 1]},
        {"general.state_shape": [4]},
    ],
)
def test_a_presets_patches_give_way_unless_they_are_asked_for(overrides, caplog):
    assert load_config("carracing", overrides).vae_training.patch_size == 0
    assert caplog.text.count("patch_size is 0 in place of 8") == 1
    with pytest.raises(WorldModelsError, match="patch_size"):
        load_config("carracing", overrides | {"vae_training.patch_size": 8})
