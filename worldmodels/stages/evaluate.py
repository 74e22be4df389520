"""Scores an agent on the stock environment."""

from pathlib import Path
from typing import Any

import numpy as np

from worldmodels import seeding
from worldmodels.errors import WorldModelsError
from worldmodels.play import Play, check_agent_fits, play, task_of
from worldmodels.plots.animation import save_gif
from worldmodels.progress import bar
from worldmodels.run_folder import RunFolder
from worldmodels.store.weights import Weights


def evaluate(
    run: RunFolder,
    agent: Weights | str,
    episodes: int,
    first_seed: int = 0,
    animation: Path | None = None,
) -> dict[str, Any]:
    seeds = list(range(first_seed, first_seed + max(min(episodes, 10**6 + 1), 0)))
    if not seeds or seeds[0] not in seeding.TEST_SEEDS or seeds[-1] not in seeding.TEST_SEEDS:
        raise WorldModelsError(
            f"Evaluation needs at least 1 episode, on seeds from 0 to {seeding.TEST_SEEDS[-1]:,}. "
            "Higher seeds are kept for training and validation."
        )
    task = task_of(run.env)
    if isinstance(agent, Weights):
        check_agent_fits(agent, task)
    film = animation is not None and len(task.state_shape) == 3
    returns: list[float] = []
    with bar("evaluate", episodes, "episodes") as progress:
        # One at a time, so that a loop around `load_agent` gets exactly these returns.
        for (episode,) in play(run.workers, Play(run.env, agent, seeds, film=film, batch=1)):
            if animation is not None and film and not returns:
                save_gif(
                    animation, episode.states, seconds=task.action_repeat / task.steps_per_second
                )
            returns.append(float(episode.rewards.sum()))
            progress.set_postfix(mean=np.mean(returns), refresh=False)
            progress.update()
    return {
        "env_id": task.env_id,
        "episodes": episodes,
        "mean": float(np.mean(returns)),
        "std": float(np.std(returns)),
        "returns": returns,
        "seeds": seeds,
        "max_episode_steps": run.env.max_episode_steps,
        "agent": agent if isinstance(agent, str) else agent.identity,
    }
