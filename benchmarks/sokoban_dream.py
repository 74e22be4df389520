"""How often a dream of five steps has the player and every box right at every step.

The levels are on test seeds. M sees only the first frame, then the explorer's actions.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from measuring import report

from worldmodels.agents.jobs import Play, play
from worldmodels.dreams.dream import Sampling, Starts, imagine_actions
from worldmodels.envs import sokoban
from worldmodels.models.checkpoints import memory_from, vae_from
from worldmodels.runs.folder import RunFolder
from worldmodels.workers import Workers

STEPS = 5


def pieces(frames: np.ndarray, size: int) -> np.ndarray:
    """For each tile, 1 for a box, 2 for the player, else 0."""
    tiles = sokoban.read_tiles(frames, size)
    return np.isin(tiles, (sokoban.BOX, sokoban.BOX_ON_TARGET)) + 2 * (tiles >= sokoban.PLAYER)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="made by `wm run -c benchmarks/sokoban_dream.toml`")
    parser.add_argument("--levels", type=int, default=1000)
    options = parser.parse_args()
    run = RunFolder.read(options.run, None)
    vae, memory = vae_from(run.load("vae")), memory_from(run.load("memory"))
    size = run.env.env_kwargs.get("size", 7)
    request = Play(run.env, "move_n_push", range(options.levels), keep_states=True)
    episodes = [e for batch in play(Workers(1), request) for e in batch if len(e) > STEPS]
    states = np.stack([episode.states[: STEPS + 1] for episode in episodes], 1)
    actions = torch.from_numpy(np.stack([episode.actions[:STEPS] for episode in episodes])).float()

    z, _ = vae.encode(torch.from_numpy(states[0]))
    starts = Starts(z, memory.initial(len(z)))
    sampling = Sampling(run.config.rnn_training.temperature)
    future = imagine_actions(memory, starts, actions, sampling, np.random.default_rng(0))
    dreamt = [vae.decode(latents).numpy() for latents in future.z.unbind(1)]
    first, *real = (pieces(frames, size) for frames in states)
    right = (np.array([pieces(frames, size) for frames in dreamt]) == real).all((0, 2, 3))
    pushed = ((np.array(real) == 1) != (first == 1)).any((0, 2, 3))
    shares = {
        "right": right.mean(),
        "right_when_a_box_moved": right[pushed].mean(),
        "a_box_moved": pushed.mean(),
        "right_if_nothing_moved": (first == real).all((0, 2, 3)).mean(),
    }
    row = {"seed": run.seed, "rollouts": len(right)}
    report("sokoban_dream", [row | {name: round(share, 3) for name, share in shares.items()}])


if __name__ == "__main__":
    main()
