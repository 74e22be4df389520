"""Dreams as jobs for workers."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from worldmodels import seeding
from worldmodels.dreams.cpu import FastDream
from worldmodels.dreams.dream import Dream, Starts, Trial, dream_returns, plan_returns
from worldmodels.envs import adapters
from worldmodels.models import checkpoints
from worldmodels.models.actions import ActionCodec
from worldmodels.runs.folder import RunFolder
from worldmodels.weights import Weights
from worldmodels.workers.jobs import Shared
from worldmodels.workers.threads import torch_threads

JOB_DREAMS = 384  # enough for efficient matrix products, and few enough to stay in the cache


class _Job(NamedTuple):
    players: np.ndarray
    planned: bool
    starts: list[np.ndarray]
    trial: Trial
    rng: np.random.Generator


class Dreamers:
    def __init__(self, run: RunFolder, memory: Weights, starts: Starts, temperature: float) -> None:
        self._starts, settings = [part.cpu().numpy() for part in starts], run.config.es_training
        compute = run.compute.for_networks()
        self._workers, device = compute.workers, compute.device
        # An accelerator is fastest with everything at once.
        self._job_size = JOB_DREAMS if device.type == "cpu" else 64 * JOB_DREAMS
        kind = temperature, settings.sampling, settings.action_map
        build = partial(_build, memory, device, *kind)
        self._shared = Shared(seeding.fingerprint(memory.key, *kind), build)

    def returns(
        self,
        players: np.ndarray,
        rows: np.ndarray,
        trial: Trial,
        rng: np.random.Generator,
        *,
        planned: bool = False,
    ) -> np.ndarray:
        """`[P, len(rows)]` for controllers, or for sequences of actions if they are `planned`.
        How the starts are split into jobs does not depend on the number of workers."""
        count = min(math.ceil(len(rows) * len(players) / self._job_size), len(rows))
        jobs = (
            _Job(players, planned, [part[some] for part in self._starts], trial, own_rng)
            for some, own_rng in zip(np.array_split(rows, count), rng.spawn(count), strict=True)
        )
        return np.hstack(list(self._workers.map(_dream, self._shared, jobs)))


def _build(
    memory: Weights, device: torch.device, temperature: float, sampling: str, action_map: str
) -> tuple[Dream, ActionCodec]:
    model = checkpoints.place(checkpoints.memory_from(memory), device)
    fast = device.type == "cpu" and sampling != "mixture"
    dream = FastDream(model, temperature) if fast else Dream(model, temperature, sampling)
    return dream, ActionCodec(model.codec.space, adapters.action_map(action_map, model.codec.space))


def _dream(held: tuple[Dream, ActionCodec], job: _Job) -> np.ndarray:
    dream, codec = held
    device = dream.memory.skip.device
    players, *starts = (torch.tensor(x, device=device) for x in (job.players, *job.starts))
    run = partial(plan_returns, dream) if job.planned else partial(dream_returns, dream, codec)
    with torch_threads(1):
        return run(players, Starts(*starts), job.trial, job.rng).cpu().numpy()
