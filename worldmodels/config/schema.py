"""The one schema. docs/config.md explains each key."""

from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    field_validator,
    model_validator,
)

from worldmodels.config.crop import parse_crop
from worldmodels.config.roles import INCIDENTAL, Incidental, Shapes
from worldmodels.config.trust import Code

T = TypeVar("T")


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _ordered(ends: tuple[float, float] | None) -> tuple[float, float] | None:
    if ends is not None and ends[0] >= ends[1]:
        raise ValueError("must be [low, high] with low under high")
    return ends


_Number = BeforeValidator(_not_bool)
Count = Annotated[int, Field(ge=0), _Number]
Size = Annotated[int, Field(ge=1), _Number]
Width = Annotated[int, Field(ge=1, le=16384), _Number]
Simulations = Annotated[int, Field(ge=0, le=100_000), _Number]
Real = Annotated[float, _Number]
Amount = Annotated[float, Field(ge=0), _Number]
Rate = Annotated[float, Field(gt=0), _Number]
Share = Annotated[float, Field(ge=0, le=1), _Number]
Path = Annotated[str, Field(min_length=1)]
# One value, or one for each round; the last one repeats.
ByRound = Annotated[tuple[T, ...], Field(min_length=1), BeforeValidator(_listed)]


def at_round(values: tuple[T, ...], round_: int) -> T:
    """The value of a `ByRound` key in a round, counted from 1."""
    return values[min(round_, len(values)) - 1]


class _Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_default=True
    )

    @classmethod
    def keys_with(cls, role: type[T]) -> dict[str, T]:
        """The keys that declare this kind of role, each with its declaration."""
        fields = cls.model_fields.items()
        return {key: x for key, field in fields for x in field.metadata if isinstance(x, role)}

    def fingerprint_values(self) -> dict[str, Any]:
        """The values that identify a piece of work. Defaults are left out, so that a key added in
        a later release does not make finished work look stale."""
        incidental = set(self.keys_with(Incidental))
        return self.model_dump(mode="json", exclude=incidental, exclude_defaults=True)

    def sizes(self) -> dict[str, Any]:
        """The arguments of this section's network."""
        values = self.model_dump(mode="json")
        changed = self.model_dump(exclude_defaults=True)
        return {
            role.stored_as or key: values[key]
            for key, role in self.keys_with(Shapes).items()
            if key in changed or not role.optional
        }


class _Part(_Section):
    """The section of V, M or C, which may be a class of the user's."""

    kind: Annotated[str, Shapes(optional=True)] = ""
    kind_kwargs: Annotated[dict[str, JsonValue], Shapes(optional=True)] = Field(
        default_factory=dict
    )


class General(_Section):
    game_name: str = "CarRacing-v3"
    env_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    state_shape: tuple[Width, ...] = (64, 64, 3)
    crop_range: str = ""
    observation_key: str = ""
    views: Annotated[tuple[str, ...], BeforeValidator(_listed)] = ()
    levels: Annotated[int, Field(ge=1, le=1000), _Number] = 1
    render: bool = False
    action_repeat: Size = 1
    max_episode_steps: Size | None = None
    step_timeout: Annotated[Amount, INCIDENTAL] = 300.0
    generating_agent: str = "random"
    fast: bool = True
    seed: Count = 0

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


class RecordingSettings(_Section):
    episodes: ByRound[Size] = (100,)
    noise: tuple[Amount, Amount] = (0.05, 0.6)
    hold: Size = 1
    stall_limit: Count = 0
    reset_options: tuple[dict[str, JsonValue], ...] = ()
    chunk_size: Annotated[int, Field(ge=1, le=4096), _Number] | None = None
    state_dtype: Literal["uint8", "float16", "float32", "float64"] | None = None

    @field_validator("state_dtype", mode="before")
    @classmethod
    def _short_names(cls, value: Any) -> Any:
        """NumPy's codes, which the classic tool took."""
        codes = {"u1": "uint8", "B": "uint8", "f2": "float16", "f": "float32", "f4": "float32"}
        return (codes | {"f8": "float64", "d": "float64"}).get(str(value), value)


class Training(_Part):
    """What training V and training M have in common."""

    batch_size: Size = 32
    epochs: Annotated[ByRound[Count], INCIDENTAL] = (10,)
    steps_per_epoch: Size | None = None
    learning_rate: Rate = 1e-3
    patience: Annotated[Size, INCIDENTAL] = 5
    validation_fraction: Annotated[float, Field(gt=0, le=0.5), _Number] = 0.1
    threads: Annotated[int, Field(ge=0, le=1024), _Number, INCIDENTAL] = 0
    pictures: Annotated[bool, INCIDENTAL] = True
    logs_dir: Annotated[Path, INCIDENTAL] = "logs"


class VaeTraining(Training):
    latent_space_dim: Annotated[Width, Shapes("latent_dim")] = 32
    channels: Annotated[int, Field(ge=1, le=256), _Number, Shapes()] = 16
    decoder: Annotated[Literal["light", "paper"], Shapes()] = "light"
    keypoints: Annotated[Count, Shapes(optional=True)] = 0
    patch_size: Annotated[Count, Shapes(optional=True)] = 0
    kl_weight: Amount = 0.2
    kl_tolerance: Amount = 0.0
    highlight_weight: Amount = 0.0
    ckpt_path: Annotated[Path, INCIDENTAL] = "vae.safetensors"


class RnnTraining(Training):
    learning_rate: Rate = 2e-3
    sequence_len: Annotated[int, Field(ge=1, le=10_000), _Number] = 32
    open_loop_steps: Count = 0
    terminal_prob: Share | None = None
    dataset_fraction: Annotated[float, Field(gt=0, le=1), _Number] = 1.0
    hidden_units: Annotated[Width, Shapes()] = 256
    input_layers: Annotated[
        tuple[Width, ...], Field(max_length=8), BeforeValidator(_listed), Shapes(optional=True)
    ] = ()
    n_gaussians: Annotated[int, Field(ge=0, le=100), _Number, Shapes()] = 5
    temperature: Annotated[Amount, INCIDENTAL] = 1.0
    latent_noise: Amount = 1.0
    reward_weight: Amount = 0.3
    reward_clip: tuple[Real, Real] | None = None
    termination_weight: Amount = 1.0
    rend_n_episodes: Annotated[int, Field(ge=1, le=32), _Number, INCIDENTAL] = 4
    rend_n_rollouts: Annotated[int, Field(ge=1, le=64), _Number, INCIDENTAL] = 8
    rend_step: Annotated[Size, INCIDENTAL] = 4
    ckpt_path: Annotated[Path, INCIDENTAL] = "memory.safetensors"

    _rises = field_validator("reward_clip")(_ordered)


class EsTraining(_Part):
    world: Literal["dream", "real"] = "dream"
    epochs: Annotated[ByRound[Count], INCIDENTAL] = (100,)
    popsize: Annotated[int, Field(ge=4), _Number] = 24
    n_episodes: Size = 16
    sigma: Rate = 0.1
    l2_decay: Amount = 0.01
    components: Count = 48
    carry_over: Share = 0.8
    average: Share = 0.0
    action_map: Literal["direct", "pedal"] = "direct"
    horizon: Size = 40
    tail: Annotated[int, Field(ge=0, le=10_000), _Number] = 0
    plans: Annotated[int, Field(ge=0, le=1000), _Number] = 0
    starts: Annotated[int, Field(ge=1, le=1_000_000), _Number] = 4096
    warm_up: Count = 12
    skip_stalled: Count = 0
    sampling: Literal["blend", "mixture", "recorded"] = "blend"
    hard_starts: Share = 0.0
    action_noise: Amount = 0.0
    reward_cap: ByRound[Real] | None = None
    cap_window: Size = 8
    validation_episodes: Annotated[Count, INCIDENTAL] = 32
    validation_noise: Annotated[Amount, INCIDENTAL] = 0.0
    processes: Annotated[int, Field(ge=-1), _Number, INCIDENTAL] = -1
    ckpt_path: Annotated[Path, INCIDENTAL] = "resume/search.safetensors"
    mind_path: Annotated[Path, INCIDENTAL] = "controller.safetensors"
    logs_dir: Annotated[Path, INCIDENTAL] = "logs"


class Finish(_Section):
    epochs: Annotated[Count, INCIDENTAL] = 0
    popsize: Annotated[int, Field(ge=4), _Number] = 24
    n_episodes: Size = 2
    hard_episodes: Count = 0
    action_noise: Amount = 0.0
    sigma: Rate = 0.02
    components: Count = 16
    average: Share = 0.3
    validation_episodes: Annotated[Count, INCIDENTAL] = 0

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.hard_episodes > self.n_episodes:
            raise ValueError(
                f"finish.hard_episodes = {self.hard_episodes}: must be at most "
                f"finish.n_episodes = {self.n_episodes}"
            )
        return self


class Replay(_Section):
    capacity: Annotated[int, Field(ge=1, le=100_000_000), _Number] = 100_000
    stack: Annotated[int, Field(ge=1, le=128), _Number] = 1
    n_step: Size = 1
    discount: Share = 0.99
    sampling: Literal["step", "episode", "priority"] = "step"
    equal_levels: bool = False
    alpha: Annotated[float, Field(gt=0, le=4), _Number] = 0.6
    beta: Share = 0.4
    min_steps: Size = 1000
    min_games: Count = 0


class Learning(_Section):
    """What the learners on the replay buffer have in common."""

    frames: Count | None = 100_000
    games: Count | None = None
    episodes: Count = 8
    episodes_per_job: Size = 8
    batch_size: Size = 64
    replay_ratio: Rate = 8.0
    learning_rate: Rate = 1e-3
    rate_decay: Annotated[float, Field(gt=0, le=1), _Number] = 1.0
    rate_floor: Share = 0.1
    weight_decay: Amount = 0.0
    hidden: Annotated[tuple[Width, ...], Field(min_length=1, max_length=8)] = (128, 128)
    channels: Annotated[int, Field(ge=1, le=256), _Number] = 16
    board_window: Annotated[int, Field(ge=0, le=7), _Number] = 0
    standardise: bool = False
    validate_every: Size = 2000
    validation_episodes: Count = 16
    threads: Annotated[int, Field(ge=0, le=1024), _Number] = 1


class C51(_Section):
    atoms: Annotated[int, Field(ge=2, le=1000), _Number] = 51
    support: tuple[Real, Real] = (-10.0, 10.0)
    noise: Literal["factorised", "independent"] = "factorised"
    noise_scale: Amount = 0.5
    target_period: Size = 200
    double: bool = True
    reward_clip: tuple[Real, Real] | None = None
    world_model: str = ""
    actions: tuple[Annotated[tuple[Real, ...], BeforeValidator(_listed)], ...] = ()

    _rises = field_validator("support", "reward_clip")(_ordered)


class Search(_Section):
    kind: Literal["gumbel", "puct"] = "gumbel"
    simulations: Simulations = 16
    eval_simulations: Simulations | None = None
    considered: Size = 16
    value_scale: Rate = 0.1
    noise: Share = 0.25
    dirichlet: Rate = 0.3
    opening: Annotated[int, Field(ge=0, le=1_000_000), _Number] = 0


class MuZero(_Section):
    unroll: Annotated[int, Field(ge=1, le=100), _Number] = 5
    heads: Literal["categorical", "scalar"] = "categorical"
    reach: Annotated[int, Field(ge=1, le=1000), _Number] = 20
    action_planes: bool = True
    value_prefix: bool = False
    value_weight: Amount = 0.5
    reward_weight: Amount = 1.0
    consistency: Amount = 1.0
    reanalyse: Amount = 0.0


class Run(_Section):
    learner: Literal["world_model", "c51", "muzero", "alphazero"] = "world_model"
    rounds: Size = 3
    eval_episodes: Count = 4
    eval_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    report: bool = True
    tensorboard: bool = False


class Playing(_Section):
    keys: dict[str, Annotated[tuple[Real, ...], BeforeValidator(_listed)]] = Field(
        default_factory=dict
    )


SECTIONS_OF = {
    "world_model": ("vae_training", "rnn_training", "es_training", "finish", "play"),
    "c51": ("replay", "learning", "c51"),
    "muzero": ("replay", "learning", "search", "muzero"),
    "alphazero": ("replay", "learning", "search"),
}


class Config(_Section):
    """All settings. `load_config` makes one from a preset or a file."""

    general: General = General()
    recording: RecordingSettings = RecordingSettings()
    vae_training: VaeTraining = VaeTraining()
    rnn_training: RnnTraining = RnnTraining()
    es_training: EsTraining = EsTraining()
    finish: Finish = Finish()
    replay: Replay = Replay()
    learning: Learning = Learning()
    c51: C51 = C51()
    search: Search = Search()
    muzero: MuZero = MuZero()
    run: Run = Run()
    play: Playing = Playing()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        general, shape = self.general, self.general.state_shape
        if general.views and self.run.learner == "world_model":
            raise ValueError("V sees one view: set general.observation_key, not general.views")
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
        if keypoints and (size % keypoints or size < 2 * keypoints):
            raise ValueError(
                f"vae_training.latent_space_dim = {size}: must be a multiple of "
                f"vae_training.keypoints = {keypoints}, with at least 2 numbers for each"
            )
        if patch := self.vae_training.patch_size:
            if len(shape) == 1 or keypoints or self.vae_training.decoder != "light":
                raise ValueError(
                    'vae_training.patch_size needs images, no keypoints, and decoder = "light"'
                )
            if shape[0] % patch or shape[1] % patch:
                raise ValueError(
                    f"vae_training.patch_size = {patch}: must divide both sides of "
                    f"general.state_shape = {list(shape)}"
                )
        rnn = self.rnn_training
        if rnn.open_loop_steps >= rnn.sequence_len:
            raise ValueError(
                f"rnn_training.open_loop_steps = {rnn.open_loop_steps}: must be under "
                f"rnn_training.sequence_len = {rnn.sequence_len}"
            )
        es = self.es_training
        paths = [self.vae_training.ckpt_path, self.rnn_training.ckpt_path]
        if len({*paths, es.ckpt_path, es.mind_path}) < 4:
            raise ValueError("each ckpt_path and mind_path must name a different file")
        return self

    def code(self) -> dict[str, Code]:
        """What could be a user's "module:name", by its key."""
        parts = {name: part for name, part in self if isinstance(part, _Part)}
        kinds = {f"{name}.kind": Code(part.kind, part.kind_kwargs) for name, part in parts.items()}
        return kinds | {"general.game_name": Code(self.general.game_name, self.general.env_kwargs)}

    def unused_sections(self) -> set[str]:
        """Those that belong to other learners."""
        own = SECTIONS_OF[self.run.learner]
        return {name for names in SECTIONS_OF.values() for name in names if name not in own}

    def flat(self) -> dict[str, Any]:
        """Every value by its `section.key` name."""
        return {
            f"{name}.{key}": value
            for name, section in self.model_dump(mode="json").items()
            for key, value in section.items()
        }
