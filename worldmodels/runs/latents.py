"""Encodes a recording into a latent file."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from worldmodels.config.arguments import checked
from worldmodels.episode import Episode
from worldmodels.errors import WorldModelsError
from worldmodels.models import checkpoints
from worldmodels.models.keras_bridge import wrap_encoder
from worldmodels.models.vae import Numbers, in_precision_of
from worldmodels.progress import bar
from worldmodels.store import parts, weights
from worldmodels.store.atomic import locked, writing
from worldmodels.store.pairing import check_shape
from worldmodels.store.recording import PathLike, Recording, open_all
from worldmodels.store.writer import EpisodeWriter, settle
from worldmodels.weights import Weights
from worldmodels.workers import Workers
from worldmodels.workers.compute import Compute
from worldmodels.workers.jobs import Shared
from worldmodels.workers.threads import torch_threads

BATCH = 64
JOB_BYTES = 2 << 20
JOB_BATCHES = 32
PART_STEPS = 20_000
# From B states after the one before them, [1 + B, ...], to their mean and log variance [B, 2, Z].
Encoder = Callable[[np.ndarray], np.ndarray]


@checked
def convert_data_with_vae(
    vae: Any, recording: PathLike, output: PathLike, *, device: str | int | torch.device = "cpu"
) -> Path:
    """Encode a recording with the V in a checkpoint file, or with a Keras encoder that takes
    frames from 0 to 1 and returns `[mean, log_var]`.

    Episodes that `output` already holds from this V are kept. If it holds this recording as
    encoded by another V, it is replaced once the new file is whole.
    """
    recording, output = Path(recording).expanduser(), Path(output).expanduser()
    if isinstance(vae, str | os.PathLike):
        checkpoint = weights.load(Path(vae).expanduser(), "vae")
        return convert(checkpoint, recording, output, Compute(device=torch.device(device)))
    if not hasattr(vae, "predict_on_batch"):
        raise WorldModelsError(f"Give a checkpoint's path or a Keras encoder, not {type(vae)}.")
    encode, shape, identity = wrap_encoder(vae)
    settle(recording)
    with open_all([recording], latent=False) as (source,):
        check_shape(source, shape, "the Keras encoder")
        encoder = Shared(identity, lambda: lambda states: encode(states[1:]))
        _write(source, output, Workers(1), encoder, identity, {})
    return output


def convert(vae: Weights, recording: Path, output: Path, compute: Compute, sound: int = 0) -> Path:
    """The first `sound` episodes need no check for damage."""
    shape = checkpoints.vae_from(vae).state_shape
    encoder = Shared(f"encode {vae.key}", partial(_encoder, vae, compute.device))
    settle(recording)
    with open_all([recording], latent=False) as (source,):
        check_shape(source, shape, vae.origin)
        _write(
            source,
            output,
            compute.workers,
            encoder,
            vae.identity,
            {"config": vae.meta.get("config")},
            sound,
        )
    return output


def _encoder(vae: Weights, device: torch.device) -> Encoder:
    model = checkpoints.vae_from(vae)
    if isinstance(model, Numbers):  # it has nothing to compute, and a device may lack float64
        device = torch.device("cpu")
    checkpoints.place(model, device)

    @torch.inference_mode()
    def encode(states: np.ndarray) -> np.ndarray:
        with torch_threads(1):
            taken = in_precision_of(model, torch.from_numpy(states)).to(device)
            return torch.stack(model.encode(taken[1:], taken[:-1]), 1).cpu().numpy()

    return encode


def encode_episodes(vae: Weights, device: torch.device, episodes: list[Episode]) -> list[Episode]:
    """What `convert` would store for them."""
    if not episodes:
        return []
    encode = _encoder(vae, device)
    encoded = []
    for episode in episodes:
        batches = (episode.states[first : first + BATCH] for first in range(0, len(episode), BATCH))
        last = None if episode.final_state is None else episode.final_state[None]
        latents = np.concatenate([encode(batch) for batch in _led(batches, last)])
        final = None if last is None else latents[-1]
        encoded.append(replace(episode, states=latents[: len(episode)], final_state=final))
    return encoded


def _led(batches: Iterable[np.ndarray], final: np.ndarray | None) -> Iterator[np.ndarray]:
    """An episode's batches and then its `final` state `[1, ...]`, as an `Encoder` takes them."""
    before = None
    for batch in chain(batches, () if final is None else [final]):
        yield np.concatenate([batch[:1] if before is None else before, batch])
        before = batch[-1:]


def _write(
    source: Recording,
    output: Path,
    workers: Workers,
    encoder: Shared[Encoder],
    vae: str,
    extra: dict[str, Any],
    sound: int = 0,
) -> None:
    if not len(source):
        raise WorldModelsError(f"convert needs at least 1 episode, and {source.path} has none.")
    output = output.resolve() if output.is_symlink() else output
    meta: dict[str, Any] = {
        "env": source.header.exact_env,
        "vae": vae,
        "recording": relative(source.path, output.parent),
    }
    meta["recording_dropped"] = source.header.edits
    # The work for a new V builds up in a folder of its own, where it can be resumed.
    staging = output.with_name(f".{output.name}.next")
    with locked(output.with_name(f".{output.name}.convert.lock"), output):
        name = f"{vae}-{source.header.edits}.h5" if source.header.edits else f"{vae}.h5"
        target = output if _current_vae(output, source) == vae else staging / name
        with EpisodeWriter(target, meta | extra, latent=True) as writer:
            if writer.sources != source.digests[: len(writer)].tolist():
                raise WorldModelsError(f"{target} was begun from another recording. Remove it.")
            source.check_finite(max(len(writer), sound))
            done = workers.map(_encode_each, encoder, _jobs(source, len(writer)))
            _write_rest(source, writer, (batch for batches in done for batch in batches))
        if target != output:
            settle(output)  # or the old V's leftover parts would be joined to the new file
            with writing(output):
                target.replace(output)
        shutil.rmtree(staging, ignore_errors=True)


def _current_vae(output: Path, source: Recording) -> str | None:
    """Which V made the output. None, if the recording was edited since. Anything but this
    recording's own latents is refused."""
    if not parts.pending(output) and (not output.exists() or output.stat().st_size == 0):
        return None
    settle(output)
    with Recording(output) as held:
        if not held.header.latent:
            problem = "a recording of frames"
        elif not np.array_equal(held.columns["source"], source.digests[: len(held)]):
            meta = held.header.meta
            edited = held.header.dropped or source.header.edits > meta.get("recording_dropped", 0)
            if edited and meta.get("recording") == relative(source.path, output.parent):
                return None
            problem = f"latents of another recording than {source.path}"
        else:
            return held.header.meta.get("vae")
    raise WorldModelsError(f"{output} holds {problem}. It is unchanged; choose another path.")


def _batches(source: Recording, first_episode: int) -> Iterator[np.ndarray]:
    """Each episode's states, then its final one. Batches never span episodes, so a latent does not
    depend on where work was resumed."""
    for index in range(first_episode, len(source)):
        start, stop = source.span(index)
        stored = (source.states(row, min(row + BATCH, stop)) for row in range(start, stop, BATCH))
        final = source.final_state(index)
        last = None if final is None else source.as_exact_inputs(final)
        yield from _led(map(source.as_exact_inputs, stored), last)


def _jobs(source: Recording, first_episode: int) -> Iterator[list[np.ndarray]]:
    job: list[np.ndarray] = []
    for batch in _batches(source, first_episode):
        job.append(batch)
        if len(job) == JOB_BATCHES or sum(part.nbytes for part in job) >= JOB_BYTES:
            yield job
            job = []
    if job:
        yield job


def _encode_each(encode: Encoder, job: list[np.ndarray]) -> list[np.ndarray]:
    return [encode(batch) for batch in job]


def _write_rest(source: Recording, writer: EpisodeWriter, encoded: Iterator[np.ndarray]) -> None:
    waiting: list[Episode] = []
    with bar("convert", source.transitions, "frames", int(source.bounds[len(writer)])) as progress:
        for index in range(len(writer), len(source)):
            latents = np.concatenate([next(encoded) for _ in range(*source.span(index), BATCH)])
            episode = source.episode(index, latents)
            final = None if episode.final_state is None else next(encoded)[0]
            waiting.append(replace(episode, final_state=final, source=int(source.digests[index])))
            progress.update(len(episode))
            if sum(map(len, waiting)) >= PART_STEPS or len(waiting) == 512:
                writer.add(waiting)
                waiting = []
    writer.add(waiting)


def relative(path: Path, folder: Path) -> str:
    """How one file names another, so that they can be moved together."""
    try:
        return Path(os.path.relpath(path.resolve(), folder.resolve())).as_posix()
    except ValueError:  # another drive
        return path.resolve().as_posix()
