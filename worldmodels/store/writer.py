"""The one writer of a recording or latent file."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from worldmodels.episode import Episode
from worldmodels.errors import WorldModelsError
from worldmodels.store import layout, parts
from worldmodels.store.atomic import locked, write_bytes
from worldmodels.store.recording import PathLike, Recording
from worldmodels.store.weights import library_versions

# What makes two recordings "of the same environment".
_SAME_ENV = (
    "env_id", "env_kwargs", "action_space", "action_repeat",
    "crop_range", "observation_key", "rendered", "views",
)  # fmt: skip


class EpisodeWriter:
    """Episodes are safe on disk once `add` returns, and are joined into the file by `close`."""

    def __init__(
        self,
        path: PathLike,
        meta: Mapping[str, Any] | None = None,
        *,
        latent: bool = False,
        chunk_size: int | None = None,
        state_dtype: Any = None,
    ) -> None:
        path = Path(path).expanduser()
        self.path = path.resolve() if path.is_symlink() else path
        self._meta = json.loads(json.dumps({**(meta or {}), "versions": library_versions()}))
        if len(json.dumps(self._meta)) > layout.MAX_METADATA_BYTES:
            raise WorldModelsError("The environment's description is past the limit of 60 kB.")
        self._latent, self._chunk_size = latent, chunk_size
        self._state_dtype = None if state_dtype is None else np.dtype(state_dtype)
        self._plan = parts.folder(self.path) / "plan.json"
        self.header: layout.Header | None = None
        self.rounds: list[int] = []  # of every episode held
        self.sources: list[int] = []
        self._widths: dict[str, tuple[int, ...]] = {}  # of the optional columns
        with ExitStack() as stack:
            stack.enter_context(recording_lock(self.path))
            self._survey()
            self._lock = stack.pop_all()

    def __len__(self) -> int:
        return len(self.rounds)

    def _survey(self) -> None:
        if self.path.is_file() and self.path.stat().st_size == 0:
            self.path.unlink()  # a name reserved by mktemp or touch
        for piece in [self.path] * self.path.exists() + parts.pending(self.path):
            with Recording(piece) as held:
                self._check_same_env(held.header)
                self.header = self.header or held.header
                self._check_fits(held.header.state_shape, held.header.action_dim)
                self._widths |= {name: x.shape[1:] for name, x in held.per_step(0, 0).items()}
                self.rounds += held.columns["round"].tolist()
                self.sources += held.columns["source"].tolist()

    def _check_same_env(self, held: layout.Header) -> None:
        if held.latent != self._latent:
            raise self._refusal("latents" if held.latent else "a recording of frames")
        env = self._meta.get("env", {})
        for key in _SAME_ENV:
            if key in env and key in held.env and env[key] != held.env[key]:
                raise self._refusal(f"episodes with {key} = {held.env[key]!r}, not {env[key]!r}")
        wishes = (
            ("chunk size", self._chunk_size, held.chunk_size),
            ("state dtype", self._state_dtype, held.state_dtype),
        )
        for name, wanted, actual in wishes:
            if wanted is not None and wanted != actual:
                raise self._refusal(f"episodes with the {name} {actual}, not {wanted}")

    def _check_fits(self, state_shape: tuple[int, ...], action_dim: int) -> None:
        assert self.header is not None
        if state_shape != self.header.state_shape:
            raise self._refusal(f"states of shape {self.header.state_shape}, not {state_shape}")
        if action_dim != self.header.action_dim:
            raise self._refusal(f"actions of {self.header.action_dim} numbers, not {action_dim}")

    def _refusal(self, holds: str) -> WorldModelsError:
        return WorldModelsError(f"{self.path} holds {holds}. It is unchanged; choose another path.")

    def expect(self, state: np.ndarray, action: np.ndarray) -> layout.Header:
        """Fix the layout by an example step, or check the example against the file."""
        if self.header is None:
            dtype = self._state_dtype or state.dtype
            if not 0 < state.size * dtype.itemsize <= layout.MAX_STATE_BYTES:
                raise WorldModelsError(f"A state of shape {state.shape} is past the 16 MiB limit.")
            chunk = self._chunk_size or layout.usual_chunk(state.nbytes)
            chunk = min(chunk, layout.MAX_CHUNK_BYTES // (state.size * dtype.itemsize))
            self.header = layout.Header(
                state.shape, dtype, action.size, action.dtype, chunk, self._latent, self._meta
            )
        self._check_fits(state.shape, action.size)
        return self.header

    def add(self, episodes: Sequence[Episode]) -> None:
        episodes = [self.conform(episode) for episode in episodes]
        if episodes:
            assert self.header is not None
            parts.write_part(self.path, len(self), self.header, episodes)
            self.rounds += [episode.round for episode in episodes]
            self.sources += [episode.source for episode in episodes]

    def conform(self, episode: Episode) -> Episode:
        """The episode as it would be stored, unless it is refused."""
        header = self.expect(episode.states[0], episode.actions[0])
        episode.check_columns()
        for name, column in episode.per_step.items():
            if (width := self._widths.setdefault(name, column.shape[1:])) != column.shape[1:]:
                raise self._refusal(f"{name} rows of shape {width}, not {column.shape[1:]}")
        if len(episode) > layout.MAX_EPISODE_STEPS:
            raise WorldModelsError(f"An episode is past {layout.MAX_EPISODE_STEPS:,} steps.")
        final = episode.final_state
        return replace(
            episode,
            states=cast(episode.states, header.state_dtype, "states"),
            actions=cast(episode.actions, header.action_dtype, "actions"),
            rewards=cast(episode.rewards, np.dtype(np.float64), "rewards"),
            final_state=None if final is None else cast(final, header.state_dtype, "states"),
        )

    def plan(self, episodes: int) -> int:
        """Note the intent to add episodes. Returns the index of the first, which is an earlier
        attempt's if that was interrupted with the same intent."""
        with suppress(OSError, ValueError, TypeError, KeyError):
            earlier = json.loads(self._plan.read_bytes())
            if earlier["episodes"] == episodes and 0 <= len(self) - earlier["first"] <= episodes:
                return int(earlier["first"])
        write_bytes(self._plan, json.dumps({"first": len(self), "episodes": episodes}).encode())
        return len(self)

    def close(self, *, finished: bool = True) -> None:
        """Join the parts and let go of the file. An unfinished plan is kept for the next writer."""
        with self._lock:
            parts.join(self.path, self.header if finished else None)
            if finished:
                with suppress(OSError):
                    self._plan.unlink()
                    self._plan.parent.rmdir()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            # The parts are safe, and whoever opens the file next joins them.
            self._lock.close()


def recording_lock(path: Path) -> AbstractContextManager[object]:
    """The one lock that everything which changes a recording takes."""
    return locked(path.with_name(f".{path.name}.lock"), path)


def settle(path: Path) -> None:
    """Join what an interrupted writer left, so that a reader sees every saved episode."""
    if parts.pending(path):
        with settled_and_locked(path):
            pass


@contextmanager
def settled_and_locked(path: Path) -> Iterator[None]:
    with recording_lock(path):
        if parts.pending(path):
            parts.join(path)
        yield


def cast(values: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    if values.dtype == dtype and dtype.kind in "buif":
        return values
    if values.dtype.kind not in "buif" or dtype.kind not in "buif":
        raise WorldModelsError(f"The {name} must be arrays of numbers, not of {values.dtype}.")
    with np.errstate(all="ignore"):
        stored = values.astype(dtype)
    if not np.array_equal(stored, values, equal_nan=True):
        raise WorldModelsError(
            f"Storing these {values.dtype} {name} as {dtype} would change their values. "
            "Record them to a file with a wider type."
        )
    return stored
