"""Validation on a ration of real steps: when to spend it, and how to spend little on a loser."""

from dataclasses import dataclass, replace

import numpy as np

from worldmodels import intervals, seeding
from worldmodels.agents.jobs import Play, play
from worldmodels.episode import Ending
from worldmodels.progress import log
from worldmodels.replay.history import History
from worldmodels.runs.folder import RunFolder
from worldmodels.store import metrics, weights
from worldmodels.weights import Weights

AT_ONCE = 2  # episodes, whatever the number of workers
ENOUGH = 3  # episodes for a verdict, if they are long
ENOUGH_TO_STOP = 5
VALIDATIONS = 8  # that the whole ration should pay for
MIN_GAP = 3  # rounds from one to the next
RECENT_LENGTHS = 8


@dataclass(frozen=True)
class Ration:
    """What this round's validation may use, in decisions."""

    most: int  # 0 if none is due
    usual: int  # past this, a few episodes are enough
    may_stop: bool  # its verdict could end the run
    favoured: bool = False  # the agent is kept unless it is clearly beaten


def ration_for(run: RunFolder, history: History) -> Ration:
    config = run.config
    settings = config.es_training
    if not (config.general.game_name and settings.validation_episodes):
        return Ration(0, 0, False)
    earlier = _earlier_rows(run)
    spent = _steps_spent(run) // history.task.action_repeat
    progress = min(run.round / config.rounds, 1)
    earned = settings.validation_share * history.steps
    usual = round(earned / progress / VALIDATIONS)
    left = int(earned - spent)
    if progress == 1:
        # The best of many short validations was lucky, and one that began afresh is usually better.
        return Ration(left, left, False, favoured=config.begins_afresh(run.round))
    near = _is_near_goal(run, history)
    cost = (ENOUGH_TO_STOP if near else ENOUGH) * int(history.lengths[-RECENT_LENGTHS:].max())
    # Late agents are the likely winners, so most is saved for them, and some for the very last.
    affordable = left >= cost if near else earned * progress - spent >= max(cost, usual / 2)
    for_last = earned / progress - spent - cost >= cost
    validated = metrics.column(earlier, "round")[
        np.isfinite(metrics.column(earlier, "return_mean"))
    ]
    rested = run.round - validated.max(initial=0) >= MIN_GAP
    due = rested and for_last and affordable
    return Ration(left if due else 0, usual, due and near)


def _is_near_goal(run: RunFolder, history: History) -> bool:
    """A validation has reached `run.stop_at`, or training has come most of the way to it."""
    if (goal := run.config.run.stop_at) is None:
        return False
    if (metrics.column(_earlier_rows(run), "return_mean") >= goal).any():
        return True
    start = float(np.median(history.returns()[:10]))
    return history.recent_return() >= min(start + 0.7 * (goal - start), goal)


def _earlier_rows(run: RunFolder) -> list[dict[str, str]]:
    rows = run.logs.rows("rounds")
    return [
        row for row, n in zip(rows, metrics.column(rows, "round"), strict=True) if n < run.round
    ]


def _steps_spent(run: RunFolder) -> int:
    return int(np.nan_to_num(metrics.column(_earlier_rows(run), "validation_steps")).max(initial=0))


def keep_the_best(run: RunFolder, agents: list[Weights], ration: Ration) -> dict[str, object]:
    """They share the ration. Returns the figures of the one that is kept, or else of the first."""
    spent = before = _steps_spent(run)
    rows: list[dict[str, object]] = []
    for waiting, agent in zip(range(len(agents), 0, -1), agents, strict=True):
        most = (ration.most - (spent - before) // run.config.general.action_repeat) // waiting
        share = replace(ration, most=most, usual=ration.usual // len(agents))
        share = replace(share, favoured=ration.favoured and not rows)
        figures, steps = _keep_if_best(run, agent, share)
        spent += steps
        rows.append(figures)
    kept = [row for row in rows if row["best"]]
    return {"validation_steps": spent} | (kept[-1] if kept else rows[0])


def _keep_if_best(run: RunFolder, agent: Weights, ration: Ration) -> tuple[dict[str, object], int]:
    """Validate as far as the ration goes: the figures, and the steps that it took. Until an agent
    has been validated, the newest counts as the best."""
    holder = weights.load_if_present(run.best, "agent")
    conditions = seeding.fingerprint(
        run.config.general.fingerprint_values(), run.config.run.eval_kwargs
    )
    held = {} if holder is None else holder.meta.get("validation", {})
    rival = held.get("returns", []) if held.get("exam") == conditions else []
    if rival and held.get("agent") == agent.identity:  # a command was stopped just after this
        returns, successes, steps = rival, held.get("successes", []), held["steps"]
    else:
        returns, successes, steps = _race(run, agent, ration, rival)
    if not returns:
        kept = ration.favoured or not held
        if ration.most > 0 and run.round >= run.config.rounds:
            which = "it unjudged" if kept else "an earlier one"
            log.warning(
                f"The last agent outlived the {ration.most:,} decisions left for validation, so "
                f"the run keeps {which}. `wm eval --latest` scores it."
            )
        if kept:
            weights.save(run.best, agent)
        return {"best": int(kept)}, steps
    mean = float(np.mean(returns))
    holds = None
    if ration.may_stop and len(returns) >= ENOUGH_TO_STOP:
        holds = mean - float(np.std(returns, ddof=1)) / len(returns) ** 0.5
    # On the same episodes, so that agents are compared and not their luck. A tie goes to the newer.
    shared = min(len(returns), len(rival))
    best = not rival or np.mean(returns[:shared]) >= np.mean(rival[:shared])
    best = (best or ration.favoured) and not _is_beaten(returns, rival)
    if best or (holds is not None and holds >= (run.config.run.stop_at or 0)):
        best = True
        result = {"exam": conditions, "mean": mean, "returns": returns, "steps": steps}
        result |= {"agent": agent.identity, "seeds": _seeds(run, 0, len(returns))}
        if any(success is not None for success in successes):
            result["successes"] = successes
        weights.save(run.best, replace(agent, meta=agent.meta | {"validation": result}))
    return {
        **intervals.as_columns(returns, successes),
        "episodes": len(returns),
        "holds": holds,
        "best": int(best),
    }, steps


def _race(
    run: RunFolder, agent: Weights, ration: Ration, rival: list[float]
) -> tuple[list[float], list[bool | None], int]:
    """The returns and successes of whole episodes, and the environment steps that were played."""
    if ration.most <= 0:
        return [], [], 0
    settings = run.config.es_training
    goal = run.config.run.stop_at
    request = Play(run.eval_env, agent, (), fast=run.env.fast, batch=1)
    request = request.with_noise(settings.validation_noise)
    returns: list[float] = []
    successes: list[bool | None] = []
    played = longest = 0
    while len(returns) < settings.validation_episodes:
        left = ration.most - played
        # The first goes alone: it may settle the matter, and it shows how long episodes are.
        count = (
            min(AT_ONCE, left // longest, settings.validation_episodes - len(returns))
            if longest
            else 1
        )
        if not count:
            break
        seeds = _seeds(run, len(returns), count)
        batches = play(run.compute.workers, replace(request, seeds=seeds, step_limit=left // count))
        episodes = [episode for (episode,) in batches]
        played += sum(map(len, episodes))
        longest = max(longest, *map(len, episodes))
        if any(episode.ending == Ending.CUT_SHORT for episode in episodes):
            break
        returns += [run.score(episode) for episode in episodes]
        successes += [episode.success for episode in episodes]
        proving = ration.may_stop and goal is not None and np.mean(returns) >= goal
        enough = len(returns) >= (ENOUGH_TO_STOP if proving else ENOUGH) and played >= ration.usual
        if enough or _is_beaten(returns, rival):
            break
    return returns, successes, played * run.env.action_repeat


def _is_beaten(returns: list[float], rival: list[float]) -> bool:
    """Its mean is two standard errors under the rival's, going by the larger of their spreads."""
    if not rival:
        return False
    spread = max(np.std(rival), np.std(returns), 0.02 * abs(np.mean(rival)))
    return bool(np.mean(returns) + 2 * spread / len(returns) ** 0.5 < np.mean(rival))


def _seeds(run: RunFolder, first: int, count: int) -> list[int]:
    return seeding.episode_seeds(seeding.VALIDATION_SEEDS, first, count, run.seed, "validate")
