"""A run folder: its files, its config, and which round it is in."""

import json
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from worldmodels.config import trust
from worldmodels.config.loading import (
    ConfigSource,
    began_with,
    load,
    preset_names,
    read_text,
    validate,
)
from worldmodels.config.methods import DEFAULT_PRESET
from worldmodels.config.schema import Config, General
from worldmodels.config.writing import as_toml, edited
from worldmodels.envs import given
from worldmodels.episode import Episode
from worldmodels.errors import WorldModelsError
from worldmodels.models import checkpoints
from worldmodels.replay.history import has_signal
from worldmodels.runs.logs import Logs
from worldmodels.store import metrics, parts, weights
from worldmodels.store.atomic import write_bytes
from worldmodels.store.recording import Recording
from worldmodels.weights import Weights
from worldmodels.workers.compute import Compute

FORMAT_VERSION = 1
RUN_FILE = "run.json"
CONFIG_FILE = "config.toml"
AGENT_FILE = "agent.safetensors"
LATEST_FILE = "latest.safetensors"
STATE_FILE = "resume/learner.safetensors"
NO_CONTROLLER = (
    "Its recording has no rewards to learn from. `wm predict` and load_model use V and M, and "
    "load_agent(..., plan=True) acts in them with a goal or a cost."
)


@dataclass
class RunFolder:
    path: Path
    config: Config
    round: int = 1
    evolved: bool = False  # this round's controller is done, so the next recording starts a round
    preset: str | None = ""  # "" if it has none; None if it is too old to say
    changes: dict[str, Any] = field(default_factory=dict)  # the stored values of changed settings
    compute: Compute = field(default_factory=Compute)
    warnings: tuple[str, ...] = ()  # from loading the config
    editable: bool = False  # it has a CONFIG_FILE, which the user may change
    # How many of the recording's first episodes this command has written, or has checked.
    sound_episodes: int = 0

    def __post_init__(self) -> None:
        self.rollouts = self.path / "rollouts.h5"
        self.latents = self.path / "latents.h5"
        self.vae = self.file(self.config.vae_training.ckpt_path)
        self.memory = self.file(self.config.rnn_training.ckpt_path)
        self.controller = self.file(self.config.es_training.mind_path)
        self.best = self.path / AGENT_FILE
        self.latest = self.path / LATEST_FILE  # of a learner on the replay buffer
        self.memory_state = self.path / "resume/carried_memory.safetensors"
        self.control_state = self.path / "resume/actor_critic.safetensors"
        self.logs = Logs(self.path, self.config)
        self.seed = self.config.general.seed

    @classmethod
    def read(
        cls, path: Path, source: ConfigSource | None, overrides: Mapping[str, Any] | None = None
    ) -> "RunFolder":
        """The folder under a config, or with `source=None` under its own. Writes nothing there."""
        if path.exists() and not path.is_dir():
            raise WorldModelsError(f"{path} is a file, but a run folder is needed here.")
        overrides = overrides or {}
        stored = _read_run_file(path)
        own = stored.config if stored is not None else None
        if source is None and stored is not None:
            own = stored._edited()
            run = replace(stored, **load(own, overrides)._asdict())
        else:
            chosen = DEFAULT_PRESET if source is None else source
            preset = str(chosen) if chosen in preset_names() else ""
            run = cls(path, preset=preset, **load(chosen, overrides)._asdict())
        for key, code in run.config.code().items():
            named = source is not None or key in overrides
            # New arguments for trusted code are trusted too, since the user has typed them.
            before = code if own is None else own.code()[key]
            if named or (before != code and trust.is_granted(before)):
                trust.grant(code)
        if stored is None:
            return run
        if source is None or not (run.preset and stored._is_of(run.preset)):
            changes = stored.config.differences(run.config)
            progress = {name: getattr(stored, name) for name in ("round", "evolved", "editable")}
            return replace(run, changes=changes, **progress)
        # The command that began a run resumes it, however its preset has been tuned since.
        resumed = replace(cls.read(path, None, overrides), preset=run.preset)
        if differing := resumed.config.differences(run.config):
            kept = ", ".join(f"{key} = {value!r}" for key, value in differing.items())
            resumed.warnings += (f"{path} keeps its own settings, not {run.preset}'s: {kept}",)
        return resumed

    def _edited(self) -> Config:
        """The config in the file for the user to edit, if there is one."""
        file = self.path / CONFIG_FILE
        if not (self.editable and file.exists()):
            return self.config
        try:
            return load(file, {}).config
        except WorldModelsError as error:
            raise WorldModelsError(f"Cannot use {file}: {error}") from error

    def _is_of(self, preset: str) -> bool:
        return began_with(preset, self.config) if self.preset is None else self.preset == preset

    @contextmanager
    def applying_changes(self) -> Iterator[None]:
        """Store the config, and take it back if the command fails before it has made anything."""

        def made() -> list[object]:
            files = [self.rollouts, parts.folder(self.rollouts), self.latest]
            files += [self.vae, self.memory, self.controller]
            return [self.round, *(file.exists() and file.stat().st_mtime_ns for file in files)]

        editable = self.path / CONFIG_FILE
        files = [self.path / RUN_FILE, *([editable] if self.editable else [])]
        stored = {file: file.read_bytes() if file.exists() else None for file in files}
        before = made()
        if self.editable and not editable.exists():
            write_bytes(editable, as_toml(self.config).encode())
        elif self.editable and (changed := self.config.differences(self._edited())):
            write_bytes(editable, edited(read_text(editable), changed).encode())
        self.save()
        try:
            yield
        except WorldModelsError:
            for file, content in stored.items() if made() == before else ():
                with suppress(WorldModelsError, OSError):
                    file.unlink() if content is None else write_bytes(file, content)
            raise

    def save(self) -> None:
        content = {
            "format_version": FORMAT_VERSION,
            "round": self.round,
            "evolved": self.evolved,
            "preset": self.preset,
            "editable": self.editable,
            "config": self.config.model_dump(mode="json"),
        }
        write_bytes(self.path / RUN_FILE, (json.dumps(content, indent=2) + "\n").encode())

    @cached_property
    def learning_state(self) -> Weights | None:
        """What a learner on the replay buffer had saved when this command began."""
        return weights.load_if_present(self.path / STATE_FILE, "learning")

    @property
    def finished(self) -> bool:
        if (state := self.learning_state) is not None:
            with checkpoints.interpreting(state):
                return self.config.learning.limit_reached(state.meta["games"], state.meta["frames"])
        return self.evolved and (self.round >= self.config.rounds or self.stopped_early)

    @property
    def stopped_early(self) -> bool:
        """The last round's agent has been shown to hold `run.stop_at`."""
        if (wanted := self.config.run.stop_at) is None:
            return False
        return bool((metrics.column(self.logs.rows("rounds")[-1:], "holds") >= wanted).any())

    def has_signal(self) -> bool:
        """Whether its recording holds anything for a controller to learn, or may yet."""
        if not self.rollouts.is_file():
            return True
        with suppress(WorldModelsError), Recording(self.rollouts) as file:
            return has_signal(file.rewards(0, file.transitions), file.columns["ending"])
        return True

    def player_file(self, round_: int) -> Path:
        """The agent that plays a round is from two before, so that play need not wait for C."""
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
        return episode.score if self.config.method.learner else float(episode.rewards.sum())

    def file(self, name: str) -> Path:
        """Paths in a config are relative to the run folder, so that it can be moved."""
        return self.path / Path(name).expanduser()

    def load(self, kind: str, path: Path | None = None) -> Weights:
        """The run's V, M or C, or the one at `path`."""
        own = getattr(self, kind)
        command = {"vae": "train-vae", "memory": "train-mem", "controller": "train-es"}[kind]
        return weights.load(path or require(own, command), kind)

    def latest_agent(self, vae: Path | None = None, memory: Path | None = None) -> Weights:
        if self.config.method.learner:
            return weights.load(require(self.latest, f"train-{self.config.run.learner}"), "agent")
        if not (self.controller.exists() or self.config.general.game_name or self.has_signal()):
            raise WorldModelsError(f"{self.path} has no controller. {NO_CONTROLLER}")
        controller = self.load("controller")
        return checkpoints.bundle(self.load("vae", vae), self.load("memory", memory), controller)

    def best_agent(self) -> Weights:
        return weights.load(self.best, "agent") if self.best.exists() else self.latest_agent()

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        """Times go into a file of their own, the only one that differs when a seed is repeated."""
        began = time.perf_counter()
        yield
        path = self.logs.path("timing")
        row = {"n": len(metrics.read_rows(path)) + 1, "round": self.round, "stage": stage}
        metrics.write_rows(path, [row | {"seconds": round(time.perf_counter() - began, 2)}], ["n"])


def require(path: Path, command: str) -> Path:
    if not path.exists() and not parts.pending(path):
        raise WorldModelsError(
            f"{path} does not exist. Run `wm {command}` first, or name another run folder with -d."
        )
    return path


def _read_run_file(folder: Path) -> RunFolder | None:
    path = folder / RUN_FILE
    if not path.exists():
        return None
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise WorldModelsError("it has a newer format: upgrade worldmodels to read it.")
        round_ = max(int(content["round"]), 1)
        config = validate(content["config"])
        run = RunFolder(folder, config, round_, bool(content["evolved"]), content.get("preset"))
        return replace(run, editable=bool(content.get("editable")))
    except WorldModelsError as error:
        raise WorldModelsError(f"Cannot use {path}: {error}") from error
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise WorldModelsError(f"{path} is damaged, or is not a worldmodels run file.") from error
