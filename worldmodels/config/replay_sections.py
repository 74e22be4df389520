"""The sections of the learners on the replay buffer. docs/config.md explains each key."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from worldmodels.config.roles import Ignored
from worldmodels.config.section import (
    LISTED,
    NUMBER,
    Amount,
    Count,
    Rate,
    Real,
    Section,
    Share,
    Simulations,
    Size,
    Width,
    ordered,
)

_PRIORITIES = Ignored('replay.sampling is not "priority"', lambda own: own.sampling != "priority")
_GUMBEL = Ignored('search.kind is not "gumbel"', lambda own: own.kind != "gumbel")
_PUCT = Ignored('search.kind is not "puct"', lambda own: own.kind != "puct")
_BINS = Ignored('muzero.heads is "scalar"', lambda own: own.heads == "scalar")


class Replay(Section):
    capacity: Annotated[int, Field(ge=1, le=100_000_000), NUMBER] = 100_000
    stack: Annotated[int, Field(ge=1, le=128), NUMBER] = 1
    n_step: Size = 1
    discount: Share = 0.99
    sampling: Literal["step", "episode", "priority"] = "step"
    equal_levels: bool = False
    alpha: Annotated[float, Field(gt=0, le=4), NUMBER, _PRIORITIES] = 0.6
    beta: Annotated[Share, _PRIORITIES] = 0.4
    min_steps: Size = 1000
    min_games: Count = 0


class Learning(Section):
    """What the learners on the replay buffer have in common."""

    frames: Count | None = 100_000
    games: Count | None = None
    episodes: Count = 8
    episodes_per_job: Size = 8
    batch_size: Size = 64
    replay_ratio: Rate = 8.0
    learning_rate: Rate = 1e-3
    rate_decay: Annotated[float, Field(gt=0, le=1), NUMBER] = 1.0
    rate_floor: Share = 0.1
    weight_decay: Amount = 0.0
    hidden: Annotated[tuple[Width, ...], Field(min_length=1, max_length=8)] = (128, 128)
    channels: Annotated[int, Field(ge=1, le=256), NUMBER] = 16
    board_window: Annotated[int, Field(ge=0, le=7), NUMBER] = 0
    standardise: bool = False
    validate_every: Size = 2000
    validation_episodes: Count = 16
    threads: Annotated[int, Field(ge=0, le=1024), NUMBER] = 1


class C51(Section):
    atoms: Annotated[int, Field(ge=2, le=1000), NUMBER] = 51
    support: tuple[Real, Real] = (-10.0, 10.0)
    noise: Literal["factorised", "independent"] = "factorised"
    noise_scale: Amount = 0.5
    target_period: Size = 200
    double: bool = True
    reward_clip: tuple[Real, Real] | None = None
    world_model: str = ""
    actions: tuple[Annotated[tuple[Real, ...], LISTED], ...] = ()

    _rises = field_validator("support", "reward_clip")(ordered)


class Search(Section):
    kind: Literal["gumbel", "puct"] = "gumbel"
    simulations: Simulations = 16
    eval_simulations: Simulations | None = None
    considered: Annotated[Size, _GUMBEL] = 16
    value_scale: Annotated[Rate, _GUMBEL] = 0.1
    noise: Annotated[Share, _PUCT] = 0.25
    dirichlet: Annotated[Rate, _PUCT] = 0.3
    opening: Annotated[int, Field(ge=0, le=1_000_000), NUMBER] = 0


class MuZero(Section):
    unroll: Annotated[int, Field(ge=1, le=100), NUMBER] = 5
    heads: Literal["categorical", "scalar"] = "categorical"
    reach: Annotated[int, Field(ge=1, le=1000), NUMBER, _BINS] = 20
    action_planes: bool = True
    value_prefix: bool = False
    value_weight: Amount = 0.5
    reward_weight: Amount = 1.0
    consistency: Amount = 1.0
    reanalyse: Amount = 0.0
