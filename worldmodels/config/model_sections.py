"""The sections of V, M and C. docs/config.md explains each key.

The defaults are the general method's for vectors. defaults.py has those that follow from others.
"""

from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, field_validator, model_validator

from worldmodels.config.kinds import FROZEN_KINDS, PROJECTED_KINDS
from worldmodels.config.roles import INCIDENTAL, Affects, Ignored, Shapes
from worldmodels.config.section import (
    LISTED,
    NAMED,
    NUMBER,
    Amount,
    ByRound,
    Count,
    Path,
    Rate,
    Real,
    Section,
    Share,
    Size,
    Width,
    ordered,
)

File = Annotated[Path, INCIDENTAL, Affects.ANY_COMMAND]
_DREAMS = Ignored('es_training.world is "real"', lambda c: c.es_training.world == "real")
_WHOLE_DREAMS = Ignored("es_training.plans is set", lambda c: c.es_training.plans)
_CAPPED = Ignored("es_training.reward_cap is not set", lambda c: c.es_training.reward_cap is None)
_BY_EPOCHS = Ignored("rnn_training.carry_on is set", lambda c: c.rnn_training.carry_on)
_CARRIED = Ignored("rnn_training.carry_on is not set", lambda c: not c.rnn_training.carry_on)
_DREAMT = Ignored("ac_training.horizon is 0", lambda c: not c.ac_training.horizon)
_OFFLINE = Ignored("there is a simulator", lambda c: c.general.game_name)
_ALL_DATA = Ignored(
    "M holds nothing out with rnn_training.carry_on and a simulator",
    lambda c: c.rnn_training.carry_on and c.general.game_name,
)
_OWN_RUNS = Ignored('rnn_training.kind is "ensemble"', lambda c: c.rnn_training.is_ensemble)
_TRAINED = Ignored('vae_training.kind is "numbers"', lambda c: c.vae_training.kind == "numbers")
_FROZEN = Ignored(
    "this kind of V is no longer trained", lambda c: c.vae_training.kind in FROZEN_KINDS
)
_NO_VAE = Ignored(
    'vae_training.kind is "features", "colours" or "pretrained"',
    lambda c: c.vae_training.kind in ("features", *PROJECTED_KINDS),
)
_NO_KL = Ignored(
    f"{_NO_VAE.reason}, and no view is read as planes or categories",
    lambda c: _NO_VAE.when(c) and not {"planes", "categories"} & {*c.general.read.values()},
)
_APART = Ignored('train-ac trains M where V is "features"', lambda c: c.learns_features)
_NO_TERM = Ignored("rnn_training.loss_term is not set", lambda c: not c.rnn_training.loss_term)
HeldOutShare = Annotated[float, Field(gt=0, le=0.5), NUMBER, Affects.SPLIT]
Threads = Annotated[int, Field(ge=0, le=1024), NUMBER, INCIDENTAL]
Layers = Annotated[tuple[Width, ...], Field(max_length=8), LISTED]


class Part(Section):
    """The section of V, M or C, which may be a class of the user's."""

    # Naming it again is how any command is told to trust it.
    kind: Annotated[str, NAMED, Shapes(), Affects.ANY_COMMAND] = ""
    kind_kwargs: Annotated[dict[str, JsonValue], Shapes(), Affects.ANY_COMMAND] = Field(
        default_factory=dict
    )


class Training(Part):
    """What training V and training M have in common."""

    batch_size: Size = 32
    epochs: Annotated[ByRound[Count], INCIDENTAL] = (10,)
    steps_per_epoch: Size | None = None
    learning_rate: Rate
    patience: Annotated[Size, INCIDENTAL] = 5
    validation_fraction: HeldOutShare = 0.1
    threads: Threads = 0
    pictures: Annotated[bool, INCIDENTAL] = True
    logs_dir: Annotated[Path, INCIDENTAL] = "logs"


class VaeTraining(Training):
    batch_size: Annotated[Size, _FROZEN] = 32
    epochs: Annotated[ByRound[Count], INCIDENTAL, _FROZEN] = (10,)
    steps_per_epoch: Annotated[Size | None, _FROZEN] = None
    learning_rate: Annotated[Rate, _TRAINED, _FROZEN] = 1e-3
    latent_space_dim: Annotated[Width, Shapes("latent_dim")] = 32
    channels: Annotated[int, Field(ge=1, le=256), NUMBER, Shapes()] = 16
    decoder: Annotated[Literal["light", "paper"], Shapes()] = "light"
    keypoints: Annotated[Count, Shapes()] = 0
    patch_size: Annotated[Count, Shapes()] = 0
    kl_weight: Annotated[Amount, _TRAINED, _FROZEN, _NO_KL] = 0.2
    kl_tolerance: Annotated[Amount, _TRAINED, _FROZEN, _NO_KL] = 0.0
    highlight_weight: Annotated[Amount, _FROZEN, _NO_VAE] = 0.0
    ckpt_path: File = "vae.safetensors"


class RnnTraining(Training):
    kind: Annotated[str, NAMED, Shapes(), Affects.ANY_COMMAND] = "change_lstm"
    batch_size: Annotated[Size, _APART] = 32
    epochs: Annotated[ByRound[Count], INCIDENTAL, _APART] = (10,)
    steps_per_epoch: Annotated[Size | None, _APART] = None
    learning_rate: Rate = 3e-3
    patience: Annotated[Size, INCIDENTAL, _ALL_DATA] = 5
    validation_fraction: Annotated[HeldOutShare, _ALL_DATA] = 0.1
    threads: Annotated[Threads, _APART] = 0
    pictures: Annotated[bool, INCIDENTAL, _BY_EPOCHS] = False
    logs_dir: Annotated[Path, INCIDENTAL, _APART] = "logs"
    sequence_len: Annotated[int, Field(ge=0, le=10_000), NUMBER, _APART] = 16  # 0: from the data
    carry_on: bool = True
    recent: Annotated[Share, _CARRIED, _APART] = 0.4
    beta: Annotated[Share, _CARRIED, _OWN_RUNS, _APART] = 0.7
    open_loop_steps: Annotated[Count, _OWN_RUNS, _APART] = 0
    terminal_prob: Annotated[Share | None, _BY_EPOCHS] = None
    dataset_fraction: Annotated[float, Field(gt=0, le=1), NUMBER, _BY_EPOCHS] = 1.0
    hidden_units: Annotated[Width, Shapes()] = 32
    input_layers: Annotated[Layers, Shapes()] = (128, 128)
    n_gaussians: Annotated[int, Field(ge=0, le=100), NUMBER, Shapes()] = 1
    temperature: Annotated[Amount, INCIDENTAL, Affects.DREAMS] = 1.44
    latent_noise: Annotated[Amount, _BY_EPOCHS] = 0.0
    reward_weight: Amount = 1.0
    reward_clip: tuple[Real, Real] | None = None
    termination_weight: Amount = 5.0
    loss_term: Annotated[str, NAMED, _OWN_RUNS] = ""
    loss_term_kwargs: Annotated[dict[str, JsonValue], _NO_TERM] = Field(default_factory=dict)
    rend_n_episodes: Annotated[int, Field(ge=1, le=32), NUMBER, INCIDENTAL] = 4
    rend_n_rollouts: Annotated[int, Field(ge=1, le=64), NUMBER, INCIDENTAL] = 8
    rend_step: Annotated[Size, INCIDENTAL] = 4
    ckpt_path: File = "memory.safetensors"

    _rises = field_validator("reward_clip")(ordered)

    @property
    def is_ensemble(self) -> bool:
        return self.kind == "ensemble"


class AcTraining(Section):
    updates: ByRound[Count] = (0,)
    dreams: Size = 128
    horizon: Count = 4
    look_ahead: Annotated[int, Field(ge=0, le=32), NUMBER] = 0
    recency: Amount = 2.0
    discount: Annotated[float, Field(gt=0, lt=1), NUMBER] | None = None  # from the data
    trace: Annotated[Share, _DREAMT] = 0.95
    learning_rate: Rate = 1.5e-3
    entropy_gap: tuple[Amount, Amount] = (0.35, 1.45)
    critic_layers: Annotated[Layers, Shapes()] = (128, 128)
    critic_learning_rate: Rate = 3e-3
    caution: Annotated[Amount, _DREAMT, _OFFLINE] = 1.0


class EsTraining(Part):
    hidden_layers: Annotated[Layers, Shapes()] = (128, 128)
    world: Literal["dream", "real"] = "dream"
    epochs: Annotated[ByRound[Count], INCIDENTAL] = (100,)
    popsize: Annotated[int, Field(ge=2), NUMBER] = 24
    n_episodes: Size = 32
    sigma: Rate = 0.06
    l2_decay: Amount = 0.0
    components: Count = 16
    carry_over: Share = 0.8
    average: Share = 0.3
    action_map: Literal["direct", "pedal"] = "direct"
    horizon: Size = 32
    tail: Annotated[int, Field(ge=0, le=10_000), NUMBER, _DREAMS] = 0
    plans: Annotated[int, Field(ge=0, le=1000), NUMBER, _DREAMS] = 0
    starts: Annotated[int, Field(ge=1, le=1_000_000), NUMBER] = 4096
    warm_up: Annotated[Count, Affects.DREAM] = 12
    skip_stalled: Count = 0
    sampling: Annotated[Literal["blend", "mixture", "recorded"], Affects.DREAMS] = "blend"
    hard_starts: Annotated[Share, _DREAMS, _WHOLE_DREAMS] = 0.0
    action_noise: Annotated[Amount, _DREAMS, _WHOLE_DREAMS] = 0.0
    reward_cap: Annotated[ByRound[Real] | None, _DREAMS] = None
    cap_window: Annotated[Size, _DREAMS, _CAPPED] = 8
    validation_episodes: Annotated[Count, INCIDENTAL] = 10
    validation_noise: Annotated[Amount, INCIDENTAL] = 0.0
    validation_share: Annotated[Share, INCIDENTAL] = 0.2
    processes: Annotated[int, Field(ge=-1), NUMBER, INCIDENTAL, Affects.ANY_COMMAND] = -1
    ckpt_path: File = "resume/search.safetensors"
    mind_path: File = "controller.safetensors"
    logs_dir: Annotated[Path, INCIDENTAL] = "logs"


class Finish(Section):
    epochs: Annotated[Count, INCIDENTAL] = 0
    popsize: Annotated[int, Field(ge=2), NUMBER] = 24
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


class Plan(Section):
    horizon: Annotated[int, Field(ge=1, le=1000), NUMBER] | None = None
    candidates: Annotated[int, Field(ge=8, le=100_000), NUMBER] | None = None
    iterations: Size | None = None
    milliseconds: Rate | None = None
