"""Tries a new agent in the real environment, and keeps the best one."""

from dataclasses import replace
from typing import Any

import numpy as np

from worldmodels import intervals, seeding
from worldmodels.agents.jobs import Play, play, task_of
from worldmodels.episode import Episode
from worldmodels.progress import bar, log
from worldmodels.runs.folder import RunFolder
from worldmodels.store import weights
from worldmodels.weights import Weights


def check_eval_env(run: RunFolder) -> None:
    """A mistake in `run.eval_kwargs` should not wait for the first validation."""
    if run.config.run.eval_kwargs:
        task_of(run.eval_env)


def keep_if_best(
    run: RunFolder, agent: Weights, count: int, noise: float = 0.0
) -> tuple[list[Episode], float]:
    """Play `count` episodes, and save the agent as the run's best unless the holder scores more.
    Returns the episodes and the holder's score."""
    holder = weights.load_if_present(run.best, "agent")
    if not count:
        if holder is not None and "validation" in holder.meta:
            weights.save(aside := run.best.with_suffix(".validated.safetensors"), holder)
            log.warning(f"An unvalidated agent replaces the best one, which is kept as {aside}.")
        weights.save(run.best, agent)
        return [], -np.inf

    # The same episodes every time, so that agents are compared and not their luck.
    seeds = seeding.episode_seeds(seeding.VALIDATION_SEEDS, 0, count, run.seed, "validate")
    conditions = seeding.fingerprint(
        run.eval_env.fingerprint_values(), count, *([noise] if noise else [])
    )
    request = Play(run.eval_env, agent, seeds, fast=run.env.fast).with_noise(noise)
    episodes = _play(run, request)
    returns = [run.score(episode) for episode in episodes]
    record = -np.inf
    if holder is not None:
        earlier = holder.meta.get("validation", {})
        # A stored mean that is not finite could never be beaten.
        if earlier.get("exam") == conditions and np.isfinite(earlier["mean"]):
            record = earlier["mean"]
        else:
            again = _play(run, replace(request, agent=holder))
            record = float(np.mean([run.score(episode) for episode in again]))
    if (mean := float(np.mean(returns))) >= record:
        result = {"exam": conditions, "mean": mean, "seeds": seeds, "returns": returns}
        weights.save(run.best, replace(agent, meta=agent.meta | {"validation": result}))
    return episodes, record


def figures_of(run: RunFolder, episodes: list[Episode]) -> dict[str, Any]:
    returns = [run.score(episode) for episode in episodes]
    return intervals.as_columns(returns, [episode.success for episode in episodes])


def verdict(figures: dict[str, Any], record: float) -> str:
    best = figures["return_mean"] >= record
    rank = "the best so far" if best else f"the best stays at {record:.1f}"
    return f"{intervals.in_words(figures)} ({rank})"


def validate(
    run: RunFolder, agent: Weights, dream_score: float | None, count: int = 0, name: str = ""
) -> dict[str, object]:
    """Score a round's agent, keep it if it is the best, and hold the dream against reality.
    A `count` of episodes replaces the usual one, and a `name` the round's in the log."""
    settings, name = run.config.es_training, name or f"Round {run.round}"
    count = (count or settings.validation_episodes) if run.config.general.game_name else 0
    episodes, record = keep_if_best(run, agent, count, settings.validation_noise)
    if not episodes:
        dreamt = "" if dream_score is None else f"dream {dream_score:.1f}, "
        log.info(f"{name}: {dreamt}not validated in the real environment")
        return {"best": 1}

    figures = figures_of(run, episodes)
    if clip := run.config.rnn_training.reward_clip:  # as the dream's rewards are
        episodes = [replace(episode, rewards=episode.rewards.clip(*clip)) for episode in episodes]
    real_score = horizon_return(episodes, settings.horizon)
    line = f"{name}: {verdict(figures, record)}"
    if settings.validation_noise:
        line += f" with action noise {settings.validation_noise:g}"
    if dream_score is not None:
        line += f"; in {settings.horizon} steps, dream {dream_score:.1f} and real {real_score:.1f}"
    log.info(line)
    exploited = dream_score is not None and is_exploited(
        dream_score, real_score, episodes, settings.horizon
    )
    if exploited:
        log.warning(
            f"The controller is exploiting the dream: it expects {dream_score:.1f} and gets "
            f"{real_score:.1f}. More rounds usually cure that; if not, raise "
            "rnn_training.temperature or set es_training.reward_cap."
        )
    return {
        "real_score": real_score,
        **figures,
        "exploited": int(exploited),
        "best": int(figures["return_mean"] >= record),
    }


def horizon_return(episodes: list[Episode], horizon: int) -> float:
    """What the dream's score estimates: the mean over all steps of the next `horizon` rewards."""
    # Reward t is within the horizon of min(t + 1, horizon) steps.
    total = sum(e.rewards @ np.minimum(np.arange(len(e)) + 1, horizon) for e in episodes)
    return float(total / sum(map(len, episodes)))


def is_exploited(dream: float, real: float, episodes: list[Episode], horizon: int) -> bool:
    """The dream is rosier by over half the real score, and by more than the rewards' own spread."""
    spread = np.concatenate([episode.rewards for episode in episodes]).std() * np.sqrt(horizon)
    return bool(dream - real > max(abs(real) / 2, spread))


def _play(run: RunFolder, request: Play) -> list[Episode]:
    episodes: list[Episode] = []
    with bar("validate", len(request.seeds), "episodes") as progress:
        for batch in play(run.compute.workers, request):
            episodes += batch
            progress.update(len(batch))
    return episodes
