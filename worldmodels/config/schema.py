"""The one schema. docs/config.md explains each key."""

import dataclasses
from bisect import bisect_left
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, PrivateAttr, ValidationInfo, field_validator, model_validator
from pydantic.fields import FieldInfo

from worldmodels.config.control_section import Control
from worldmodels.config.crop import parse_crop
from worldmodels.config.defaults import derived_defaults
from worldmodels.config.kinds import FROZEN_KINDS
from worldmodels.config.methods import METHODS, Method
from worldmodels.config.model_sections import (
    AcTraining,
    EsTraining,
    Finish,
    Part,
    Plan,
    RnnTraining,
    VaeTraining,
)
from worldmodels.config.replay_sections import C51, Learning, MuZero, Replay, Search
from worldmodels.config.roles import INCIDENTAL, Affects, Ignored, Recorded
from worldmodels.config.section import (
    LISTED,
    NUMBER,
    Amount,
    ByRound,
    Count,
    Entry,
    Real,
    Section,
    Size,
    T,
    Width,
)
from worldmodels.config.trust import Code
from worldmodels.views import ReadAs

_BY_EPISODES = Ignored("recording.steps is set", lambda c: c.recording.steps)
_BY_STEPS = Ignored("recording.steps is not set", lambda c: not c.recording.steps)


class UnfitPatches(ValueError):
    """`vae_training.patch_size` does not suit the other settings."""


def at_round(values: tuple[T, ...], round_: int) -> T:
    """The value of a `ByRound` key in a round, counted from 1."""
    return values[min(round_, len(values)) - 1]


class General(Section):
    game_name: Annotated[str, Recorded("env_id"), Affects.REPORT] = "CarRacing-v3"
    env_kwargs: Annotated[dict[str, JsonValue], Recorded()] = Field(default_factory=dict)
    state_shape: Annotated[tuple[Width, ...], Recorded()] = (64, 64, 3)
    crop_range: Annotated[str, Recorded()] = ""
    observation_key: Annotated[Entry, Recorded()] = ""
    views: Annotated[tuple[Entry, ...], LISTED] = ()
    read: Annotated[dict[str, Literal[ReadAs, "ignore"]], Recorded()] = Field(default_factory=dict)
    levels: Annotated[int, Field(ge=1, le=1000), NUMBER, Affects.LEARNER_START] = 1
    render: Annotated[bool, Recorded("rendered")] = False
    action_repeat: Annotated[Size, Recorded()] = 1
    max_episode_steps: Size | None = None
    step_timeout: Annotated[Amount, INCIDENTAL, Affects.ANY_COMMAND | Affects.CLOSING] = 300.0
    generating_agent: str = "random"
    fast: bool = True
    seed: Annotated[Count, Affects.START] = 0

    @field_validator("crop_range", mode="before")
    @classmethod
    def _crop_parses(cls, value: Any) -> Any:
        if isinstance(value, str):
            parse_crop(value)
        return "" if value is None else value

    @field_validator("state_shape")
    @classmethod
    def _image_or_vector(cls, shape: tuple[int, ...]) -> tuple[int, ...]:
        if len(shape) == 2:
            shape = (*shape, 1)
        image = len(shape) == 3 and shape[2] in (1, 3) and all(8 <= n <= 1024 for n in shape[:2])
        if not image and len(shape) != 1:
            raise ValueError("must be [height, width, 1 or 3] with sides of 8 to 1024, or [length]")
        return shape

    @model_validator(mode="after")
    def _reads_something(self) -> Self:
        if self.read and not self.seen:
            raise ValueError("general.read ignores every part of the observation")
        if self.read and (self.views or self.render or len(self.state_shape) == 1):
            raise ValueError(
                "with general.read, leave out general.views and render, and let "
                "general.state_shape be the size of its images"
            )
        return self

    @property
    def seen(self) -> dict[str, ReadAs]:
        """`read`, without what it ignores."""
        return {name: way for name, way in self.read.items() if way != "ignore"}

    @property
    def sees_image(self) -> bool:
        return "image" in self.read.values() if self.read else len(self.state_shape) == 3


class RecordingSettings(Section):
    episodes: Annotated[ByRound[Size], _BY_EPISODES] = (100,)
    steps: ByRound[Size] | None = None
    side_by_side: Annotated[int, Field(ge=1, le=64), NUMBER, _BY_STEPS] = 1
    noise: tuple[Amount, Amount] = (0.05, 0.6)
    hold: Size = 1
    stall_limit: Count = 0
    stall_factor: Annotated[Amount, _BY_STEPS] = 0.0
    reset_options: tuple[dict[str, JsonValue], ...] = ()
    chunk_size: Annotated[int, Field(ge=1, le=4096), NUMBER] | None = None
    state_dtype: Literal["uint8", "float16", "float32", "float64"] | None = None

    @field_validator("state_dtype", mode="before")
    @classmethod
    def _short_names(cls, value: Any) -> Any:
        """NumPy's codes, which the classic tool took."""
        codes = {"u1": "uint8", "B": "uint8", "f2": "float16", "f": "float32", "f4": "float32"}
        return (codes | {"f8": "float64", "d": "float64"}).get(str(value), value)


class Run(Section):
    learner: Literal["general", "paper", "c51", "muzero", "alphazero"] = "general"
    rounds: Count = 3
    steps: Count = 0
    stop_at: Real | None = None
    eval_episodes: Count = 4
    eval_kwargs: Annotated[dict[str, JsonValue], Affects.SCORE] = Field(default_factory=dict)
    report: bool = True
    tensorboard: bool = False


class Playing(Section):
    keys: dict[str, Annotated[tuple[Real, ...], LISTED]] = Field(default_factory=dict)


@dataclasses.dataclass
class _Chosen:
    """Two configs are equal whoever chose their values."""

    keys: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)


class Config(Section):
    """All settings. `load_config` makes one from a preset or a file."""

    general: Annotated[General, Affects.SCORE | Affects.DREAMS | Affects.PRODUCER] = General()
    recording: Annotated[RecordingSettings, Affects.PRODUCER] = RecordingSettings()
    vae_training: VaeTraining = VaeTraining()
    rnn_training: RnnTraining = RnnTraining()
    ac_training: AcTraining = AcTraining()
    es_training: EsTraining = EsTraining()
    finish: Annotated[Finish, Affects.CLOSING] = Finish()
    plan: Annotated[Plan, Affects.SCORE | Affects.CLOSING] = Plan()
    control: Annotated[Control, Affects.SCORE | Affects.CLOSING] = Control()
    replay: Replay = Replay()
    learning: Learning = Learning()
    c51: C51 = C51()
    search: Annotated[Search, Affects.SCORE | Affects.GAME | Affects.REANALYSIS] = Search()
    muzero: MuZero = MuZero()
    run: Annotated[Run, Affects.CLOSING] = Run()
    play: Annotated[Playing, Affects.PLAYED_DREAM | Affects.CLOSING] = Playing()

    _chosen: _Chosen = PrivateAttr(default_factory=_Chosen)

    @property
    def chosen(self) -> frozenset[str]:
        """The keys that the user, and not a preset or a stored run, moved from their defaults."""
        return self._chosen.keys

    def note_chosen(self, keys: frozenset[str]) -> None:
        self._chosen = _Chosen(keys)

    @model_validator(mode="after")
    def _complete(self, info: ValidationInfo) -> Self:
        """A key that is not stated has the value that the context keeps, or else its default."""
        kept = info.context or {}
        self._fill(kept)
        derived = derived_defaults(self, kept)
        self._fill({key: derived[key] for key in derived if kept.get(key, "") == ""})
        return self

    def _fill(self, defaults: Mapping[str, Any]) -> None:
        for name, section in self:
            prefix = f"{name}."
            own = {k.removeprefix(prefix): x for k, x in defaults.items() if k.startswith(prefix)}
            unnamed = ["kind"] if isinstance(section, Part) and not section.kind else []
            if own:
                # It is frozen to everything but its own validation.
                vars(self)[name] = section.with_defaults(own, over=unnamed)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        general = self.general
        shape = general.state_shape
        if general.views and self.method.is_world_model:
            raise ValueError("a world model's views are set by general.read, not general.views")
        resized = general.crop_range or general.render or shape != General().state_shape
        if general.views and (resized or general.observation_key):
            raise ValueError(
                "general.views are taken as they are: leave out general.state_shape, crop_range, "
                "observation_key and render"
            )
        if self.vae_training.decoder == "paper" and shape[:2] != (64, 64):
            raise ValueError(
                f'vae_training.decoder = "paper" needs 64x64 states, not {list(shape)}'
            )
        if len(shape) == 1 and (self.general.crop_range or self.general.render):
            raise ValueError("general.crop_range and general.render need an image state_shape")
        if len(shape) == 1 and self.vae_training.highlight_weight:
            raise ValueError("vae_training.highlight_weight needs an image state_shape")
        size, keypoints = self.vae_training.latent_space_dim, self.vae_training.keypoints
        if keypoints and (len(shape) == 1 or self.vae_training.decoder != "light"):
            raise ValueError('vae_training.keypoints needs images, and decoder = "light"')
        if keypoints and not general.read and (size % keypoints or size < 2 * keypoints):
            raise ValueError(
                f"vae_training.latent_space_dim = {size}: must be a multiple of "
                f"vae_training.keypoints = {keypoints}, with at least 2 numbers for each"
            )
        if patch := self.vae_training.patch_size:
            if len(shape) == 1 or keypoints or self.vae_training.decoder != "light":
                raise UnfitPatches(
                    'vae_training.patch_size needs images, no keypoints, and decoder = "light"'
                )
            if shape[0] % patch or shape[1] % patch:
                raise UnfitPatches(
                    f"vae_training.patch_size = {patch}: must divide both sides of "
                    f"general.state_shape = {list(shape)}"
                )
        rnn = self.rnn_training
        if rnn.is_ensemble and not rnn.carry_on:
            raise ValueError('rnn_training.kind = "ensemble" needs rnn_training.carry_on = true')
        if not (rnn.sequence_len or rnn.is_ensemble):
            raise ValueError('rnn_training.sequence_len = 0: only the kind "ensemble" chooses it')
        if rnn.open_loop_steps >= rnn.sequence_len and not rnn.is_ensemble:
            raise ValueError(
                f"rnn_training.open_loop_steps = {rnn.open_loop_steps}: must be under "
                f"rnn_training.sequence_len = {rnn.sequence_len}"
            )
        es = self.es_training
        paths = [self.vae_training.ckpt_path, self.rnn_training.ckpt_path]
        if len({*paths, es.ckpt_path, es.mind_path}) < 4:
            raise ValueError("each ckpt_path and mind_path must name a different file")
        return self

    @model_validator(mode="after")
    def _rounds_are_consistent(self) -> Self:
        run = self.run
        if not self.method.is_world_model:
            return self
        if not (run.rounds or run.steps):
            raise ValueError("run.rounds = 0: must be at least 1, unless run.steps is set")
        if run.steps and not self.recording.steps:
            raise ValueError(
                "--steps and run.steps need a simulator and rounds of recording.steps, as in "
                "`wm run ENV_ID`"
            )
        if self.has_critic_stage and self.es_training.sampling == "recorded":
            raise ValueError('es_training.sampling = "recorded" needs run.learner = "paper"')
        return self

    @model_validator(mode="after")
    def _can_learn_features(self) -> Self:
        if not (self.learns_features and self.method.is_world_model):
            return self
        rnn = self.rnn_training
        needs = {
            'run.learner = "general"': self.has_critic_stage,
            "an image to look at": self.general.sees_image,
            "rnn_training.carry_on = true": rnn.carry_on,
            'another rnn_training.kind than "ensemble"': not rnn.is_ensemble,
        }
        for need, is_met in needs.items():
            if not is_met:
                raise ValueError(f'vae_training.kind = "features" needs {need}')
        return self

    @property
    def has_critic_stage(self) -> bool:
        """Whether its rounds include `train-ac`."""
        return self.run.learner == "general"

    @property
    def learns_features(self) -> bool:
        """Whether V is trained together with M and the critic."""
        return self.vae_training.kind == "features"

    @property
    def trains_vae(self) -> bool:
        """Whether V is a VAE that more of `vae_training.epochs` would improve."""
        return self.vae_training.kind not in ("numbers", "features", *FROZEN_KINDS)

    @property
    def cross_validates(self) -> bool:
        """Whether each of M's members holds out its own part of the data."""
        return self.rnn_training.is_ensemble and not self.general.game_name

    def steps_after(self, round_: int) -> int:
        """The environment steps that the recording is to hold by the end of a round."""
        each = self.recording.steps or (0,)
        total = sum(each[:round_]) + each[-1] * max(round_ - len(each), 0)
        return min(total, self.run.steps or total)

    @property
    def rounds(self) -> int:
        """`run.rounds`, or as many as `run.steps` needs, whichever are fewer."""
        if not self.run.steps:
            return self.run.rounds
        numbers = range(1, (self.run.rounds or self.run.steps) + 1)
        return min(bisect_left(numbers, self.run.steps, key=self.steps_after) + 1, len(numbers))

    @classmethod
    def fields(cls) -> dict[str, FieldInfo]:
        """Every key's declaration, by its `section.key` name."""
        return {
            f"{name}.{key}": field
            for name, section in cls.model_fields.items()
            for key, field in type(section.default).model_fields.items()
        }

    @classmethod
    def keys_for(cls, effect: Affects) -> set[str]:
        """The `section.key` names that declare it, or whose section does."""
        return {
            key
            for key, field in cls.fields().items()
            for role in field.metadata + cls.model_fields[key.partition(".")[0]].metadata
            if isinstance(role, Affects) and role & effect
        }

    def code(self) -> dict[str, Code]:
        """What could be a user's "module:name", by its key."""
        parts = {name: part for name, part in self if isinstance(part, Part)}
        kinds = {f"{name}.kind": Code(part.kind, part.kind_kwargs) for name, part in parts.items()}
        memory = self.rnn_training
        return kinds | {
            "general.game_name": Code(self.general.game_name, self.general.env_kwargs),
            "rnn_training.loss_term": Code(memory.loss_term, memory.loss_term_kwargs),
        }

    @property
    def method(self) -> Method:
        return METHODS[self.run.learner]

    def unused_sections(self) -> set[str]:
        """Those that belong to other learners."""
        every = {name for method in METHODS.values() for name in method.sections}
        return every - set(self.method.sections)

    def unread(self) -> set[str]:
        """The keys that its method never reads."""
        unused = self.unused_sections()
        in_unused = {key for key in self.fields() if key.partition(".")[0] in unused}
        return in_unused | set(self.method.unread)

    def ignored(self) -> dict[str, str]:
        """The keys that other settings leave with no effect, each with the reason."""
        return {
            key: role.reason
            for key, field in self.fields().items()
            for role in field.metadata
            if isinstance(role, Ignored) and role.when(self)
        }

    def stated(self) -> dict[str, Any]:
        """The values that a preset, a file or an option gave."""
        names = {f"{name}.{key}" for name, section in self for key in section.model_fields_set}
        return {key: value for key, value in self.flat().items() if key in names}

    def differences(self, other: "Config") -> dict[str, Any]:
        """The values of this config that the other does not share."""
        theirs = other.flat()
        return {key: value for key, value in self.flat().items() if value != theirs[key]}

    def flat(self) -> dict[str, Any]:
        """Every value by its `section.key` name."""
        return {
            f"{name}.{key}": value
            for name, section in self.model_dump(mode="json").items()
            for key, value in section.items()
        }
