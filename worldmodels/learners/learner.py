"""What a session needs of a learner."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from worldmodels.episode import Episode
from worldmodels.errors import WorldModelsError
from worldmodels.learners.acting import action_set_of, as_choices
from worldmodels.learners.towers import board_side, views_of
from worldmodels.models import checkpoints
from worldmodels.replay.training_buffer import TrainingBuffer
from worldmodels.runs.folder import RunFolder
from worldmodels.task import Task
from worldmodels.weights import Weights, prefixed


class Learner:
    unrolls: ClassVar[bool] = False  # it samples them, and so needs past actions

    def __init__(self, run: RunFolder, task: Task, saved: Weights | None) -> None:
        """`saved` is the session's last state, for whatever a learner keeps in `agent`."""
        self.run, self.task, self.views = run, task, task.views
        self.action_set = self.make_action_set()
        settings = run.config.learning
        # The arguments of the network, which cannot change once it exists.
        self.sizes: dict[str, Any] = {
            "views": [view.model_dump(mode="json") for view in views_of(task)],
            "stack": run.config.replay.stack,
            "channels": settings.channels,
            "hidden": list(settings.hidden),
            "choices": len(self.action_set),
        }
        if window := settings.board_window:
            if window > max(map(board_side, views_of(task))):
                raise WorldModelsError(
                    f"learning.board_window = {window} fits no view. It needs a board with "
                    "sides of at least that. Lower it, or set it to 0."
                )
            self.sizes["board_window"] = window
        self.networks = nn.ModuleDict()  # all are saved; "online" is trained, and plays

    def make_action_set(self) -> np.ndarray:
        return action_set_of(self.task.action_space)

    def build(self) -> None:
        """Fill `networks`."""
        raise NotImplementedError

    def loss(self, buffer: TrainingBuffer, rng: np.random.Generator) -> dict[str, Tensor]:
        """Figures of one batch, among them the "loss" to descend."""
        raise NotImplementedError

    def observe(self, states: dict[str, Tensor]) -> dict[str, Tensor]:
        """Call it on the states that each batch starts from. Returns them."""
        if self.run.config.learning.standardise:
            online: Any = self.networks["online"]
            online.towers.observe(states)
        return states

    def after_batch(self, batches: int) -> None:
        pass

    def after_play(self, buffer: TrainingBuffer, episodes: int, version: int) -> None:
        pass

    def prepare(self, episode: Episode) -> Episode:
        """A recorded episode as the buffer is to hold it."""
        return replace(episode, actions=as_choices(self.action_set, episode.actions))

    def agent(self, version: int) -> Weights:
        meta = {"learner": self.run.config.run.learner, "model": self.sizes, "version": version}
        meta |= {"task": self.task.model_dump(mode="json"), "menu": self.action_set.tolist()}
        arrays = prefixed("network", checkpoints.arrays_of(self.networks["online"]))
        return Weights("agent", arrays, meta)

    def sampling(self, rng: np.random.Generator) -> dict[str, Any]:
        """The options for the buffer's `sample` methods."""
        replay = self.run.config.replay
        options = {"by": replay.sampling, "equal_levels": replay.equal_levels, "beta": replay.beta}
        return options | {"rng": rng}
