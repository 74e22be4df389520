"""A run's trained models, with some real experience to hold them against."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from worldmodels import seeding
from worldmodels.agents.jobs import Play, play, task_of
from worldmodels.agents.networks import AgentNetworks
from worldmodels.agents.players import check_agent_fits
from worldmodels.config.schema import General
from worldmodels.dreams.dream import Sampling, Starts
from worldmodels.dreams.episodes import DreamEpisodes
from worldmodels.dreams.model import checked_starts
from worldmodels.dreams.starts import random_moments, starts_at
from worldmodels.episode import Episode
from worldmodels.errors import WorldModelsError
from worldmodels.models import checkpoints
from worldmodels.models.vae import in_precision_of
from worldmodels.models.vision import Vision
from worldmodels.runs.folder import RunFolder
from worldmodels.runs.latents import convert
from worldmodels.runs.lookup import find_player
from worldmodels.store.pairing import check_latents, check_shape
from worldmodels.store.recording import Recording
from worldmodels.store.split import Span, Split, read_span, split_episodes, whole_episodes
from worldmodels.store.writer import EpisodeWriter
from worldmodels.task import ActionSpace, Task
from worldmodels.views import readings_in
from worldmodels.weights import Weights, check_pair
from worldmodels.workers.compute import Compute

STARTS = 1024
SAMPLE_EPISODES = 16
SAMPLE_STEPS = 400
SAMPLE_BYTES = 128 << 20


class TrainedRun:
    """V and M of the best agent, or the `latest` ones. There may be no controller yet."""

    def __init__(self, run: RunFolder, *, latest: bool = False) -> None:
        self.run = run
        self.agent: Weights | None = None
        if run.best.exists() and not latest:
            self.agent = run.best_agent()
            self.vae_weights, memory, _ = checkpoints.unbundle(self.agent)
        else:
            self.vae_weights, memory = run.load("vae"), run.load("memory")
            check_pair(memory.origin, memory.meta.get("vae"), self.vae_weights, "wm train-mem")
            with suppress(WorldModelsError):
                self.agent = run.latest_agent()
        self.memory_weights = memory
        self.networks = networks = None if self.agent is None else AgentNetworks(self.agent)
        self.vae = networks.vae if networks else checkpoints.vae_from(self.vae_weights)
        self.memory = networks.memory if networks else checkpoints.memory_from(memory)
        self._latent_files = [run.path / name for name in memory.meta.get("latents", [])]

    @cached_property
    def task(self) -> Task:
        """As the agent or the files describe it, so no simulator is needed."""
        if self.networks is not None:
            return self.networks.task
        general = self.run.config.general.model_copy(update={"state_shape": self.vae.state_shape})
        return recorded_task(general, self.memory.codec.space, self.recorded_env)

    @cached_property
    def recorded_env(self) -> dict[str, Any]:
        """What its files say of where their episodes came from."""
        recorded = {}
        for path in filter(Path.is_file, [self.run.rollouts, *self._latent_files]):
            with Recording(path) as file:
                recorded = file.header.env
        return recorded

    @property
    def seconds_per_step(self) -> float:
        """How long one decision lasts at the game's own speed."""
        return self.task.action_repeat / self.task.steps_per_second

    @property
    def usual_length(self) -> int:
        """Of an episode, in decisions."""
        general = self.run.config.general
        if general.max_episode_steps is not None:
            return math.ceil(general.max_episode_steps / general.action_repeat)
        if self.run.rollouts.is_file():
            with Recording(self.run.rollouts) as file:
                return int(file.lengths.max(initial=1))
        with self.latents() as (file, _):
            return int(file.lengths.max())

    def sampling(self, temperature: float | None) -> Sampling:
        config = self.run.config
        chosen = config.rnn_training.temperature if temperature is None else temperature
        if not 0 <= chosen < math.inf:
            raise WorldModelsError(f"The temperature must be 0 or more, not {temperature}.")
        return Sampling(chosen, config.es_training.sampling)

    def dream_episodes(self, temperature: float | None, start: Any = "opening") -> DreamEpisodes:
        """They `start` at a recorded episode's "opening", "anywhere" in one, or from a state."""
        sampling = self.sampling(temperature)
        recorded = isinstance(start, str)
        starts = self._recorded_starts(start) if recorded else checked_starts(self.memory, start)
        return DreamEpisodes(
            self.memory, starts, sampling, self.run.config.rnn_training.reward_clip
        )

    def driver(self) -> Callable[[DreamEpisodes], np.ndarray] | None:
        """The agent, if there is one, for taking over a single dream from now on."""
        if (networks := self.networks) is None:
            return None
        return lambda episodes: networks.actions(episodes.features())[0]

    def _recorded_starts(self, start: str) -> Starts:
        if start not in ("opening", "anywhere"):
            raise WorldModelsError(f'start is a state, "opening" or "anywhere", not {start!r}.')
        settings = self.run.config.es_training
        with self.latents() as (file, _):
            if start == "opening":
                moments = [(file, row) for row in file.bounds[:-1][-STARTS:].tolist()]
            else:
                rng = seeding.generator("anywhere")
                moments = random_moments([file], STARTS, settings.skip_stalled, rng)
            return starts_at(self.memory, moments, settings.warm_up)

    @torch.inference_mode()
    def encode(self, states: np.ndarray, previous: np.ndarray | None = None) -> torch.Tensor:
        """As `Vision.encode_sequence`."""
        given = (torch.from_numpy(x) for x in (states, previous) if x is not None)
        return self.vae.encode_once(*(in_precision_of(self.vae, x) for x in given))

    @torch.inference_mode()
    def decode(self, z: torch.Tensor) -> np.ndarray:
        return torch.cat([self.vae.decode(part) for part in z.split(64)]).numpy()

    @contextmanager
    def latents(self, *, unseen: bool = False) -> Iterator[tuple[Recording, list[int]]]:
        """A latent file of this V, and its held-out episodes, if they are to be `unseen` by M.

        The run's own may be gone, or be of a later V. Then a few episodes are encoded anew.
        """
        with ExitStack() as stack:
            files = [] if unseen and self.saw_all else self._own_latents(stack)
            if spans := _held_out(self.run, files):
                file = files[spans[0].file]
                spans = [span for span in spans if span.file == spans[0].file]
                is_whole = all(span.steps == file.lengths[span.episode] for span in spans)
                if unseen and not is_whole:
                    yield stack.enter_context(_as_episodes(file, spans)), list(range(len(spans)))
                else:
                    yield file, sorted({span.episode for span in spans})
                return
        recorded = [] if unseen else recorded_episodes(self.run, self.vae)
        with TemporaryDirectory() as scratch:
            frames, latents = Path(scratch, "frames.h5"), Path(scratch, "latents.h5")
            views = self.vae_weights.meta["model"].get("views", [])
            named = self.task.model_dump(mode="json", include={"signals", "step_seconds"})
            with EpisodeWriter(frames, {"env": named | {"views": views}}) as writer:
                writer.add(recorded or self.samples())
            convert(self.vae_weights, frames, latents, Compute())
            with Recording(latents) as file:
                yield file, list(range(len(file)))

    def _own_latents(self, stack: ExitStack) -> list[Recording]:
        """The files that M was trained on, if they are still there and of this V."""
        identity = self.vae_weights.identity
        paths = filter(Path.is_file, self._latent_files)
        files = [stack.enter_context(Recording(path)) for path in paths]
        files = [file for file in files if file.header.meta.get("vae", identity) == identity]
        for file in files:
            check_latents(file, self.vae_weights)
        return files

    def samples(self) -> list[Episode]:
        """A few episodes that V and M were not trained on."""
        recorded = [] if self.saw_all else recorded_episodes(self.run, self.vae)
        return recorded or self._new_samples

    @property
    def saw_all(self) -> bool:
        """M was trained on every recorded episode, since others can be played."""
        config = self.run.config
        return config.rnn_training.carry_on and bool(config.general.game_name)

    @cached_property
    def _new_samples(self) -> list[Episode]:
        return self.played(range(4), SAMPLE_STEPS, fast=True)

    def played(self, seeds: range, steps: int, *, fast: bool = False) -> list[Episode]:
        """New episodes of at most `steps` decisions, by the agent or else by the explorer."""
        general = self.run.env
        if self.agent is not None:
            check_agent_fits(self.agent, task_of(general), in_own_form=True)
        else:
            checkpoints.check_configured_shape(self.vae_weights, general)
        request = Play(
            general,
            self.agent or find_player(general.generating_agent),
            seeds,
            fast=fast and general.fast,
            hold=self.run.config.recording.hold,
            step_limit=steps,
            keep_states=True,
            batch=1,
            form=self.task.form,
        )
        return [episode for (episode,) in play(self.run.compute.workers, request)]


def recorded_task(general: General, space: ActionSpace, recorded: dict[str, Any]) -> Task:
    """What a file says of its environment, and for the rest, the config."""
    known = general.model_dump(include={"crop_range", "action_repeat", "observation_key"})
    known |= {"env_id": general.game_name} | recorded
    packed = sum(view.nbytes for view in readings_in(recorded.get("views", ())))
    shape = (packed,) if packed else general.state_shape
    return Task.model_validate(known | {"action_space": space, "state_shape": shape})


def recorded_episodes(run: RunFolder, vae: Vision) -> list[Episode]:
    """The openings of held-out spans from all over the run's recording, if it has one."""
    if not run.rollouts.is_file():
        return []
    with Recording(run.rollouts) as file:
        check_shape(file, vae.state_shape, "the model")
        held_out = _held_out(run, [file])
        room = SAMPLE_BYTES // SAMPLE_EPISODES // file.header.state_bytes
        episodes = []
        stride = max(len(held_out) // SAMPLE_EPISODES, 1)
        for _, _, start, stop in held_out[::-stride][:SAMPLE_EPISODES]:
            span = start, min(stop, start + SAMPLE_STEPS, start + max(room, 2))
            states = file.as_exact_inputs(file.states(*span))
            episodes.append(Episode(states, file.actions(*span), file.rewards(*span)))
        return episodes


def _held_out(run: RunFolder, files: Sequence[Recording]) -> list[Span]:
    """Everything, if there is too little to hold any of it out."""
    return _split(run, files).held_out or whole_episodes(files)


def _split(run: RunFolder, files: Sequence[Recording]) -> Split:
    settings = run.config.rnn_training
    return split_episodes(files, settings.validation_fraction, settings.dataset_fraction)


@contextmanager
def _as_episodes(latents: Recording, spans: Sequence[Span]) -> Iterator[Recording]:
    """A file with an episode for each span, so that no warm-up reaches steps outside them."""
    meta = {key: x for key, x in latents.header.meta.items() if key in ("env", "vae")}
    with TemporaryDirectory() as scratch:
        path = Path(scratch, "held_out.h5")
        with EpisodeWriter(path, meta, latent=True) as writer:
            writer.add([read_span(latents, span) for span in spans])
        with Recording(path) as file:
            yield file
