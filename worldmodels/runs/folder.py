"""A run folder: its files, its config, and which round it is in."""

import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from worldmodels.config import trust
from worldmodels.config.loading import ConfigSource, Loaded, kept_by, load, preset_names
from worldmodels.config.methods import DEFAULT_PRESET
from worldmodels.config.schema import Config, General
from worldmodels.config.writing import as_toml, edited
from worldmodels.envs import given
from worldmodels.episode import Episode
from worldmodels.errors import WorldModelsError
from worldmodels.models import checkpoints
from worldmodels.progress import log
from worldmodels.replay.history import has_signal
from worldmodels.runs import migration, state
from worldmodels.runs.logs import Logs
from worldmodels.runs.state import RunState
from worldmodels.store import metrics, parts, weights
from worldmodels.store.atomic import write_bytes
from worldmodels.store.recording import Recording
from worldmodels.text import read_text
from worldmodels.weights import Weights
from worldmodels.workers.compute import Compute

RUN_FILE = "run.json"
CONFIG_FILE = "config.toml"
RECORDING_FILE = "rollouts.h5"
AGENT_FILE = "agent.safetensors"
LATEST_FILE = "latest.safetensors"
NO_CONTROLLER = (
    "Its recording has no rewards to learn from. `wm predict` and load_model use V and M, and "
    "load_agent acts in them with set points to track, or with plan=True and a goal or a cost."
)


@dataclass
class RunFolder:
    path: Path
    config: Config
    state: RunState = field(default_factory=RunState)
    changes: dict[str, Any] = field(default_factory=dict)  # the stored values of changed settings
    warnings: tuple[str, ...] = ()  # from loading the config
    compute: Compute = field(default_factory=Compute)
    callbacks: Sequence[object] = ()  # the user's, for this command
    # How many of the recording's first episodes this command has written, or has checked.
    sound_episodes: int = 0

    def __post_init__(self) -> None:
        self.rollouts = self.path / RECORDING_FILE
        self.latents = self.path / "latents.h5"
        self.vae = self.file(self.config.vae_training.ckpt_path)
        self.memory = self.file(self.config.rnn_training.ckpt_path)
        self.controller = self.file(self.config.es_training.mind_path)
        self.best = self.path / AGENT_FILE
        self.latest = self.path / LATEST_FILE  # of a learner on the replay buffer
        self.vae_state = self.path / "resume/vae.safetensors"
        self.memory_state = self.path / "resume/memory.safetensors"
        self.earlier_memory_state = self.path / "resume/carried_memory.safetensors"
        self.control_state = self.path / "resume/actor_critic.safetensors"
        self.finish_state = self.path / "resume/finish.safetensors"
        self.learner_state = self.path / "resume/learner.safetensors"
        self.validated_best = self.path / "agent.validated.safetensors"
        self.evaluation = self.path / "evaluation.json"
        self.judges = self.path / "judges.safetensors"
        self.estimate = self.path / "estimate.json"
        self.learning_curve = self.path / "learning_curve.png"
        self.report = self.path / "report.html"
        self.viewer = self.path / "viewer.safetensors"
        self.preview = self.path / "agent.gif"
        self.logs = Logs(self.path, self.config)
        self.seed = self.config.general.seed

    @property
    def round(self) -> int:
        return self.state.round

    @classmethod
    def read(
        cls,
        path: Path,
        source: ConfigSource | None,
        overrides: Mapping[str, Any] | None = None,
        surveyed: Mapping[str, Any] | None = None,
    ) -> "RunFolder":
        """The folder under a config, or with `source=None` under its own. Writes nothing there.
        A new one takes what was `surveyed` of its environment in place of the defaults."""
        if path.exists() and not path.is_dir():
            raise WorldModelsError(f"{path} is a file, but a run folder is needed here.")
        overrides = overrides or {}
        if not (path / RUN_FILE).exists():
            source = DEFAULT_PRESET if source is None else source
            loaded = load(source, overrides, surveyed)
            _grant_named(loaded.config)
            return cls(path, state=RunState(preset=_preset_named(source)), **loaded._asdict())

        stored = cls(path, *state.read(path / RUN_FILE))
        kept = kept_by(stored.config)
        preset = _preset_named(source)
        # The command that began a run resumes it, however its preset has been tuned since.
        if source is None or (preset and stored.state.preset in (preset, None)):
            own = stored._edited()
            loaded = load(own, overrides, kept)
            _grant_named(loaded.config, own, overrides)
            if preset:
                stored.state.preset = preset
                loaded = _beside_preset(loaded, preset, overrides, path)
        else:
            loaded = load(source, overrides, kept)
            _grant_named(loaded.config, None, overrides)
            stored.state.preset = preset
        changes = stored.config.differences(loaded.config)
        return replace(stored, changes=changes, **loaded._asdict())

    def _edited(self) -> Config:
        """The config in the file for the user to edit, if there is one."""
        file = self.path / CONFIG_FILE
        if not (self.state.editable and file.exists()):
            return self.config
        try:
            source = migration.config_file(file) if self.state.format_version == 1 else file
            return load(source, {}, kept_by(self.config)).config
        except WorldModelsError as error:
            raise WorldModelsError(f"Cannot use {file}: {error}") from error

    @contextmanager
    def applying_changes(self) -> Iterator[None]:
        """Store the config, and take it back if the command fails before it has made anything."""

        def made() -> list[object]:
            files = [self.rollouts, parts.folder(self.rollouts), self.latest]
            files += [self.vae, self.memory, self.controller]
            return [self.round, *(file.exists() and file.stat().st_mtime_ns for file in files)]

        editable = self.path / CONFIG_FILE
        files = [self.path / RUN_FILE, *([editable] if self.state.editable else [])]
        stored = {file: file.read_bytes() if file.exists() else None for file in files}
        before = made()
        if self.state.editable and not editable.exists():
            write_bytes(editable, as_toml(self.config).encode())
        elif self.state.editable and (changed := self._unwritten()):
            write_bytes(editable, edited(read_text(editable), changed).encode())
        self.save()
        try:
            yield
        except WorldModelsError:
            for file, content in stored.items() if made() == before else ():
                with suppress(WorldModelsError, OSError):
                    file.unlink() if content is None else write_bytes(file, content)
            raise

    def _unwritten(self) -> dict[str, Any]:
        """What its editable file must say anew."""
        written = self._edited()
        before = written.stated()
        newly = {key: x for key, x in self.config.stated().items() if key not in before}
        newly.pop("run.learner", None)
        if self.state.format_version == 1:
            newly |= migration.config_file_edits(self.path / CONFIG_FILE)
        return newly | self.config.differences(written)

    def save(self) -> None:
        state.write(self.path / RUN_FILE, self.config, self.state)

    def begin_round(self, number: int) -> None:
        self.state.round = number
        self.state.round_done = False
        self.save()

    def end_round(self) -> None:
        self.state.round_done = True
        self.state.finish = None
        self.save()

    @cached_property
    def learning_state(self) -> Weights | None:
        """What a learner on the replay buffer had saved when this command began."""
        return weights.load_if_present(self.learner_state, "learning")

    @property
    def finished(self) -> bool:
        if (state := self.learning_state) is not None:
            with checkpoints.interpreting(state):
                return self.config.learning.limit_reached(state.meta["games"], state.meta["frames"])
        is_last = self.round >= self.config.rounds or self.stopped_early
        return self.state.round_done and is_last

    @property
    def stopped_early(self) -> bool:
        """The last round's agent has been shown to hold `run.stop_at`."""
        wanted = self.config.run.stop_at
        bounds = [each.lower_bound for each in self.state.validations if each.round == self.round]
        return wanted is not None and any(x is not None and x >= wanted for x in bounds)

    def has_signal(self) -> bool:
        """Whether its recording holds anything for a controller to learn, or may yet."""
        if not self.rollouts.is_file():
            return True
        with suppress(WorldModelsError), Recording(self.rollouts) as file:
            return has_signal(file.rewards(0, file.transitions), file.columns["ending"])
        return True

    def player_file(self, round_: int) -> Path:
        """The agent that plays a round. The next round's has a file beside it, so that play need
        not wait for C."""
        return self.path / f"resume/player{round_ % 2}.safetensors"

    def require_trust(self, key: str) -> None:
        trust.require(self.config.code()[key], self.path / RUN_FILE, key)

    @property
    def env(self) -> General:
        """The settings to make the environment from."""
        self.require_trust("general.game_name")
        given.require(self.config.general.game_name, self.path)
        return self.config.general

    @property
    def eval_env(self) -> General:
        """The environment in which agents are validated and scored."""
        extra = self.config.run.eval_kwargs
        if extra and ":" in self.env.game_name:
            raise WorldModelsError(
                "run.eval_kwargs needs a registered environment, not a module's."
            )
        return self.env.model_copy(update={"env_kwargs": self.env.env_kwargs | extra})

    def score(self, episode: Episode) -> float:
        """A world model knows no players, so to it every reward is its own."""
        return float(episode.rewards.sum()) if self.config.method.is_world_model else episode.score

    def file(self, name: str) -> Path:
        """Paths in a config are relative to the run folder, so that it can be moved."""
        return self.path / Path(name).expanduser()

    def load(self, kind: str, path: Path | None = None) -> Weights:
        """The run's V, M or C, or the one at `path`."""
        own = getattr(self, kind)
        command = {"vae": "train-vae", "memory": "train-mem", "controller": "train-es"}[kind]
        return weights.load(path or require(own, command), kind)

    def latest_agent(self, vae: Path | None = None, memory: Path | None = None) -> Weights:
        if not self.config.method.is_world_model:
            return weights.load(require(self.latest, f"train-{self.config.run.learner}"), "agent")
        if not (self.controller.exists() or self.config.general.game_name or self.has_signal()):
            raise WorldModelsError(f"{self.path} has no controller. {NO_CONTROLLER}")
        controller = self.load("controller")
        state = weights.load_if_present(self.control_state, "actor and critic")
        has_critic = state is not None and state.meta["round"] == controller.meta.get("round")
        critic = checkpoints.critic_in(state) if state is not None and has_critic else None
        if state is None and self.config.ac_training.look_ahead:
            log.warning(f"The newest agent cannot look ahead without {self.control_state}.")
        model = self.load("vae", vae), self.load("memory", memory)
        return checkpoints.bundle(*model, controller, critic)

    def best_agent(self) -> Weights:
        return weights.load(self.best, "agent") if self.best.exists() else self.latest_agent()

    @contextmanager
    def timing(self, stage: str, shared_by: int = 1) -> Iterator[None]:
        """Times go into a file of their own, the only one that differs when a seed is repeated."""
        began = time.perf_counter()
        yield
        seconds = (time.perf_counter() - began) / shared_by
        path = self.logs.path("timing")
        row = {"n": len(metrics.read_rows(path)) + 1, "round": self.round, "stage": stage}
        metrics.write_rows(path, [row | {"seconds": round(seconds, 2)}], ["n"])


def require(path: Path, command: str) -> Path:
    if not path.exists() and not parts.pending(path):
        raise WorldModelsError(
            f"{path} does not exist. Run `wm {command}` first, or name another run folder with -d."
        )
    return path


def _preset_named(source: ConfigSource | None) -> str:
    return source if isinstance(source, str) and source in preset_names() else ""


def _beside_preset(loaded: Loaded, preset: str, overrides: Mapping[str, Any], path: Path) -> Loaded:
    """With a warning, if the run's settings are no longer the preset's."""
    todays = load(preset, overrides).config
    _grant_named(todays)
    unread = loaded.config.unread() | loaded.config.ignored().keys()
    differing = {k: x for k, x in loaded.config.differences(todays).items() if k not in unread}
    if not differing:
        return loaded
    listed = ", ".join(f"{key} = {value!r}" for key, value in differing.items())
    warning = f"{path} keeps its own settings, not {preset}'s: {listed}"
    return loaded._replace(warnings=(*loaded.warnings, warning))


def _grant_named(
    config: Config, stored: Config | None = None, overrides: Collection[str] = ()
) -> None:
    """Code is trusted once the user has named it. A stored config may be a stranger's."""
    stated = config.stated()
    for key, code in config.code().items():
        if stored is None:
            # What the source leaves out may have been kept from the run folder.
            arguments = "general.env_kwargs" if key == "general.game_name" else f"{key}_kwargs"
            is_named = key in stated and (arguments in stated or not code.kwargs)
        else:
            # New arguments for trusted code are trusted too, since the user has typed them.
            before = stored.code()[key]
            is_named = before != code and trust.is_granted(before)
        if is_named or key in overrides:
            trust.grant(code)
