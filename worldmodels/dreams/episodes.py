"""Whole imagined episodes, which end when M says so. People and other learners play these."""

import math

import numpy as np
import torch

from worldmodels import seeding
from worldmodels.dreams.dream import Dream, random_moments, starts_at
from worldmodels.errors import WorldModelsError
from worldmodels.models.controller import controller_outputs
from worldmodels.runs.trained import WorldModel

STARTS = 1024


def chosen_temperature(model: WorldModel, temperature: float | None) -> float:
    if temperature is None:
        return model.run.config.rnn_training.temperature
    if not 0 <= temperature < math.inf:
        raise WorldModelsError(f"The temperature must be 0 or more, not {temperature}.")
    return temperature


class DreamEpisodes:
    """A batch of episodes. Each starts at a recorded episode's "opening", or "anywhere" in one."""

    def __init__(
        self, model: WorldModel, temperature: float | None = None, start: str = "opening"
    ) -> None:
        if start not in ("opening", "anywhere"):
            raise WorldModelsError(f'start is "opening" or "anywhere", not {start!r}.')
        self.model, config = model, model.run.config
        settings, self._clip = config.es_training, config.rnn_training.reward_clip
        self.dream = Dream(model.memory, chosen_temperature(model, temperature), settings.sampling)
        with model.latents() as (file, _):
            if start == "opening":
                moments = [(file, row) for row in file.bounds[:-1][-STARTS:].tolist()]
            else:
                rng = seeding.generator("anywhere")
                moments = random_moments([file], STARTS, settings.skip_stalled, rng)
            self._starts = starts_at(model.memory, moments, settings.warm_up)
        limit, repeat = config.general.max_episode_steps, config.general.action_repeat
        self.usual_length = math.ceil(limit / repeat) if limit else model.recorded_facts()[0]

    def reset(self, count: int, rng: np.random.Generator) -> None:
        self._rng = rng
        self.dream.reset(self._starts.take(rng.integers(len(self._starts.z), size=count)), rng)

    def restart(self, rows: np.ndarray) -> None:
        """Begin again where the mask `rows` `[B]` is set."""
        chosen = self._rng.integers(len(self._starts.z), size=len(rows))
        self.dream.restart(torch.from_numpy(rows), self._starts.take(chosen))

    def step(self, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rewards of actions `[B, A]`, and whether each ended its episode."""
        _, reward, chance = self.dream.step(torch.tensor(actions, dtype=torch.float32)[None])
        rewards = reward[0].numpy().astype(np.float64).clip(*self._clip or (None, None))
        return rewards, self._rng.random(len(actions)) < chance[0].numpy()

    @torch.inference_mode()
    def agent_actions(self) -> np.ndarray:
        mind = self.model.mind
        assert mind is not None
        outputs = controller_outputs(mind.controller[None], self.dream.z, self.dream.state.h)
        return mind.codec.actions(outputs)[0].numpy()

    def latents(self, *, with_memory: bool = False) -> np.ndarray:
        """z `[B, Z]`, or [z, h] as C sees it."""
        parts = [self.dream.z, self.dream.state.h][: 1 + with_memory]
        return torch.cat(parts, -1)[0].numpy()

    def states(self) -> np.ndarray:
        return self.model.decode(self.dream.z[0])
