"""An environment or a factory that a caller hands over in Python, in place of a name.

It is registered with Gymnasium for the length of one call, which is how workers get it too. A run
folder stores only that name: the environment itself never goes to disk.
"""

import inspect
import io
import json
import pickle
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Self

import cloudpickle
import gymnasium as gym

from worldmodels import seeding
from worldmodels.errors import WorldModelsError
from worldmodels.progress import log

_PREFIX = re.compile(r"^given(-\w+)?/")
Env = gym.Env
Environment = Env | Callable[..., Env]
_USE_A_FACTORY = "Give a factory instead: a class, or a function that makes a new one each time."


@contextmanager
def registered(env: Environment, kwargs: Mapping[str, Any], *, sent: bool) -> Iterator[str]:
    """Yields its name. A factory is called with `kwargs`, and must be fit to be `sent` to other
    processes."""
    maker = _Maker(_Copier(env) if isinstance(env, gym.Env) else env)
    if sent:
        remedy = "Build all that it needs inside it, or pass workers=1."
        with _explaining("env cannot be sent to workers", remedy):
            cloudpickle.dumps(maker)
    own = {key: value for key, value in kwargs.items() if key != "max_episode_steps"}
    # One after the other, since some can be open only once at a time.
    with maker(**own) as first:
        # A copy that is rebuilt from its constructor's arguments has lost its spec.
        sample = env if isinstance(env, gym.Env) else first
        made_with = _keywords_of(sample, own)
        name = _name_of(sample, made_with)
        limit = sample.spec.max_episode_steps if sample.spec else None
        threshold = sample.spec.reward_threshold if sample.spec else None
    with maker(**own) as second:
        if first.unwrapped is second.unwrapped:
            raise WorldModelsError(
                "env gives the same environment each time, but several are played at once. "
                "Make a new one inside it."
            )
    maker = replace(maker, made_with=made_with)
    outer = gym.registry.pop(name, None)  # each seed of a batch registers it
    gym.register(
        name, maker, reward_threshold=threshold, max_episode_steps=limit, disable_env_checker=True
    )
    try:
        yield name
    finally:
        del gym.registry[name]
        if outer is not None:
            gym.registry[name] = outer


def _keywords_of(env: Env, configured: Mapping[str, Any]) -> dict[str, Any]:
    """Those that `gymnasium.make` was given for it, beyond what its id and the config say."""
    spec = env.unwrapped.spec
    if spec is None:
        return {}
    usual = gym.registry[spec.id].kwargs if spec.id in gym.registry else {}
    text = json.dumps([spec.kwargs, usual], default=_as_plain, skipkeys=True)
    own, usual = json.loads(text, parse_constant=str)
    known = {"render_mode", *configured}
    return {key: x for key, x in own.items() if key not in known and usual.get(key) != x}


def _as_plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def _name_of(env: Env, made_with: Mapping[str, Any]) -> str:
    """Its id, or else its class's name. Other keywords give another name, so that the episodes of
    two variants are never mixed."""
    spec = env.unwrapped.spec
    own = f"{type(env.unwrapped).__name__}-v0" if spec is None else spec.id
    variant = f"-{seeding.fingerprint(made_with)[:6]}" if made_with else ""
    return f"given{variant}/" + re.sub(r"[^\w.-]", ".", own)


def registered_id(name: str) -> str:
    """The id of the game behind a name, whether or not it was given."""
    return _PREFIX.sub("", name)


def keywords(name: str) -> dict[str, Any]:
    """What the environment that is now given under this name was made with."""
    maker = gym.registry[name].entry_point if name in gym.registry else None
    return maker.made_with if isinstance(maker, _Maker) else {}


def require(name: str, origin: object) -> None:
    if _PREFIX.match(name) and name not in gym.registry:
        raise WorldModelsError(
            f"{origin} was given its environment ({name}) in Python, and stores no copy.\n"
            "Give it again there, as in worldmodels.evaluate(None, run_dir, env=...), or to "
            "evaluate, name it with --set general.game_name=module:factory."
        )


@dataclass(frozen=True)
class _Maker:
    factory: Callable[..., gym.Env] = field(repr=False)
    made_with: dict[str, Any] = field(default_factory=dict)
    # Workers keep their simulators for as long as the registration's `repr` stays the same.
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __deepcopy__(self, _: object) -> Self:
        return self  # Gymnasium copies a spec for every wrapper

    def __call__(self, **kwargs: Any) -> gym.Env:
        with _explaining("Cannot make the environment", "env is called with general.env_kwargs."):
            takes_mode = "render_mode" in inspect.signature(self.factory).parameters
            mode = None if takes_mode else kwargs.pop("render_mode", None)
            env = self.factory(**kwargs)
        if not isinstance(env, gym.Env):
            raise WorldModelsError(f"env returned {type(env).__name__}, not a gymnasium.Env.")
        if mode is not None:
            env.unwrapped.render_mode = mode
        return env


class _Copier:
    """Makes copies of an environment, so the caller's own is never stepped or closed.

    `deepcopy` would leave a wrapper's lambda looking at the original. Classes are kept out of the
    pickle, since loading one that a script defines would replace its methods.
    """

    def __init__(self, env: gym.Env) -> None:
        self._classes: list[type] = []
        buffer = io.BytesIO()
        with _explaining(f"{env} cannot be copied", _USE_A_FACTORY):
            _Saver(buffer, self._classes).dump(env)
        self._pickled = buffer.getvalue()
        if isinstance(env.unwrapped, gym.utils.EzPickle):
            log.warning(
                f"Copies of {type(env.unwrapped).__name__} are made from its constructor's "
                "arguments, so they lack any change made to it since. A factory can make those."
            )

    def __call__(self, **kwargs: Any) -> gym.Env:
        if kwargs:
            raise WorldModelsError(
                f"An environment that exists cannot take {', '.join(kwargs)} from "
                f"general.env_kwargs or run.eval_kwargs. {_USE_A_FACTORY}"
            )
        with _explaining("env cannot be copied", _USE_A_FACTORY):
            return _Loader(self._pickled, self._classes).load()


class _Saver(cloudpickle.Pickler):
    def __init__(self, buffer: io.BytesIO, classes: list[type]) -> None:
        super().__init__(buffer)
        self._classes = classes

    def persistent_id(self, value: object) -> int | None:
        if not isinstance(value, type):
            return None
        self._classes.append(value)
        return len(self._classes) - 1


class _Loader(pickle.Unpickler):
    def __init__(self, pickled: bytes, classes: list[type]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._classes = classes

    def persistent_load(self, place: int) -> type:
        return self._classes[place]


@contextmanager
def _explaining(problem: str, remedy: str) -> Iterator[None]:
    """The caller's code may raise anything."""
    try:
        yield
    except WorldModelsError:
        raise
    except Exception as error:
        raise WorldModelsError(f"{problem}: {type(error).__name__}: {error}\n{remedy}") from error
