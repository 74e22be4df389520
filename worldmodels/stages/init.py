"""`wm init`: a commented config for an environment, and a picture of what the model will see."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from worldmodels.agents.explorers import RandomAgent
from worldmodels.config.schema import General
from worldmodels.config.writing import as_toml
from worldmodels.envs.making import DEFAULT_STEP_LIMIT
from worldmodels.envs.simulator import Simulator
from worldmodels.errors import WorldModelsError
from worldmodels.plots.canvas import as_bars, grid, save_figure
from worldmodels.progress import log
from worldmodels.runs.starting import Observe, config_for_env, file_name
from worldmodels.store.atomic import write_bytes

SAMPLE_STEPS = 3000
COLUMNS = 6


def write_starter(
    env_id: str, output: Path | None, overrides: Mapping[str, Any], observe: Observe | None
) -> Path:
    output = output or Path(f"{file_name(env_id)}.toml")
    picture = output.with_suffix(".png")
    if output.suffix.lower() != ".toml":
        raise WorldModelsError(f"The config is TOML, so name it {output.stem}.toml.")
    for path in output, picture:
        if path.exists():
            raise WorldModelsError(f"{path} exists already. It is unchanged; choose another path.")
    config = config_for_env(env_id, overrides, observe, rather_draw=True)
    text = as_toml(config)
    cells = _sample(config.general)
    rows = ["environment", "what V sees"][-len(cells) :]
    save_figure(picture, grid(cells, rows, [], f"{env_id} under random play"))
    write_bytes(output, text.encode())
    log.info(f"Look at {picture}, edit {output} if need be, then: wm run -c {output}")
    return output


def _sample(general: General) -> np.ndarray:
    """Pictures of random play: a row of the environment's, if any, and a row of V's."""
    pixels = len(general.state_shape) == 3
    with Simulator(general) as simulator:
        space = simulator.task.action_space
        agent, ended = RandomAgent(space, hold=4, seed=0), 0
        states, frames = [simulator.reset(0)], [simulator.picture()] if pixels else []
        for step in range(1, SAMPLE_STEPS + 1):
            state, _, ending = simulator.step(np.ravel(agent.act()))
            if step % 12 == 0 and len(states) < COLUMNS:
                states.append(state)
                frames += [simulator.picture()] if pixels else []
            if ending is not None:
                ended += 1
                if step > 12 * COLUMNS * 2:
                    break
                simulator.reset(ended)
    if not ended and general.max_episode_steps is None:
        log.warning(
            f"No episode ended in {SAMPLE_STEPS:,} decisions. Unless the environment has a limit, "
            f"they stop at {DEFAULT_STEP_LIMIT:,} steps. general.max_episode_steps changes that."
        )
    seen = np.stack(states)
    if pixels:
        shown = [frames, [np.broadcast_to(s, (*s.shape[:2], 3)) for s in seen]]
    else:
        shown = [list(as_bars((seen - seen.mean(0)) / (seen.std(0) + 1e-8)))]
    return np.array([[_square(np.ascontiguousarray(image)) for image in row] for row in shown])


def _square(image: np.ndarray) -> np.ndarray:
    method = cv2.INTER_AREA if len(image) > 128 else cv2.INTER_NEAREST
    return cv2.resize(image, (128, 128), interpolation=method)
