"""`wm init`: a commented config for an environment, and a picture of what the model will see."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import tomlkit

from worldmodels.agents.explorers import RandomAgent
from worldmodels.config.loading import load_config
from worldmodels.config.schema import Config, General
from worldmodels.envs.making import DEFAULT_STEP_LIMIT
from worldmodels.envs.simulator import Simulator, vector_size_if_blind
from worldmodels.errors import WorldModelsError
from worldmodels.plots.canvas import as_bars, grid, save_figure
from worldmodels.progress import log
from worldmodels.store.atomic import write_bytes

SAMPLE_STEPS = 3000
FIRST_ROUND_STEPS = 20_000
COLUMNS = 6
_HEADING = "Keys that are left out keep their defaults."
_COMMENTS = {
    "general.game_name": 'A Gymnasium id, "module:Id" or "module:factory".',
    "general.env_kwargs": "Keyword arguments for it.",
    "general.state_shape": "What V sees: [height, width, 1 or 3], or [length] for a vector.",
    "general.crop_range": 'Cut away scores and borders before resizing: "[30:183, 28:131, :]".',
    "general.action_repeat": "Steps for each decision. Raise it if frames differ very little.",
    "recording.episodes": "Episodes to record in each round; the last value repeats.",
    "recording.hold": "A random action is kept for up to this many decisions.",
    "vae_training.latent_space_dim": "Raise it if the reconstructions miss things that matter.",
    "vae_training.epochs": "For each round. With 0, V stays as it is.",
    "vae_training.steps_per_epoch": "",
    "rnn_training.hidden_units": "Raise it, and the epochs, if dreams drift from reality.",
    "rnn_training.epochs": "",
    "rnn_training.steps_per_epoch": "",
    "rnn_training.latent_noise": "",
    "rnn_training.temperature": "Raise it if the controller exploits the dream.",
    "es_training.epochs": "Generations of CMA-ES in each round.",
    "es_training.horizon": "Decisions in a dream: enough to see an action pay off.",
    "es_training.components": "Directions of [z, h] that are searched.",
    "es_training.validation_episodes": "Real episodes that choose the best round.",
    "run.rounds": "",
}


def starting_config(env_id: str, overrides: Mapping[str, Any]) -> Config:
    """The config that `wm init` would write."""
    config, _ = _guess(env_id, overrides)
    return config


def write_starter(env_id: str, output: Path | None, overrides: Mapping[str, Any]) -> Path:
    output = output or Path(re.sub(r"\W+", "-", env_id).strip("-").lower() + ".toml")
    picture = output.with_suffix(".png")
    if output.suffix.lower() != ".toml":
        raise WorldModelsError(f"The config is TOML, so name it {output.stem}.toml.")
    for path in output, picture:
        if path.exists():
            raise WorldModelsError(f"{path} exists already. It is unchanged; choose another path.")
    config, cells = _guess(env_id, overrides)
    text = _as_toml(config)
    rows = ["environment", "what V sees"][-len(cells) :]
    save_figure(picture, grid(cells, rows, [], f"{env_id} under random play"))
    write_bytes(output, text.encode())
    log.info(f"Look at {picture}, edit {output} if need be, then: wm run -c {output}")
    return output


def _guess(env_id: str, overrides: Mapping[str, Any]) -> tuple[Config, np.ndarray]:
    """A config sized from random play, and pictures of that play."""
    chosen = {"general.game_name": env_id, **overrides}
    general = load_config(Config(), chosen).general
    if "general.state_shape" not in chosen and (size := vector_size_if_blind(general)):
        chosen["general.state_shape"] = [size]
        general = load_config(Config(), chosen).general
    cells, length, options = _sample(general)

    episodes = int(np.clip(FIRST_ROUND_STEPS // length, 8, 1000))
    guesses = {
        "recording.episodes": [episodes, episodes // 2],
        "recording.hold": 4,
        "vae_training.latent_space_dim": 24
        if len(general.state_shape) == 3
        else min(2 * general.state_shape[0], 32),
        "vae_training.epochs": [4, 2, 0],
        "vae_training.steps_per_epoch": 400,
        "rnn_training.hidden_units": 128,
        "rnn_training.epochs": 3,
        "rnn_training.steps_per_epoch": 500,
        "rnn_training.latent_noise": 0.3,
        "es_training.components": int(np.clip(400 // options, 8, 48)),
        "es_training.validation_episodes": int(np.clip(episodes // 4, 4, 32)),
        "run.rounds": 4,
    }
    return load_config(Config(), guesses | chosen), cells


def _sample(general: General) -> tuple[np.ndarray, int, int]:
    """Cells to draw, the mean episode length, and the number of controller outputs."""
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
    cells = [[_square(np.ascontiguousarray(image)) for image in row] for row in shown]
    return (
        np.array(cells),
        step // max(ended, 1),
        sum(space.choices) if not space.continuous else space.dim,
    )


def _square(image: np.ndarray) -> np.ndarray:
    method = cv2.INTER_AREA if len(image) > 128 else cv2.INTER_NEAREST
    return cv2.resize(image, (128, 128), interpolation=method)


def _as_toml(config: Config) -> str:
    document = tomlkit.document().add(tomlkit.comment(_HEADING))
    defaults = Config().flat()
    for name, value in config.flat().items():
        if value is not None and (name in _COMMENTS or value != defaults[name]):
            section, key = name.split(".")
            table = document.setdefault(section, tomlkit.table())
            if _COMMENTS.get(name):
                table.add(tomlkit.comment(_COMMENTS[name]))
            try:
                # Inline, or a dict would become a section and leave its comment behind.
                table[key] = tomlkit.inline_table().add(key, value).item(key)
            except tomlkit.exceptions.ConvertError:
                raise WorldModelsError(f"TOML has no null. Leave it out of {name}.") from None
    return tomlkit.dumps(document)
