"""Draws the README's animation: the agent on a stock track, and the same agent in its dream."""

import argparse
from pathlib import Path

import numpy as np
import torch

from worldmodels.agents.jobs import Play, play
from worldmodels.agents.mind import Mind
from worldmodels.dreams.dream import Dream, Starts
from worldmodels.models.controller import controller_outputs
from worldmodels.plots.animation import save_animation, side_by_side
from worldmodels.runs.folder import RunFolder
from worldmodels.workers import Workers

START, STEPS = 25, 160


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    run = RunFolder.read(options.run, None)
    mind = Mind(run.best_agent())
    ((real,),) = play(Workers(1), Play(run.env, run.best_agent(), [0], keep_states=True))

    seen, state = mind.vae.encode(torch.from_numpy(real.states))[0], mind.memory.initial_state(1)
    for t in range(START):
        state = mind.memory.step(seen[t : t + 1], torch.from_numpy(real.actions[t : t + 1]), state)
    dream, first = Dream(mind.memory, 1.0), seen[START : START + 1]
    z = dream.reset(Starts.plain(first, state), np.random.default_rng(0))
    frames = []
    for frame in real.states[START : START + STEPS]:
        frames.append(side_by_side([frame, mind.vae.decode(z[0])[0].numpy()], ["real", "dream"]))
        outputs = controller_outputs(mind.controller[None], z, dream.state.h)
        z = dream.step(mind.codec.actions(outputs))[0]
    save_animation(options.output, frames, seconds=0.06)


if __name__ == "__main__":
    main()
