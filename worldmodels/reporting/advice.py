"""Says which stage of a run looks weak, and which setting to try."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from worldmodels.reporting.probes import HorizonErrors
from worldmodels.store.metrics import best_row, column

Rows = Sequence[Mapping[str, str]]
NO_SIGNAL = (
    "No reward has been met: every step so far was worth the same, so there is nothing to learn.",
    "Try more --steps, a general.action_repeat of 4, a reward that shows progress, or adding "
    "episodes that reach the goal with `wm import`.",
)


@dataclass(frozen=True)
class Evidence:
    """The rows of V and of M are those of their last training."""

    vae: Rows = ()
    memory: Rows = ()
    rounds: Rows = ()
    unexplained: float | None = None
    errors: HorizonErrors | None = None
    rewards_vary: bool = True
    has_signal: bool = True
    by_steps: bool = False  # the run has a budget of steps, and C has a critic
    explorer_returns: Sequence[float] = field(default_factory=list)


class Finding(NamedTuple):
    stage: str
    problem: str
    remedy: str


def findings(evidence: Evidence) -> list[Finding]:
    """In the order of the pipeline, since each stage is only as good as the one before."""
    about_c = _about_trained_c if evidence.by_steps else _about_c
    signal = [] if evidence.has_signal else [Finding("Rewards", *NO_SIGNAL)]
    return [*signal, *_about_v(evidence), *_about_m(evidence), *about_c(evidence)]


def _best(rows: Rows, name: str) -> float:
    """The figure of the epoch that was kept. NaN, which passes no test, if there is none."""
    losses = column(rows, "val_loss")
    return float(column(rows, name)[np.nanargmin(losses)]) if np.isfinite(losses).any() else np.nan


def _about_v(evidence: Evidence) -> Iterator[Finding]:
    if _best(evidence.vae, "active_dims") == 0:
        yield Finding(
            "V",
            "V has collapsed: its latents say nothing about what is seen.",
            "Lower vae_training.kl_weight, or raise vae_training.epochs.",
        )
    elif evidence.unexplained is not None and evidence.unexplained > 0.4:
        yield Finding(
            "V",
            f"Reconstructions miss {evidence.unexplained:.0%} of what varies between states.",
            "If things that matter are missing from them, raise vae_training.epochs or "
            "vae_training.latent_space_dim, or cut away the rest with general.crop_range.",
        )


def _about_m(evidence: Evidence) -> Iterator[Finding]:
    rows, errors = evidence.memory, evidence.errors
    if _best(rows, "val_nll") >= _best(rows, "nll_repeat_last"):
        yield Finding(
            "M",
            "M predicts the next state no better than assuming that nothing changes.",
            "Raise rnn_training.epochs.",
        )
    elif errors is not None and errors.model.mean() > 0.9 * errors.repeat_last.mean():
        yield Finding(
            "M",
            "Over a whole dream, M is hardly closer to reality than a frozen picture.",
            "Raise rnn_training.epochs, add rnn_training.input_layers, or shorten "
            "es_training.horizon.",
        )
    elif errors is not None and errors.model.mean() > 0.97 * errors.shuffled_actions.mean():
        yield Finding(
            "M",
            "M dreams much the same whatever the actions, so a controller can learn little in it.",
            "Raise recording.hold or general.action_repeat, so that actions leave a larger mark.",
        )
    if evidence.rewards_vary and (missed := _best(rows, "val_reward")) > 0.8:
        yield Finding(
            "M",
            f"M foresees only {max(1 - missed, 0):.0%} of the variation in rewards.",
            "Raise recording.episodes. If rewards hang on where small objects are, try "
            "vae_training.keypoints.",
        )
    held_out, trained = column(rows, "val_loss"), column(rows, "train_loss")
    if len(rows) > 2 and held_out.argmin() < len(rows) - 2 and trained[-1] < trained[-3]:
        yield Finding(
            "M",
            "M has begun to learn its episodes by heart: it got worse on held-out ones.",
            "Raise recording.episodes.",
        )


def _about_c(evidence: Evidence) -> Iterator[Finding]:
    returns = column(evidence.rounds, "return_mean")
    if (best := best_row(evidence.rounds)) is None:
        return
    dream, real = (column(evidence.rounds, name)[best] for name in ("dream_score", "real_score"))
    if len(evidence.explorer_returns) and returns[best] <= np.mean(evidence.explorer_returns):
        yield Finding(
            "C",
            f"The best agent scores {returns[best]:.1f}, which is no better than the "
            f"{np.mean(evidence.explorer_returns):.1f} of the first recorded episodes.",
            "Mend V and M first. Then raise es_training.epochs and es_training.horizon.",
        )
    if evidence.rounds[best].get("finish"):
        return
    if column(evidence.rounds, "exploited")[best] == 1:
        yield Finding(
            "C",
            f"The controller exploits the dream: it expects {dream:.1f} and gets {real:.1f}.",
            "Raise run.rounds, so that M sees those mistakes. If that does not help, raise "
            "rnn_training.temperature or set es_training.reward_cap.",
        )
    spread = column(evidence.rounds, "return_std")[best]
    if 0 < best == len(returns) - 1 and (returns[best] - returns[:-1] > spread / 2).all():
        yield Finding("C", "The agent was still improving in the last round.", "Raise run.rounds.")


def _about_trained_c(evidence: Evidence) -> Iterator[Finding]:
    played = column(evidence.rounds, "train_return")
    if len(played) < 8 or not evidence.has_signal or best_row(evidence.rounds) is None:
        return
    first, _, third, last = (quarter.mean() for quarter in np.array_split(played, 4))
    if np.nanmax(column(evidence.rounds, "return_mean")) <= played[0]:
        yield Finding(
            "C",
            f"No agent beat the {played[0]:.1f} of random play.",
            "Mend V and M first. Then raise --steps or ac_training.updates.",
        )
    elif last - third > 0.1 * abs(last - first):
        yield Finding("C", "Returns were still rising at the end.", "Raise --steps to carry on.")
