"""How episodes that are to be kept are played, for a recording, a learner or a pipe."""

from worldmodels.agents.jobs import Play
from worldmodels.agents.players import check_agent_fits
from worldmodels.config.schema import Config, General, at_round
from worldmodels.errors import WorldModelsError
from worldmodels.task import Task
from worldmodels.weights import Weights


def episodes_wanted(config: Config, asked: int | None, round_: int) -> int:
    wanted = at_round(config.recording.episodes, round_) if asked is None else asked
    if wanted < 0:
        raise WorldModelsError(f"The number of episodes must be 0 or more, not {wanted}.")
    return wanted


def may_be_fast(general: General, player: str | Weights, task: Task) -> bool:
    """Checks that the player fits. A fast simulator draws for one way of seeing only."""
    own = task if isinstance(player, str) else check_agent_fits(player, task)
    return general.fast and own.sees_like(task)


def collecting(
    config: Config, general: General, player: str | Weights, *, exploring: bool = False
) -> Play:
    """A request with no seeds yet. A learner that is `exploring` does so without added noise."""
    settings = config.recording
    return Play(
        general,
        player,
        (),
        fast=general.fast,
        noise=None if exploring else settings.noise,
        hold=settings.hold,
        exploring=exploring,
        stall_limit=settings.stall_limit,
        reset_options=settings.reset_options,
        keep_states=True,
    )
